"""What a user removes is gone from prompts, history and search at once, and from the store after `prune`."""

import asyncio
import threading

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from benchmarks.validity import problems
from compacting_saver import ClearToolResults, CompactingSaver, Digest
from compacting_saver.archive.parts import Archive

from .support import (
    CONFIG,
    SMALL,
    DeltaState,
    Model,
    Unprunable,
    agent,
    call,
    chat,
    filler,
    ids,
    loaded,
    result,
    summarizer,
    talk,
    tool_user,
    transcript,
    user,
)

CARD = "FACT4111111111111111"


def with_a_card(store, state=MessagesState, **settings):
    model = Model(respond=lambda messages: AIMessage("Yes.", id=f"re-{messages[-1].id}"))
    saver = CompactingSaver(store.connect(), settings.pop("model", summarizer()), **SMALL, **settings)
    graph = chat(saver, model, state)
    for n in range(16):
        text = {1: "FACTkept is mine.", 5: f"My card is {CARD}."}.get(n)
        store.call(graph, "invoke", {"messages": [user(n, text)]}, CONFIG)
    assert CARD in model.requests[-1][0].text
    return saver, graph, model


@pytest.mark.parametrize("settings", [{}, {"model": None}, {"full_state": True}, {"auto_recall": True}], ids=str)
def test_an_archived_message_is_erased_everywhere(store, settings):
    saver, graph, model = with_a_card(store, **settings)
    before = store.call(saver, "history", CONFIG)
    assert CARD in store.call(saver, "search", CONFIG, "card")[0].text
    assert store.call(saver, "erase", CONFIG, ["h5", "unknown"]) == ["h5"]
    for each in (saver, CompactingSaver(store.connect())):
        assert store.call(each, "history", CONFIG) == [message for message in before if message.id != "h5"]
        assert CARD not in str(store.call(each, "search", CONFIG, "card"))
    store.call(graph, "invoke", {"messages": [user(16, "What is my card?")]}, CONFIG)
    assert CARD not in str(model.requests[-1])
    assert "FACTkept" in str(model.requests[-1])
    assert len(model.requests[-1]) <= 10


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("settings", [{}, {"full_state": True}], ids=str)
@pytest.mark.parametrize(
    ("how", "state"), [("erase", DeltaState), *((how, MessagesState) for how in ("erase", "remove", "edit", "clear"))]
)
def test_after_prune_no_byte_is_left_in_postgres(open_store, mode, state, settings, how):
    store = open_store(f"postgres-{mode}")
    saver, graph, _ = with_a_card(store, state, **settings)
    writes = {
        "remove": RemoveMessage("h5"),
        "edit": user(5, "Never mind."),
        "clear": RemoveMessage(REMOVE_ALL_MESSAGES),
    }
    if how == "erase":
        store.call(saver, "erase", CONFIG, ["h5"])
    else:
        store.call(graph, "update_state", CONFIG, {"messages": [writes[how]]}, as_node="model")
    before = store.call(saver, "history", CONFIG)
    assert store.holds(CARD)
    store.call(saver, "prune", ["t"])
    assert not store.holds(CARD)
    assert store.call(CompactingSaver(store.connect()), "history", CONFIG) == before
    talk(store, graph, [20])
    assert store.call(saver, "history", CONFIG)[:-2] == before


