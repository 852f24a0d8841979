"""What the saver learns by watching a graph's model calls: who calls a model, its window, and whose error it is."""

import operator
import threading
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy

from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    Model,
    Refused,
    agent,
    chat,
    filler,
    ids,
    loaded,
    lookup_tool,
    refusing,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)

TOO_LONG = Refused(400, "This model's maximum context length is 6000 tokens.")
LONG = {**CONFIG, "recursion_limit": 999}


def windowed(model, window):
    return model.model_copy(update={"profile": {"max_input_tokens": window}})


def tool_loop(saver, name, think, words, between=None, **options):
    builder = StateGraph(MessagesState).add_node(name, lambda s: {"messages": [think(s["messages"])]})
    builder.add_node("tools", ToolNode([lookup_tool(words)])).add_conditional_edges(name, tools_condition)
    builder.add_node("redaction_agent", between or (lambda s: None)).add_edge("tools", "redaction_agent")
    return builder.add_edge(START, name).add_edge("redaction_agent", name).compile(saver, **options)


def say(store, graph, turns, words=300, config=CONFIG):
    """The numbers of the turns that failed."""
    failed = []
    for n in range(turns) if isinstance(turns, int) else turns:
        try:
            store.call(graph, "invoke", {"messages": [user(n, f"<{n}> {filler(words)}")]}, config)
        except Refused:
            failed.append(n)
    return failed


@pytest.mark.parametrize("name", ["chat", "llm_call", "call_model"])
@pytest.mark.parametrize("through", ["langchain", "an sdk"])
def test_a_huge_result_is_cut_for_a_models_node_of_any_name_and_fills_the_room(memory, name, through):
    model, seen = tool_user(1), []
    think = model.invoke if through == "langchain" else model.respond
    saver = CompactingSaver(memory.connect(), trigger=("tokens", 4000))
    talk(memory, tool_loop(saver, name, lambda messages: seen.append(messages) or think(messages), 50_000), 1)
    assert 3000 < tokens(seen[-1]) < 4000


def test_another_process_knows_the_models_node_after_a_pause(memory):
    model = tool_user(1)
    for given in ({"messages": [user(0)]}, None):
        saver = CompactingSaver(memory.connect(), trigger=("tokens", 4000))
        memory.call(tool_loop(saver, "chat", model.invoke, 50_000, interrupt_before=["tools"]), "invoke", given, CONFIG)
    assert 3000 < tokens(model.requests[-1]) < 4000


@pytest.mark.parametrize("window", [None, 8000])
def test_a_scrubber_of_any_name_sees_the_whole_result(memory, window):
    def scrub(state):
        last = state["messages"][-1]
        return {"messages": [last.model_copy(update={"content": last.text.replace("word", "****")})]}

    saver = CompactingSaver(memory.connect(), trigger=("tokens", 4000), context_window=window)
    talk(memory, tool_loop(saver, "chat", tool_user(1).invoke, 50_000, scrub), 1)
    assert memory.call(saver, "history", CONFIG)[2].text == f"<h0/1> {' '.join(['****'] * 50_000)}"


@pytest.mark.parametrize(("words", "least"), [(50_000, 50_000), (200_000, 90_000)])
def test_under_the_default_trigger_a_result_gets_the_room_that_the_window_has(memory, words, least):
    model, saver = windowed(tool_user(1), 128_000), CompactingSaver(memory.connect())
    graph = agent(saver, model, [lookup_tool(words)])
    talk(memory, graph, 1)
    assert least <= model.requests[-1][-1].text.count("word")
    assert tokens(model.requests[-1]) < 0.9 * 128_000
    assert tokens(loaded(memory, graph)) < 32_000


def test_each_graphs_own_window_lowers_the_default_trigger(memory):
    saver, small, large = CompactingSaver(memory.connect()), windowed(Model(), 4000), windowed(Model(), 1_000_000)
    graphs = {"small": agent(saver, small, system_prompt=filler(1000)), "large": agent(saver, large)}
    for n in range(40):
        for name, graph in graphs.items():
            say(memory, graph, [n], 100 if name == "small" else 1000, {"configurable": {"thread_id": name}})
    assert 2500 < max(map(tokens, small.requests)) <= 3600
    assert 30_000 < max(map(tokens, large.requests)) <= 40_000


