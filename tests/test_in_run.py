"""Inside a run: by the swap alone, with `middleware()` or `node()`, and where the run cannot be joined."""

import threading
import time
from typing import TypedDict

import pytest
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage, convert_to_openai_messages
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import Command, interrupt

from benchmarks.validity import problems
from compacting_saver import CompactingSaver

from .support import (
    BY_ID,
    CONFIG,
    PREFIX,
    SMALL,
    AppendState,
    Model,
    TranscriptState,
    Unjoined,
    agent,
    answer,
    assert_short_and_valid,
    call,
    chat,
    filler,
    gist,
    ids,
    is_ours,
    loaded,
    lookup_tool,
    result,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)

LONG = {**CONFIG, "recursion_limit": 9999}


def plain_agent(saver, model):
    return agent(saver, model, [lookup_tool(250)])


def with_middleware(saver, model):
    return agent(saver, model, [lookup_tool(250)], middleware=[saver.middleware()])


def react_agent(saver, model):
    return create_react_agent(model, [lookup_tool(250)], checkpointer=saver)


def hand_written(saver, model):
    builder = StateGraph(MessagesState).add_node("think", lambda s: {"messages": [model.invoke(s["messages"])]})
    builder.add_node("tools", ToolNode([lookup_tool(250)])).add_conditional_edges("think", tools_condition)
    return builder.add_edge(START, "think").add_edge("tools", "think").compile(saver)


def deep_agent(saver, model):
    return pytest.importorskip("deepagents").create_deep_agent(model, [lookup_tool(250)], checkpointer=saver)


def in_a_subgraph(saver, model):
    return StateGraph(MessagesState).add_node("sub", plain_agent(None, model)).add_edge(START, "sub").compile(saver)


def check_long_run(store, make_agent, calls, durability="async", kind=CompactingSaver, **settings):
    writer, model = summarizer(), tool_user(calls)
    saver = kind(store.connect(), writer, trigger=("tokens", 8000), **settings)
    out = store.call(make_agent(saver, model), "invoke", {"messages": [user(0)]}, LONG, durability=durability)
    store.call(saver, "flush")
    assert max(tokens([m for m in request if m.type != "system"]) for request in model.requests) <= 10_000
    assert all(user(0) in request and not problems(request) for request in model.requests)
    history = store.call(CompactingSaver(store.connect()), "history", CONFIG)
    assert len(history) == 2 * calls + 2
    assert ids(history[:1] + history[1::2]) == ["h0", *(f"call-h0/{n + 1}" for n in range(calls)), "re-h0"]
    assert [writer.read.count(f"<h0/{n + 1}>") for n in range(calls - 40)] == [1] * (calls - 40)
    assert all("question <0>" in request[0].text for request in writer.requests)
    assert make_agent is with_middleware or out["messages"] == history
    return saver


def test_two_hundred_tool_calls_in_one_run(store, warned):
    saver = check_long_run(store, plain_agent, 200)
    stored = [
        saved.checkpoint["channel_values"].get("messages", []) for saved in store.call(saver.inner, "list", CONFIG)
    ]
    assert max(map(tokens, stored)) <= 10_500
    assert warned() == []


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("make", [plain_agent, with_middleware, react_agent, hand_written, deep_agent, in_a_subgraph])
def test_a_long_run_in_each_kind_of_agent(memory, durability, make, warned):
    check_long_run(memory, make, 80, durability)
    assert warned() == []


@pytest.mark.parametrize("make", [plain_agent, with_middleware])
def test_a_long_run_with_summaries_in_the_background(memory, make):
    check_long_run(memory, make, 90, background=True)


