"""The working parts of one saver (`Engine`), and one caller's use of them on one thread (`Scope`)."""

import asyncio
import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from ..adapter.calls import ModelCall
from ..adapter.channels import live_list
from ..adapter.loop import live_channels
from ..adapter.names import PRIVATE_KEY
from ..adapter.store import Store, WouldBlock, address, own_keys, running_loop
from ..archive.pages import Pager
from ..archive.parts import Archive, Part
from ..archive.records import Head, served
from ..caches import ThreadCache
from ..plan.messages import Item
from ..recall.search import Searcher
from ..reports import Compaction, Reporter, describe
from ..settings import Settings
from ..workers import Workers
from .models import Models
from .threads import MOST_THREADS, Job, Threads

_MOST_LAST_CALLS = 128
_everyone: weakref.WeakSet[Shared] = weakref.WeakSet()


class Shared:
    """What a saver shares with the copies that LangGraph makes of it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.reporter = settings, Reporter(settings.on_compaction)
        self.honours_namespaces: bool | None = None
        self.start_over()
        _everyone.add(self)

    def start_over(self) -> None:
        """A forked process has its parent's locks and jobs, but none of the threads that would finish them."""
        self.threads = Threads(self._settings.policy.counter)
        self.pager, self.searcher, self.models = Pager(), Searcher(), Models()
        self.last_calls = ThreadCache[tuple[ModelCall, list[Item]]](_MOST_LAST_CALLS)
        """By a list's origin, the last call of the summarizer's own model, and the list that its node had."""
        self.last_keys = ThreadCache[dict[str, Any]](MOST_THREADS)
        """The plain keys that each thread's config last had, for `prune` and `copy_thread`, which take no config."""
        self.jobs = Workers(16 if self._settings.background else 64)
        # Two pools for async callers, so that a read never queues behind those who wait for a model.
        self.readers, self.waiters = Workers(64), Workers(256)
        self.needed_loops: list[asyncio.AbstractEventLoop | None] = []
        """One for each job that has yet to end: the event loop that must keep running for it, if any."""


def _after_fork() -> None:
    for shared in list(_everyone):
        shared.start_over()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Engine:
    settings: Settings
    saver: BaseCheckpointSaver[Any]
    """The one that stores, under any other `CompactingSaver`."""
    shared: Shared

    @cached_property
    def key(self) -> str:
        """The config key under which a run's saves and tasks find the run."""
        return f"{PRIVATE_KEY}compacting_saver:{self.settings.channel}"

    async def read[T](self, work: Callable[[], T]) -> T:
        """Do work that only reads: on the event loop, or from the start again on a worker if it has to block."""
        try:
            return work()
        except WouldBlock:
            pass
        return await self.off_loop(work)

    async def off_loop[T](self, work: Callable[[], T], may_wait: bool = False) -> T:
        """Do `work` on a worker. `may_wait` says that it may wait for a summarizer."""
        workers = self.shared.waiters if may_wait else self.shared.readers
        return await asyncio.wrap_future(workers.submit(work))

    def refuse_to_block(self, method: str) -> None:
        if (loop := running_loop()) and loop in self.shared.needed_loops:
            raise RuntimeError(f"{method}() would block the event loop that its jobs need; use `await a{method}()`")

    def forget(self, thread_id: str) -> None:
        """Drop the copies of a thread's text that are kept for speed."""
        for keeper in (self.shared.pager, self.shared.searcher):
            keeper.cache.forget(thread_id)
        self.shared.last_calls.forget(thread_id)

    def delete(self, thread_id: str) -> None:
        """Stop a thread's jobs before it is deleted, and let one finish the writes that it has begun."""
        self.forget(thread_id)
        self.shared.last_keys.take(thread_id, None)
        if thread := self.shared.threads.delete(thread_id):
            with thread.writing:
                pass


