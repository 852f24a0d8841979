"""The checkpointer that LangGraph sees: it stores first, then lets the watcher look, then does the watcher's chore."""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from .forwarding import ForwardingSaver
from .jobs.engine import Engine
from .jobs.settings import Settings
from .jobs.subgraphs import parent_has_moved_on, with_parents_folds
from .jobs.threads import Conversation
from .storage import codec
from .storage.listing import Listing
from .storage.slots import delta_counters
from .storage.store import Store, address


class Checkpointer(ForwardingSaver):
    def __init__(self, inner: BaseCheckpointSaver[Any], settings: Settings) -> None:
        super().__init__(inner)
        self._engine = Engine(inner, settings)
        # Savers that are older than `task_path` take three arguments.
        self._takes_path = all(len(inspect.signature(m).parameters) != 3 for m in (inner.put_writes, inner.aput_writes))

    def _wrap(self, inner: BaseCheckpointSaver[Any]) -> None:
        """The copy shares its threads, jobs and caches with the original."""
        self._engine = copy.copy(self._engine)
        self.inner = self._engine.inner = inner

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        engine, conversation = self._engine, self._engine.threads.of(config)
        reader = codec.reader(self.inner)
        stored = reader.get_tuple(conversation.latest.named(self.inner, config))
        saved = engine.watcher.loaded(conversation, config, stored)
        return self._for_subgraph(config, saved) if saved and conversation.namespace else saved

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        engine, conversation = self._engine, self._engine.threads.of(config)
        reader = codec.reader(self.inner)
        stored = await reader.aget_tuple(conversation.latest.named(self.inner, config))
        saved = engine.watcher.loaded(conversation, config, stored)
        return await self._afor_subgraph(config, saved) if saved and conversation.namespace else saved

    def _for_subgraph(self, config: RunnableConfig, saved: CheckpointTuple) -> CheckpointTuple:
        engine, conversation = self._engine, self._engine.threads.of(config)
        stale = parent_has_moved_on(conversation, config, saved, engine.settings.channel)
        return engine.do(partial(with_parents_folds, config, saved), conversation, config) if stale else saved

    async def _afor_subgraph(self, config: RunnableConfig, saved: CheckpointTuple) -> CheckpointTuple:
        engine, conversation = self._engine, self._engine.threads.of(config)
        stale = parent_has_moved_on(conversation, config, saved, engine.settings.channel)
        return await engine.ado(partial(with_parents_folds, config, saved), conversation, config) if stale else saved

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
                for stored in self.inner.list(config, filter=filter, before=before, limit=rows):
                    yield from listing.visible(stored)
        for replayed in listing.replayed:
            yield self._for_subgraph(*replayed)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = Listing(config, limit)
        for attempt in listing.attempts():
            with attempt as rows:
                async for stored in self.inner.alist(config, filter=filter, before=before, limit=rows):
                    for saved in listing.visible(stored):
                        yield saved
        for replayed in listing.replayed:
            yield await self._afor_subgraph(*replayed)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        engine, conversation = self._engine, self._engine.threads.of(config)
        encoded, versions = self._to_store(conversation, checkpoint, new_versions)
        stored = self.inner.put(config, encoded, metadata, versions)
        if chore := engine.watcher.saved(conversation, config, checkpoint, metadata):
            engine.do(chore, conversation, config)
        return stored

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        engine, conversation = self._engine, self._engine.threads.of(config)
        encoded, versions = self._to_store(conversation, checkpoint, new_versions)
        stored = await self.inner.aput(config, encoded, metadata, versions)
        if chore := await engine.counting(partial(engine.watcher.saved, conversation, config, checkpoint, metadata)):
            await engine.ado(chore, conversation, config)
        return stored

    def _to_store(
        self, conversation: Conversation, checkpoint: Checkpoint, new_versions: ChannelVersions
    ) -> tuple[Checkpoint, ChannelVersions]:
        versions = self._engine.watcher.versions_to_store(conversation, checkpoint, new_versions)
        return codec.encoded(self.inner, self._engine.settings.channel, checkpoint, versions), versions

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.inner.put_writes(config, writes, task_id, *[task_path] * self._takes_path)
        if (engine := self._engine).watcher.cares_for(writes):
            conversation = engine.threads.of(config)
            if chore := engine.watcher.wrote(conversation, config, writes):
                engine.do(chore, conversation, config)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.inner.aput_writes(config, writes, task_id, *[task_path] * self._takes_path)
        if (engine := self._engine).watcher.cares_for(writes):
            conversation = engine.threads.of(config)
            if chore := await engine.counting(partial(engine.watcher.wrote, conversation, config, writes)):
                await engine.ado(chore, conversation, config)

    def delete_thread(self, thread_id: str) -> None:
        self._engine.forget([thread_id])
        self.inner.delete_thread(thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._engine.off_loop(partial(self._engine.forget, [thread_id]))
        await self.inner.adelete_thread(thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self.inner.prune(self._prunable(thread_ids, strategy, Store(self.inner)), strategy=strategy)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        store = Store(self.inner, asyncio.get_running_loop())
        prunable = await self._engine.off_loop(partial(self._prunable, thread_ids, strategy, store))
        await self.inner.aprune(prunable, strategy=strategy)

    def _prunable(self, thread_ids: Sequence[str], strategy: str, store: Store) -> Sequence[str]:
        """A delta channel lives in its checkpoint's ancestors, and only the Postgres saver is known to spare them."""
        if isinstance(thread_ids, str):
            raise TypeError(f"thread_ids={thread_ids!r} must be a list of ids, not one string")
        if strategy == "delete":
            self._engine.forget(thread_ids)
        if strategy == "delete" or any(cls.__name__ == "BasePostgresSaver" for cls in type(self.inner).__mro__):
            return thread_ids
        safe = [t for t in thread_ids if not ((head := store.get(address(t))) and delta_counters(head.metadata))]
        if len(safe) < len(thread_ids):
            message = "prune skips threads with a DeltaChannel, which %s might lose; call inner.prune if it cannot."
            self._engine.reporter.warn_once("prune", message, type(self.inner).__name__)
        return safe