def test_a_summary_that_a_run_began_below_the_trigger_is_stored_when_it_ends(memory):
    spans = []

    def slow(messages):
        spans.append(messages)
        time.sleep(0.3)
        return "notes"

    def work(state):
        messages = state["messages"]
        is_done = any(map(is_ours, messages)) and len(messages) >= 32
        return Command(update={"messages": [AIMessage("more")]}, goto=[] if is_done else "work")

    saver = CompactingSaver(memory.connect(), summarizer=slow, trigger=("messages", 40))
    graph = StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile(saver)
    talk(memory, graph, 1, LONG)
    early = memory.call(saver, "compactions", CONFIG)[-1]
    assert (early.strategy, early.messages_before) == ("Summarize", 33)
    assert len(loaded(memory, graph)) == early.messages_after < 20
    read = [message.id for span in spans for message in span if message.id]
    assert len(read) == len(set(read))


def test_a_run_that_cannot_be_joined_is_compacted_at_its_end_and_warned_about_once(memory, warned):
    saver, model = Unjoined(memory.connect(), trigger=("tokens", 8000)), tool_user(70)
    talk(memory, plain_agent(saver, model), 1, LONG)
    assert len(model.requests[-1]) == 141
    assert len(memory.call(saver, "history", CONFIG)) == 142
    assert memory.call(saver, "status", CONFIG).tokens < 8000
    assert ["saver.middleware()" in warning for warning in warned()] == [True]


def test_the_middleware_compacts_a_run_that_cannot_be_joined(memory, warned):
    check_long_run(memory, with_middleware, 80, kind=Unjoined)
    assert warned() == []


@pytest.mark.parametrize("names", ["_BEFORE_LOADING", "_WHILE_RUNNING"])
def test_a_release_whose_loop_lacks_a_name_is_compacted_between_runs(memory, monkeypatch, names):
    monkeypatch.setattr(f"compacting_saver.adapter.loop.{names}", ["no_such_attribute"])
    saver = CompactingSaver(memory.connect(), **SMALL)
    talk(memory, chat(saver), 12)
    assert_short_and_valid(loaded(memory, chat(saver)))
    assert memory.call(saver, "history", CONFIG) == transcript(12)


def test_steps_go_on_while_the_summary_is_written_and_wait_only_at_the_bound(memory):
    at_bound, sizes = threading.Event(), []

    def respond(messages):
        sizes.append(len(messages))
        if len(messages) == 49:
            at_bound.set()
        return tool_user(25).respond(messages)  # it ends before the next summary could be begun early

    saver = CompactingSaver(
        memory.connect(), summarizer=lambda _: at_bound.wait(20) and "notes", trigger=("messages", 40)
    )
    talk(memory, agent(saver, Model(respond=respond)), 1, LONG)
    assert max(sizes) == 49
    assert [c.strategy for c in memory.call(saver, "compactions", CONFIG)] == ["Summarize"]


@pytest.mark.parametrize("make", [plain_agent, in_a_subgraph])
def test_the_streams_show_all_that_the_run_added_and_announce_each_compaction(memory, make):
    saver = CompactingSaver(memory.connect(), trigger=("messages", 12))
    events = memory.call(
        make(saver, tool_user(20)), "stream", {"messages": [user(0)]}, LONG, stream_mode=["custom", "values"]
    )
    assert [data["messages"] for mode, data in events if mode == "values"][-1] == memory.call(saver, "history", CONFIG)
    announced = [(data["type"], data["messages_before"]) for mode, data in events if mode == "custom"]
    assert announced == [("compaction", 16)] * 3


def test_a_router_counts_every_message_and_the_result_can_be_sliced(memory):
    saver, seen = CompactingSaver(memory.connect(), **SMALL), []
    builder = StateGraph(MessagesState).add_edge(START, "say")
    builder.add_node("say", lambda s: seen.append(len(s["messages"])) or {"messages": [AIMessage(f"{len(seen)}")]})
    graph = builder.add_conditional_edges("say", lambda s: "say" if len(s["messages"]) % 30 else []).compile(saver)
    state = {"messages": []}
    for n in range(3):
        sent = [*state["messages"], user(n)]
        state = memory.call(graph, "invoke", {"messages": sent}, LONG)
        assert [m.text for m in state["messages"][len(sent) :]] == [str(29 * n + i + 1) for i in range(29)]
    assert max(seen) <= 10


