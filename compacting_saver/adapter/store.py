"""The inner saver as blocking calls, whether it is sync or async.

Every operation of this library is written once, as blocking code over a `Store`. An async caller runs it on a worker
thread, whose store hands each call back to the event loop. Work that only reads may first be tried on the loop itself,
where any use of the store raises `WouldBlock`.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.memory import InMemorySaver

from . import codec, pruning
from .listing import rows_of
from .serializers import verbatim


class WouldBlock(BaseException):
    """Not an `Exception`, so that it passes the handlers which keep our faults from failing a turn."""


class LoopStopped(Exception):
    """The event loop ended before the call did, as happens between two calls of `asyncio.run`."""


class Write(NamedTuple):
    """The arguments of `put_writes`."""

    config: RunnableConfig
    writes: Sequence[tuple[str, Any]]
    task_id: str


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_loop[T](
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
    except RuntimeError as error:
        if "shutdown" in str(error):  # the loop's executor, which `asyncio.run` closes before the loop
            raise LoopStopped from error
        raise
    finally:
        if not loop.is_closed():
            future.cancel()


def address(thread_id: str, namespace: str = "", checkpoint_id: str | None = None) -> RunnableConfig:
    named = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, **named}}


def own_keys(config: RunnableConfig) -> dict[str, Any]:
    """What the caller has put in a config beside LangGraph's keys. A saver may need it, as AgentCore's `actor_id`."""
    # Savers copy keys into metadata, and `delete_for_runs` would take an archive part that had a `run_id` there.
    left_out = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map", "run_id")
    return {k: v for k, v in config["configurable"].items() if k not in left_out and not str(k).startswith("__")}


def is_read_as_ancestor() -> bool:
    """Whether a wrapper, such as the Agent Server's, is calling `get_tuple` to collect a delta channel's writes."""
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_name.endswith("get_delta_channel_history"):
        frame = frame.f_back
    return frame is not None


def implements(saver: BaseCheckpointSaver[Any], method: str) -> bool:
    """Whether the saver has a method of its own, or only the base class's, which raises."""
    own = getattr(saver, method, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(BaseCheckpointSaver, method, None)


def takes_task_path(put_writes: Callable[..., Any]) -> bool:
    """LangGraph's own test. A saver that fails it is given no path."""
    return "task_path" in inspect.signature(put_writes).parameters


def savers_in(saver: object) -> list[BaseCheckpointSaver[Any]]:
    """A saver and all that it wraps, outermost first."""
    found: list[BaseCheckpointSaver[Any]] = []
    unvisited = [saver]
    while unvisited:
        if isinstance(saver := unvisited.pop(), BaseCheckpointSaver) and not any(saver is each for each in found):
            found.append(saver)
            unvisited += vars(saver).values()
    return found


def has_time_to_live(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether the saver, or one that it wraps, has one: as Valkey's, MongoDB's, DynamoDB's and Redis's name it."""
    for each in savers_in(saver):
        for holder in (each, getattr(each, "repo", None)):
            redis = getattr(holder, "ttl_config", None) or {}
            given = (getattr(holder, "ttl", None), getattr(holder, "ttl_seconds", None), redis.get("default_ttl"))
            # An AgentCore memory cannot be created without one, and its saver is not told how long it is.
            if any(ttl and ttl != -1 for ttl in given) or hasattr(holder, "memory_id"):
                return True
    return False


class Store:
    def __init__(
        self, saver: BaseCheckpointSaver[Any], loop: asyncio.AbstractEventLoop | None, keys: Mapping[str, Any]
    ) -> None:
        self.saver, self.loop, self.keys = saver, loop, keys

    def _with_keys(self, config: RunnableConfig) -> RunnableConfig:
        return {"configurable": {**self.keys, **config["configurable"]}}

    def will_block(self) -> None:
        """Raise `WouldBlock` if this thread is the event loop's."""
        if self.loop and running_loop() is self.loop:
            raise WouldBlock

    @property
    def needed_loop(self) -> asyncio.AbstractEventLoop | None:
        """The async methods of InMemorySaver are its sync ones, so there is nothing to hand back."""
        return None if type(self.saver) is InMemorySaver else self.loop

    def verbatim(self) -> Store:
        return Store(verbatim(self.saver), self.loop, self.keys)

    def _call(self, saver: BaseCheckpointSaver[Any], method: str, *args: Any, **kwargs: Any) -> Any:
        self.will_block()
        if (loop := self.needed_loop) and loop.is_running():
            with contextlib.suppress(LoopStopped):
                return on_loop(loop, getattr(saver, f"a{method}")(*args, **kwargs))
        return getattr(saver, method)(*args, **kwargs)

    def can(self, method: str) -> bool:
        return implements(self.saver, f"a{method}" if self.loop else method)

    @property
    def can_prune(self) -> bool:
        return self.can("prune") or pruning.can_prune(self.saver)

    def prune(self, thread_id: str) -> None:
        """Keep only the latest checkpoint of each namespace."""
        self.will_block()
        if self.can("prune"):
            self.call("prune", [thread_id], strategy="keep_latest")
        else:
            pruning.prune(self.saver, thread_id)

    @property
    def prunes_delta_channels(self) -> bool:
        """A delta channel lives in its checkpoint's ancestors. Postgres's `prune` and ours spare them."""
        return not self.can("prune") or any(kind.__name__ == "BasePostgresSaver" for kind in type(self.saver).__mro__)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.saver, method, *args, **kwargs)

    def get(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = self._call(codec.reader(self.saver), "get_tuple", self._with_keys(config))
        return saved

    def everything_in(self, thread_id: str) -> list[CheckpointTuple]:
        """The checkpoints of every namespace, on a saver that can list more than one."""
        config = self._with_keys({"configurable": {"thread_id": thread_id}})

        async def collect() -> list[CheckpointTuple]:
            return [saved async for saved in self.saver.alist(config)]

        self.will_block()
        loop = self.needed_loop
        return rows_of(lambda: on_loop(loop, collect()) if loop and loop.is_running() else [*self.saver.list(config)])

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> None:
        self.call("put", self._with_keys(config), checkpoint, metadata, versions)

    def write(self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str = "") -> None:
        """Attach values to a checkpoint. Of two writes with one `task_id`, savers keep the first."""
        takes_path = path and takes_task_path(self.saver.aput_writes if self.needed_loop else self.saver.put_writes)
        self.call("put_writes", self._with_keys(config), writes, task_id, **({"task_path": path} if takes_path else {}))

    def delta_history(self, config: RunnableConfig, channel: str) -> Any:
        reader, config = codec.reader(self.saver), self._with_keys(config)
        return self._call(reader, "get_delta_channel_history", config=config, channels=[channel])[channel]

    def transcript(self, config: RunnableConfig, ref: Any) -> list[Any]:
        return [entry.value for entry in self.call("get_transcript", config=self._with_keys(config), ref=ref).entries]

    def next_version(self, current: Any = None) -> Any:
        """The version after `current`. The Agent Server makes versions of text, even for a saver that only counts."""
        is_foreign = isinstance(current, str) and not isinstance(self.saver.get_next_version(None, None), str)
        return (InMemorySaver() if is_foreign else self.saver).get_next_version(current, None)
