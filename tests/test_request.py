"""The request, and what has been done about it, stay in view."""

import json
import tracemalloc

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from benchmarks.validity import alternates, problems
from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    SMALL,
    Model,
    agent,
    call,
    chat,
    compacted,
    filler,
    result,
    summarizer,
    talk,
    tokens,
    transcript,
    user,
)


@pytest.mark.parametrize("writer", [None, summarizer()], ids=["Digest", "Summarize"])
def test_roles_alternate_wherever_they_did_and_history_shows_nothing_of_ours(memory, writer):
    saver, model = CompactingSaver(memory.connect(), writer, **SMALL), Model()
    talk(memory, chat(saver, model), 20)
    assert all(map(alternates, model.requests))
    assert memory.call(saver, "history", CONFIG) == transcript(20)


def test_all_that_no_model_has_answered_is_the_request(memory):
    saver, model = CompactingSaver(memory.connect(), trigger=("tokens", 1000)), Model()
    request = [user("a", "Compare these two."), user("b", filler(700)), user("c", filler(700))]
    talk(memory, chat(saver, model), 30)
    memory.call(chat(saver, model), "invoke", {"messages": request}, CONFIG)
    assert model.requests[-1][-3:] == request


@pytest.mark.parametrize("words", [3000, 9000])
def test_the_newest_step_stays_in_view_so_that_it_is_not_taken_again(memory, words):
    sent = []

    @tool
    def send(body: str) -> str:
        """Send an email."""
        sent.append(body)
        return "sent"

    model = Model(respond=lambda m: "Done." if m[-1].type == "tool" else call(len(sent), "send", body=filler(words)))
    graph = agent(CompactingSaver(memory.connect(), summarizer(), trigger=("tokens", 3000)), model, [send])
    memory.call(graph, "invoke", {"messages": [user(0, "Send it")]}, CONFIG)
    assert sent == [filler(words)]
    assert [message.type for message in model.requests[-1][-3:]] == ["human", "ai", "tool"]
    assert tokens(model.requests[-1]) <= 3750
    assert problems(model.requests[-1]) == []


def test_a_document_that_the_window_has_room_for_outlasts_a_follow_up(memory):
    model, document = Model(profile={"max_input_tokens": 1_000_000}), user(0, filler(50_000))
    graph = chat(CompactingSaver(memory.connect(), model), model)
    for message in (document, user(1)):
        memory.call(graph, "invoke", {"messages": [message]}, CONFIG)
    assert model.requests[-1][0] == document


def test_a_huge_json_result_takes_no_more_memory_than_prose():
    def peak(text):
        tracemalloc.start()
        short, _ = compacted([user(0), call(0), result(0, text), AIMessage("Read."), *transcript(range(1, 5))], **SMALL)
        assert len(short) < 8
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    rows = json.dumps([{"sku": f"P{n:07}", "n": n} for n in range(150_000)])
    assert peak(rows) < 1.2 * peak(filler(len(rows) // 5))