def test_a_caller_that_goes_on_from_a_compacted_state_can_slice_too(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    graph = chat(saver)
    talk(memory, graph, 6)
    state = loaded(memory, graph)
    for n in range(6, 14):
        sent = [*state, user(n)]
        state = memory.call(graph, "invoke", {"messages": sent}, CONFIG)["messages"]
        assert state == [*sent, answer(sent)]
    assert memory.call(saver, "history", CONFIG) == transcript(14)


def test_a_thread_that_is_too_long_for_a_known_window_fits_from_its_first_prompt(store):
    long = [m.model_copy(update={"content": filler(100)}) for m in transcript(50)]
    store.call(chat(store.connect()), "update_state", CONFIG, {"messages": long}, as_node="model")
    model, saver = Model(), CompactingSaver(store.connect(), trigger=("messages", 500), context_window=4000)
    talk(store, chat(saver, model), [50])
    store.call(chat(saver, model), "invoke", {"messages": [*long, user(50)]}, {"configurable": {"thread_id": "new"}})
    assert max(map(tokens, model.requests)) < 3600


@pytest.mark.parametrize(
    "how", ["appended", "after removing all", "with the summary edited", "with the summary removed"]
)
def test_a_node_that_hands_its_list_back(memory, how):
    def say(state):
        view, reply = state["messages"], AIMessage(f"{len(seen)}", id=f"a{len(seen)}")
        seen.append(view)
        if how == "with the summary removed":
            return {"messages": [*(RemoveMessage(m.id) for m in view if is_ours(m)), reply]}
        if how == "with the summary edited":
            view = [m.model_copy(update={"content": "edited"}) if PREFIX in m.text else m for m in view]
        return {
            "messages": [*([RemoveMessage(REMOVE_ALL_MESSAGES)] if how == "after removing all" else []), *view, reply]
        }

    saver, seen = CompactingSaver(memory.connect(), **SMALL), []
    builder = StateGraph(MessagesState).add_node(say).add_edge(START, "say")
    graph = builder.add_conditional_edges("say", lambda s: "say" if len(seen) < 30 else []).compile(saver)
    out = memory.call(graph, "invoke", {"messages": [user(0)]}, LONG)["messages"]
    assert max(map(len, seen)) <= 10
    assert not any(map(is_ours, out))
    assert memory.call(saver, "history", CONFIG) == out
    assert (ids(out) == ["h0", *(f"a{n}" for n in range(30))]) == (how != "with the summary removed")
    assert any(m.text == "edited" for view in seen for m in view) == (how == "with the summary edited")


def test_a_supervisor_that_hands_its_full_history_on(memory):
    def worker(name, following):
        def work(state):
            seen.append(state["messages"])
            step = f"{name}{len(seen)}"
            new = [call(step), result(step)]
            if len(seen) % 7:
                return Command(update={"messages": new}, goto="work")
            update = {"messages": [*state["messages"], *new]}
            return Command(graph=Command.PARENT, update=update, goto=following if len(seen) < 28 else [])

        return StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile()

    seen, read = [], []
    saver = CompactingSaver(
        memory.connect(), summarizer=lambda m: read.extend(filter(None, ids(m))) or "notes", **SMALL
    )
    builder = StateGraph(MessagesState).add_node("a", worker("a", "b")).add_node("b", worker("b", "a"))
    out = memory.call(builder.add_edge(START, "a").compile(saver), "invoke", {"messages": [user(0)]}, LONG)["messages"]
    assert len(out) == 57
    assert memory.call(saver, "history", CONFIG) == out
    assert all(len(view) <= 10 and sum(PREFIX in m.text for m in view) <= 1 for view in seen)
    assert len(read) == len(set(read))


@pytest.mark.parametrize("window", [None, 1200])
def test_what_a_middleware_redacts_reaches_neither_the_summarizer_nor_the_archive(open_store, window):
    @tool
    def lookup(key: str) -> str:
        """Look a key up."""
        return f"{filler(900)} ingrid@example.com {filler(900)}"

    store, writer, model = open_store("sqlite-sync"), summarizer(), tool_user(4)
    saver = CompactingSaver(store.connect(), writer, trigger=("tokens", 800), context_window=window)
    graph = agent(saver, model, [lookup], middleware=[PIIMiddleware("email", apply_to_tool_results=True)])
    for n in range(3):
        graph.invoke(
            {"messages": [*transcript(range(100 * n + 10, 100 * n + 90)), user(n, "I am ingrid@example.com")]}, LONG
        )
    parts = [saved for saved in saver.inner.list(CONFIG) if saved.config["configurable"]["checkpoint_ns"]]
    assert "REDACTED" in writer.read
    assert "ingrid@" not in writer.read + model.read + str(parts) + str(saver.history(CONFIG))


def loop(saver, model, cured, asks):
    builder = StateGraph(MessagesState).add_node("model", lambda s: {"messages": [model.invoke(s["messages"])]})
    builder.add_node("ask", lambda s: {"messages": [user(interrupt("?"))]} if asks else None)
    builder.add_node("compact", saver.node() if cured else lambda s: None)
    return (
        builder.add_edge(START, "compact")
        .add_edge("compact", "model")
        .add_edge("model", "ask")
        .add_edge("ask", "compact")
    )


@pytest.mark.parametrize("cured", [False, True])
@pytest.mark.parametrize("stops", ["at a breakpoint", "inside a subgraph"])
def test_a_loop_that_never_rests(store, durability, stops, cured, warned):
    saver, model = CompactingSaver(store.connect(), **SMALL), Model()
    if stops == "at a breakpoint":
        graph = loop(saver, model, cured, asks=False).compile(saver, interrupt_before=["ask"])
    else:
        sub = loop(saver, model, cured, asks=True).compile()
        graph = StateGraph(MessagesState).add_node("sub", sub).add_edge(START, "sub").compile(saver)
    talk(store, graph, 1, durability=durability)
    for n in range(1, 14):
        step = Command(update={"messages": [user(n)]}) if stops == "at a breakpoint" else Command(resume=n)
        store.call(graph, "invoke", step, CONFIG, durability=durability)
    where = store.call(graph, "get_state", CONFIG).tasks[0].state or CONFIG
    assert store.call(saver, "history", where) == transcript(14)
    assert max(map(len, model.requests)) <= (7 if cured else 10)
    assert warned() == []


def without_metadata(messages):
    return convert_to_openai_messages(messages, include_id=True)


@pytest.mark.parametrize("cured", [False, True])
@pytest.mark.parametrize("source", ["its own transcript", "the last output"])
def test_a_caller_that_resends_everything_on_every_turn(store, durability, source, cured, warned):
    writer, model, sent = summarizer(), Model(), []
    saver = CompactingSaver(store.connect(), writer, **SMALL)
    graph = chat(saver, model, before=saver.node() if cured else None)
    for n in range(16):
        out = store.call(
            graph, "invoke", {"messages": without_metadata([*sent, user(n)])}, CONFIG, durability=durability
        )
        sent = out["messages"] if source == "the last output" else transcript(n + 1)
        assert gist(store.call(saver, "history", CONFIG)) == gist(transcript(n + 1))
    assert max(writer.read.count(f'"user">question <{n}>') for n in range(16)) <= 1
    assert max(map(len, model.requests)) <= (7 if cured else 10)
    assert warned() == []


@pytest.mark.parametrize("state", BY_ID)
def test_a_caller_that_resends_everything_once_after_a_compaction(store, durability, state):
    writer = summarizer()
    saver = CompactingSaver(store.connect(), writer, **SMALL)
    graph = chat(saver, state=state)
    talk(store, graph, 10, durability=durability)
    graph = chat(CompactingSaver(store.connect(), writer, **SMALL), state=state)
    store.call(graph, "invoke", {"messages": [*transcript(10), user(10)]}, CONFIG, durability=durability)
    assert_short_and_valid(loaded(store, graph))
    talk(store, graph, range(11, 16), durability=durability)
    assert store.call(saver, "history", CONFIG) == transcript(16)
    assert [writer.read.count(f'"user">question <{n}>') for n in range(12)] == [1] * 12


def test_an_archived_message_that_comes_back_changed_is_an_edit(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    graph, edited = chat(saver), transcript(15)
    talk(memory, graph, 10)
    assert memory.call(saver, "search", CONFIG, "zebra") == []
    edited[4] = user(2, "zebra")
    memory.call(graph, "invoke", {"messages": edited[:21]}, CONFIG)
    talk(memory, graph, range(11, 15))
    assert memory.call(saver, "history", CONFIG) == edited
    assert memory.call(saver, "search", CONFIG, "zebra", limit=1) == [edited[4]]


def test_a_system_message_that_is_sent_on_every_turn_is_no_resend(memory, warned):
    saver, system = CompactingSaver(memory.connect(), **SMALL), SystemMessage("Be brief.", id="s")
    for n in range(10):
        memory.call(chat(saver), "invoke", {"messages": [system, user(n)]}, CONFIG)
        assert_short_and_valid(loaded(memory, chat(saver)))
    assert memory.call(saver, "history", CONFIG) == [system, *transcript(10)]
    assert warned() == []


class NoReducer(TypedDict):
    messages: list


@pytest.mark.parametrize("cured", [False, True])
def test_a_caller_that_replaces_the_list_on_every_turn(memory, cured, warned):
    writer, sizes = summarizer(), []
    saver = CompactingSaver(memory.connect(), writer, **SMALL)

    def reply(state):
        sizes.append(len(state["messages"]))
        return {"messages": [*state["messages"], {"role": "assistant", "content": "ok"}]}

    builder = StateGraph(NoReducer).add_node("compact", saver.node() if cured else lambda s: None).add_node(reply)
    graph, sent = builder.add_edge(START, "compact").add_edge("compact", "reply").compile(saver), []
    for n in range(12):
        sent.append({"role": "user", "content": f"question <{n}>"})
        memory.call(graph, "invoke", {"messages": list(sent)}, CONFIG)
        sent.append({"role": "assistant", "content": "ok"})
    assert memory.call(saver, "history", CONFIG) == sent
    assert max(writer.read.count(f"question <{n}>") for n in range(12)) == 1
    assert max(sizes) <= (7 if cured else 10)
    assert warned() == []


@pytest.mark.parametrize("state", [AppendState, *BY_ID, TranscriptState])
def test_with_the_node_invoke_returns_the_summary_and_the_stream_announces_it(memory, state):
    inner = memory.connect()
    memory.call(chat(inner, state=state), "update_state", CONFIG, {"messages": transcript(5)}, as_node="model")
    saver = CompactingSaver(inner, summarizer(), **SMALL)
    graph = chat(saver, state=state, before=saver.node())
    events = memory.call(graph, "stream", {"messages": [user(5)]}, CONFIG, stream_mode=["custom", "messages", "values"])
    (announced,) = [data for mode, data in events if mode == "custom"]
    assert (announced["type"], announced["messages_before"], announced["strategy"]) == ("compaction", 11, "Summarize")
    assert [data[0].text for mode, data in events if mode == "messages"] == ["re: question <5>"]
    assert events[-1][1]["messages"][0].text.startswith(PREFIX)
    assert memory.call(saver, "history", CONFIG) == transcript(6)


def test_two_branches_that_each_compact_their_copy_lose_nothing(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    builder = StateGraph(MessagesState)
    for name in "ab":
        sub = (
            StateGraph(MessagesState)
            .add_node("compact", saver.node())
            .add_edge(START, "note")
            .add_edge("note", "compact")
        )
        sub.add_node("note", lambda s, name=name: {"messages": [AIMessage(name, id=f"{name}{n}") for n in range(9)]})
        builder.add_node(name, sub.compile()).add_edge(START, name)
    graph = builder.compile(saver)
    talk(memory, graph, 1)
    assert sorted(ids(memory.call(saver, "history", CONFIG))) == [*(f"{x}{n}" for x in "ab" for n in range(9)), "h0"]
    assert_short_and_valid(loaded(memory, graph))


def test_the_node_needs_a_thread():
    with pytest.raises(ValueError, match="needs a thread"):
        chat(None, before=CompactingSaver(InMemorySaver()).node()).invoke({"messages": [user(0)]})


def test_a_caller_that_stops_resending_is_compacted_again_and_nothing_is_paid_twice(memory, durability):
    writer = summarizer()
    saver = CompactingSaver(memory.connect(), writer, **SMALL)
    graph = chat(saver)
    for n in range(16):
        sent = transcript(n) if 6 <= n < 10 else []
        memory.call(graph, "invoke", {"messages": [*sent, user(n)]}, CONFIG, durability=durability)
    assert_short_and_valid(loaded(memory, graph))
    assert memory.call(saver, "history", CONFIG) == transcript(16)
    assert [writer.read.count(f'"user">question <{n}>') for n in range(12)] == [1] * 12


def test_a_node_can_read_the_history_with_its_own_config():
    saver, seen = CompactingSaver(InMemorySaver(), **SMALL), []
    graph = chat(saver, before=lambda state, config: seen.append(saver.history(config)))
    for n in range(8):
        graph.invoke({"messages": [user(n)]}, CONFIG, durability="sync")
    assert seen[-1] == [*transcript(7), user(7)]


@pytest.mark.parametrize("by", ["update_state", "input", "a node"])
def test_an_archived_message_that_is_written_again_has_its_new_text_everywhere(store, by):
    def rewrite(state):
        return {"messages": [new]} if by == "a node" and state["messages"][-1].id == "h20" else None

    saver, model, new = CompactingSaver(store.connect(), **SMALL), Model(), user(99, "My door code is M9035.")
    old = [*transcript(2), user(99, "My door code is K4471."), AIMessage("Noted.", id="noted")]
    store.call(chat(saver), "update_state", CONFIG, {"messages": old}, as_node="model")
    talk(store, chat(saver), range(2, 20))
    saver = CompactingSaver(store.connect(), **SMALL)
    graph = chat(saver, model, before=rewrite)
    assert store.call(saver, "search", CONFIG, "door code", 1) == [old[4]]
    if by == "update_state":
        store.call(graph, "update_state", CONFIG, {"messages": [new]}, as_node="model")
    store.call(graph, "invoke", {"messages": [new, user(20)] if by == "input" else [user(20)]}, CONFIG)
    assert (model.read.count("M9035"), model.read.count("K4471")) == (1, 0)
    assert_short_and_valid(model.requests[0], 11)
    assert store.call(saver, "search", CONFIG, "door code K4471", 1) == [new]
    pages = [store.call(saver, "history", CONFIG, limit=7)]
    while pages[0]:
        pages.insert(0, store.call(saver, "history", CONFIG, limit=7, before=pages[0][0].id))
    assert [m for page in pages for m in page] == [*old[:4], new, old[5], *transcript(range(2, 21))]


def test_after_an_edit_the_summarizer_reads_on_from_the_last_summary_before_it(memory):
    writer = summarizer()
    graph = chat(CompactingSaver(memory.connect(), writer, **SMALL))
    talk(memory, graph, 20)
    memory.call(graph, "update_state", CONFIG, {"messages": [user(12, "FACTnew")]})
    assert "FACTnew" in loaded(memory, graph)[0].text
    assert [writer.read.count(f'"user">question <{n}>') for n in range(11)] == [1] * 11


@pytest.mark.warns("could not join")
def test_a_resending_caller_that_cannot_be_joined_soon_gets_its_messages_in_order(memory, durability):
    saver, model = Unjoined(memory.connect(), **SMALL), Model()
    for n in range(12):
        memory.call(
            chat(saver, model), "invoke", {"messages": [*transcript(n), user(n)]}, CONFIG, durability=durability
        )
    assert model.requests[-1] == transcript(12)[:-1]
    talk(memory, chat(saver, model), range(12, 15), durability=durability)
    assert_short_and_valid(model.requests[-1], 9)
    assert memory.call(saver, "history", CONFIG) == transcript(15)
