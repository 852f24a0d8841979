"""The checkpointer that LangGraph sees. Each member is spelled out, since `__getattr__` would lose to the base's."""

import copy
import os
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from .adapter import codec
from .adapter.checkpoints import versions_to_store
from .adapter.listing import Listing
from .adapter.loop import Caller, find_caller
from .adapter.pruning import can_prune
from .adapter.store import has_time_to_live, implements, is_read_as_ancestor, takes_task_path
from .adapter.tasks import Writes
from .archive.parts import Archive, is_private
from .archive.records import served
from .archive.upkeep import copy_thread
from .reports import logger
from .run import unjoined
from .run.between import prune
from .run.engine import Engine, Scope, Shared
from .run.loading import find, load
from .run.run import Run, run_in
from .settings import Settings


class Checkpointer(BaseCheckpointSaver[Any]):
    def __init__(self, inner: BaseCheckpointSaver[Any], settings: Settings) -> None:
        if not isinstance(inner, BaseCheckpointSaver):
            hint = "; from_conn_string() returns a context manager, so enter it first" if hasattr(inner, "gen") else ""
            raise TypeError(f"inner={inner!r} is not a checkpointer; pass one such as InMemorySaver(){hint}")
        self.inner, saver = inner, _innermost(inner)
        if not (settings.time_travel or implements(saver, "prune") or implements(saver, "aprune") or can_prune(saver)):
            name = type(saver).__name__
            raise ValueError(f"time_travel=False needs a saver that can prune, such as PostgresSaver; {name} cannot")
        # The Agent Server sets this variable. It would give the warning itself, but it sees only our class's methods.
        if os.environ.get("LANGGRAPH_CHECKPOINTER") and not implements(saver, "adelete_for_runs"):
            message = "%s has no adelete_for_runs, so the Agent Server cannot roll a run back. Interrupt it instead."
            logger.warning(message, type(saver).__name__)
        # An archive would expire under a thread that is still in use, whose checkpoints are new at every step.
        settings = replace(settings, full_state=settings.full_state or has_time_to_live(saver))
        self._engine = Engine(settings, saver, Shared(settings))
        self._takes_path = {False: takes_task_path(inner.put_writes), True: takes_task_path(inner.aput_writes)}

    # Loading.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        caller, is_ancestor = find_caller(self._engine.settings.channel), is_read_as_ancestor()
        stored = codec.reader(self.inner).get_tuple(config)
        return stored if is_ancestor else self._load(config, caller, stored)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        caller, is_ancestor = find_caller(self._engine.settings.channel), is_read_as_ancestor()
        stored = await codec.reader(self.inner).aget_tuple(config)
        return stored if is_ancestor else await self._aload(config, caller, stored)

    def _load(self, config: RunnableConfig, caller: Caller, stored: CheckpointTuple | None) -> CheckpointTuple | None:
        scope = Scope(self._engine, config)
        return load(scope, caller, stored, find(scope, caller, stored))

    async def _aload(
        self, config: RunnableConfig, caller: Caller, stored: CheckpointTuple | None
    ) -> CheckpointTuple | None:
        scope = Scope(self._engine, config, is_async=True)
        return load(scope, caller, stored, await self._engine.read(partial(find, scope, caller, stored)))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        name, listing, first = self._engine.settings.channel, Listing(limit, is_private), None
        caller = find_caller(name)  # in time travel, a subgraph's run loads its checkpoint this way
        for attempt in listing.attempts():
            with attempt as rows:
                for stored in self.inner.list(config, filter=filter, before=before, limit=rows):
                    if listing.shows(stored) and not (first := stored if caller.goes_on else None):
                        yield served(stored, name).saved
        if config and caller.goes_on and (saved := self._load(config, caller, first)):
            yield saved

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        name, listing, first = self._engine.settings.channel, Listing(limit, is_private), None
        caller = find_caller(name)
        for attempt in listing.attempts():
            with attempt as rows:
                async for stored in self.inner.alist(config, filter=filter, before=before, limit=rows):
                    if listing.shows(stored) and not (first := stored if caller.goes_on else None):
                        yield served(stored, name).saved
        if config and caller.goes_on and (saved := await self._aload(config, caller, first)):
            yield saved

    # Saving.

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        run = run_in(self._engine, config)
        scope = run.scope if run else Scope(self._engine, config)
        ready, versions = self._to_store(scope, run, checkpoint, new_versions)
        stored = self.inner.put(config, ready, metadata, versions)
        scope.state.stored_versions = checkpoint["channel_versions"].copy()
        if not run:
            unjoined.saved(scope, checkpoint, metadata)
        return stored

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        run = run_in(self._engine, config)
        scope = run.scope if run else Scope(self._engine, config, is_async=True)
        ready, versions = self._to_store(scope, run, checkpoint, new_versions)
        stored = await self.inner.aput(config, ready, metadata, versions)
        scope.state.stored_versions = checkpoint["channel_versions"].copy()
        if not run:
            await self._engine.off_loop(partial(unjoined.saved, scope, checkpoint, metadata), may_wait=True)
        return stored

    def _to_store(
        self, scope: Scope, run: Run | None, checkpoint: Checkpoint, new: ChannelVersions
    ) -> tuple[Checkpoint, ChannelVersions]:
        """The checkpoint with the short list in it, and the versions of the channels that have to be saved."""
        name = scope.settings.channel
        new = versions_to_store(checkpoint, new, scope.state.stored_versions, name)
        if run:
            with scope.logging_faults("met a bug in compacting_saver, so a checkpoint has the whole list"):
                checkpoint = run.saves.checkpoint(checkpoint, new)
        items: Any = checkpoint["channel_values"].get(name)
        if codec.is_worth_packing(items, self.inner, name in new):
            checkpoint = {
                **checkpoint,
                "channel_values": {**checkpoint["channel_values"], name: codec.packed_list(items)},
            }
        return checkpoint, new

    def put_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        run, path = run_in(self._engine, config), {"task_path": task_path} if self._takes_path[False] else {}
        self.inner.put_writes(config, _writes_to_store(run, config, writes), task_id, **path)
        if not run and unjoined.may_stop(writes):
            unjoined.stopped(Scope(self._engine, config), config["configurable"]["checkpoint_id"], writes)

    async def aput_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        run, path = run_in(self._engine, config), {"task_path": task_path} if self._takes_path[True] else {}
        await self.inner.aput_writes(config, _writes_to_store(run, config, writes), task_id, **path)
        if not run and unjoined.may_stop(writes):
            scope, checkpoint_id = Scope(self._engine, config, is_async=True), config["configurable"]["checkpoint_id"]
            await self._engine.off_loop(partial(unjoined.stopped, scope, checkpoint_id, writes), may_wait=True)

    # Whole threads.

    def delete_thread(self, thread_id: str, *args: Any, **kwargs: Any) -> None:
        """Further arguments, such as AgentCore's `actor_id`, are for the inner saver."""
        self._engine.delete(str(thread_id))
        self.inner.delete_thread(thread_id, *args, **kwargs)

    async def adelete_thread(self, thread_id: str, *args: Any, **kwargs: Any) -> None:
        await self._engine.off_loop(partial(self._engine.delete, str(thread_id)))
        await self.inner.adelete_thread(thread_id, *args, **kwargs)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread_id in _checked(thread_ids, strategy):
            if strategy == "keep_latest":
                prune(self._scope_to_prune(thread_id, is_async=False))
            else:
                self.delete_thread(thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread_id in _checked(thread_ids, strategy):
            if strategy == "keep_latest":
                await self._engine.off_loop(partial(prune, self._scope_to_prune(thread_id, is_async=True)))
            else:
                await self.adelete_thread(thread_id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        _copy(self._scope_of(source_thread_id, is_async=False), target_thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._engine.off_loop(partial(_copy, self._scope_of(source_thread_id, is_async=True), target_thread_id))

    def _scope_of(self, thread_id: str, is_async: bool) -> Scope:
        keys = self._engine.shared.last_keys.get(str(thread_id), None) or {}
        return Scope(self._engine, {"configurable": {**keys, "thread_id": thread_id}}, is_async, remember=False)

    def _scope_to_prune(self, thread_id: str, is_async: bool) -> Scope:
        scope = self._scope_of(thread_id, is_async)
        if not scope.store.can_prune:
            raise NotImplementedError(f"{type(scope.store.saver).__name__} cannot prune; LangGraph's own savers can")
        return scope

    # What compaction leaves alone.

    @property
    def serde(self) -> SerializerProtocol:
        return self.inner.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.inner.serde = serde

    @property
    def config_specs(self) -> Any:
        return self.inner.config_specs

    def setup(self) -> Any:
        """Create the inner saver's tables, if it has any. Await the result for an async saver."""
        return self.inner.setup() if hasattr(self.inner, "setup") else None

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        """The copy shares its threads, jobs and caches with the original."""
        inner = self.inner.with_allowlist(extra_allowlist)
        if inner is self.inner:
            return self
        clone = copy.copy(self)
        clone.inner, clone._engine = inner, replace(self._engine, saver=_innermost(inner))
        return clone

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        return self.inner.get_next_version(current, channel)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self.inner.delete_for_runs(run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self.inner.adelete_for_runs(run_ids)

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return self.inner.get_transcript(config=config, ref=ref)

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self.inner.aget_transcript(config=config, ref=ref)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return codec.reader(self.inner).get_delta_channel_history(config=config, channels=channels)

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return await codec.reader(self.inner).aget_delta_channel_history(config=config, channels=channels)


def _writes_to_store(run: Run | None, config: RunnableConfig, writes: Writes) -> Writes:
    if run:
        with run.scope.logging_faults("met a bug in compacting_saver, so a Send was stored whole"):
            return run.saves.writes(writes, config["configurable"]["checkpoint_id"])
    return writes


def _innermost(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    return saver._engine.saver if isinstance(saver, Checkpointer) else saver


def _checked(thread_ids: Sequence[str], strategy: str) -> Sequence[str]:
    if isinstance(thread_ids, str):
        raise TypeError(f"thread_ids={thread_ids!r} must be a list of ids, not one string")
    if strategy not in ("keep_latest", "delete", "delete_all"):  # the last is the Agent Server's name for the second
        raise ValueError(f"strategy={strategy!r} will not do; pass 'keep_latest' or 'delete'")
    return thread_ids


def _copy(scope: Scope, target: str) -> None:
    thread = scope.thread
    with thread.writing:
        if scope.store.can("copy_thread"):
            scope.store.call("copy_thread", thread.id, target)
        else:
            copy_thread(Archive(scope.store.verbatim(), thread.id, thread.notes), str(target))
