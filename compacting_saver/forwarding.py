"""The members of a checkpointer that compaction leaves alone.

Each is spelled out, because `__getattr__` would lose to the base class's own methods.
"""

import copy
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, DeltaChannelHistory
from langgraph.checkpoint.serde.base import SerializerProtocol

from .storage.internals import Transcript, TranscriptRef

_OPTIONAL = ("copy_thread", "delete_for_runs", "prune", "get_transcript")


class ForwardingSaver(BaseCheckpointSaver[Any]):
    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        if not isinstance(inner, BaseCheckpointSaver):
            hint = "; from_conn_string() returns a context manager, so enter it first" * hasattr(inner, "gen")
            raise TypeError(f"inner={inner!r} is not a checkpointer; pass one such as InMemorySaver(){hint}")
        self.inner = inner
        # LangGraph tells what a saver can do by the methods that its class overrides.
        lacking = tuple(n for name in _OPTIONAL for n in (name, f"a{name}") if _is_inherited(inner, n))
        self.__class__ = _without(cast(Hashable, type(self)), lacking)

    @property
    def serde(self) -> SerializerProtocol:
        return self.inner.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.inner.serde = serde

    @property
    def config_specs(self) -> list[Any]:
        return self.inner.config_specs

    def setup(self) -> Any:
        """Create the inner saver's tables, if it has any. Await the result for an async saver."""
        return self.inner.setup() if hasattr(self.inner, "setup") else None

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        inner = self.inner.with_allowlist(extra_allowlist)
        if inner is self.inner:
            return self
        clone = copy.copy(self)
        clone._wrap(inner)
        return clone

    def _wrap(self, inner: BaseCheckpointSaver[Any]) -> None:
        self.inner = inner

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        return self.inner.get_next_version(current, channel)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.inner.copy_thread(source_thread_id, target_thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.inner.acopy_thread(source_thread_id, target_thread_id)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self.inner.delete_for_runs(run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self.inner.adelete_for_runs(run_ids)

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return self.inner.get_transcript(config=config, ref=ref)

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self.inner.aget_transcript(config=config, ref=ref)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self.inner.get_delta_channel_history(config=config, channels=channels)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self.inner.aget_delta_channel_history(config=config, channels=channels)


def _is_inherited(saver: BaseCheckpointSaver[Any], method: str) -> bool:
    return getattr(getattr(saver, method), "__func__", None) is getattr(BaseCheckpointSaver, method)


@functools.cache
def _without(cls: type[Any], methods: tuple[str, ...]) -> type[Any]:
    namespace = {name: getattr(BaseCheckpointSaver, name) for name in methods}
    return type(cls.__name__, (cls,), {**namespace, "__module__": cls.__module__}) if methods else cls
