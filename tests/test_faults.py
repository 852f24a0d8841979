"""Failing stores, damaged archives, slow summaries, load, and processes that die."""

import asyncio
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from compacting_saver import ArchiveError, CompactingSaver

from .support import (
    CONFIG,
    PREFIX,
    SMALL,
    assert_short_and_valid,
    chat,
    filler,
    ids,
    loaded,
    summarizer,
    talk,
    transcript,
    user,
    without_notes,
)


class Gate:
    """A summarizer that waits until it is let through."""

    def __init__(self):
        self.entered, self.open, self.read = threading.Event(), threading.Event(), []

    def __call__(self, messages):
        self.entered.set()
        assert self.open.wait(60)
        self.read += [message.id for message in messages if message.id]
        return "notes"


class Refusing(InMemorySaver):
    refuses = None

    def put(self, config, checkpoint, metadata, new_versions):
        self.check("archive" if config["configurable"]["checkpoint_ns"] else "checkpoint", checkpoint)
        return super().put(config, checkpoint, metadata, new_versions)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.check("record" if writes[0][0].startswith("__compacting") else "write", writes)
        super().put_writes(config, writes, task_id, task_path)

    def check(self, kind, value):
        if kind == self.refuses or (self.refuses == "large" and len(self.serde.dumps_typed(value)[1]) > 400_000):
            raise OSError(f"{kind} refused")


@pytest.mark.parametrize("kind", ["archive", "record"])
def test_a_failed_write_leaves_the_thread_as_it_was_and_the_summary_is_not_paid_again(memory, kind, warned):
    inner, writer, seen = Refusing(), summarizer(), []
    saver = CompactingSaver(inner, writer, on_compaction=seen.append, **SMALL)
    graph, inner.refuses = chat(saver), kind
    talk(memory, graph, 4)
    assert loaded(memory, graph) == transcript(4)
    assert [(c.strategy, c.error) for c in seen] == [("", "OSError")]
    assert len(warned()) == 1
    inner.refuses = None
    talk(memory, graph, [4])
    assert_short_and_valid(loaded(memory, graph))
    assert [writer.read.count(f'"user">question <{n}>') for n in range(3)] == [1, 1, 1]
    assert memory.call(saver, "history", CONFIG) == transcript(5)


def test_no_archive_write_is_over_400_kb_however_large_the_span_or_a_message(memory):
    inner = Refusing()
    messages = [*(user(n, filler(4000)) for n in range(100)), user(100, filler(300_000)), *transcript(range(101, 140))]
    chat(inner).update_state(CONFIG, {"messages": messages}, as_node="model")
    saver, inner.refuses = CompactingSaver(inner, **SMALL), "large"
    assert memory.call(saver, "compact", CONFIG).messages_after == 6
    assert memory.call(saver, "history", CONFIG) == messages


@pytest.mark.parametrize("name", ["sqlite-sync", "postgres-async"])
@pytest.mark.parametrize("damage", ["missing", "garbled"])
def test_a_damaged_part_is_named_and_the_thread_goes_on(open_store, name, damage, warned):
    store = open_store(name)
    talk(store, chat(CompactingSaver(store.connect(), **SMALL)), 10)
    ((part,),) = store.sql("SELECT checkpoint_ns FROM checkpoints WHERE checkpoint_ns LIKE '%-7-%'")
    garble = "checkpoints SET checkpoint = x'c1'" if store.kind == "sqlite" else "checkpoint_blobs SET blob = '\\xc1'"
    store.sql(
        f"{'DELETE FROM checkpoints' if damage == 'missing' else f'UPDATE {garble}'} WHERE checkpoint_ns = '{part}'"
    )
    saver = CompactingSaver(store.connect(), **SMALL)
    talk(store, chat(saver), range(10, 16))
    assert_short_and_valid(loaded(store, chat(saver)))
    for method in ("history", "restore"):
        with pytest.raises(ArchiveError, match=f"{part}.* of thread 't'"):
            store.call(saver, method, CONFIG)
    left = transcript([*range(7), *range(8, 16)])
    assert store.call(saver, "history", CONFIG, skip_missing=True) == left
    assert store.call(saver, "history", CONFIG, limit=20, skip_missing=True) == left[-20:]
    assert store.call(saver, "search", CONFIG, "question 3", 1)[0].id in ("h3", "re-h3")
    assert ["search covers only what is left" in warning for warning in warned()] == [True]


