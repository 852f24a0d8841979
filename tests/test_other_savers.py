"""Valkey and MongoDB on real servers, DynamoDB and AgentCore on a mock, a shallow saver, and unusual ones."""

import contextlib
import os
import threading
import time
import uuid
from typing import Annotated

import boto3
import pytest
from botocore.client import BaseClient
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.mongodb import MongoDBSaver
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from langgraph_checkpoint_aws import AgentCoreMemorySaver, DeferredCheckpointSaver, DynamoDBSaver
from langgraph_checkpoint_aws.checkpoint.valkey import AsyncValkeySaver, ValkeySaver
from moto import mock_aws

from compacting_saver import CompactingSaver
from compacting_saver.adapter import pruning

from .servers import serving
from .support import (
    CONFIG,
    SMALL,
    DeltaState,
    Model,
    TranscriptState,
    agent,
    assert_short_and_valid,
    chat,
    filler,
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
def aws(monkeypatch):
    """A mock inside this process. No setting of the machine's is read, and no request leaves it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    lock, call = threading.Lock(), BaseClient._make_api_call

    def one_at_a_time(*arguments):
        with lock:  # the mock is not safe for threads
            return call(*arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", one_at_a_time)
    with mock_aws():
        yield


@pytest.fixture
def table(aws):
    return boto3.resource("dynamodb").create_table(
        TableName="threads",
        KeySchema=[{"AttributeName": "PK", "KeyType": "HASH"}, {"AttributeName": "SK", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in ("PK", "SK")],
        BillingMode="PAY_PER_REQUEST",
    )


@pytest.fixture
def dynamodb(table):
    return lambda ttl=None: contextlib.nullcontext(DynamoDBSaver(table.name, ttl_seconds=ttl))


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
@pytest.mark.parametrize("kind", ["valkey", "mongodb", "dynamodb", "shallow"])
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


class Wrapper(BaseCheckpointSaver):
    """Passes on only the calls that every saver has."""

    def __init__(self, saver):
        super().__init__(serde=saver.serde)
        self.saver = saver
        for name in ("get_tuple", "list", "put", "put_writes", "get_next_version"):
            setattr(self, name, getattr(saver, name))


@pytest.mark.parametrize("wrap", [lambda saver: saver, lambda saver: Wrapper(Wrapper(saver))], ids=["bare", "wrapped"])
def test_an_active_thread_outlives_dynamodbs_time_to_live(sync, table, wrap):
    inner, model = wrap(DynamoDBSaver(table.name, ttl_seconds=600)), Model()
    talk(sync, chat(CompactingSaver(inner, **SMALL), model), 8)
    old = table.scan(ProjectionExpression="PK, SK")["Items"]
    talk(sync, chat(CompactingSaver(inner, **SMALL), model), [8])
    for key in old:  # the mock lets nothing expire by itself
        table.delete_item(Key=key)
    talk(sync, chat(CompactingSaver(inner, **SMALL), model), range(9, 14))
    assert CompactingSaver(inner).history(CONFIG) == transcript(14)
    assert max(map(len, model.requests)) <= 10


@pytest.mark.parametrize("ttl", [None, 600])
@pytest.mark.parametrize("kind", ["valkey", "mongodb", "dynamodb"])
def test_a_wrapped_savers_state_is_kept_whole_only_if_it_has_a_time_to_live(request, sync, kind, config, ttl):
    with request.getfixturevalue(kind)(ttl) as inner, DeferredCheckpointSaver(inner).flush_on_exit() as deferred:
        graph = chat(CompactingSaver(deferred, **SMALL))
        talk(sync, graph, 6, config)
        assert (loaded(sync, graph, config) == transcript(6)) == bool(ttl)


def test_each_run_is_joined_on_a_saver_that_returns_the_config_of_the_last_save(memory):
    inner, model = InMemorySaver(), tool_user(12)
    with DeferredCheckpointSaver(inner).flush_on_exit() as deferred:
        talk(memory, agent(CompactingSaver(deferred, **SMALL), model), 2)
    assert max(map(len, model.requests)) <= 10
    assert len(CompactingSaver(inner).history(CONFIG)) == 52


@pytest.mark.warns("cannot prune, so erased messages stay")
def test_a_thread_outgrows_dynamodbs_largest_item_and_is_then_deleted_whole(sync, table):
    saver = CompactingSaver(DynamoDBSaver(table.name), trigger=("messages", 6), keep=("messages", 2))
    graph, asked = chat(saver), [user(n, f"{n} {filler(10_000)}") for n in range(10)]
    for message in asked:
        graph.invoke({"messages": [message]}, CONFIG)
    assert saver.history(CONFIG)[::2] == asked
    saver.erase(CONFIG, [message.id for message in asked[:6]])
    assert saver.restore(CONFIG) == len(loaded(sync, chat(saver.inner))) == 14
    saver.delete_thread("t")
    assert table.scan(ProjectionExpression="PK")["Items"] == []


@pytest.mark.warns("cannot prune, so erased messages stay")
def test_agentcore_is_given_the_actor_and_keeps_the_state_whole_since_its_events_expire(memory, aws):
    def connect():
        inner = AgentCoreMemorySaver("memory-0123456789", max_results=None)  # the mock has no second page
        return CompactingSaver(inner, summarizer(), **SMALL)

    config, copy = ({"configurable": {"thread_id": name, "actor_id": "ann"}} for name in ("t", "copy"))
    model, saver = Model(), connect()
    talk(memory, chat(connect(), model), 7, config)
    assert max(map(len, model.requests)) <= 8
    assert loaded(memory, chat(saver.inner), config) == transcript(7)
    assert memory.call(saver, "erase", config, ["h0"]) == ["h0"]
    memory.call(saver, "copy_thread", "t", "copy")
    memory.call(saver, "delete_thread", "t", actor_id="ann")
    assert memory.call(connect(), "history", config) == []
    assert memory.call(connect(), "history", copy) == transcript(7)[1:]


class PerActor(InMemorySaver):
    """Refuses any config without the actor, and notes the keys that came with each archive part."""

    def __init__(self):
        super().__init__()
        self.keys_of_parts = set()

    def _checked(self, config):
        assert config["configurable"]["actor_id"] == "ann"
        if config["configurable"].get("checkpoint_ns", "").startswith("__compacting_saver__"):
            self.keys_of_parts.update(config["configurable"], config.get("metadata", ()))
        return config

    def get_tuple(self, config):
        saved = super().get_tuple(self._checked(config))
        return saved and saved._replace(config=self._with_actor(saved.config))

    def _with_actor(self, config):
        return {"configurable": {**config["configurable"], "actor_id": "ann"}}

    def list(self, config, **options):
        return super().list(self._checked(config), **options)

    def put(self, config, *arguments):
        return self._with_actor(super().put(self._checked(config), *arguments))

    def put_writes(self, config, writes, task_id, task_path=""):
        super().put_writes(self._checked(config), writes, task_id, task_path)

    def get_delta_channel_history(self, *, config, channels):
        return super().get_delta_channel_history(config=self._checked(config), channels=channels)

    def get_transcript(self, *, config, ref):
        return super().get_transcript(config=self._checked(config), ref=ref)

    def prune(self, thread_ids, *, strategy):
        bare = InMemorySaver()
        vars(bare).update(vars(self))
        pruning.prune(bare, *thread_ids)

    async def aprune(self, thread_ids, *, strategy):
        self.prune(thread_ids, strategy=strategy)


def as_ann(thread_id):
    run = {"run_id": str(uuid.uuid4())}
    return {"configurable": {"thread_id": thread_id, "actor_id": "ann", **run}, "metadata": run}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "state", [MessagesState, TranscriptState, pytest.param(DeltaState, marks=pytest.mark.warns("prune skips threads"))]
)
def test_the_callers_own_keys_go_with_every_call_and_no_others(memory, state, background):
    inner, model, config = PerActor(), Model(), as_ann("t")
    saver = CompactingSaver(inner, summarizer(), **SMALL, background=background)
    graph = chat(saver, model, state)
    for n in range(8):
        talk(memory, graph, [n], as_ann("t"))
    memory.call(graph, "update_state", config, {"messages": transcript(range(8, 14))}, as_node="model")
    memory.call(saver, "flush")
    assert max(map(len, model.requests)) <= 10
    assert_short_and_valid(loaded(memory, graph, config))
    assert memory.call(saver, "erase", config, ["h0"]) == ["h0"]
    assert user(10) in memory.call(saver, "search", config, "10")
    memory.call(saver, "copy_thread", "t", "copy")
    memory.call(saver, "prune", ["t"])
    assert memory.call(saver, "restore", config) == 27
    for each in (config, as_ann("copy")):
        assert memory.call(CompactingSaver(inner), "history", each) == transcript(14)[1:]
    assert inner.keys_of_parts == {"thread_id", "checkpoint_ns", "checkpoint_id", "actor_id"}


def test_a_call_with_a_config_never_borrows_the_keys_of_another(sync):
    saver = CompactingSaver(PerActor(), **SMALL, time_travel=False)
    for n in range(6):
        talk(sync, chat(saver), [n], as_ann("t"))
    assert len(list(chat(saver).get_state_history(as_ann("t")))) == 1
    with pytest.raises(KeyError, match="actor_id"):
        saver.history(CONFIG)
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    with pytest.raises(KeyError, match="actor_id"):
        saver.copy_thread("t", "copy")


@pytest.mark.parametrize("full_state", [True, False])
def test_a_wrapper_that_walks_a_delta_channels_ancestors_causes_no_replay_at_each(memory, full_state):
    class Counting(InMemorySaver):
        replays = 0

        def get_delta_channel_history(self, *, config, channels):
            Counting.replays += 1
            return super().get_delta_channel_history(config=config, channels=channels)

    class Walking(Wrapper):
        """As the Agent Server's, it has the base class's `get_delta_channel_history`."""

        def __init__(self, saver):
            super().__init__(saver)
            self.aget_tuple, self.aput, self.aput_writes = saver.aget_tuple, saver.aput, saver.aput_writes

    saver = CompactingSaver(Counting(), trigger=("messages", 40), full_state=full_state)
    graph, replays = chat(Walking(saver), state=DeltaState), []
    for n in range(0, 30, 2):
        Counting.replays = 0
        memory.call(graph, "invoke", {"messages": [*transcript([n]), user(n + 1)]}, CONFIG)
        replays.append(Counting.replays)
    assert max(replays) <= 3  # one at loading, and two more in a turn that compacts
    assert memory.call(saver, "history", CONFIG) == transcript(30)
    assert (loaded(memory, graph) == transcript(30)) == full_state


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


@pytest.mark.warns("cannot prune, so erased messages stay")
@pytest.mark.parametrize("ttl", [None, 600])
@pytest.mark.parametrize("kind", ["valkey", "mongodb", "dynamodb"])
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
