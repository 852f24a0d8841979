"""The main job, on each store and through each interface."""

import asyncio
import inspect
from datetime import datetime

import pytest
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    PREFIX,
    SMALL,
    Model,
    assert_short_and_valid,
    call,
    chat,
    loaded,
    result,
    summarizer,
    talk,
    tokens,
    transcript,
    user,
)


def test_a_long_chat_stays_short_and_comes_back_whole_after_a_restart(store, durability, warned):
    graph = chat(CompactingSaver(store.connect(), **SMALL))
    for n in range(15):
        talk(store, graph, [n], durability=durability)
        assert_short_and_valid(loaded(store, graph))
    assert store.call(CompactingSaver(store.connect()), "history", CONFIG) == transcript(15)
    assert warned() == []


def test_a_short_chat_is_left_untouched(store):
    inner = store.connect()
    talk(store, chat(CompactingSaver(inner)), 10)
    assert loaded(store, chat(inner)) == transcript(10)
    assert {saved.config["configurable"]["checkpoint_ns"] for saved in store.call(inner, "list", CONFIG)} == {""}


def test_the_model_gets_one_summary_and_each_span_is_read_once(store, durability):
    writer, model = summarizer(), Model()
    talk(store, chat(CompactingSaver(store.connect(), writer, **SMALL), model), 20, durability=durability)
    assert model.requests[-1][0].content.startswith(f"{PREFIX}\n\nNotes.\n\nFrom the earlier")
    assert [writer.read.count(f'"user">question <{n}>') for n in range(17)] == [1] * 17


def test_taking_the_wrapper_away_lets_the_thread_go_on(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), 11)
    bare = chat(store.connect())
    talk(store, bare, [11, 12])
    assert loaded(store, bare)[0].content.startswith(PREFIX)
    assert store.call(saver, "history", CONFIG) == transcript(13)


def test_the_archive_is_hidden_from_list_and_never_the_bare_savers_latest(store):
    inner = store.connect()
    saver, other = CompactingSaver(inner, **SMALL), {"configurable": {"thread_id": "other"}}
    talk(store, chat(saver), 6)
    talk(store, chat(saver), 6, other)
    assert store.call(inner, "list", CONFIG, limit=1)[0].config["configurable"]["checkpoint_ns"] == ""
    assert len(store.call(inner, "list", CONFIG)) > len(store.call(saver, "list", CONFIG)) == 18
    assert [len(store.call(saver, "list", None, limit=n)) for n in (1, 19, 36, 99)] == [1, 19, 36, 36]
    assert not any(write[1].startswith("__comp") for s in store.call(saver, "list", None) for write in s.pending_writes)


def test_delete_thread_takes_the_archive_too(store):
    inner = store.connect()
    saver = CompactingSaver(inner, **SMALL)
    talk(store, chat(saver), 10)
    assert store.call(saver, "search", CONFIG, "question")
    store.call(saver, "delete_thread", "t")
    assert store.call(inner, "list", None) == []
    assert store.call(saver, "history", CONFIG) == store.call(saver, "search", CONFIG, "question") == []


def test_history_comes_in_pages(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), 20)
    pages = [store.call(saver, "history", CONFIG, limit=7)]
    while pages[0]:
        pages.insert(0, store.call(saver, "history", CONFIG, limit=7, before=pages[0][0].id))
    assert [message for page in pages for message in page] == transcript(20)
    assert store.call(saver, "history", CONFIG, before="h3") == transcript(3)
    assert store.call(saver, "history", CONFIG, limit=0) == []
    with pytest.raises(ValueError, match="before='nobody'"):
        store.call(saver, "history", CONFIG, before="nobody")


def test_compact_ignores_the_trigger_and_reports_what_it_did(store):
    seen = []
    saver = CompactingSaver(store.connect(), trigger=None, keep=("messages", 2), on_compaction=seen.append)
    graph = chat(saver)
    talk(store, graph, 30)
    done = store.call(saver, "compact", CONFIG)
    assert (done.thread_id, done.reason, done.strategy, done.error) == ("t", "manual", "Digest", None)
    assert (done.messages_before, done.messages_after) == (60, 4)
    assert done.tokens_after == tokens(loaded(store, graph)) < done.tokens_before == tokens(transcript(30))
    assert store.call(saver, "compact", CONFIG) is None
    assert store.call(saver, "compactions", CONFIG) == seen == [done]


@pytest.mark.parametrize("turns", [8, 9])
def test_restore_gives_the_bare_saver_the_originals(store, turns):
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), turns)
    assert store.call(saver, "restore", CONFIG) == 2 * turns
    assert loaded(store, chat(saver)) == transcript(turns)
    bare = chat(store.connect())
    talk(store, bare, [turns])
    assert loaded(store, bare) == transcript(turns + 1)


def test_a_poor_summary_can_be_redone(memory):
    inner = memory.connect()
    talk(memory, chat(CompactingSaver(inner, summarizer=lambda _: "poor", **SMALL)), 8)
    saver = CompactingSaver(inner, summarizer=lambda messages: f"good, of {len(messages)}", **SMALL)
    memory.call(saver, "restore", CONFIG)
    memory.call(saver, "compact", CONFIG)
    assert loaded(memory, chat(saver))[0].content.endswith("good, of 12")


def test_edits_and_a_cleared_list_show_in_history_as_on_the_bare_saver(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    graph = chat(saver)
    talk(store, graph, 6)
    store.call(graph, "update_state", CONFIG, {"messages": [user(5, "edited")]})
    talk(store, graph, range(6, 10))
    assert store.call(saver, "history", CONFIG)[10].content == "edited"
    store.call(graph, "update_state", CONFIG, {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]})
    talk(store, graph, range(10, 16))
    assert store.call(saver, "history", CONFIG) == transcript(range(10, 16))


