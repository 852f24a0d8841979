"""Every kind of graph is covered by swapping its checkpointer."""

import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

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
    answer,
    assert_short_and_valid,
    call,
    chat,
    compacted,
    filler,
    gist,
    ids,
    loaded,
    lookup_tool,
    merge_by_id,
    result,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)


def test_an_agent_with_tools(store, durability):
    saver, model = CompactingSaver(store.connect(), summarizer(), **SMALL), tool_user(1)
    graph, bare = agent(saver, model), agent(InMemorySaver(), tool_user(1))
    for n in range(8):
        talk(store, graph, [n], durability=durability)
        talk(store, bare, [n])
        assert_short_and_valid(loaded(store, graph))
    assert not any(map(problems, model.requests))
    assert gist(store.call(saver, "history", CONFIG)) == gist(loaded(store, bare))


def test_a_call_that_waits_for_approval_stays_and_runs_once(store, durability):
    saver, ran = CompactingSaver(store.connect(), trigger=("messages", 6), keep=("messages", 1)), []
    graph = agent(saver, tool_user(1), [lookup_tool(log=ran)], middleware=[HumanInTheLoopMiddleware({"lookup": True})])
    for n in range(6):
        talk(store, graph, [n], durability=durability)
        waiting = loaded(store, graph)
        assert_short_and_valid(waiting, 6)
        assert ids(waiting[-2:]) == [f"h{n}", f"call-h{n}/1"]
        store.call(graph, "invoke", Command(resume={"decisions": [{"type": "approve"}]}), CONFIG, durability=durability)
    assert ran == [f"h{n}/1" for n in range(6)]
    assert len(store.call(saver, "history", CONFIG)) == 24


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_a_chat_that_loops_on_interrupt(store, durability, state, warned):
    saver = CompactingSaver(store.connect(), **SMALL)
    builder = StateGraph(state).add_node("ask", lambda s: {"messages": [user(interrupt("?"))]})
    builder.add_node("model", lambda s: {"messages": [answer(s["messages"])]})
    graph = builder.add_edge(START, "model").add_edge("model", "ask").add_edge("ask", "model").compile(saver)
    talk(store, graph, 1, durability=durability)
    for n in range(1, 14):
        assert "__interrupt__" in store.call(graph, "invoke", Command(resume=n), CONFIG, durability=durability)
        assert_short_and_valid(loaded(store, graph))
    assert store.call(saver, "history", CONFIG) == transcript(14)
    assert warned() == []


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_update_state_and_copy(store, state):
    saver = CompactingSaver(store.connect(), **SMALL)
    graph = chat(saver, state=state)
    store.call(graph, "update_state", CONFIG, {"messages": transcript(10)}, as_node="model")
    short = loaded(store, graph)
    assert_short_and_valid(short)
    store.call(graph, "update_state", CONFIG, None, as_node="__copy__")
    assert loaded(store, chat(store.connect(), state=state)) == short
    talk(store, graph, [10])
    assert store.call(saver, "history", CONFIG) == transcript(11)


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_each_fork_has_its_own_history(store, durability, state):
    saver = CompactingSaver(store.connect(), **SMALL)
    graph, points = chat(saver, state=state), []
    for n in range(10):
        talk(store, graph, [n], durability=durability)
        points.append(store.call(graph, "get_state", CONFIG).config)
    for n in (1, 3, 6):
        talk(store, graph, [100], points[n], durability=durability)
        talk(store, graph, range(101, 105), durability=durability)
        assert store.call(saver, "history", CONFIG) == transcript([*range(n + 1), *range(100, 105)])
    assert [store.call(saver, "history", point) for point in points] == [transcript(n + 1) for n in range(10)]


@pytest.mark.parametrize("defer", [False, True])
def test_parallel_branches_that_join(store, durability, defer):
    def build(saver):
        builder = StateGraph(MessagesState)
        for name in ("a", "b", "b2", "join"):
            note = lambda s, name=name: {"messages": [AIMessage(f"{name} after {s['messages'][-1].text[:20]}")]}  # noqa: E731
            builder.add_node(name, note, defer=defer and name == "join")
        return (
            builder.add_edge(START, "a")
            .add_edge(START, "b")
            .add_edge("b", "b2")
            .add_edge(["a", "b2"], "join")
            .compile(saver)
        )

    saver = CompactingSaver(store.connect(), **SMALL)
    graph, bare = build(saver), build(InMemorySaver())
    for n in range(6):
        talk(store, graph, [n], durability=durability)
        talk(store, bare, [n])
        assert_short_and_valid(loaded(store, graph))
    assert gist(store.call(saver, "history", CONFIG)) == gist(loaded(store, bare))
    assert len(store.call(saver, "compactions", CONFIG)) == 5


