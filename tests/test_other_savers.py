"""Valkey and MongoDB on real servers, with and without a time to live; a shallow saver; and unusual ones."""

import contextlib
import time
import uuid
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.mongodb import MongoDBSaver
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from langgraph_checkpoint_aws.checkpoint.valkey import AsyncValkeySaver, ValkeySaver

from compacting_saver import CompactingSaver

from .servers import serving
from .support import (
    CONFIG,
    SMALL,
    Model,
    agent,
    assert_short_and_valid,
    chat,
    loaded,
    summarizer,
    talk,
    tool_user,
    transcript,
    user,
)

TTL = 3


@pytest.fixture(scope="module")
def valkey():
    with serving("valkey-server --bind 127.0.0.1 --port {port}") as port:
        yield lambda ttl=None: ValkeySaver.from_conn_string(f"valkey://127.0.0.1:{port}", ttl_seconds=ttl)


@pytest.fixture(scope="module")
def mongod():
    options = "--nounixsocket --setParameter ttlMonitorSleepSecs=1"
    with serving(f"mongod --bind_ip 127.0.0.1 --port {{port}} --dbpath {{folder}} {options}") as port:
        yield f"mongodb://127.0.0.1:{port}"


@pytest.fixture
def mongodb(mongod):
    """A database of its own, since the time to live belongs to an index."""
    name = uuid.uuid4().hex
    return lambda ttl=None: MongoDBSaver.from_conn_string(mongod, name, ttl=ttl)


@pytest.fixture
def shallow(open_store):
    @contextlib.contextmanager
    def connect():
        with ShallowPostgresSaver.from_conn_string(location) as saver:
            saver.setup()
            yield saver

    location = open_store("postgres-sync").location
    return connect


@pytest.fixture
def config():
    return {"configurable": {"thread_id": uuid.uuid4().hex}}


@pytest.fixture
def sync(open_store):
    return open_store("memory-sync")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["valkey", "mongodb", "shallow"])
def test_turns_a_long_run_a_restart_a_copy_and_a_delete(request, sync, kind, config):
    connect, model = request.getfixturevalue(kind), tool_user(20)
    with connect() as inner:
        saver = CompactingSaver(inner, summarizer(), **SMALL)
        talk(sync, chat(saver), 12, config)
        talk(sync, agent(saver, model), [12], config)
    assert max(map(len, model.requests)) <= 10
    with connect() as inner:
        saver, thread_id = CompactingSaver(inner), config["configurable"]["thread_id"]
        history = saver.history(config)
        assert (history[:24], len(history)) == (transcript(12), 66)
        assert_short_and_valid(loaded(sync, chat(saver), config))
        saver.copy_thread(thread_id, f"copy{thread_id}")
        assert saver.history({"configurable": {"thread_id": f"copy{thread_id}"}}) == history
        if kind != "shallow":  # which cannot delete
            saver.delete_thread(thread_id)
            assert saver.history(config) == []


@pytest.mark.parametrize("kind", ["valkey", "mongodb"])
@pytest.mark.parametrize("earlier_turns", [0, 8])
def test_an_active_thread_outlives_the_time_to_live(request, sync, kind, config, earlier_turns):
    connect, model = request.getfixturevalue(kind), Model()
    with connect() as inner:
        talk(sync, chat(CompactingSaver(inner, **SMALL)), earlier_turns, config)
    with connect(TTL) as inner:
        for n in range(earlier_turns, 24):
            talk(sync, chat(CompactingSaver(inner, **SMALL), model), [n], config)
            time.sleep(TTL / 8)
        assert CompactingSaver(inner).history(config) == transcript(24)
        assert loaded(sync, chat(inner), config) == transcript(24)
        assert not inner.get_tuple(config).checkpoint["channel_values"]["messages"][0].id.startswith("compacted")
    assert max(map(len, model.requests)) <= 10


