"""A summary by the agent's own model is asked for after the agent's last request, which the provider has cached."""

import pytest
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver

from compacting_saver import CompactingSaver
from compacting_saver.cli.scores import Bill, Prices

from .support import CONFIG, SMALL, Model, agent, answer, call, chat, filler, lookup_tool, talk, tool_user, user

LONG = {**CONFIG, "recursion_limit": 9999}


def is_for_a_summary(request):
    return "Write the notes" in request[-1].text


def is_shared(request):
    return is_for_a_summary(request) and len(request) > 1


class Both(Model):
    """An agent's model that writes summaries too, and notes the options of each request."""

    model_name: str = "both"
    work: object = answer
    notes: object = lambda request: (
        "Notes. " + " ".join(word for m in request for word in m.text.split() if "FACT" in word)
    )
    options: list = []  # noqa: RUF012

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[each.name for each in tools], **kwargs)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.options.append((messages, kwargs))
        model = Model(respond=self.notes if is_for_a_summary(messages) else self.work)
        self.requests.append(messages)
        return model._generate(messages)


@pytest.mark.parametrize("background", [False, True])
def test_the_last_request_is_sent_again_with_its_tools_and_an_instruction(memory, background):
    model = Both(work=tool_user(1).respond)
    saver = CompactingSaver(memory.connect(), writer := Both(), trigger=("messages", 12), background=background)
    for n in range(9):
        talk(memory, agent(saver, model, system_prompt="Be brief."), [n])
        memory.call(saver, "flush")
    shared = [(request, options) for request, options in writer.options if is_for_a_summary(request)]
    assert len(shared) == len(reports := memory.call(saver, "compactions", CONFIG)) > 2
    assert all(request[:-2] in model.requests and options["tools"] == ["lookup"] for request, options in shared)
    assert {(report.strategy, report.model) for report in reports} == {("Summarize", "both")}


@pytest.mark.parametrize("seconds", [270, 0])
def test_a_turn_whose_input_crosses_the_trigger_sends_the_last_turns_request_while_it_is_cached(monkeypatch, seconds):
    monkeypatch.setattr("compacting_saver.strategies.sharing._CACHE_SECONDS", seconds)
    graph = chat(
        CompactingSaver(InMemorySaver(), model := Both(), trigger=("messages", 9), keep=("messages", 2)), model
    )
    for n in range(5):
        graph.invoke({"messages": [user(n)]}, CONFIG)
    assert [is_shared(request) for request in model.requests if is_for_a_summary(request)] == [bool(seconds)]


def fails(request):
    if is_shared(request):
        raise ValueError
    return "Notes."


@pytest.mark.parametrize(
    ("why", "tries"),
    [("another model", 0), ("own prompt", 0), ("forced tool", 0), ("format", 0), ("error", 1), ("tool call", 1)],
)
def test_otherwise_the_span_goes_in_a_request_of_our_own(memory, why, tries):
    notes = {"error": fails, "tool call": lambda request: call(1) if is_shared(request) else "Notes."}
    model = Both(notes=notes.get(why, lambda _: "Notes."))
    writer = Both(model_name="other") if why == "another model" else model
    prompt = {"summary_prompt": "Write the notes of {messages}"} if why == "own prompt" else {}
    options = {"forced tool": {"tool_choice": "any"}, "format": {"response_format": {"type": "json_object"}}}
    saver = CompactingSaver(memory.connect(), writer, **SMALL, **prompt)
    talk(memory, chat(saver, model.bind(**options.get(why, {}))), 4)
    assert sum(map(is_shared, model.requests)) == tries
    assert (len(writer.requests[-1]), "question <0>" in writer.requests[-1][0].text) == (1, True)
    assert [(c.strategy, c.error) for c in memory.call(saver, "compactions", CONFIG)] == [("Summarize", None)]


def test_a_result_that_the_agent_saw_only_in_part_is_read_whole(memory):
    model = Both(work=tool_user(1).respond)
    graph = agent(CompactingSaver(memory.connect(), model, trigger=("tokens", 2000)), model, [lookup_tool(5000)])
    talk(memory, graph, 3)
    assert sum(request[0].text.count("word") for request in model.requests if is_for_a_summary(request)) >= 5000


@pytest.mark.parametrize("full_state", [False, True])
def test_a_message_of_the_tail_that_the_writer_saw_can_be_erased(store, full_state):
    model = Both(work=lambda _: "Yes.")
    saver = CompactingSaver(store.connect(), model, **SMALL, full_state=full_state)
    talk(store, chat(saver, model), 3)
    store.call(chat(saver, model), "invoke", {"messages": [user(3, "My card is FACT4111")]}, CONFIG)
    assert "FACT4111" in store.call(saver, "status", CONFIG).summary
    store.call(saver, "erase", CONFIG, ["h3"])
    talk(store, chat(saver, model), [4])
    assert "FACT4111" not in str(model.requests[-1])


def test_a_reply_that_was_redacted_is_not_sent_again():
    model = Both(work=lambda request: AIMessage(f"Write to bob{len(request)}@example.com"))
    graph = agent(
        CompactingSaver(InMemorySaver(), model, **SMALL),
        model,
        middleware=[PIIMiddleware("email", apply_to_output=True)],
    )
    for n in range(8):
        graph.invoke({"messages": [user(n)]}, CONFIG)
    assert any(map(is_shared, model.requests))
    assert "@example.com" not in model.read


def test_it_lowers_the_bill_of_a_long_agent_thread_by_a_tenth():
    def bill(shares):
        model = Both(work=tool_user(20).respond, notes=lambda _: filler(600))
        writer = model if shares else model.model_copy(update={"model_name": "other"})  # with the same log of requests
        saver = CompactingSaver(InMemorySaver(), writer, trigger=("tokens", 32_000))
        graph, total = agent(saver, model, [lookup_tool(1000)], system_prompt=filler(5000)), Bill(Prices())
        for n in range(10):
            graph.invoke({"messages": [user(n)]}, LONG)
        for request in model.requests:
            total.start()
            total.extend(request)
            total.answer(AIMessage(filler(600 if is_for_a_summary(request) else 20)))
        return total.total

    print(ratio := bill(shares=True) / bill(shares=False))
    assert ratio <= 0.9


@pytest.mark.parametrize("turn", [3, 5], ids=["before the summary", "after it"])
def test_a_system_message_that_was_removed_is_in_no_summary(memory, turn):
    model = Both()
    graph = chat(CompactingSaver(memory.connect(), model, trigger=("messages", 9)), model)
    memory.call(graph, "invoke", {"messages": [SystemMessage("Card FACT42", id="s"), user(0)]}, CONFIG)
    talk(memory, graph, range(1, turn))
    memory.call(graph, "invoke", {"messages": [RemoveMessage("s"), user(turn), user("more"), user("still")]}, CONFIG)
    talk(memory, graph, [9])
    last = next(request for request in reversed(model.requests) if not is_for_a_summary(request))
    assert ("Notes" in last[0].text, "FACT42" in str(last)) == (True, False)
