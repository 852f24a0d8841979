"""Subgraphs hold copies of their parent's list, or lists of their own."""

import threading

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    PREFIX,
    SMALL,
    DeltaState,
    Model,
    agent,
    answer,
    assert_short_and_valid,
    chat,
    gist,
    loaded,
    summarizer,
    talk,
    tool_user,
    transcript,
    user,
)


def parent_of(node, saver, state=MessagesState):
    return StateGraph(state).add_node("sub", node).add_edge(START, "sub").compile(saver)


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
@pytest.mark.parametrize("lasting", [None, True])
@pytest.mark.parametrize("suspends", [False, True])
def test_a_subgraph_that_shares_the_list_follows_its_compactions(store, durability, lasting, suspends, state, warned):
    writer, model = summarizer(), Model()
    saver = CompactingSaver(store.connect(), writer, trigger=("messages", 7), keep=("messages", 3))
    sub = chat(lasting, model, state, before=(lambda s: interrupt("ok?") and None) if suspends else None)
    graph = parent_of(sub, saver, state)
    for n in range(10):
        talk(store, graph, [n], durability=durability)
        if suspends:
            assert_short_and_valid(loaded(store, graph), 7)
            store.call(graph, "invoke", Command(resume=True), CONFIG, durability=durability)
        assert_short_and_valid(loaded(store, graph), 7)
        assert_short_and_valid(model.requests[-1])
        assert model.requests[-1][-1] == user(n)
    assert store.call(saver, "history", CONFIG) == transcript(10)
    assert [writer.read.count(f'"user">question <{n}>') for n in range(7)] == [1] * 7
    assert warned() == []


def test_a_lasting_subgraph_that_is_called_now_and_then_catches_up(store):
    saver, model = CompactingSaver(store.connect(), **SMALL), Model()
    builder = StateGraph(MessagesState).add_node("rare", chat(True, model)).add_node("usual", chat(None))
    builder.add_conditional_edges(START, lambda s: "usual" if int(s["messages"][-1].id[1:]) % 9 else "rare")
    talk(store, builder.compile(saver), 20)
    assert [request[-1].id for request in model.requests] == ["h0", "h9", "h18"]
    assert max(map(len, model.requests)) <= 8
    assert store.call(saver, "history", CONFIG) == transcript(20)


@pytest.mark.parametrize("own_ids", [True, False])
def test_a_lasting_subgraph_with_a_list_of_its_own_is_compacted_by_itself(store, durability, own_ids):
    saver, model = CompactingSaver(store.connect(), trigger=("messages", 10), keep=("messages", 4)), tool_user(1)
    sub = agent(True, model)

    def delegate(state, config):
        last = state["messages"][-1]
        sub.invoke({"messages": [HumanMessage(f"task {last.id}", id=f"task-{last.id}") if own_ids else last]}, config)
        return {"messages": [answer([last])]}

    talk(store, parent_of(delegate, saver), 12, durability=durability)
    assert max(map(len, model.requests)) < 13
    assert not any("re: question" in message.text for request in model.requests for message in request)
    assert len(store.call(saver, "history", {"configurable": {"thread_id": "t", "checkpoint_ns": "sub"}})) == 48
    assert store.call(saver, "history", CONFIG) == transcript(12)


def test_an_agent_as_a_node(store, durability):
    saver = CompactingSaver(store.connect(), **SMALL)
    graph, bare = parent_of(agent(None, tool_user(1)), saver), parent_of(agent(None, tool_user(1)), InMemorySaver())
    for n in range(6):
        talk(store, graph, [n], durability=durability)
        talk(store, bare, [n])
        assert_short_and_valid(loaded(store, graph))
    assert gist(store.call(saver, "history", CONFIG)) == gist(loaded(store, bare))


def test_a_subagent_in_a_tool_sees_only_its_task(store, durability):
    inner_model = Model()
    subagent = chat(None, inner_model, before=lambda s: interrupt("ok?") and None)

    @tool
    def lookup(key: str) -> str:
        """Ask the subagent."""
        return subagent.invoke({"messages": [HumanMessage("task")]})["messages"][-1].text

    saver = CompactingSaver(store.connect(), trigger=("messages", 6), keep=("messages", 2))
    graph = agent(saver, tool_user(1), [lookup])
    for n in range(5):
        talk(store, graph, [n], durability=durability)
        assert_short_and_valid(loaded(store, graph), 6)
        store.call(graph, "invoke", Command(resume=True), CONFIG, durability=durability)
    assert [gist(request) for request in inner_model.requests] == [gist([HumanMessage("task")])] * 5
    assert [m.type for m in store.call(saver, "history", CONFIG)] == ["human", "ai", "tool", "ai"] * 5


def test_a_subgraph_that_starts_after_its_sibling_has_stopped(memory):
    saver, has_stopped = CompactingSaver(memory.connect(), trigger=("messages", 9)), threading.Event()
    memory.call(chat(saver), "update_state", CONFIG, {"messages": transcript(4)}, as_node="model")
    model = Model()
    sub = chat(None, model, before=lambda s: interrupt("late") and None)
    builder = StateGraph(MessagesState).add_node("early", lambda s: has_stopped.set() or (interrupt("early") and None))
    builder.add_node("late", lambda s, config: has_stopped.wait(5) and sub.invoke(s, config))
    graph = builder.add_edge(START, "early").add_edge(START, "late").compile(saver)
    waiting = memory.call(graph, "invoke", {"messages": [user(4)]}, CONFIG)["__interrupt__"]
    assert loaded(memory, graph)[0].text.startswith(PREFIX)
    out = memory.call(graph, "invoke", Command(resume={each.id: True for each in waiting}), CONFIG)
    assert out["messages"][-2:] == transcript([4])
    assert_short_and_valid(model.requests[0], 12)
    assert memory.call(saver, "history", CONFIG) == transcript(5)


def test_time_travel_into_a_lasting_subgraph(store):
    saver, model = CompactingSaver(store.connect(), **SMALL), Model()
    graph = parent_of(chat(True, model), saver)
    talk(store, graph, 8)
    before_sub = [s for s in store.call(graph, "get_state_history", CONFIG) if s.next == ("sub",)][::-1]
    store.call(graph, "invoke", None, before_sub[6].config)
    assert model.requests[-1] == model.requests[6]
    assert store.call(saver, "history", CONFIG) == transcript(7)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("trigger", [("messages", 8), ("messages", 13)])
def test_an_agent_that_pauses_gives_back_what_it_was_given_and_all_that_it_added(store, trigger, restarts):
    def build(saver):
        sub = agent(None, tool_user(3), middleware=[HumanInTheLoopMiddleware({"lookup": True})])
        return parent_of(lambda s: {"messages": sub.invoke(s)["messages"][len(s["messages"]) :]}, saver)

    inner, bare = store.connect(), build(InMemorySaver())
    saver = CompactingSaver(inner, trigger=trigger)
    for n in range(6):
        for given in [{"messages": [user(n)]}, *[Command(resume={"decisions": [{"type": "approve"}]})] * 3]:
            saver = CompactingSaver(inner, trigger=trigger) if restarts else saver
            store.call(build(saver), "invoke", given, CONFIG)
            bare.invoke(given, CONFIG)
    assert gist(store.call(saver, "history", CONFIG)) == gist(bare.get_state(CONFIG).values["messages"])