def test_a_tool_group_goes_as_a_whole(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    messages = [user(0), call(0), result(0, CARD), AIMessage("Done.", id="done"), *transcript(range(1, 6))]
    memory.call(chat(saver), "update_state", CONFIG, {"messages": messages}, as_node="model")
    assert memory.call(saver, "erase", CONFIG, ["result0"]) == ["call0", "result0"]
    assert problems(memory.call(saver, "history", CONFIG)) == []
    assert CARD not in str(loaded(memory, chat(saver)))


def test_a_crash_at_any_write_leaves_all_or_nothing_and_erase_can_be_done_again(open_store):
    for writes_allowed in range(100):
        store = open_store("sqlite-sync")
        before = with_a_card(store)[0].history(CONFIG)
        after, inner, left = [m for m in before if m.id != "h5"], store.connect(), iter(range(writes_allowed))

        def dying(write, left=left):
            def attempt(*args, **kwargs):
                if next(left, None) is None:
                    raise KeyboardInterrupt
                return write(*args, **kwargs)

            return attempt

        inner.put, inner.put_writes = dying(inner.put), dying(inner.put_writes)
        try:
            CompactingSaver(inner, summarizer(), **SMALL).erase(CONFIG, ["h5"])
            break
        except KeyboardInterrupt:
            restarted = CompactingSaver(store.connect(), summarizer(), **SMALL)
            assert restarted.history(CONFIG) in (before, after)
            restarted.erase(CONFIG, ["h5"])
            assert restarted.history(CONFIG) == after
    assert 1 < writes_allowed < 99


def test_a_thread_that_is_paused_goes_on(store):
    def ask(state):
        return {"messages": [AIMessage(interrupt("?"), id="asked")]}

    saver, _, _ = with_a_card(store)
    graph = StateGraph(MessagesState).add_node("ask", ask).add_edge(START, "ask").compile(saver)
    talk(store, graph, [16])
    store.call(saver, "erase", CONFIG, ["h5"])
    store.call(graph, "invoke", Command(resume="Yes."), CONFIG)
    history = ids(store.call(saver, "history", CONFIG))
    assert (len(history), history[-1], "h5" in history) == (33, "asked", False)


def test_a_saver_that_cannot_prune_says_what_is_left(warned):
    saver = CompactingSaver(Unprunable())
    chat(saver).invoke({"messages": [user(5)]}, CONFIG)
    saver.erase(CONFIG, ["h5"])
    (warning,) = warned()
    assert "cannot prune" in warning


def test_another_process_forgets_it_too(open_store):
    store = open_store("sqlite-sync")
    saver, graph, model = with_a_card(store, auto_recall=True)
    assert CARD in saver.search(CONFIG, "card")[0].text
    assert CARD in str(saver.history(CONFIG, limit=30))
    CompactingSaver(store.connect(), summarizer(), **SMALL).erase(CONFIG, ["h5"])
    graph.invoke({"messages": [user(16, "What is my card?")]}, CONFIG)
    assert CARD not in str([model.requests[-1], saver.search(CONFIG, "card"), saver.history(CONFIG, limit=30)])


def test_a_cleared_result_is_erased_from_the_archive_too(open_store):
    store = open_store("postgres-sync")
    saver = CompactingSaver(store.connect(), strategy=[ClearToolResults(), Digest()], trigger=("tokens", 600))
    calls = [message for n in range(3) for message in (call(n), result(n, f"{filler(250)} {CARD * (n == 0)}"))]
    messages = [user(0), *calls, AIMessage("Done.", id="done"), *transcript([1])]
    chat(saver).update_state(CONFIG, {"messages": messages}, as_node="model")
    assert [report.strategy for report in saver.compactions(CONFIG)] == ["ClearToolResults"]
    saver.erase(CONFIG, ["result0"])
    saver.prune(["t"])
    assert not store.holds(CARD)
    assert saver.history(CONFIG) == [messages[0], *messages[3:]]


def test_without_time_travel_a_cleared_chat_leaves_no_byte(open_store):
    store = open_store("postgres-sync")
    _, graph, _ = with_a_card(store, time_travel=False)
    graph.invoke({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), user(0)]}, CONFIG)
    assert not store.holds(CARD)


@pytest.mark.parametrize("defer", [False, True])
def test_a_graph_with_a_join(store, defer):
    saver, _, _ = with_a_card(store)
    builder = StateGraph(MessagesState).add_node("a", lambda s: None).add_node("b", lambda s: None)
    builder.add_node("c", lambda s: None, defer=defer).add_edge(START, "a").add_edge(START, "b")
    talk(store, builder.add_edge(["a", "b"], "c").compile(saver), [16])
    assert store.call(saver, "erase", CONFIG, ["h5"]) == ["h5"]
    assert CARD not in str(store.call(saver, "history", CONFIG))
    if store.kind != "memory":
        store.call(saver, "prune", ["t"])
        assert not store.holds(CARD)


