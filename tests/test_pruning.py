"""`prune` for SQLite and memory, whose savers have none of their own."""

import operator
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt

from compacting_saver import CompactingSaver
from compacting_saver.adapter.pruning import can_prune, prune

from .support import (
    CONFIG,
    SMALL,
    DeltaState,
    TranscriptState,
    agent,
    chat,
    ids,
    loaded,
    lookup_tool,
    merge_by_id,
    summarizer,
    talk,
    tool_user,
    transcript,
    user,
)

CARD = "FACT4111111111111111"
STATES = [MessagesState, DeltaState]


@pytest.fixture(params=["memory-sync", "memory-async", "sqlite-sync", "sqlite-async"])
def store(request, open_store):
    return open_store(request.param)


def pruned(store, saver):
    """Prune the bare saver's thread, and return how many checkpoints are left."""
    prune(saver, "t")
    return len(store.call(saver, "list", CONFIG))


def file_size(store):
    """With SQLite's log, as it is while the application runs."""
    return sum(path.stat().st_size for path in Path(store.location).parent.iterdir())


def test_the_latest_checkpoint_stays_with_its_writes_and_other_threads_are_untouched(store):
    saver, other = store.connect(), {"configurable": {"thread_id": "other"}}
    assert pruned(store, saver) == 0
    graph = chat(saver, before=lambda state: interrupt("?") if state["messages"][-1].id == "h3" else None)
    talk(store, graph, 4)
    talk(store, graph, 2, other)
    latest, others = store.call(saver, "get_tuple", CONFIG), store.call(saver, "list", other)
    assert pruned(store, saver) == 1
    assert latest.pending_writes
    assert (store.call(saver, "get_tuple", CONFIG), store.call(saver, "list", other)) == (latest, others)


def test_a_write_that_comes_before_its_checkpoint_stays_and_one_that_comes_late_goes(store):
    saver = store.connect()
    talk(store, chat(saver), 2)
    old = store.call(saver, "list", CONFIG)[1].config
    pruned(store, saver)
    coming = {"configurable": {**old["configurable"], "checkpoint_id": empty_checkpoint()["id"]}}
    store.call(saver, "put_writes", old, [("messages", "too late")], "task")
    store.call(saver, "put_writes", coming, [("messages", "too early")], "task")
    pruned(store, saver)
    assert (store.holds("too early"), store.holds("too late")) == (True, False)


def test_a_delta_channel_keeps_its_ancestors_back_to_its_snapshot(store, durability):
    saver = store.connect()
    graph, left = chat(saver, state=DeltaState), []
    for n in range(55):
        talk(store, graph, [n], durability=durability)
        left.append(pruned(store, saver))
        assert loaded(store, graph) == transcript(n + 1)
    assert left[24] == left[49] == 1 < left[23]


@pytest.mark.parametrize("update", [(None, END), (None, "__copy__"), ({}, "model")], ids=str)
def test_a_snapshot_outlives_an_update_that_follows_it(store, update):
    saver = store.connect()
    graph = chat(saver, state=DeltaState)
    talk(store, graph, 25)
    assert pruned(store, saver) == 1
    store.call(graph, "update_state", CONFIG, *update)
    pruned(store, saver)
    pruned(store, saver)
    assert loaded(store, graph) == transcript(25)


def test_ancestors_that_stay_for_a_delta_channel_hold_no_other(store):
    class State(TypedDict):
        messages: Annotated[list, add_messages]
        notes: Annotated[list, DeltaChannel(merge_by_id)]

    saver = store.connect()
    graph = chat(saver, state=State, before=lambda state: {"notes": [user(len(state["notes"]))]})
    store.call(graph, "invoke", {"messages": [user(99, CARD)]}, CONFIG)
    talk(store, graph, 2)
    # By a run's input, since `update_state` stores a snapshot of every delta channel, which then needs no ancestor.
    store.call(graph, "invoke", {"messages": [RemoveMessage("h99"), RemoveMessage("re-h99"), user(2)]}, CONFIG)
    assert pruned(store, saver) > 1
    assert not store.holds(CARD)
    history = store.call(graph, "get_state_history", CONFIG)
    assert history[0].values == {"messages": transcript(3), "notes": [user(n) for n in range(4)]}


def test_a_transcript_loses_only_the_entries_that_were_removed(memory):
    saver = memory.connect()
    graph = chat(saver, state=TranscriptState)
    talk(memory, graph, 2)
    memory.call(graph, "invoke", {"messages": [user(99, CARD)]}, CONFIG)
    memory.call(graph, "update_state", CONFIG, {"messages": [RemoveMessage("h99"), RemoveMessage("re-h99")]}, "model")
    assert memory.holds(CARD)
    for n in (2, 3):
        assert pruned(memory, saver) == 1
        talk(memory, graph, [n])
    assert not memory.holds(CARD)
    assert loaded(memory, graph) == transcript(4)