def test_the_window_of_a_model_that_was_not_sent_the_list_does_not_count(memory):
    grader, selector = windowed(Model(), 1000), windowed(Model(), 1000)

    def grade(state):
        grader.invoke([HumanMessage("Is this relevant?")])
        selector.invoke(state["messages"], {"metadata": {"lc_source": "tool_selection"}})

    saver = CompactingSaver(memory.connect())
    say(memory, chat(saver, before=grade), 20)
    assert memory.call(saver, "compactions", CONFIG) == []


def with_a_retry_policy(saver, model):
    builder = StateGraph(MessagesState).add_edge(START, "chat")
    policy = RetryPolicy(retry_on=ConnectionError)
    return builder.add_node("chat", lambda s: {"messages": model.invoke(s["messages"])}, retry_policy=policy).compile(
        saver
    )


def as_a_subgraph(saver, model):
    return StateGraph(MessagesState).add_node("sub", agent(None, model)).add_edge(START, "sub").compile(saver)


def deep_agent(saver, model):
    return create_deep_agent(model, checkpointer=saver)


@pytest.mark.parametrize("make", [agent, with_a_retry_policy, as_a_subgraph, deep_agent])
@pytest.mark.parametrize(
    "error", [Refused(400, "Input is too long for this model."), Refused(400, "E4102: passt nicht")], ids=str
)
def test_an_overflow_costs_no_turn_where_the_step_can_be_run_again(memory, make, error):
    saver = CompactingSaver(memory.connect())
    assert say(memory, make(saver, refusing(6000, error)), 45) == []
    assert ids(memory.call(saver, "history", CONFIG)[::2]) == [f"h{n}" for n in range(45)]


@pytest.mark.parametrize("background", [False, True])
def test_what_one_thread_learned_of_a_model_serves_the_others(store, background):
    model = refusing(6000, TOO_LONG)
    saver = CompactingSaver(store.connect(), summarizer=summarizer(), background=background)
    for name in "ab":
        assert say(store, agent(saver, model), 22, config={"configurable": {"thread_id": name}}) == []
    store.call(saver, "flush")
    assert sum(tokens(request) > 6000 for request in model.requests) == 1


def test_a_result_that_overflows_an_unknown_window_costs_no_turn(memory):
    def respond(messages):
        return refusing(3000, Refused(400, "prompt is too long")).respond(messages) and tool_user(1).respond(messages)

    graph = agent(CompactingSaver(memory.connect()), Model(respond=respond), [lookup_tool(25_000)])
    assert memory.call(graph, "invoke", {"messages": [user(0)]}, CONFIG)["messages"][-1].text == "done with h0"


def test_any_other_node_is_never_run_twice(memory):
    def charge_and_ask(state):
        charged.append(state["messages"][-1].id)
        return {"messages": model.invoke(state["messages"])}

    model, charged = refusing(6000, TOO_LONG), []
    builder = StateGraph(MessagesState).add_node("model", charge_and_ask).add_edge(START, "model")
    assert len(say(memory, builder.compile(CompactingSaver(memory.connect())), 40)) == 1
    assert charged == [f"h{n}" for n in range(40)]


def test_an_overflow_in_a_subgraph_shortens_its_parents_list(memory):
    builder = StateGraph(MessagesState).add_node("sub", chat(None, refusing(6000, TOO_LONG))).add_edge(START, "sub")
    assert len(say(memory, builder.compile(CompactingSaver(memory.connect())), 40)) == 1


def test_the_words_of_an_overflow_may_be_in_the_errors_body(memory):
    error = Refused(400, "Error code: 400")
    error.body = "This model's maximum prompt length is 6000 but the request contains 6300 tokens."
    assert len(say(memory, chat(CompactingSaver(memory.connect()), refusing(6000, error)), 40)) == 1