def test_a_pending_send_that_carries_the_list_does_not_bring_it_back(store, durability):
    def work(state):
        interrupt("ok?")
        return {"messages": [*state["messages"], answer(state["messages"])]}

    saver = CompactingSaver(store.connect(), trigger=("messages", 7), keep=("messages", 2))
    builder = StateGraph(MessagesState).add_node("work", work)
    graph = builder.add_conditional_edges(START, lambda s: [Send("work", s)]).compile(saver)
    for n in range(10):
        talk(store, graph, [n], durability=durability)
        out = store.call(graph, "invoke", Command(resume=True), CONFIG, durability=durability)["messages"]
        assert out[-2:] == transcript([n])
        assert_short_and_valid(loaded(store, graph), 7)
    assert store.call(saver, "history", CONFIG) == transcript(10)


@dataclass
class DataclassState:
    messages: Annotated[list, add_messages]
    turns: Annotated[int, operator.add] = 0


class PydanticState(BaseModel):
    messages: Annotated[list, add_messages]
    turns: Annotated[int, operator.add] = 0


@pytest.mark.parametrize("state", [DataclassState, PydanticState])
def test_other_kinds_of_state_keep_their_other_channels(store, durability, state):
    saver = CompactingSaver(store.connect(), **SMALL)
    builder = StateGraph(state).add_node("model", lambda s: {"messages": [answer(s.messages)], "turns": 1})
    graph = builder.add_edge(START, "model").compile(saver)
    talk(store, graph, 10, durability=durability)
    assert store.call(graph, "get_state", CONFIG).values["turns"] == 10
    assert_short_and_valid(loaded(store, graph))
    assert store.call(saver, "history", CONFIG) == transcript(10)