@pytest.mark.parametrize("name", ["sqlite-sync", "postgres-sync"])
def test_the_inner_savers_encryption_covers_summaries_and_originals(open_store, name):
    store, serde = open_store(name), EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    saver = CompactingSaver(store.connect(serde), summarizer=lambda _: "a question, in sum", **SMALL)
    talk(store, chat(saver), 10)
    tables = ["writes"] if store.kind == "sqlite" else ["checkpoint_blobs", "checkpoint_writes"]
    rows = [row for table in ["checkpoints", *tables] for row in store.sql(f"SELECT * FROM {table}")]
    assert "__compacting_saver__" in str(rows)
    assert "question" not in str(rows)
    assert saver.history(CONFIG) == transcript(10)


def test_a_strict_allowlist_reads_everything_back():
    saver = CompactingSaver(InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None)), **SMALL)
    clone = saver.with_allowlist([("some.module", "Type")])
    assert clone.inner is not saver.inner
    assert clone.serde is clone.inner.serde
    for n in range(10):
        chat(clone).invoke({"messages": [user(n)]}, CONFIG)
    assert saver.history(CONFIG) == transcript(10)
    assert len(saver.compactions(CONFIG)) == 7


@pytest.mark.parametrize("name", ["memory-async", "sqlite-async", "postgres-async"])
def test_it_passes_as_much_of_the_conformance_suite_as_the_inner_saver(open_store, name):
    store = open_store(name)

    def outcome(wrap):
        inner = store.connect()

        @checkpointer_test(name=name)
        async def factory():
            yield wrap(inner)

        return {
            name: (r.detected, r.passed, r.tests_passed) for name, r in store.run(validate(factory)).results.items()
        }

    bare = outcome(lambda inner: inner)
    assert bare["put"][1]
    wrapped = outcome(CompactingSaver)
    assert {name: wrapped[name] for name in bare if bare[name][0]} == {name: r for name, r in bare.items() if r[0]}
    assert wrapped["copy_thread"][1]


def test_every_public_member_of_the_base_class_is_forwarded():
    members = {name for name in vars(BaseCheckpointSaver) if not name.startswith("_")}
    inherited = {n for n in members if inspect.getattr_static(CompactingSaver, n) is vars(BaseCheckpointSaver)[n]}
    assert inherited == {"get", "aget"}  # which call get_tuple
    assert "task_path" in inspect.signature(CompactingSaver.put_writes).parameters


def test_a_saver_that_is_only_async_is_never_called_synchronously():
    class OnlyAsync(BaseCheckpointSaver):
        def __init__(self):
            super().__init__()
            memory = InMemorySaver()
            for name in ("aget_tuple", "alist", "aput", "aput_writes", "get_next_version"):
                setattr(self, name, getattr(memory, name))

    async def main():
        saver = CompactingSaver(OnlyAsync(), **SMALL)
        for n in range(10):
            await chat(saver).ainvoke({"messages": [user(n)]}, CONFIG)
        return await saver.ahistory(CONFIG), await saver.acompactions(CONFIG)

    history, compactions = asyncio.run(main())
    assert history == transcript(10)
    assert len(compactions) == 7


def test_a_thread_id_need_not_be_a_string(store):
    saver, config = CompactingSaver(store.connect(), **SMALL), {"configurable": {"thread_id": 7}}
    talk(store, chat(saver), 6, config)
    assert store.call(saver, "history", config) == transcript(6)


@pytest.mark.parametrize("artifact", [{"at": [1, 2]}, {"when": datetime(2020, 1, 1), "at": (1, 2)}])
def test_the_inner_saver_stores_the_very_bytes_that_it_would_have_made_itself(artifact):
    inner = InMemorySaver()
    saver, odd = CompactingSaver(inner), result(0).model_copy(update={"artifact": artifact})
    graph = chat(saver)
    graph.update_state(
        CONFIG, {"messages": [user(0), call(0, city="Oslo"), odd, *transcript(range(10, 20))]}, as_node="model"
    )
    for n in range(1, 4):
        messages = graph.invoke({"messages": [user(n)]}, CONFIG)["messages"]
        version = inner.get(CONFIG)["channel_versions"]["messages"]
        assert inner.blobs["t", "", "messages", version] == inner.serde.dumps_typed(messages)
        ours, theirs = (each.get(CONFIG)["channel_values"]["messages"] for each in (saver, inner))
        assert [(m, m.model_fields_set) for m in ours] == [(m, m.model_fields_set) for m in theirs]
        ours[1].tool_calls[0]["args"].clear()  # which no later load may show


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "content", "edited"),
        lambda m: m.tool_calls[0]["args"].update(city="Bergen"),
        lambda m: m.additional_kwargs.update(seen=True),
        lambda m: setattr(m, "rating", 5),
    ],
)
def test_an_edit_in_place_is_stored(store, edit):
    def editor(state):
        if state["messages"][-1].id == "h9":
            edit(state["messages"][1])

    graph, expected = chat(CompactingSaver(store.connect()), before=editor), call(0, city="Oslo")
    store.call(graph, "invoke", {"messages": [user(0), call(0, city="Oslo"), result(0)]}, CONFIG)
    talk(store, graph, range(1, 12))
    edit(expected)
    assert loaded(store, graph)[1] == expected