class Scope:
    """One caller's work on one namespace of one thread."""

    def __init__(self, engine: Engine, config: RunnableConfig, is_async: bool = False, remember: bool = True) -> None:
        where = config["configurable"]
        self.engine, self.config, self.settings, self.reporter = engine, config, engine.settings, engine.shared.reporter
        self.limits = engine.settings.limits_for(config)
        self.store = Store(engine.saver, asyncio.get_running_loop() if is_async else None, own_keys(config))
        self.thread = engine.shared.threads.get(str(where["thread_id"]), remember)
        if plain := {key: value for key, value in self.store.keys.items() if isinstance(value, str | int | UUID)}:
            engine.shared.last_keys.put(self.thread.id, None, plain)
        self.namespace: str = where.get("checkpoint_ns") or ""
        self.named_id: str | None = where.get("checkpoint_id")
        self.state = self.thread.namespace(self.namespace)
        self.is_in_task = False
        """The caller is a node or a tool of a run on this very thread."""

    def at(self, checkpoint_id: str | None = None) -> RunnableConfig:
        return address(self.thread.id, self.namespace, checkpoint_id)

    def within(self, namespace: str) -> Scope:
        scope = copy.copy(self)
        scope.namespace, scope.state = namespace, self.thread.namespace(namespace)
        return scope

    def archive(self, staged: list[Part] | None = None) -> Archive:
        return Archive(self.store, self.thread.id, self.thread.notes, staged or ())

    def head(self, checkpoint_id: str | None = None) -> Head | None:
        name, stored = self.settings.channel, self.store.get(self.at(checkpoint_id))
        return Head.of(self.store, served(stored, name), name, self.state.channel) if stored else None

    def callers_list(self) -> list[Item]:
        """The list of the running graph whose task has this config, if any. To a subgraph, that is its parent's."""
        return live_list(live_channels(self.config), self.settings.channel)

    def can_archive(self) -> bool:
        shared = self.engine.shared
        if not shared.honours_namespaces:
            shared.honours_namespaces = self.archive().honours_namespaces()
        if not shared.honours_namespaces:
            message = "%s ignores checkpoint_ns, so there is nowhere to archive; wrap a saver that supports subgraphs."
            self.reporter.warn_once("namespaces", message, type(self.store.saver).__name__)
        return shared.honours_namespaces

    def in_background(self, job: Job, work: Callable[[], object], may_queue: bool = False) -> None:
        """Have a worker do `work` for `job`. If the job is busy the work is dropped, unless it `may_queue`."""
        shared, summarizer = self.engine.shared, self.settings.summarizer
        loop = self.store.loop if summarizer and summarizer.only_async else self.store.needed_loop
        needed, needed_loops = loop if self.settings.background else None, shared.needed_loops

        def submit(on_worker: Callable[[], None]) -> None:
            needed_loops.append(needed)
            shared.jobs.submit(on_worker)

        def harmless_work() -> None:
            try:
                with self.reporting_faults():
                    work()
            finally:
                needed_loops.remove(needed)

        job.start(submit, harmless_work, self.store.loop, self.namespace if may_queue else None)

    @contextlib.contextmanager
    def reporting_faults(self) -> Iterator[None]:
        """Report a fault in a compaction to the log and to `on_compaction`, and go on."""
        try:
            yield
        except Exception as error:
            self.store.will_block()  # `on_compaction` is never called on an event loop
            self.report_fault("trigger", error)

    @contextlib.contextmanager
    def logging_faults(self, consequence: str) -> Iterator[None]:
        """Report a fault to the log alone, and go on."""
        try:
            yield
        except Exception as error:
            self.reporter.fault(self.thread.id, consequence, error)

    def report_fault(self, reason: str, error: Exception) -> None:
        self.reporter.fault(self.thread.id, "was not compacted, and is as it was", error)
        self.reporter.announce(self.report(reason, error))

    def report(self, reason: str, error: BaseException | None) -> Compaction:
        """The report of a compaction that did nothing, to be filled in."""
        why, now = describe(error) if error else None, datetime.now(UTC)
        return Compaction(thread_id=self.thread.id, checkpoint_ns=self.namespace, time=now, reason=reason, error=why)