@pytest.mark.parametrize("state", STATES)
def test_a_paused_subgraph_goes_on_and_a_finished_one_goes(store, state, durability):
    steps = []

    def ask(state):
        return {"messages": [AIMessage(interrupt("?"), id=f"re-{state['messages'][-1].id}")]}

    inner = StateGraph(state).add_sequence([("first", lambda _: steps.append(1)), ask]).add_edge(START, "first")
    saver = store.connect()
    graph = StateGraph(MessagesState).add_node("inner", inner.compile()).add_edge(START, "inner").compile(saver)
    for n in range(3):
        talk(store, graph, [n], durability=durability)
        pruned(store, saver)
        store.call(graph, "invoke", Command(resume="Yes."), CONFIG, durability=durability)
    assert (ids(loaded(store, graph)), len(steps), pruned(store, saver)) == (ids(transcript(3)), 3, 1)


def test_a_subgraph_with_a_memory_of_its_own_keeps_it(store):
    class Own(MessagesState):
        calls: Annotated[int, operator.add]

    seen, saver = [], store.connect()
    inner = StateGraph(Own).add_node("count", lambda state: seen.append(state["calls"]) or {"calls": 1})
    inner = inner.add_edge(START, "count").compile(checkpointer=True)
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile(saver)
    for n in range(3):
        talk(store, graph, [n])
        assert pruned(store, saver) == 2
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("own_connection", [False, True])
def test_a_run_may_save_on_another_thread_meanwhile(store, state, own_connection, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-4)
    saver = store.connect()
    graph, pruner = chat(saver, state=state), store.connect() if own_connection else saver
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk, store, graph, 40)
        while wait([talking], timeout=0.002).not_done:
            prune(pruner, "t")
        talking.result()
    assert loaded(store, graph) == transcript(40)


@pytest.mark.parametrize("settings", [{}, {"full_state": True}, {"time_travel": False}], ids=str)
@pytest.mark.parametrize("restore", [False, True])
def test_after_erase_and_prune_no_byte_is_left(store, settings, restore):
    saver = CompactingSaver(store.connect(), summarizer(), **SMALL, **settings)
    graph = chat(saver)
    store.call(graph, "invoke", {"messages": [user(99, f"My card is {CARD}")]}, CONFIG)
    talk(store, graph, 12)
    if restore:
        store.call(saver, "restore", CONFIG)
    store.call(saver, "erase", CONFIG, ["h99", "re-h99"])
    assert store.holds(CARD)
    store.call(saver, "prune", ["t"])
    assert not store.holds(CARD)
    talk(store, graph, [12])
    assert store.call(CompactingSaver(store.connect()), "history", CONFIG) == transcript(13)


def test_a_compacted_delta_thread_stays_whole(store):
    saver = CompactingSaver(store.connect(), summarizer(), **SMALL)
    graph = chat(saver, state=DeltaState)
    for n in range(20):
        talk(store, graph, [n])
        pruned(store, saver.inner)
        assert store.call(CompactingSaver(store.connect()), "history", CONFIG) == transcript(n + 1)


def test_without_time_travel_the_file_is_a_twentieth_of_the_middlewares(open_store):
    ours, theirs = open_store("sqlite-sync"), open_store("sqlite-sync")
    limits, tools = {"trigger": ("messages", 240), "keep": ("messages", 20)}, [lookup_tool(80)]
    saver = CompactingSaver(ours.connect(), summarizer(), **limits, time_travel=False)
    middleware = [SummarizationMiddleware(summarizer(), **limits)]
    talk(ours, agent(saver, tool_user(1), tools), 200)
    talk(theirs, agent(theirs.connect(), tool_user(1), tools, middleware=middleware), 200)
    assert len(saver.history(CONFIG)) == 800
    assert file_size(ours) <= 0.05 * file_size(theirs)


@pytest.mark.parametrize("name", ["sqlite-sync", "sqlite-async"])
def test_a_swollen_file_shrinks(open_store, name):
    store = open_store(name)
    saver = store.connect()
    talk(store, chat(saver), 100)
    swollen = file_size(store)
    pruned(store, saver)
    assert file_size(store) < swollen / 20


def test_an_encrypted_store_stays_encrypted(store):
    saver = store.connect(EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    graph = chat(saver, state=DeltaState)
    talk(store, graph, 27)
    pruned(store, saver)
    assert loaded(store, graph) == transcript(27)
    assert not store.holds("question")


def test_a_saver_that_may_store_things_elsewhere_is_refused():
    class Elsewhere(SqliteSaver):
        def get_tuple(self, config):
            return None

    assert can_prune(InMemorySaver())
    for saver in (Elsewhere(sqlite3.connect(":memory:")), CompactingSaver(InMemorySaver())):
        assert not can_prune(saver)
        with pytest.raises(NotImplementedError, match=f"{type(saver).__name__} cannot prune"):
            prune(saver, "t")


def test_the_blocking_call_is_refused_on_the_savers_own_loop(open_store):
    store = open_store("sqlite-async")
    saver = store.connect()

    async def block():
        prune(saver, "t")

    with pytest.raises(RuntimeError, match="await aprune"):
        store.run(block())
