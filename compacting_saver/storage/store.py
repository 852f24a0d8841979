"""The inner saver as blocking calls, whether it is sync or async.

Every operation of this library is written once, as blocking code over a `Store`. An async caller runs it on a worker
thread, and its store hands each call back to the caller's event loop.
"""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from .internals import Transcript, TranscriptRef

T = TypeVar("T")


class LoopStopped(Exception):
    """The event loop ended before the call did, as happens between two calls of `asyncio.run`."""


def on_loop(
    loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T], check: Callable[[], None] | None = None
) -> T:
    """Run `call` on another thread's loop, and wait. `check` may raise to give up."""
    try:
        future = asyncio.run_coroutine_threadsafe(call, loop)
    except RuntimeError as closed:
        call.close()
        raise LoopStopped from closed
    try:
        while not future.done() and loop.is_running():
            with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                future.exception(timeout=0.05)
            if check and not future.done():
                check()
        if future.cancelled() or not future.done():
            raise LoopStopped
        return future.result()
    finally:
        if not loop.is_closed():
            future.cancel()


def address(thread_id: str, namespace: str = "", checkpoint_id: str | None = None) -> RunnableConfig:
    named = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, **named}}


def plain_serializer(saver: BaseCheckpointSaver[Any]) -> SerializerProtocol:
    """The saver's serializer without its cipher. The saver itself encrypts whatever it is given to store."""
    serde = saver.serde
    return serde.serde if type(serde) is EncryptedSerializer else serde


class Store:
    def __init__(self, saver: BaseCheckpointSaver[Any], loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.saver = saver
        # The async methods of InMemorySaver are its sync ones, so there is nothing to hand back.
        self.loop = None if type(saver) is InMemorySaver else loop

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.loop and self.loop.is_running():
            with contextlib.suppress(LoopStopped):
                return on_loop(self.loop, getattr(self.saver, f"a{method}")(*args, **kwargs))
        return getattr(self.saver, method)(*args, **kwargs)

    def get(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = self._call("get_tuple", config)
        return saved

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> None:
        self._call("put", config, checkpoint, metadata, versions)

    def write(self, config: RunnableConfig, channel: str, value: Any, task_id: str) -> None:
        """Attach a value to a checkpoint. Of two writes with one `task_id`, savers keep the first."""
        self._call("put_writes", config, [(channel, value)], task_id)

    def list(self, thread_id: str) -> Sequence[CheckpointTuple]:
        config: RunnableConfig = {"configurable": {"thread_id": thread_id}}

        async def collect() -> Sequence[CheckpointTuple]:
            return [saved async for saved in self.saver.alist(config)]

        return on_loop(self.loop, collect()) if self.loop and self.loop.is_running() else [*self.saver.list(config)]

    def delete_thread(self, thread_id: str) -> None:
        self._call("delete_thread", thread_id)

    def delta_history(self, config: RunnableConfig, channel: str) -> DeltaChannelHistory:
        history: DeltaChannelHistory = self._call("get_delta_channel_history", config=config, channels=[channel])[
            channel
        ]
        return history

    def transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Any:
        transcript: Transcript = self._call("get_transcript", config=config, ref=ref)
        return [entry.value for entry in transcript.entries]

    def next_version(self, current: Any = None) -> Any:
        return self.saver.get_next_version(current, None)
