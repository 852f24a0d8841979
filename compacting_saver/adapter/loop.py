"""LangGraph's run loop, reached through the frame that calls `get_tuple`. Only that one loop object is changed."""

import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command

from ..plan.messages import Item
from .channels import SNAPSHOT_NOW, Channel, is_delta, is_stale_event
from .names import CHECKPOINTER, DEEPAGENTS_EVENT, DELTA_COUNTERS, READ, RESUMING, RUNTIME, START
from .store import savers_in
from .tasks import Node

_RUNS = ("__enter__", "__aenter__")
_UPDATES = ("perform_superstep", "aperform_superstep")
_READS = ("get_state", "aget_state")
_BEFORE_TASKS: dict[type, str] = {ExitStack: "match_cached_writes", AsyncExitStack: "amatch_cached_writes"}
"""By the kind of a loop's `stack`, the method that it calls once a step, just before the tasks run."""
_BEFORE_LOADING = ("input", "config", "checkpoint_config", "specs", "nodes", "stream", "checkpointer_get_next_version")
_WHILE_RUNNING = ("tasks", "channels", "checkpoint", "checkpoint_metadata", "checkpoint_ns", "step", "stop", "status")


class Caller(NamedTuple):
    """Who is loading a checkpoint."""

    channel: Channel | None = None
    """The graph's own, which knows its reducer."""
    incoming: Any = None
    """What it is about to write before any node runs."""
    loop: Loop | None = None
    goes_on: bool = False
    """It is a run or an update, and will save a checkpoint that follows from this one."""

    @property
    def may_save_unjoined(self) -> bool:
        """It is an update, a run that cannot be joined, or unknown. Of those we see nothing more but their saves."""
        return not self.loop and (self.goes_on or self.channel is None)