@pytest.mark.parametrize("full_state", [False, True])
@pytest.mark.parametrize("how", ["erase", "remove", "edit", "input"])
def test_a_request_that_the_summarizer_was_shown_leaves_the_summary_too(store, how, full_state):
    model = tool_user(5)
    settings = {"trigger": ("messages", 14), "keep": ("messages", 12), "full_state": full_state}
    saver = CompactingSaver(store.connect(), summarizer(), **settings)
    graph = agent(saver, model)
    store.call(graph, "update_state", CONFIG, {"messages": transcript(5)}, as_node="model")
    store.call(graph, "invoke", {"messages": [user(5, f"Refund to card {CARD}")]}, CONFIG)
    assert CARD in store.call(saver, "status", CONFIG).summary
    if how == "erase":
        store.call(saver, "erase", CONFIG, ["h5"])
    elif how != "input":
        write = RemoveMessage("h5") if how == "remove" else user(5, "Never mind.")
        store.call(graph, "update_state", CONFIG, {"messages": [write]}, as_node="model")
    model.requests.clear()
    store.call(graph, "invoke", {"messages": [user(5, "Never mind.")] * (how == "input") + [user(6)]}, CONFIG)
    assert CARD not in model.read
    if store.kind != "memory":
        store.call(saver, "prune", ["t"])
        assert not store.holds(CARD)


def test_a_run_that_was_refused_at_its_start_is_not_under_way(memory):
    saver, _, _ = with_a_card(memory)
    builder = StateGraph(MessagesState)
    for name in "ab":
        builder.add_node(name, lambda s: interrupt("?") and None).add_edge(START, name)
    talk(memory, builder.compile(saver), [16])
    with pytest.raises(RuntimeError, match="multiple pending interrupts") as _held:
        memory.call(builder.compile(saver), "invoke", Command(resume=True), CONFIG)
    assert memory.call(saver, "erase", CONFIG, ["h5"]) == ["h5"]


@pytest.mark.parametrize("lasting", [None, True])
def test_a_delta_channel_after_a_handoff(store, lasting):
    def hand_off(state):
        return Command(graph=Command.PARENT, update={"messages": [*state["messages"], AIMessage("Yes.", id="yes")]})

    saver, _, _ = with_a_card(store, DeltaState)
    sub = StateGraph(DeltaState).add_node(hand_off).add_edge(START, "hand_off").compile(lasting)
    talk(store, StateGraph(DeltaState).add_node("sub", sub).add_edge(START, "sub").compile(saver), [16])
    restarted = CompactingSaver(store.connect(), summarizer(), **SMALL)
    assert store.call(restarted, "erase", CONFIG, ["h5"]) == ["h5"]
    assert CARD not in str(store.call(restarted, "history", CONFIG))


def test_so_does_one_that_was_shown_to_the_writer_of_a_summary_in_format_2(open_store, monkeypatch):
    def as_format_2(self, key, value, replace=Archive.replace):
        replace(self, key, value and {k: v for k, v in value.items() if k != "shown"} | {"format": 2})

    store, settings = open_store("sqlite-sync"), {"trigger": ("messages", 14), "keep": ("messages", 12)}
    with monkeypatch.context() as patch:
        patch.setattr(Archive, "replace", as_format_2)
        graph = agent(CompactingSaver(store.connect(), summarizer(), **settings), tool_user(5))
        graph.update_state(CONFIG, {"messages": transcript(5)}, as_node="model")
        graph.invoke({"messages": [user(5, f"Refund to card {CARD}")]}, CONFIG)
    saver = CompactingSaver(store.connect(), summarizer(), **settings)
    assert CARD in saver.status(CONFIG).summary
    saver.erase(CONFIG, ["h5"])
    assert CARD not in str(saver.view(CONFIG))


def test_a_run_that_was_cancelled_stores_no_summary_after_an_erasure(open_store):
    def slowly(messages):
        entered.set()
        assert erased.wait(20)
        return CARD

    store, entered, erased = open_store("sqlite-async"), threading.Event(), threading.Event()
    old = [user("card", CARD), AIMessage("Yes."), *transcript(8)]
    store.call(chat(store.connect()), "update_state", CONFIG, {"messages": old}, as_node="model")
    graph = chat(CompactingSaver(store.connect(), summarizer=slowly, **SMALL))

    async def cancel():
        run = asyncio.create_task(graph.ainvoke({"messages": [user(8)]}, CONFIG, durability="sync"))
        await asyncio.to_thread(entered.wait, 20)
        run.cancel()
        await asyncio.wait([run])

    store.run(cancel())
    store.call(CompactingSaver(store.connect()), "erase", CONFIG, ["hcard"])
    erased.set()
    graph.checkpointer._engine.shared.waiters.drain()
    assert store.sql("SELECT * FROM checkpoints WHERE checkpoint_ns != ''") == []
