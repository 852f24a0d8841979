"""One of the tasks that LangGraph has prepared for a step, and the hooks that we put around it."""

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel.protocol import PregelProtocol
from langgraph.types import Command

from .names import PUSH, READ_STATE, SEND, START

Writes = Sequence[tuple[str, Any]]


class Hooks(NamedTuple):
    read: Callable[[Any], Any]
    """Changes the task's input, and the state that its tools read."""
    write: Callable[[Writes], Writes]
    finish: Callable[[Exception | None], None]
    """Called when the node has returned or raised, before LangGraph takes its writes."""
    afinish: Callable[[Exception | None], Awaitable[None]]


def opts_out(spec: Any) -> bool:
    """Whether a node was added with `metadata={"compaction": False}`."""
    return (getattr(spec, "metadata", None) or {}).get("compaction") is False


def handed_to_parent(error: Exception | None) -> Any:
    """The update of a subgraph's `Command.PARENT`, once LangGraph has addressed it to the graph above."""
    is_handed = isinstance(error, ParentCommand) and error.args[0].graph != Command.PARENT
    return error.args[0].update if error and is_handed else None


class Node:
    """A node that is about to run."""

    def __init__(self, task: Any, spec: Any) -> None:
        """`spec` is the graph's own description of the node. A functional `@task` has none."""
        self._task, self._spec = task, spec
        self.name: str = task.name
        self.opts_out = opts_out(spec)

    @staticmethod
    def fits(task: Any) -> bool:
        has_fields = dataclasses.is_dataclass(task) and all(hasattr(task, name) for name in ("proc", "path", "input"))
        return has_fields and SEND in (getattr(task, "config", None) or {}).get("configurable", {})

    @property
    def was_sent(self) -> bool:
        """Its input is a `Send`'s payload, and not the graph's state."""
        return bool(self._task.path[0] == PUSH)

    @property
    def has_subgraph(self) -> bool:
        return bool(self._task.subgraphs)

    @property
    def is_subgraph(self) -> bool:
        """The node is a graph itself, so no code of the user's gets that graph's result."""
        return isinstance(getattr(self._spec, "bound", None), PregelProtocol)

    @property
    def blocks_user_input(self) -> bool:
        """It is a hook of LangChain's `PIIMiddleware` that fails the turn over any match in a human message."""
        middleware = getattr(getattr(getattr(self._spec, "bound", None), "func", None), "__self__", None)
        is_guard = any(kind.__name__ == "PIIMiddleware" for kind in type(middleware).__mro__)
        return is_guard and getattr(middleware, "strategy", None) == "block"

    @staticmethod
    def is_removal_by_id(item: Any) -> bool:
        return isinstance(item, RemoveMessage) and item.id != REMOVE_ALL_MESSAGES

    def intercept(self, hooks: Hooks, extra: dict[str, object]) -> None:
        """Put the hooks around the task, and `extra` in its config."""
        task, config = self._task, self._task.config["configurable"]
        config |= extra
        config[SEND] = _after(hooks.write, config[SEND])
        if task.name != START:
            object.__setattr__(task, "input", hooks.read(task.input))
            object.__setattr__(task, "proc", _Finishing(task.proc, hooks))
            if state := config.get(READ_STATE):
                config[READ_STATE] = _after(state, hooks.read)

    def map_writes(self, channel: str, change: Callable[[Any], Any]) -> None:
        """Change what the task has written to a channel so far."""
        writes = self._task.writes
        for i, (to, value) in enumerate(writes.copy()):
            if to == channel:
                writes[i] = to, change(value)


def _after(first: Callable[..., Any], then: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *arguments: then(first(*arguments))


class _Finishing:
    """Takes the place of a task's runnable, in the three ways that LangGraph calls it."""

    def __init__(self, runnable: Any, hooks: Hooks) -> None:
        self._runnable, self._hooks = runnable, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runnable, name)

    def invoke(self, state: Any, config: RunnableConfig) -> Any:
        try:
            result = self._runnable.invoke(state, config)
        except Exception as error:
            self._hooks.finish(error)
            raise
        self._hooks.finish(None)
        return result

    async def ainvoke(self, state: Any, config: RunnableConfig) -> Any:
        try:
            result = await self._runnable.ainvoke(state, config)
        except Exception as error:
            await self._hooks.afinish(error)
            raise
        await self._hooks.afinish(None)
        return result

    async def astream(self, state: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        try:
            async for chunk in self._runnable.astream(state, config):
                yield chunk
        except Exception as error:
            await self._hooks.afinish(error)
            raise
        await self._hooks.afinish(None)