SHAPES = {
    "dicts": lambda role, text: {"role": role, "content": text},
    "dicts with ids": lambda role, text: {"role": role, "content": text, "id": text},
    "typed dicts": lambda role, text: {"type": {"user": "human", "assistant": "ai"}[role], "content": text},
    "shouted roles": lambda role, text: {"role": role.upper(), "content": text},
    "pairs": lambda role, text: [role, text],
    "objects without ids": lambda role, text: {"user": HumanMessage, "assistant": AIMessage}[role](text),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_list_keeps_its_shape(store, shape):
    saver = CompactingSaver(store.connect(), **SMALL)
    builder = StateGraph(AppendState).add_node("model", lambda s: {"messages": [shape("assistant", next(replies))]})
    graph, replies = builder.add_edge(START, "model").compile(saver), (f"a{n}" for n in range(99))
    for n in range(12):
        store.call(graph, "invoke", {"messages": [shape("user", f"q{n}")]}, CONFIG)
    short, sample = loaded(store, graph), shape("user", "")
    assert len(short) < 8
    assert {type(item) for item in short} == {type(sample), type(shape("assistant", ""))}
    assert not isinstance(sample, dict) or all(item.keys() == sample.keys() for item in short)
    everything = [shape(*pair) for n in range(12) for pair in (("user", f"q{n}"), ("assistant", f"a{n}"))]
    assert store.call(saver, "history", CONFIG) == everything


def test_a_reducer_that_repeats_ids_loses_nothing(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    talk(memory, chat(saver, Model(respond=lambda _: AIMessage("same", id="same")), AppendState), 12)
    assert ids(memory.call(saver, "history", CONFIG)) == [i for n in range(12) for i in (f"h{n}", "same")]


def test_a_pasted_summary_is_only_text():
    short, saver = compacted([("user", "q"), ("assistant", "a")] * 5, state=AppendState, **SMALL)
    graph = StateGraph(AppendState).add_node("n", lambda s: None).add_edge(START, "n").compile(saver)
    other = {"configurable": {"thread_id": "other"}}
    for config, length in ((CONFIG, 11), (other, 1)):
        graph.invoke({"messages": [short[0]]}, config)
        assert len(saver.history(config)) == length
        assert saver.history(config)[-1] == short[0]


def test_a_list_that_is_copied_to_another_thread_is_only_messages_there(memory):
    messages = [*transcript(4), user(4), call(4), result(4, filler(3000))]
    short, saver = compacted(messages, trigger=[("messages", 8), ("tokens", 2000)], keep=("messages", 3))
    assert [PREFIX in short[0].text, "Cut to save space" in short[-1].text] == [True, True]
    other = {"configurable": {"thread_id": "other"}}
    memory.call(chat(saver), "update_state", other, {"messages": short}, as_node="model")
    talk(memory, chat(saver), range(5, 12), other)
    assert_short_and_valid(loaded(memory, chat(saver), other))
    assert memory.call(saver, "history", other) == [*short, *transcript(range(5, 12))]


@pytest.mark.parametrize("nested", [False, True])
def test_an_entrypoint(store, durability, nested):
    saver = CompactingSaver(store.connect(), **SMALL)

    @entrypoint(checkpointer=saver)
    def flow(message, *, previous):
        messages = [*((previous["messages"] if nested else previous) if previous else []), message, answer([message])]
        turns = previous["turns"] + 1 if nested and previous else 1
        return entrypoint.final(
            value=(len(messages), turns), save={"messages": messages, "turns": turns} if nested else messages
        )

    results = [store.call(flow, "invoke", user(n), CONFIG, durability=durability) for n in range(12)]
    assert max(length for length, _ in results) < 10
    assert results[-1][1] == (12 if nested else 1)
    assert store.call(saver, "history", CONFIG) == transcript(12)


def test_a_graph_whose_state_is_the_list(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    graph = StateGraph(Annotated[list, add_messages]).add_node("model", lambda s: [answer(s)]).add_edge(START, "model")
    assert max(len(memory.call(graph.compile(saver), "invoke", [user(n)], CONFIG)) for n in range(12)) < 10
    assert memory.call(saver, "history", CONFIG) == transcript(12)


@pytest.mark.parametrize("trigger", [("messages", 8), ("tokens", 150)])
def test_a_delta_channel(store, durability, trigger, warned):
    saver = CompactingSaver(store.connect(), trigger=trigger)
    graph = chat(saver, state=DeltaState)
    for n in range(24):
        talk(store, graph, [n], durability=durability)
        short = loaded(store, graph)
        assert (len(short) if trigger[0] == "messages" else tokens(short)) < trigger[1]
    assert store.call(CompactingSaver(store.connect()), "history", CONFIG) == transcript(24)
    assert warned() == []
    store.call(CompactingSaver(store.connect()), "restore", CONFIG)
    assert loaded(store, chat(store.connect(), state=DeltaState)) == transcript(24)


def redacting(state, writes):
    return [m.model_copy(update={"content": m.text.replace("hunter2", "***")}) for m in merge_by_id(state, writes)]


class RedactingState(TypedDict):
    messages: Annotated[list, DeltaChannel(redacting, snapshot_frequency=1000)]


def test_what_a_delta_reducer_removed_stays_removed_however_late_it_first_acts(store, durability):
    writer, model = summarizer(), Model()
    saver = CompactingSaver(store.connect(), writer, **SMALL)
    graph = chat(saver, model, RedactingState)
    for n in range(20):
        store.call(
            graph, "invoke", {"messages": [user(n, "hunter2" if n > 9 else "hi")]}, CONFIG, durability=durability
        )
        assert_short_and_valid(loaded(store, graph))
    assert "***" in writer.read
    assert "hunter2" not in writer.read + model.read + str(store.call(saver, "history", CONFIG))


def test_a_delta_thread_is_not_compacted_on_a_guess(memory, warned):
    inner = memory.connect()
    talk(memory, chat(inner, state=RedactingState), 10)
    saver = CompactingSaver(inner, **SMALL)
    assert memory.call(saver, "compact", CONFIG) is None
    assert "reducer is unknown" in warned()[0]
    loaded(memory, chat(saver, state=RedactingState))
    assert memory.call(saver, "compact", CONFIG).messages_after == 6


def test_a_deep_agent(store, durability):
    saver, model = CompactingSaver(store.connect(), **SMALL), tool_user(1)
    graph = create_deep_agent(model, [lookup_tool()], checkpointer=saver)
    for n in range(6):
        talk(store, graph, [n], durability=durability)
        assert_short_and_valid(loaded(store, graph))
    assert not any(map(problems, model.requests))
    assert len(store.call(saver, "history", CONFIG)) == 24


def test_a_deep_agents_own_summary_does_not_hide_the_list(store):
    inner, model = store.connect(), Model()
    graph = create_deep_agent(model, checkpointer=inner)
    talk(store, graph, 10)
    event = {"cutoff_index": 16, "summary_message": HumanMessage("theirs"), "file_path": None}
    store.call(graph, "update_state", CONFIG, {"_summarization_event": event}, as_node="model")
    talk(store, create_deep_agent(model, checkpointer=CompactingSaver(inner, **SMALL)), range(10, 13))
    assert [request[-1].id for request in model.requests[-3:]] == ["h10", "h11", "h12"]
    assert next(m for m in model.requests[-1] if m.type != "system").content.startswith(PREFIX)


@pytest.mark.parametrize("full_state", [False, True])
@pytest.mark.parametrize("has_id", [False, True])
def test_nor_does_it_after_a_compaction_between_runs(memory, full_state, has_id):
    inner, model = memory.connect(), Model()
    talk(memory, create_deep_agent(model, checkpointer=inner), 10)
    event = {"cutoff_index": 16, "summary_message": HumanMessage("theirs"), "file_path": None}
    update = {"_summarization_event": event | ({"cutoff_message_id": "h8"} if has_id else {})}
    memory.call(create_deep_agent(model, checkpointer=inner), "update_state", CONFIG, update, as_node="model")
    saver = CompactingSaver(inner, trigger=("messages", 22), keep=("messages", 2), full_state=full_state)
    talk(memory, create_deep_agent(model, checkpointer=saver), range(10, 30))
    assert [request[-1].id for request in model.requests[10:]] == [f"h{n}" for n in range(10, 30)]


def test_a_transcript_channel(memory, durability):
    saver = CompactingSaver(memory.connect(), **SMALL)
    graph = chat(saver, state=TranscriptState)
    for n in range(12):
        talk(memory, graph, [n], durability=durability)
        assert_short_and_valid(loaded(memory, graph))
    assert memory.call(saver, "history", CONFIG) == transcript(12)


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
@pytest.mark.parametrize("name", ["postgres-sync", "postgres-async"])
def test_prune_loses_nothing(open_store, name, state, durability):
    store = open_store(name)
    saver = CompactingSaver(store.connect(), **SMALL)
    graph = chat(saver, state=state)
    for n in range(10):
        talk(store, graph, [n], durability=durability)
        before = loaded(store, graph)
        store.call(saver, "prune", ["t"])
        assert loaded(store, graph) == before
    assert store.call(saver, "history", CONFIG) == transcript(10)
    assert len(store.call(saver, "compactions", CONFIG)) == 7
    assert len(store.call(saver, "list", CONFIG)) < 8


class NaivePruner(InMemorySaver):
    def prune(self, thread_ids, *, strategy="keep_latest"):
        for checkpoints in [space for thread_id in thread_ids for space in self.storage[thread_id].values()]:
            for old in sorted(checkpoints)[:-1]:
                del checkpoints[old]


@pytest.mark.parametrize("state", [MessagesState, DeltaState, TranscriptState])
@pytest.mark.warns("prune skips threads")
def test_a_prune_that_knows_nothing_of_channels_loses_nothing_either(state):
    saver = CompactingSaver(NaivePruner(), **SMALL)
    for n in range(9):
        chat(saver, state=state).invoke({"messages": [user(n)]}, CONFIG)
        saver.prune(["t"])
    assert saver.history(CONFIG) == transcript(9)


def test_a_store_that_already_holds_a_long_thread(store, warned):
    store.call(chat(store.connect()), "update_state", CONFIG, {"messages": transcript(500)}, as_node="model")
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), [500])
    assert_short_and_valid(loaded(store, chat(saver)))
    assert store.call(saver, "history", CONFIG) == transcript(501)
    assert warned() == []


def test_a_breakpoint_after_a_compaction_fires_once(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    builder = StateGraph(MessagesState).add_node("model", lambda s: {"messages": [answer(s["messages"])]})
    graph = builder.add_edge(START, "model").add_edge("model", END).compile(saver, interrupt_before=["model"])
    for n in range(8):
        talk(store, graph, [n])
        store.call(saver, "compact", CONFIG)
        store.call(graph, "invoke", None, CONFIG)
        assert store.call(graph, "get_state", CONFIG).next == ()
    assert store.call(saver, "history", CONFIG) == transcript(8)
