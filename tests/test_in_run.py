"""The limits of a checkpointer: each is harmless and warned about once, and cured by `middleware()` or `node()`."""

from typing import TypedDict

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage, SystemMessage, convert_to_openai_messages
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.validity import problems
from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    PREFIX,
    SMALL,
    AppendState,
    DeltaState,
    Model,
    TranscriptState,
    agent,
    assert_short_and_valid,
    chat,
    gist,
    ids,
    loaded,
    lookup_tool,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)


def long_run(store, make_agent, calls, durability="async", **settings):
    writer, model = summarizer(), tool_user(calls)
    saver = CompactingSaver(store.connect(), writer, trigger=("tokens", 8000), **settings)
    talk(store, make_agent(saver, model), 1, {**CONFIG, "recursion_limit": 9999}, durability=durability)
    store.call(saver, "flush")
    return saver, writer, model


def with_middleware(saver, model):
    return agent(saver, model, [lookup_tool(250)], middleware=[saver.middleware()])


def deep_agent(saver, model):
    return create_deep_agent(model, [lookup_tool(250)], middleware=[saver.middleware()], checkpointer=saver)


def in_a_subgraph(saver, model):
    sub = agent(None, model, [lookup_tool(250)], middleware=[saver.middleware()])
    return StateGraph(MessagesState).add_node("sub", sub).add_edge(START, "sub").compile(saver)


def check_long_run(store, saver, writer, model, calls):
    assert max(tokens([m for m in request if m.type != "system"]) for request in model.requests) <= 10_000
    assert all(user(0) in request and not problems(request) for request in model.requests)
    history = store.call(saver, "history", CONFIG)
    assert len(history) == 2 * calls + 2
    assert ids(history[:1] + history[1::2]) == ["h0", *(f"call-h0/{n + 1}" for n in range(calls)), "re-h0"]
    assert [writer.read.count(f"<h0/{n + 1}>") for n in range(calls - 40)] == [1] * (calls - 40)


def test_two_hundred_tool_calls_in_one_run(store, warned):
    check_long_run(store, *long_run(store, with_middleware, 200), 200)
    assert warned() == []


@pytest.mark.parametrize("make_agent", [with_middleware, deep_agent, in_a_subgraph])
def test_a_long_run_in_each_kind_of_agent(memory, durability, make_agent, warned):
    check_long_run(memory, *long_run(memory, make_agent, 80, durability), 80)
    assert warned() == []


def test_a_long_run_with_summaries_in_the_background(memory):
    check_long_run(memory, *long_run(memory, with_middleware, 90, background=True), 90)


def test_a_long_run_without_the_middleware_is_unharmed_and_warned_about_once(memory, warned):
    saver, _, model = long_run(memory, lambda saver, model: agent(saver, model, [lookup_tool(250)]), 70)
    assert len(model.requests[-1]) == 141
    assert len(memory.call(saver, "history", CONFIG)) == 142
    assert memory.call(saver, "status", CONFIG).tokens < 8000
    assert ["saver.middleware()" in warning for warning in warned()] == [True]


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
    assert max(map(len, model.requests)) == (7 if cured else 27)
    assert ["saver.node()" in warning for warning in warned()] == ([] if cured else [True])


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
    if cured:
        assert max(map(len, model.requests)) < 8
    else:
        assert gist(model.requests[-1][-31:]) == gist(transcript(16)[:-1])
    assert ["resends" in warning for warning in warned()] == ([] if cured else [True])


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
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
    assert max(writer.read.count(f"question <{n}>") for n in range(12)) == cured
    assert max(sizes) == (7 if cured else 23)
    assert len(warned()) == (not cured)


@pytest.mark.parametrize("state", [MessagesState, AppendState, DeltaState, TranscriptState])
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