def test_turns_that_arrive_while_a_summary_is_written_do_not_wait_and_survive(store):
    gate = Gate()
    saver = CompactingSaver(store.connect(), summarizer=gate, background=True, **SMALL)
    graph = chat(saver)
    talk(store, graph, 4)
    assert gate.entered.wait(10)
    talk(store, graph, [4])
    talk(store, chat(store.connect()), [5])  # as another process would
    gate.open.set()
    store.call(saver, "flush")
    assert_short_and_valid(loaded(store, graph))
    assert loaded(store, graph)[0].text == f"{PREFIX}\n\nnotes"
    assert store.call(saver, "history", CONFIG) == transcript(6)
    assert len(gate.read) == len(set(gate.read))


def test_an_edit_inside_a_span_that_is_being_summarized_is_not_undone(store):
    gate = Gate()
    saver = CompactingSaver(store.connect(), summarizer=gate, background=True, **SMALL)
    talk(store, chat(saver), 4)
    assert gate.entered.wait(10)
    store.call(chat(store.connect()), "update_state", CONFIG, {"messages": [user(0, "edited")]})
    gate.open.set()
    store.call(saver, "flush")
    assert_short_and_valid(loaded(store, chat(saver)))
    assert store.call(saver, "history", CONFIG) == [user(0, "edited"), *transcript(4)[1:]]


@pytest.mark.parametrize("by", ["this process", "another"])
@pytest.mark.parametrize("reused", [False, True])
def test_no_job_brings_a_deleted_thread_back(store, by, reused):
    gate, inner = Gate(), store.connect()
    saver = CompactingSaver(inner, summarizer=gate, background=True, **SMALL)
    talk(store, chat(saver), 4)
    assert gate.entered.wait(10)
    store.call(saver if by == "this process" else store.connect(), "delete_thread", "t")
    talk(store, chat(saver), [9] * reused)
    gate.open.set()
    store.call(saver, "flush")
    assert len(store.call(inner, "list", None)) == 3 * reused


def test_a_delete_between_the_last_look_and_the_write_wins_too():
    class DeletedMidway(InMemorySaver):
        def put_writes(self, config, writes, task_id, task_path=""):
            if writes[0][0].startswith("__compacting"):
                self.delete_thread("t")
            super().put_writes(config, writes, task_id, task_path)

    inner = DeletedMidway()
    chat(CompactingSaver(inner, **SMALL)).update_state(CONFIG, {"messages": transcript(5)}, as_node="model")
    assert (list(inner.list(None)), dict(inner.writes), dict(inner.blobs)) == ([], {}, {})


def test_a_thread_that_outruns_its_summarizer_stays_bounded_and_each_span_is_still_read_once(store):
    gate = Gate()
    saver = CompactingSaver(store.connect(), summarizer=gate, background=True, **SMALL)
    graph = chat(saver)
    talk(store, graph, 4)
    assert gate.entered.wait(10)
    for n in range(4, 40):
        talk(store, graph, [n])
        assert_short_and_valid(loaded(store, graph), 17)
    gate.open.set()
    store.call(saver, "flush")
    short = loaded(store, graph)
    assert_short_and_valid(short)
    assert short[0].text == f"{PREFIX}\n\nnotes"
    assert gate.read + ids(without_notes(short)[1:]) == ids(transcript(40))
    assert store.call(saver, "history", CONFIG) == transcript(40)