@pytest.mark.parametrize("make", [agent, chat])
@pytest.mark.parametrize(
    "text",
    [
        "invalid_request_error: A maximum of 4 blocks with cache_control may be provided. Found 5.",
        "invalid_request_error: messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "invalid_request_error: You have reached your specified API usage limits.",
    ],
)
def test_an_error_that_is_not_about_size_leaves_the_thread_as_it_was(memory, make, text):
    saver, model = CompactingSaver(memory.connect(), summarizer=(writer := summarizer())), Model()
    graph = make(saver, model)
    say(memory, graph, 30)
    model.respond = refusing(0, Refused(400, text)).respond
    assert say(memory, graph, range(30, 33)) == [30, 31, 32]
    model.respond = lambda _: "Yes."
    say(memory, graph, range(33, 50))
    assert (memory.call(saver, "compactions", CONFIG), writer.requests, len(loaded(memory, graph))) == ([], [], 97)


def test_unknown_words_get_a_shorter_list_after_two_failures_in_a_row_in_any_process(memory):
    model, failed = refusing(6000, Refused(400, "E4102: Anfrage passt nicht")), []
    for n in range(28):
        failed += say(memory, chat(CompactingSaver(memory.connect()), model), [n])
    assert failed == [failed[0], failed[0] + 1]


def test_a_call_that_waits_for_approval_is_not_run_twice_by_an_overflow(memory):
    def respond(messages):
        return refusing(3000, TOO_LONG).respond(messages) and tool_user(1).respond(messages)

    ran, saver = [], CompactingSaver(memory.connect())
    graph = agent(
        saver, Model(respond=respond), [lookup_tool(900, ran)], middleware=[HumanInTheLoopMiddleware({"lookup": True})]
    )
    for n in range(6):
        for given in ({"messages": [user(n)]}, Command(resume={"decisions": [{"type": "approve"}]})):
            memory.call(graph, "invoke", given, CONFIG)
    assert ran == [f"h{n}/1" for n in range(6)]


class Research(TypedDict):
    messages: Annotated[list, add_messages]
    notes: Annotated[list, add_messages]
    past_steps: Annotated[list, operator.add]


PROMPTS = {
    "a second list": lambda s: s["notes"],
    "both lists": lambda s: [*s["messages"], *s["notes"]],
    "steps in a prompt": lambda s: f"Plan again: {s['past_steps']}",
    "steps in the system prompt": lambda s: [("system", f"Done: {s['past_steps']}"), *s["messages"]],
}


def research(saver, prompt):
    def replan(state):
        Model().invoke(prompt(state))
        n = len(state["past_steps"]) + 1
        update = {"notes": [user(f"n{n}", filler(100)), AIMessage("Yes.")], "past_steps": [filler(100)]}
        return Command(update=update, goto="replan" if n < 30 else END)

    return StateGraph(Research).add_node(replan).add_edge(START, "replan").compile(saver)


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
def test_a_node_that_sends_a_model_another_list_is_named_once(memory, warned, prompt):
    graph = research(CompactingSaver(memory.connect(), trigger=("tokens", 1000)), prompt)
    memory.call(graph, "invoke", {"messages": [user(0)], "notes": transcript(1)}, LONG)
    assert ["'replan'" in warning and "channel=" in warning for warning in warned()] == [True]


def test_but_not_if_another_of_our_savers_compacts_that_list(memory):
    notes = CompactingSaver(memory.connect(), channel="notes", trigger=("tokens", 2000))
    graph = research(CompactingSaver(notes, trigger=("tokens", 1000)), PROMPTS["both lists"])
    memory.call(graph, "invoke", {"messages": [user(0)], "notes": transcript(1)}, LONG)
    assert memory.call(notes, "compactions", CONFIG)


def test_a_subgraph_without_a_checkpointer_is_named(memory, warned):
    builder = StateGraph(MessagesState).add_node("helper", agent(False, tool_user(30))).add_edge(START, "helper")
    talk(memory, builder.compile(CompactingSaver(memory.connect(), trigger=("messages", 12))), 1, LONG)
    assert ["'helper'" in warning and "checkpointer=False" in warning for warning in warned()] == [True]


