"""Whole conversations, replayed step by step: synthetic ones always, and recorded ones with `pytest --data=FOLDER`."""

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


def replayer(saver, replies, prompts):
    """Says one recorded message a step, and notes the lists that the assistant's steps get."""

    def model(state):
        if replies and replies[0].type == "ai":
            prompts.append(state["messages"])
        return {"messages": [replies.pop(0)] if replies else []}

    builder = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    return builder.add_conditional_edges("model", lambda state: "model" if replies else []).compile(saver)


def test_each_prompt_and_loaded_list_is_valid_and_bounded_and_history_equals_the_input(store, threads):
    inner, sizes, compactions = store.connect(), [], []
    for n, messages in enumerate(threads):
        # The request being worked on must stay beside the system prompt. Past that, a third of the thread, at most.
        fixed = tokens([m for m in messages if m.type == "system"]) + max(
            tokens([m]) for m in messages if m.type == "human"
        )
        trigger = fixed + max(120, min(2000, (tokens(messages) - fixed) // 3))
        config, replies, prompts = {"configurable": {"thread_id": str(n)}, "recursion_limit": 9999}, [], []
        saver = CompactingSaver(inner, trigger=("tokens", trigger), on_compaction=compactions.append)
        graph = replayer(saver, replies, prompts)
        as_recorded = set(problems(messages[:1]))
        for turn in turns_of(messages):
            replies += turn.replies
            store.call(graph, "invoke", {"messages": turn.given}, config)
            short = store.call(graph, "get_state", config).values["messages"]
            assert tokens(short) < trigger
            assert set(problems(short)) <= as_recorded
        assert all(set(problems(prompt)) <= as_recorded for prompt in prompts)
        sizes += [(tokens(prompt) / trigger, tokens(prompt)) for prompt in prompts]
    assert max(sizes)[0] <= 1.25
    restarted = CompactingSaver(store.connect())
    for n, messages in enumerate(threads):
        assert store.call(restarted, "history", {"configurable": {"thread_id": str(n)}}) == messages
    fired = len({compaction.thread_id for compaction in compactions})
    assert fired == len(threads)
    assert not any(compaction.error for compaction in compactions)
    largest = f"the largest {max(sizes)[0]:.2f}x its trigger, the longest {max(size for _, size in sizes)} tokens"
    print(f"{len(threads)} threads, {len(compactions)} compactions, {len(sizes)} prompts, {largest}")