def find_caller(name: str) -> Caller:
    """LangGraph tells a saver nothing of the graph, so this looks up the stack. Call it before any `await`."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(24):
        if frame is None or frame.f_globals.get("__name__", "").startswith("langgraph.pregel"):
            break
        frame = frame.f_back
    if frame is None or (function := frame.f_code.co_name) not in (*_RUNS, *_UPDATES, *_READS):
        return Caller()
    variables = frame.f_locals
    owner = variables.get("self")
    channels = getattr(owner, "specs" if function in _RUNS else "channels", None)
    channel = channels.get(name) if isinstance(channels, dict) else None
    channel = channel if isinstance(channel, BaseChannel) else None
    if function in _UPDATES:
        return Caller(channel, [update[0] for update in variables.get("updates") or ()], goes_on=True)
    if function in _READS:
        return Caller(channel)
    loop, given = Loop(owner) if Loop.fits(owner) else None, getattr(owner, "input", None)
    # A joined run sees any other input at its first step.
    return Caller(channel, [given.update] if isinstance(given, Command) else None if loop else [given], loop, True)


class Loop:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.is_async = type(loop.stack) is AsyncExitStack

    @staticmethod
    def fits(loop: Any) -> bool:
        method = _BEFORE_TASKS.get(type(getattr(loop, "stack", None)))
        has_all = method and all(map(partial(hasattr, loop), (method, "__dict__", *_BEFORE_LOADING)))
        return bool(has_all and isinstance(loop.specs, dict))

    def join(self, key: str, run: object, step: Callable[[], Any], end: Callable[[BaseException | None], Any]) -> None:
        """Have `step` called before each step's tasks run, and `end` after the last save. Both async, or neither.

        The run's saves, and its tasks, will have `run` under `key` in their config.
        """
        loop, method = self._loop, _BEFORE_TASKS[type(self._loop.stack)]
        match = getattr(loop, method)
        loop.checkpoint_config = {
            **loop.checkpoint_config,
            "configurable": {**loop.checkpoint_config["configurable"], key: run},
        }

        def before_tasks() -> Any:
            step()
            return match()

        async def abefore_tasks() -> Any:
            await step()
            return await match()

        def leave(_kind: object, error: BaseException | None, _traceback: object) -> Any:
            try:
                return end(error)
            finally:
                vars(loop).pop(method, None)

        async def aleave(kind: object, error: BaseException | None, traceback: object) -> None:
            ending: Awaitable[None] = leave(kind, error, traceback)
            await ending

        setattr(loop, method, abefore_tasks if self.is_async else before_tasks)
        # Pushed before anything of LangGraph's, so it unwinds last.
        if self.is_async:
            loop.stack.push_async_exit(aleave)
        else:
            loop.stack.push(leave)

    @property
    def is_as_expected(self) -> bool:
        """Checked at the first step, since most of a loop's attributes are only set once it has loaded."""
        if not all(map(partial(hasattr, self._loop), _WHILE_RUNNING)) or not isinstance(self._loop.channels, dict):
            return False
        return all(map(Node.fits, self._loop.tasks.values()))

    @property
    def step(self) -> int:
        return int(self._loop.step)

    @property
    def steps(self) -> range:
        """The numbers of those that the run has taken."""
        first = self._loop.stop - self._loop.config["recursion_limit"] - 1
        return range(first, self.step)

    @property
    def checkpoint_id(self) -> str:
        return str(self._loop.checkpoint["id"])

    @property
    def is_finished(self) -> bool:
        return bool(self._loop.status == "done")

    @property
    def specs(self) -> Mapping[str, Channel]:
        """The graph's channels, without their values. These are there before the loop has loaded."""
        specs: Mapping[str, Channel] = self._loop.specs
        return specs

    @property
    def channels(self) -> Mapping[str, Channel]:
        channels: Mapping[str, Channel] = self._loop.channels
        return channels

    @property
    def input(self) -> Any:
        """What this step writes, if it is the one that takes the run's input in."""
        for task in self._loop.tasks.values():
            if task.name == START:
                return task.input
        return None

    @property
    def given(self) -> Any:
        """What the graph was called with. If it is resuming, LangGraph ignores that, and loads the checkpoint."""
        return self._loop.input

    @property
    def is_resuming(self) -> bool:
        return bool(self._loop.config["configurable"].get(RESUMING))

    @property
    def saves_only_at_exit(self) -> bool:
        return getattr(self._loop, "durability", None) == "exit"

    @property
    def values(self) -> dict[str, Any]:
        return {name: channel.get() for name, channel in self.channels.items() if channel.is_available()}

    @property
    def node_specs(self) -> Mapping[str, Any]:
        """The graph's description of each of its nodes, by name."""
        specs: Mapping[str, Any] = self._loop.nodes
        return specs

    def nodes(self) -> Iterator[tuple[str, Node]]:
        """The step's tasks, by id."""
        for task in list(self._loop.tasks.values()):
            yield task.id, Node(task, self._loop.nodes.get(task.name))

    @property
    def is_deep_agent(self) -> bool:
        return DEEPAGENTS_EVENT in self.specs

    def replace(self, name: str, value: Any) -> None:
        """Give a channel another value, which the next checkpoint will store."""
        loop = self._loop
        loop.channels[name] = loop.channels[name].from_checkpoint(value)
        versions = loop.checkpoint["channel_versions"]
        if name in versions:
            loop.checkpoint["channel_versions"] = {
                **versions,
                name: loop.checkpointer_get_next_version(versions[name], None),
            }
        self.snapshot(name)

    def snapshot(self, name: str) -> None:
        """Have the next checkpoint hold a delta channel's value, so that no load replays the writes before it."""
        if is_delta(self._loop.channels.get(name)):
            metadata = self._loop.checkpoint_metadata
            counters = {**(metadata.get(DELTA_COUNTERS) or {}), name: SNAPSHOT_NOW}
            self._loop.checkpoint_metadata = {**metadata, DELTA_COUNTERS: counters}

    def store_short_list(self, name: str, short: list[Item]) -> None:
        """Get the next checkpoint ready to hold `short` as the channel's list."""
        self.snapshot(name)
        event = self.channels.get(DEEPAGENTS_EVENT)
        if event and event.is_available() and is_stale_event(event.get(), short):
            self.replace(DEEPAGENTS_EVENT, None)

    def announce(self, event: object, source: Loop) -> None:
        stream = self._loop.stream
        if stream is not None and "custom" in stream.modes:
            stream((source._loop.checkpoint_ns, "custom", event))


def live_channels(config: RunnableConfig) -> Mapping[str, Channel]:
    """The channels of the graph whose task has this config. To a subgraph, those are its parent's."""
    arguments: Sequence[Any] = getattr(config.get("configurable", {}).get(READ), "args", ())
    return arguments[1] if len(arguments) > 1 and isinstance(arguments[1], Mapping) else {}


def thread_of_task(config: RunnableConfig) -> str | None:
    """The thread that a task runs on, even if the caller has put another's id in a copy of the task's config."""
    info = getattr(config["configurable"].get(RUNTIME), "execution_info", None)
    thread_id = getattr(info, "thread_id", None) or (config.get("metadata") or {}).get("thread_id")
    return None if thread_id is None else str(thread_id)


def savers_of(config: RunnableConfig) -> list[BaseCheckpointSaver[Any]]:
    """The checkpointer of the run whose task has this config, and all that it wraps."""
    return savers_in(config.get("configurable", {}).get(CHECKPOINTER))
