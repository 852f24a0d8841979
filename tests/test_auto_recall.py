"""`auto_recall=True`: each request comes with the archived passages that match it."""

from itertools import pairwise

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langgraph.types import Command

from benchmarks.validity import alternates, problems
from compacting_saver import CompactingSaver, Trim

from .support import CONFIG, Model, agent, chat, filler, loaded, tokens, tool_user, user

SETTINGS = {"trigger": ("tokens", 2000), "strategy": Trim(), "auto_recall": True}
FACT = "The spare key is under the blue flowerpot."
QUESTION = user("q", "Where is the spare key?")


def past(store, saver):
    graph = chat(saver, Model(respond=lambda _: "Yes."))
    for n in range(30):
        store.call(graph, "invoke", {"messages": [user(n, FACT if n == 2 else f"Topic {n}: {filler(150)}")]}, CONFIG)


@pytest.mark.parametrize("full_state", [False, True])
def test_passages_come_just_before_the_request_and_only_the_nodes_see_them(store, full_state):
    past(store, CompactingSaver(store.connect(), **SETTINGS, full_state=full_state))
    saver, model = CompactingSaver(store.connect(), **SETTINGS, full_state=full_state), Model()
    returned = store.call(chat(saver, model), "invoke", {"messages": [QUESTION]}, CONFIG)["messages"]
    (prompt,) = model.requests
    assert prompt[-1] == QUESTION
    assert f'user: "{FACT}"' in prompt[-3].text
    assert tokens(prompt[-3:-1]) <= 500
    assert (problems(prompt), alternates(prompt)) == ([], True)
    for messages in (returned, loaded(store, chat(saver)), store.call(saver, "history", CONFIG)):
        assert prompt[-3].text not in [message.text for message in messages]


def test_they_stay_the_same_throughout_a_turn_across_resumes_and_restarts(store):
    past(store, CompactingSaver(store.connect(), **SETTINGS))
    model, approval = tool_user(3), HumanInTheLoopMiddleware({"lookup": True})
    for given in [{"messages": [QUESTION]}, *[Command(resume={"decisions": [{"type": "approve"}]})] * 3]:
        graph = agent(CompactingSaver(store.connect(), **SETTINGS), model, middleware=[approval])
        store.call(graph, "invoke", given, CONFIG)
    assert len(model.requests) == 4
    assert FACT in str(model.requests[0])
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(model.requests))


def test_what_comes_before_them_is_the_same_from_turn_to_turn(memory):
    saver, model = CompactingSaver(memory.connect(), **SETTINGS), Model()
    past(memory, saver)
    memory.call(saver, "compact", CONFIG)
    for question in (QUESTION, user("r", "What was topic 7?")):
        memory.call(chat(saver, model), "invoke", {"messages": [question]}, CONFIG)
    first, second = model.requests
    assert second[: len(first) - 3] == first[:-3]
    assert "Topic 7" in second[-3].text


def test_a_long_document_is_recalled_by_the_passage(memory):
    clauses = [f"Clause {n}. {filler(60)}." for n in range(200)]
    clauses[131] = "Clause 131. The tenant may keep one parrot."
    saver, model = CompactingSaver(memory.connect(), **SETTINGS), Model(respond=lambda _: "Yes.")
    for message in (user(0, "\n\n".join(clauses)), user(1, "Thanks."), user(2, "May I have a parrot?")):
        memory.call(chat(saver, model), "invoke", {"messages": [message]}, CONFIG)
    assert "may keep one parrot" in model.requests[-1][-3].text
    assert tokens(model.requests[-1]) < 2500


def test_a_node_that_hands_its_list_back_stores_no_passage(memory):
    saver = CompactingSaver(memory.connect(), **SETTINGS)
    past(memory, saver)
    before, reply = memory.call(saver, "history", CONFIG), AIMessage("There.", id="there")
    graph = chat(saver, Model(respond=lambda _: reply), before=lambda state: state)
    memory.call(graph, "invoke", {"messages": [QUESTION]}, CONFIG)
    assert memory.call(saver, "history", CONFIG) == [*before, QUESTION, reply]
