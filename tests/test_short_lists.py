"""The ways in which a short list comes to have a summary."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    SMALL,
    DeltaState,
    Model,
    chat,
    ids,
    is_ours,
    loaded,
    summarizer,
    talk,
    transcript,
    user,
)

ROOMY = {"trigger": ("messages", 20), "keep": ("messages", 4)}
CLEAR = RemoveMessage(REMOVE_ALL_MESSAGES)


def test_a_summary_after_a_system_prompt_is_seen_on_a_short_list(memory):
    saver, model = CompactingSaver(memory.connect(), **ROOMY), Model()
    graph, system, edited = chat(saver, model), SystemMessage("Be brief.", id="s"), user(0, "new")
    memory.call(graph, "invoke", {"messages": [system, user(0)]}, CONFIG)
    talk(memory, graph, range(1, 13))
    memory.call(graph, "invoke", {"messages": [edited, user(13)]}, CONFIG)
    assert model.requests[-1][-2:] == [transcript([12])[1], user(13)]
    assert memory.call(saver, "history", CONFIG) == [system, edited, *transcript(14)[1:]]


@pytest.mark.parametrize("before", [[], [CLEAR]], ids=["added", "in its place"])
def test_a_summary_that_is_written_to_a_list_that_had_none(memory, before):
    saver, model, edited = CompactingSaver(memory.connect(), **ROOMY), Model(), user(0, "new")
    graph = chat(saver, model)
    talk(memory, graph, 10)
    short = loaded(memory, graph)
    memory.call(graph, "invoke", {"messages": [CLEAR, user(99)]}, CONFIG)
    memory.call(graph, "invoke", {"messages": [*before, *short, edited, user(10)]}, CONFIG)
    kept = [] if before else transcript([99])
    assert memory.call(saver, "history", CONFIG) == [*kept, edited, *transcript(11)[1:]]
    assert model.requests[-1][-2:] == [transcript([9])[1], user(10)]


def test_an_input_that_crosses_the_bound_is_not_summarized_before_a_model_has_answered_it(memory):
    model = Model()
    graph = chat(CompactingSaver(memory.connect(), **SMALL), model)
    talk(memory, graph, 1)
    given = [*transcript(range(1, 9)), user(9)]
    memory.call(graph, "invoke", {"messages": given}, CONFIG)
    assert model.requests[-1][-len(given) :] == given


def test_a_lasting_subgraph_whose_copy_is_still_short_takes_its_parents_summary(memory):
    writer, model = summarizer(), Model()
    builder = StateGraph(MessagesState).add_node("sub", chat(True, model)).add_node("usual", chat(False))
    builder.add_conditional_edges(START, lambda s: "sub" if s["messages"][-1].id in ("h0", "h11") else "usual")
    saver = CompactingSaver(memory.connect(), writer, **ROOMY)
    talk(memory, builder.compile(saver), 12)
    assert is_ours(model.requests[-1][0])
    assert len(writer.requests) == 1
    assert memory.call(saver, "history", CONFIG) == transcript(12)


def test_subgraphs_that_start_together_each_shorten_their_copy_and_lose_nothing(memory):
    def speaker(name):
        sub = StateGraph(MessagesState).add_edge(START, "more").add_edge("more", "model")
        sub.add_node("more", lambda _: {"messages": transcript(f"{name}{n}" for n in range(6))})
        return sub.add_node("model", lambda s: sizes.append(len(s["messages"]))).compile()

    builder, sizes = StateGraph(MessagesState), []
    for name in "abcd":
        builder.add_node(name, speaker(name)).add_edge(START, name)
    saver = CompactingSaver(memory.connect(), **SMALL)
    out = memory.call(builder.compile(saver), "invoke", {"messages": [user(0)]}, CONFIG)["messages"]
    assert [size < 8 for size in sizes] == [True] * 4
    assert out == [user(0), *transcript(f"{name}{n}" for name in "abcd" for n in range(6))]
    assert memory.call(saver, "history", CONFIG) == out


@pytest.mark.warns("ZeroDivisionError")
def test_a_failed_count_leaves_a_delta_channel_readable(memory):
    talk(memory, chat(CompactingSaver(memory.connect(), token_counter=lambda _: 1 / 0), state=DeltaState), 3)
    assert ids(memory.call(CompactingSaver(memory.connect()), "history", CONFIG)) == ids(transcript(3))


def test_an_empty_list_beside_another_channel_of_messages_is_warned_about(memory, warned):
    class State(TypedDict):
        messages: list
        chat: Annotated[list, add_messages]

    builder = StateGraph(State).add_node("model", lambda _: None).add_edge(START, "model")
    memory.call(builder.compile(CompactingSaver(memory.connect())), "invoke", {"chat": [user(0)]}, CONFIG)
    assert ["'chat'" in warning for warning in warned()] == [True]
