"""`full_state=True`: the state is the bare saver's, and only the nodes get the short list."""

import asyncio

import pytest
from ag_ui.core import RunAgentInput
from ag_ui_langgraph import LangGraphAgent
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver

from compacting_saver import ClearToolResults, CompactingSaver

from .support import (
    BY_ID,
    CONFIG,
    PREFIX,
    SMALL,
    Model,
    agent,
    assert_short_and_valid,
    chat,
    loaded,
    lookup_tool,
    summarizer,
    talk,
    tool_user,
    transcript,
    user,
)


@pytest.mark.parametrize("state", BY_ID)
def test_the_state_keeps_every_original_and_a_restart_pays_for_nothing(store, state, durability):
    model, writer = Model(), summarizer()
    for n in range(14):
        graph = chat(CompactingSaver(store.connect(), writer, **SMALL, full_state=True), model, state)
        talk(store, graph, [n], durability=durability)
        assert loaded(store, graph) == transcript(n + 1)
        assert_short_and_valid(model.requests[-1], 11)
    assert model.requests[-1][0].text.startswith(PREFIX)
    assert [writer.read.count(f'"user">question <{n}>') for n in range(9)] == [1] * 9
    assert loaded(store, chat(store.connect(), state=state)) == transcript(14)


def test_a_long_run(store):
    model, saver = tool_user(40), CompactingSaver(store.connect(), summarizer(), **SMALL, full_state=True)
    graph = agent(saver, model)
    returned = store.call(graph, "invoke", {"messages": [user(0)]}, CONFIG)["messages"]
    assert len(returned) == 82
    assert loaded(store, graph) == returned == store.call(saver, "history", CONFIG)
    assert max(map(len, model.requests)) <= 10


def test_editing_removing_and_regenerating_work_as_on_the_bare_saver(memory):
    model, states = Model(), []
    for saver in (InMemorySaver(), CompactingSaver(memory.connect(), summarizer(), **SMALL, full_state=True)):
        graph = chat(saver, model)
        memory.call(graph, "invoke", {"messages": [user("x", "FACTgone"), user(0, "FACTold")]}, CONFIG)
        talk(memory, graph, range(1, 12))
        memory.call(graph, "update_state", CONFIG, {"messages": [user(0, "FACTnew"), RemoveMessage("hx")]})
        talk(memory, graph, [12])
        asked = next(s for s in memory.call(graph, "get_state_history", CONFIG) if s.next == ("model",))
        memory.call(graph, "invoke", None, asked.config)
        states.append(loaded(memory, graph))
    assert states[0] == states[1]
    assert model.requests[-1][0].text.split("\n\n")[1].split() == [
        "Notes.",
        "FACTnew",
        "FACTold",
    ]  # the last is the reply's
    assert_short_and_valid(model.requests[-1], 11)


def test_a_thread_that_was_compacted_before_comes_along(store):
    writer = summarizer()
    talk(store, chat(CompactingSaver(store.connect(), writer, **SMALL)), 10)
    graph = chat(CompactingSaver(store.connect(), writer, **SMALL, full_state=True))
    assert loaded(store, graph) == transcript(10)
    talk(store, graph, [10])
    assert loaded(store, chat(store.connect())) == transcript(11)
    assert writer.read.count('"user">question <0>') == 1


class Screen:
    """An AG-UI client: it sends all that it shows, and shows the snapshots that come back."""

    def __init__(self, graph):
        self.agent, self.messages = LangGraphAgent(name="chat", graph=graph), []

    async def send(self, message_id, text):
        self.messages.append({"id": message_id, "role": "user", "content": text})
        empty = {"state": {}, "tools": [], "context": [], "forwarded_props": {}}
        async for event in self.agent.run(RunAgentInput(thread_id="t", run_id="r", messages=self.messages, **empty)):
            if event.type == "MESSAGES_SNAPSHOT":
                self.messages = [message.model_dump(exclude_none=True) for message in event.messages]

    async def edit(self, position, message_id, text):
        del self.messages[position:]
        await self.send(message_id, text)


@pytest.mark.parametrize("edited_id", ["h2", "new"])
def test_an_ag_ui_screen_is_the_bare_savers_before_and_after_an_edit(edited_id):
    async def screens(saver, model):
        screen, shown = Screen(chat(saver, model)), []
        for n in range(12):
            await screen.send(f"h{n}", f"question <{n}>")
        shown.append(list(screen.messages))
        await screen.edit(4, edited_id, "A better question")
        return [*shown, screen.messages]

    model = Model()
    before, after = asyncio.run(screens(CompactingSaver(InMemorySaver(), **SMALL, full_state=True), model))
    assert [before, after] == asyncio.run(screens(InMemorySaver(), Model()))
    assert len(before) == 24
    assert max(map(len, model.requests)) <= 10


def test_so_does_one_that_has_cleared_results_and_no_summary(memory):
    saver = CompactingSaver(memory.connect(), strategy=ClearToolResults(), trigger=("tokens", 1000))
    talk(memory, agent(saver, tool_user(1), [lookup_tool(300)]), 4)
    assert "cleared" in str(loaded(memory, chat(saver)))
    graph = chat(CompactingSaver(memory.connect(), full_state=True))
    assert loaded(memory, graph) == memory.call(saver, "history", CONFIG)


@pytest.mark.parametrize("full_state", [False, True])
def test_view_gives_what_the_model_saw_at_each_past_step(store, full_state):
    model = tool_user(8)
    graph = agent(
        CompactingSaver(store.connect(), summarizer(), trigger=("messages", 12), full_state=full_state), model
    )
    talk(store, graph, 4)
    steps = [state.config for state in store.call(graph, "get_state_history", CONFIG) if state.next == ("model",)]
    restarted = CompactingSaver(store.connect(), full_state=full_state)
    assert [store.call(restarted, "view", config) for config in reversed(steps)] == model.requests
    assert [store.call(restarted, "status", config).messages for config in reversed(steps)] == [
        *map(len, model.requests)
    ]
    assert store.call(restarted, "view", {"configurable": {"thread_id": "nobody"}}) == []