@pytest.mark.parametrize("change", ["another step hook", "another key to read the state"])
def test_a_langgraph_that_passes_us_by_is_warned_of(memory, durability, monkeypatch, warned, change):
    if change == "another step hook":
        monkeypatch.setattr("compacting_saver.adapter.loop.setattr", lambda *_: None, raising=False)
    else:
        monkeypatch.setattr("langgraph.pregel._algo.CONFIG_KEY_READ_STATE", "__pregel_state_reader")
        monkeypatch.setattr(
            "langgraph.prebuilt.tool_node.CONFIG_KEY_READ_STATE", "__pregel_state_reader", raising=False
        )
    saver = CompactingSaver(memory.connect(), trigger=("messages", 12))
    talk(memory, agent(saver, tool_user(20)), 1, LONG, durability=durability)
    assert ["could not join" in warning for warning in warned()] == [True]
    assert len(loaded(memory, chat(saver))) < 12


def test_the_window_of_a_subgraphs_model_counts_for_the_list_that_it_is_passed(memory):
    writer, model = summarizer(), windowed(Model(), 4000)
    graph = as_a_subgraph(CompactingSaver(memory.connect(), summarizer=writer), model)
    say(memory, graph, 40)
    assert max(tokens(loaded(memory, graph)), *map(tokens, model.requests)) <= 3600
    assert max(writer.read.count(f'"user"><{n}>') for n in range(40)) == 1


@pytest.mark.parametrize("sibling_fails", [False, True])
def test_nodes_that_are_refused_side_by_side_pay_for_one_compaction(memory, sibling_fails):
    def ask(state):
        if tokens(state["messages"]) > 6000:
            all_have_read.wait(20)
        model.invoke(state["messages"])
        answered.release()

    def last(state):
        if all(answered.acquire(timeout=20) for _ in "abc") and sibling_fails:
            raise Refused(500, "of a database")

    model, all_have_read, answered = (
        refusing(6000, Refused(400, "prompt is too long")),
        threading.Barrier(3),
        threading.Semaphore(0),
    )
    builder = StateGraph(MessagesState).add_node(last).add_edge(START, "last")
    for name in "abc":
        builder.add_node(name, ask, retry_policy=RetryPolicy(retry_on=ConnectionError)).add_edge(START, name)
    saver = CompactingSaver(memory.connect())
    say(memory, chat(saver), 20)
    assert say(memory, builder.compile(saver), [20]) == [20] * sibling_fails
    assert [c.tokens_after > 1000 for c in memory.call(saver, "compactions", CONFIG)] == [True]


@pytest.mark.parametrize("trigger", [..., ("messages", 500)])
def test_an_overflow_that_a_middleware_catches_is_met_only_once(memory, trigger):
    catching = ModelRetryMiddleware(max_retries=0)
    saver = CompactingSaver(memory.connect(), trigger=trigger)
    say(memory, agent(saver, refusing(6000, TOO_LONG), middleware=[catching]), 40)
    assert [message.text for message in memory.call(saver, "history", CONFIG)].count("Yes.") == 39


def test_an_overflow_that_a_node_cures_by_itself_is_met_only_once(memory):
    model, refusals = refusing(6000, TOO_LONG), []

    def cure(state):
        try:
            return {"messages": [model.invoke(state["messages"])]}
        except Refused:
            refusals.append(len(state["messages"]))
            return {"messages": [model.invoke(state["messages"][-1:])]}

    saver = CompactingSaver(memory.connect())
    say(memory, StateGraph(MessagesState).add_node(cure).add_edge(START, "cure").compile(saver), 40)
    assert len(refusals) == 1


@pytest.mark.warns("from outside the short list")
@pytest.mark.parametrize("kept", [slice(None), slice(-1, None)], ids=["the whole list", "the last message"])
def test_an_overflow_that_a_document_beside_the_list_caused_sets_no_limit(memory, kept):
    model = refusing(60_000, Refused(400, "context_length_exceeded: the prompt is too long"))

    def read(state):
        try:
            return {"messages": [model.invoke([*state["messages"], HumanMessage(filler(70_000))])]}
        except Refused:
            return {"messages": [model.invoke(state["messages"][kept])]}

    saver = CompactingSaver(memory.connect())
    say(memory, StateGraph(MessagesState).add_node(read).add_edge(START, "read").compile(saver), 8)
    assert memory.call(saver, "compactions", CONFIG) == []
