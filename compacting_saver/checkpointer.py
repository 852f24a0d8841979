"""The checkpointer that LangGraph sees: it stores first, then lets the watcher look, then does the watcher's chore."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from .forwarding import ForwardingSaver
from .jobs.compactor import Compactor
from .jobs.reports import Reporter
from .jobs.subgraphs import parent_has_moved_on, with_parents_folds
from .jobs.task import Task
from .jobs.threads import Conversation, Threads
from .jobs.watcher import Chore, Watcher
from .jobs.workers import Workers
from .settings import Settings
from .storage.codec import Codec
from .storage.listing import Listing
from .storage.pages import Pager
from .storage.search import Searcher
from .storage.slots import delta_counters
from .storage.store import Store, address

T = TypeVar("T")

AWAITED_WORKERS = 64
"""How many async callers can wait for this library at once."""


class Checkpointer(ForwardingSaver):
    def __init__(self, inner: BaseCheckpointSaver[Any], settings: Settings) -> None:
        super().__init__(inner)
        self._settings = settings
        self._threads = Threads(settings.policy.counter)
        self._reporter = Reporter(settings.on_compaction)
        self._compactor = Compactor()
        self._watcher = Watcher(settings, self._reporter, self._compactor)
        self._awaited = Workers(AWAITED_WORKERS)
        self._codec, self._pager, self._searcher = Codec(settings.channel), Pager(), Searcher()
        self._takes_task_path = all(
            len(inspect.signature(m).parameters) != 3 for m in (inner.put_writes, inner.aput_writes)
        )

    def _of_task(self, config: RunnableConfig) -> Conversation:
        """The conversation of the graph that a node or tool runs in. Its namespace is the task's, less one level."""
        configurable = config.get("configurable", {})
        if configurable.get("thread_id") is None:
            raise ValueError(
                "this step needs a thread; compile the graph with the saver, and invoke it with a thread_id"
            )
        return self._threads.of(
            address(configurable["thread_id"], configurable.get("checkpoint_ns", "").rpartition("|")[0])
        )

    def _do(self, work: Callable[[Task], T], conversation: Conversation, config: RunnableConfig) -> T:
        return work(Task(self._settings, self._reporter, conversation, self.inner, config, None))

    async def _ado(self, work: Callable[[Task], T], conversation: Conversation, config: RunnableConfig) -> T:
        task = Task(self._settings, self._reporter, conversation, self.inner, config, asyncio.get_running_loop())
        return await self._off_loop(lambda: work(task))

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._awaited.submit(work))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        conversation = self._threads.of(config)
        stored = self._codec.reader(self.inner, conversation.graph).get_tuple(config)
        saved = self._watcher.loaded(conversation, config, stored)
        return saved and self._for_subgraph(conversation, config, saved)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        conversation = self._threads.of(config)
        stored = await self._codec.reader(self.inner, conversation.graph).aget_tuple(config)
        saved = self._watcher.loaded(conversation, config, stored)
        return saved and await self._afor_subgraph(conversation, config, saved)

    def _for_subgraph(
        self, conversation: Conversation, config: RunnableConfig, saved: CheckpointTuple
    ) -> CheckpointTuple:
        stale = parent_has_moved_on(conversation, config, saved, self._settings.channel)
        return self._do(partial(with_parents_folds, config, saved), conversation, config) if stale else saved

    async def _afor_subgraph(
        self, conversation: Conversation, config: RunnableConfig, saved: CheckpointTuple
    ) -> CheckpointTuple:
        stale = parent_has_moved_on(conversation, config, saved, self._settings.channel)
        return await self._ado(partial(with_parents_folds, config, saved), conversation, config) if stale else saved

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        listing = Listing(config, limit)
        for attempt in listing.attempts():
            with attempt as rows:
                found = listing.visible(self.inner.list(config, filter=filter, before=before, limit=rows))
                if config and listing.is_replay:
                    # Read to the end first: a saver may hold its lock while it lists.
                    found = (self._for_subgraph(self._threads.of(config), config, saved) for saved in [*found])
                yield from found

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing, held = Listing(config, limit), []
        for attempt in listing.attempts():
            with attempt as rows:
                async for stored in self.inner.alist(config, filter=filter, before=before, limit=rows):
                    for saved in listing.visible([stored]):
                        if listing.is_replay:
                            held.append(saved)
                        else:
                            yield saved
        for saved in held:
            assert config
            yield await self._afor_subgraph(self._threads.of(config), config, saved)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        conversation = self._threads.of(config)
        encoded, versions = self._to_store(conversation, checkpoint, new_versions)
        stored = self.inner.put(config, encoded, metadata, versions)
        self._watch(conversation, config, self._watcher.saved, checkpoint, metadata)
        return stored

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        conversation = self._threads.of(config)
        encoded, versions = self._to_store(conversation, checkpoint, new_versions)
        stored = await self.inner.aput(config, encoded, metadata, versions)
        await self._awatch(conversation, config, self._watcher.saved, checkpoint, metadata)
        return stored

    def _to_store(
        self, conversation: Conversation, checkpoint: Checkpoint, new_versions: ChannelVersions
    ) -> tuple[Checkpoint, ChannelVersions]:
        versions = self._watcher.versions_to_store(conversation, checkpoint, new_versions)
        return self._codec.encoded(self.inner, conversation.graph, checkpoint, versions), versions

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.inner.put_writes(config, writes, task_id, *(task_path,) * self._takes_task_path)
        if self._watcher.cares_for(writes):
            self._watch(self._threads.of(config), config, self._watcher.wrote, writes)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.inner.aput_writes(config, writes, task_id, *(task_path,) * self._takes_task_path)
        if self._watcher.cares_for(writes):
            await self._awatch(self._threads.of(config), config, self._watcher.wrote, writes)

    def _chore(
        self, conversation: Conversation, config: RunnableConfig, look: Callable[..., Any], *args: Any
    ) -> Chore | None:
        """The checkpoint is safe by now, and nothing that we find in it may fail the turn."""
        try:
            chore: Chore | None = look(conversation, config, *args)
        except Exception as error:
            message = "Thread %r is not compacted: measuring its list raised %s. Check token_counter and the messages."
            self._reporter.warn_once("measuring", message, conversation.thread.id, type(error).__name__)
            return None
        return chore

    def _watch(self, conversation: Conversation, config: RunnableConfig, look: Callable[..., Any], *args: Any) -> None:
        if chore := self._chore(conversation, config, look, *args):
            self._do(chore, conversation, config)

    async def _awatch(
        self, conversation: Conversation, config: RunnableConfig, look: Callable[..., Any], *args: Any
    ) -> None:
        find = partial(self._chore, conversation, config, look, *args)
        if chore := find() if self._settings.policy.counter.local else await self._off_loop(find):
            await self._ado(chore, conversation, config)

    def delete_thread(self, thread_id: str) -> None:
        self._forget([thread_id])
        self.inner.delete_thread(thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._off_loop(lambda: self._forget([thread_id]))
        await self.inner.adelete_thread(thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self.inner.prune(self._prunable(thread_ids, strategy, Store(self.inner)), strategy=strategy)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        store = Store(self.inner, asyncio.get_running_loop())
        await self.inner.aprune(
            await self._off_loop(lambda: self._prunable(thread_ids, strategy, store)), strategy=strategy
        )

    def _prunable(self, thread_ids: Sequence[str], strategy: str, store: Store) -> Sequence[str]:
        """A delta channel lives in its checkpoint's ancestors, and only the Postgres saver is known to spare them."""
        if isinstance(thread_ids, str):
            raise TypeError(f"thread_ids={thread_ids!r} must be a list of ids, not one string")
        if strategy == "delete":
            self._forget(thread_ids)
        if strategy == "delete" or any(cls.__name__ == "BasePostgresSaver" for cls in type(self.inner).__mro__):
            return thread_ids
        safe = [t for t in thread_ids if not ((head := store.get(address(t))) and delta_counters(head.metadata))]
        if len(safe) < len(thread_ids):
            message = (
                "prune skips threads with a DeltaChannel, whose state %s might lose; call inner.prune if it cannot."
            )
            self._reporter.warn_once("prune", message, type(self.inner).__name__)
        return safe

    def _forget(self, thread_ids: Sequence[str]) -> None:
        for thread_id in map(str, thread_ids):
            for cache in (self._codec, self._pager, self._searcher):
                cache.forget(thread_id)
            if thread := self._threads.delete(thread_id):
                with thread.writing:  # lets a job finish the writes that it has begun
                    pass