@pytest.mark.parametrize("name", ["memory-sync", "postgres-async"])
def test_a_thousand_threads_that_cross_together_share_a_few_workers(open_store, name):
    store, gate = open_store(name), Gate()
    saver = CompactingSaver(store.connect(), summarizer=gate, background=True, **SMALL)
    graph, configs = chat(saver), [{"configurable": {"thread_id": f"t{n}"}} for n in range(1000)]
    before = threading.active_count()
    for config in configs:
        store.call(graph, "update_state", config, {"messages": transcript(4)}, as_node="model")
    assert threading.active_count() - before <= 45
    gate.open.set()
    store.call(saver, "flush")
    assert {len(loaded(store, graph, config)) for config in configs} == {6}


@pytest.mark.parametrize("background", [False, True])
def test_nothing_slow_runs_on_the_event_loop(open_store, background):
    store, threads = open_store("postgres-async"), set()

    def note(*_):
        threads.add(threading.current_thread())

    async def current():
        return threading.current_thread()

    settings = {"summarizer": lambda _: note() or "notes", "pin": note, "on_compaction": note, "background": background}
    saver = CompactingSaver(store.connect(), **settings, **SMALL)
    talk(store, chat(saver), 6)
    store.call(saver, "flush")
    assert threads
    assert store.run(current()) not in threads


def test_background_work_survives_the_end_of_its_event_loop():
    async def slow(messages):
        await asyncio.sleep(0.05)
        return "notes"

    saver = CompactingSaver(Refusing(), summarizer=slow, background=True, **SMALL)
    for n in range(4):
        asyncio.run(chat(saver).ainvoke({"messages": [user(n)]}, CONFIG))
    saver.flush()
    assert saver.status(CONFIG).summary == "notes"


def test_a_blocking_flush_on_the_loop_that_its_jobs_need_is_refused():
    async def main():
        gate = Gate()
        saver = CompactingSaver(Refusing(), summarizer=gate, background=True, **SMALL)
        await chat(saver).aupdate_state(CONFIG, {"messages": transcript(4)}, as_node="model")
        with pytest.raises(RuntimeError, match="await aflush"):
            saver.flush()
        gate.open.set()
        await saver.aflush()

    asyncio.run(main())


def python(*arguments, **options):
    return subprocess.Popen([sys.executable, *arguments], cwd=Path(__file__).parent.parent, text=True, **options)


def test_the_process_exits_cleanly_with_summaries_hanging():
    script = """
import time
from tests.support import *
saver = CompactingSaver(
    InMemorySaver(), summary_timeout=600, summarizer=lambda _: time.sleep(600), background=True, **SMALL
)
for n in range(50):
    chat(saver).update_state({"configurable": {"thread_id": n}}, {"messages": transcript(4)}, as_node="model")
"""
    process = python("-c", script, stderr=subprocess.PIPE)
    assert (process.communicate(timeout=90)[1], process.returncode) == ("", 0)


def test_processes_that_are_killed_at_random_lose_and_double_no_finished_turn(open_store):
    store, rng, finished = open_store("postgres-sync"), random.Random(0), []
    saver = CompactingSaver(store.connect())
    for wave in range(3):
        workers = [
            python("-m", "tests.doomed_worker", store.location, f"{wave}.{n}", stdout=subprocess.PIPE) for n in range(3)
        ]
        for worker in workers:
            finished += [worker.stdout.readline() for _ in range(25)]
        for worker in workers:
            time.sleep(rng.random() / 10)
            worker.kill()
            finished += worker.communicate()[0].splitlines(keepends=True)
    turns = [line.split() for line in finished if line.endswith("\n")]
    assert len(turns) >= 225
    for thread in {thread for thread, _ in turns}:
        config = {"configurable": {"thread_id": thread}}
        history = ids(saver.history(config))
        assert len(history) == len(set(history))
        assert all(history[history.index(turn) + 1] == f"re-{turn}" for name, turn in turns if name == thread)
        assert saver.compactions(config)
