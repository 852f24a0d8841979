"""Whole conversations, replayed turn by turn: synthetic ones always, and recorded ones with `pytest --data=FOLDER`."""

from langchain_core.messages import convert_to_messages
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.validity import problems
from benchmarks.workloads import SYNTHETIC, recorded_threads, synthetic, turns_of
from compacting_saver import CompactingSaver

from .support import tokens


def pytest_generate_tests(metafunc):
    sets = {
        "synthetic": [
            [m.model_copy(update={"id": f"m{i}"}) for i, m in enumerate(synthetic(n, 25).messages)] for n in SYNTHETIC
        ]
    }
    if folder := metafunc.config.getoption("data"):
        sets |= {
            name: [convert_to_messages(t["messages"]) for t in threads] for name, threads in recorded_threads(folder)
        }
    metafunc.parametrize("threads", sets.values(), ids=sets)


def replayer(saver, replies):
    """Says one recorded message a step."""
    builder = StateGraph(MessagesState).add_node("say", lambda state: {"messages": [replies.pop(0)] if replies else []})
    return (
        builder.add_edge(START, "say")
        .add_conditional_edges("say", lambda state: ["say"] * bool(replies))
        .compile(saver)
    )


def test_each_loaded_list_is_valid_and_bounded_and_history_equals_the_input(store, threads):
    inner, loads, compactions = store.connect(), 0, []
    for n, messages in enumerate(threads):
        # The request being worked on must stay beside the system prompt. Past that, a third of the thread, at most.
        fixed = tokens([m for m in messages if m.type == "system"]) + max(
            tokens([m]) for m in messages if m.type == "human"
        )
        trigger = fixed + max(120, min(2000, (tokens(messages) - fixed) // 3))
        config, replies = {"configurable": {"thread_id": str(n)}, "recursion_limit": 9999}, []
        graph = replayer(CompactingSaver(inner, trigger=("tokens", trigger), on_compaction=compactions.append), replies)
        for turn in turns_of(messages):
            replies += turn.replies
            store.call(graph, "invoke", {"messages": turn.given}, config)
            short, loads = store.call(graph, "get_state", config).values["messages"], loads + 1
            assert tokens(short) < trigger
            assert problems(short) == problems(messages[:1] if short[0] == messages[0] else [])  # as recorded
    restarted = CompactingSaver(store.connect())
    for n, messages in enumerate(threads):
        assert store.call(restarted, "history", {"configurable": {"thread_id": str(n)}}) == messages
    fired = len({compaction.thread_id for compaction in compactions})
    assert fired == len(threads)
    assert not any(compaction.error for compaction in compactions)
    print(f"{len(threads)} threads, {loads} lists loaded, {len(compactions)} compactions")