def test_a_chat_on_interrupts_is_compacted_on_a_saver_that_keeps_old_writes(sync):
    class Hoarding(InMemorySaver):
        def get_tuple(self, config):
            saved = super().get_tuple(config)
            older = [w for each in self.list(config) for w in each.pending_writes if w[1] == "messages"]
            return saved and saved._replace(pending_writes=[*saved.pending_writes, *older])

    model = Model()
    builder = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": [user(interrupt("?"))]})
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    saver = CompactingSaver(Hoarding(), **SMALL)
    graph = builder.add_edge(START, "model").add_edge("model", "ask").add_edge("ask", "model").compile(saver)
    talk(sync, graph, 1)
    for n in range(1, 15):
        graph.invoke(Command(resume=n), CONFIG)
    assert max(map(len, model.requests)) <= 10
    assert saver.history(CONFIG) == transcript(15)


def test_put_writes_may_take_keywords_in_place_of_a_path(sync):
    class Loose(InMemorySaver):
        def put_writes(self, config, writes, task_id, **kw):
            super().put_writes(config, writes, task_id, **kw)

    saver = CompactingSaver(Loose(), **SMALL)
    talk(sync, chat(saver), 10)
    assert saver.history(CONFIG) == transcript(10)


def test_a_subclasss_own_prune_stands():
    class Own(CompactingSaver):
        def prune(self, thread_ids, *, strategy="keep_latest"):
            return "own"

    assert Own(InMemorySaver()).prune(["t"]) == "own"


def test_a_copy_takes_the_archive_along_on_any_saver(store):
    saver, copy = CompactingSaver(store.connect(), **SMALL), {"configurable": {"thread_id": "copy"}}
    talk(store, chat(saver), 8)
    store.call(saver, "copy_thread", "t", "copy")
    store.call(saver, "delete_thread", "t")
    restarted = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(restarted), range(8, 14), copy)
    assert store.call(restarted, "history", copy) == transcript(14)


def test_two_savers_compact_two_channels_of_one_graph(store):
    class State(MessagesState):
        notes: Annotated[list, add_messages]

    sizes = []

    def step(state):
        sizes.extend([len(state["messages"]), len(state["notes"])])
        return {"notes": transcript([f"note{len(sizes) // 2}"]), "messages": [Model().invoke(state["messages"])]}

    notes = CompactingSaver(store.connect(), channel="notes", **SMALL)
    both = CompactingSaver(notes, **SMALL)
    talk(store, StateGraph(State).add_node("step", step).add_edge(START, "step").compile(both), 20)
    assert max(sizes) <= 10
    assert store.call(both, "history", CONFIG) == transcript(20)
    assert store.call(notes, "history", CONFIG) == transcript(f"note{n}" for n in range(1, 21))


def test_prune_takes_the_agent_servers_name_for_deleting(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), 8)
    store.call(saver, "prune", ["t"], strategy="delete_all")
    assert store.call(saver.inner, "list", None) == []


@pytest.mark.parametrize("ttl", [None, 600])
@pytest.mark.parametrize("kind", ["valkey", "mongodb"])
def test_the_async_interface(request, open_store, kind, config, ttl):
    store, model = open_store("memory-async"), tool_user(20)
    with request.getfixturevalue(kind)(ttl) as inner:
        if kind == "valkey":
            port = inner.client.connection_pool.connection_kwargs["port"]
            opening = AsyncValkeySaver.from_conn_string(f"valkey://127.0.0.1:{port}", ttl_seconds=ttl)
            inner = store.run(opening.__aenter__())
            store.callback(lambda: store.run(opening.__aexit__(None, None, None)))
        saver = CompactingSaver(inner, summarizer(), **SMALL)
        talk(store, chat(saver), 12, config)
        talk(store, agent(saver, model), [12], config)
        assert max(map(len, model.requests)) <= 10
        assert store.call(saver, "erase", config, ["h0"]) == ["h0"]
        history = store.call(CompactingSaver(inner), "history", config)
        assert (history[:23], len(history)) == (transcript(12)[1:], 65)
