"""`auto_recall=True`: each request comes with the archived passages that match it."""

from itertools import pairwise

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command

from benchmarks.validity import alternates, problems
from compacting_saver import CompactingSaver, Trim
from compacting_saver.recall.index import Index

from .support import CONFIG, Model, agent, call, chat, compacted, filler, loaded, result, tokens, tool_user, user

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


def recalled(said, question):
    """What `question` comes with, once `said` is archived."""
    later = [m for n in range(100, 130) for m in (user(n, filler(150)), AIMessage("Noted."))]
    model = Model()
    chat(compacted([*said, *later], **SETTINGS)[1], model).invoke({"messages": [user("q", question)]}, CONFIG)
    return "".join(message.text for message in model.requests[0] if message.text.startswith("[Quoted"))


@pytest.mark.parametrize("said", ["ok thanks", "yes", "Sounds good!", "好的，谢谢", "👍"])
def test_small_talk_recalls_nothing(said):
    earlier = [user(0, f"{said} {FACT}"), AIMessage("Yes.")]
    assert recalled(earlier, said) == ""
    assert FACT in recalled(earlier, f"{said} And the key?")


@pytest.mark.parametrize(
    ("between", "correction"),
    [(0, "It has moved to the shed."), (1, "Make that the shed."), (9, "Sorry, the red flowerpot.")],
)
def test_a_passage_comes_with_the_correction_that_followed(between, correction):
    def turns(texts):
        return [message for text in texts for message in (HumanMessage(text), AIMessage("Noted."))]

    rivals = [f"Car {n} has a key, and a fifth wheel that is kept in the boot of it." for n in range(40)]
    found = recalled(turns([FACT, *["Go on."] * between, correction, *rivals]), QUESTION.text)
    assert correction in found.partition(FACT)[2]


def test_a_tool_of_the_users_own_may_be_named_recall():
    said = [user(0), call(0, "recall", query="notes"), result(0, FACT).model_copy(update={"name": "recall"})]
    assert FACT in recalled(said, QUESTION.text)


def test_a_result_that_was_cut_is_indexed_once(monkeypatch):
    lengths, add = [], Index.add
    monkeypatch.setattr(Index, "add", lambda index, text: lengths.append(len(text)) or add(index, text))
    text, model = f"{filler(9000)} {FACT} {filler(9000)}", Model()
    _, saver = compacted([user(0), call(0), result(0, text), AIMessage("Read.")], **SETTINGS)
    for n in range(1, 4):
        chat(saver, model).invoke({"messages": [user(n, QUESTION.text)]}, CONFIG)
    assert all(FACT in request[-3].text for request in model.requests)
    assert lengths.count(len(text)) == 1


def test_a_long_message_before_the_question_does_not_drown_it_out(memory):
    saver, model = CompactingSaver(memory.connect(), **SETTINGS), Model()
    graph = chat(saver, Model(respond=lambda _: "Yes."))
    topics = [" ".join(f"topic{n}part{i}" for i in range(12)) for n in range(30)]
    for n, text in enumerate([FACT, *topics]):
        memory.call(graph, "invoke", {"messages": [user(n, text)]}, CONFIG)
    memory.call(chat(saver, model), "invoke", {"messages": [user("p", " ".join(topics[:8])), QUESTION]}, CONFIG)
    passages = model.requests[0][-4].text
    assert FACT in passages
    assert "topic3part0" in passages or "topic7part0" in passages
