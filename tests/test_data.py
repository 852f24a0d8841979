"""What is stored is what was written, and nothing that a graph wrote is deleted or hidden."""

import traceback
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph, add_messages
from pydantic import BaseModel

from compacting_saver import CompactingSaver

from .support import CONFIG, SMALL, call, chat, compacted, loaded, merge_by_id, result, talk, transcript, user


@pytest.mark.parametrize("new", [{"a": Decimal(100), "b": True}, {"b": True, "a": 100.0}, {"a": 100, "b": 1}])
def test_an_edit_that_compares_equal_is_stored(store, new):
    graph = chat(CompactingSaver(store.connect()))
    before = [*transcript(8), call(0, b=1, a=100), result(0)]
    store.call(graph, "update_state", CONFIG, {"messages": before}, as_node="model")
    talk(store, graph, [8])
    store.call(graph, "update_state", CONFIG, {"messages": [call(0, **new)]})
    assert repr(loaded(store, graph)[16].tool_calls[0]["args"]) == repr(new)


@pytest.mark.parametrize("listing_lags", [False, True])
def test_a_head_that_a_lagging_replica_does_not_show_is_no_reason_to_delete(listing_lags):
    class Lagging(InMemorySaver):
        lags = False

        def put_writes(self, config, writes, task_id, task_path=""):
            super().put_writes(config, writes, task_id, task_path)
            self.lags |= writes[0][0].startswith("__compacting")

        def get_tuple(self, config):
            return None if self.lags else super().get_tuple(config)

        def list(self, config, **kwargs):
            return iter(()) if self.lags and listing_lags else super().list(config, **kwargs)

    inner = Lagging()
    saver = CompactingSaver(inner, **SMALL)
    chat(saver).update_state(CONFIG, {"messages": transcript(5)}, as_node="model")
    assert inner.lags
    inner.lags = False
    assert saver.history(CONFIG) == transcript(5)


class LastPutWins(InMemorySaver):
    """As Redis, Valkey and the shallow savers do."""

    def __init__(self):
        super().__init__()
        self.heads = {}

    def put(self, config, checkpoint, metadata, new_versions):
        stored = super().put(config, checkpoint, metadata, new_versions)
        self.heads[stored["configurable"]["checkpoint_ns"]] = stored
        return stored

    def get_tuple(self, config):
        where = config["configurable"]
        head = None if where.get("checkpoint_id") else self.heads.get(where.get("checkpoint_ns", ""))
        return super().get_tuple(head or config)


def test_restore_refuses_where_it_could_hide_a_turn(memory):
    saver = CompactingSaver(LastPutWins(), **SMALL)
    graph = chat(saver)
    talk(memory, graph, 6)
    past = graph.get_state(CONFIG).config
    talk(memory, graph, range(6, 12))
    for config, options in ((past, {}), (past, {"offline": True}), (CONFIG, {})):
        with pytest.raises(RuntimeError, match="could hide a newer turn"):
            memory.call(saver, "restore", config, **options)
    assert memory.call(saver, "restore", CONFIG, offline=True) == 24
    assert loaded(memory, chat(saver.inner)) == transcript(12)


def test_restoring_a_past_checkpoint_leaves_the_head_alone(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), 6)
    past = store.call(chat(saver), "get_state", CONFIG).config
    talk(store, chat(saver), range(6, 12))
    assert store.call(saver, "restore", past) == 12
    assert loaded(store, chat(store.connect()), past) == transcript(6)
    assert store.call(saver, "history", CONFIG) == transcript(12)


class Cart(BaseModel):
    items: list


class Shop(TypedDict):
    messages: Annotated[list, add_messages]
    cart: Cart


@pytest.mark.parametrize("name", ["sqlite-sync", "sqlite-async", "postgres-sync"])
def test_restore_leaves_other_channels_alone_under_a_strict_allowlist(open_store, name):
    store = open_store(name)
    saver = CompactingSaver(store.connect(JsonPlusSerializer(allowed_msgpack_modules=None)), **SMALL)
    graph = chat(saver.with_allowlist([(__name__, "Cart")]), state=Shop)
    store.call(graph, "update_state", CONFIG, {"messages": transcript(9), "cart": Cart(items=["tea"])}, as_node="model")
    store.call(saver, "restore", CONFIG)
    assert store.call(graph, "get_state", CONFIG).values == {"messages": transcript(9), "cart": Cart(items=["tea"])}


def test_after_a_restart_no_guess_shows_what_a_delta_channels_reducer_redacted(store):
    def redacting(state, writes):
        merged = merge_by_id(state, writes)
        return [message.model_copy(update={"content": message.text.replace("4471", "****")}) for message in merged]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(redacting)]

    store.call(
        chat(CompactingSaver(store.connect()), state=State), "invoke", {"messages": [user(0, "PIN 4471")]}, CONFIG
    )
    restarted = CompactingSaver(store.connect())
    for method, *arguments in (["history"], ["search", "PIN"]):
        with pytest.raises(RuntimeError, match="reducer is unknown"):
            store.call(restarted, method, CONFIG, *arguments)
    loaded(store, chat(restarted, state=State))
    assert store.call(restarted, "history", CONFIG)[0].text == "PIN ****"


def test_nor_does_the_error_of_a_guess_that_fails(store):
    def from_events(state, writes):
        return [*state, *(user(0, event["text"].replace("4471", "****")) for write in writes for event in write)]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(from_events)]

    graph = StateGraph(State).add_node("quiet", lambda _: {}).add_edge(START, "quiet").compile(store.connect())
    store.call(graph, "invoke", {"messages": [{"text": "PIN 4471"}]}, CONFIG)
    with pytest.raises(RuntimeError, match="reducer is unknown") as raised:
        store.call(CompactingSaver(store.connect()), "history", CONFIG)
    assert "4471" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("hidden", ["artifact", "additional_kwargs", "response_metadata"])
def test_nor_does_a_guess_show_a_field_that_the_reducer_emptied(memory, hidden):
    def emptying(state, writes):
        return [m.model_copy(update={hidden: {}}) if m.type == "tool" else m for m in merge_by_id(state, writes)]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(emptying)]

    given = [user(0), call(0), result(0).model_copy(update={hidden: {"pin": 4471}})]
    memory.call(chat(CompactingSaver(memory.connect()), state=State), "invoke", {"messages": given}, CONFIG)
    with pytest.raises(RuntimeError, match="reducer is unknown"):
        memory.call(CompactingSaver(memory.connect()), "history", CONFIG)


def test_after_a_restart_history_reads_a_delta_channel_that_only_appends_dicts(store):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(lambda state, writes: [*state, *(m for each in writes for m in each)])]

    graph = chat(CompactingSaver(store.connect()), state=State)
    for n in range(2):
        store.call(graph, "invoke", {"messages": [{"role": "user", "content": f"Hi {n}"}]}, CONFIG)
    history = store.call(CompactingSaver(store.connect()), "history", CONFIG)
    assert [message.text for message in history] == ["Hi 0", "re: Hi 0", "Hi 1", "re: Hi 1"]


@pytest.mark.warns("was not compacted")
def test_a_fault_of_ours_logs_a_traceback_without_any_text(caplog):
    def pin(message):
        raise KeyError(message.text)

    messages = [user(0, "PIN " + str(4471)), *transcript(range(1, 6))]
    assert compacted(messages, pin=pin, **SMALL)[0] == messages
    assert "Traceback" in caplog.text
    assert "PIN 4471" not in caplog.text
