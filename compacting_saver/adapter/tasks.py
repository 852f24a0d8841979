"""One of the tasks that LangGraph has prepared for a step, and the hooks that we put around it."""

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel.protocol import PregelProtocol
from langgraph.types import Command, RetryPolicy

from .calls import CallWatcher
from .names import CALL, PRIVATE_KEY, PUSH, READ, READ_STATE, SEND, START

Writes = Sequence[tuple[str, Any]]

_MODEL_NODES = {("langchain.agents.factory", "model_node"), ("langgraph.prebuilt.chat_agent_executor", "call_model")}
_LISTS = f"{PRIVATE_KEY}compacting_saver.lists"
_USUAL_KEYS = (READ, READ_STATE, CALL, SEND)


class Hooks(NamedTuple):
    read: Callable[[Any], Any]
    """Changes the task's input, and the state that its tools read."""
    write: Callable[[Writes], Writes]
    finish: Callable[[Exception | None], None]
    """Called when the node has returned or raised, before LangGraph takes its writes."""
    afinish: Callable[[Exception | None], Awaitable[None]]


def opts_out(spec: Any) -> bool:
    """Whether a node was added with `metadata={"compaction": False}`, or has a subgraph with such a node."""
    inner = (each for graph in getattr(spec, "subgraphs", ()) for each in getattr(graph, "nodes", {}).values())
    return (getattr(spec, "metadata", None) or {}).get("compaction") is False or any(map(opts_out, inner))


def handed_to_parent(error: Exception | None) -> Any:
    """The update of a subgraph's `Command.PARENT`, once LangGraph has addressed it to the graph above."""
    is_handed = isinstance(error, ParentCommand) and error.args[0].graph != Command.PARENT
    return error.args[0].update if error and is_handed else None


class Node:
    """A node that is about to run."""

    def __init__(self, task: Any, spec: Any) -> None:
        """`spec` is the graph's own description of the node. A functional `@task` has none."""
        self._task, self.spec, self._input = task, spec, task.input
        self._is_to_run_again = False
        self.name: str = task.name
        self.opts_out = opts_out(spec)

    @staticmethod
    def fits(task: Any) -> bool:
        has_fields = dataclasses.is_dataclass(task) and all(
            hasattr(task, name) for name in ("proc", "path", "retry_policy")
        )
        return has_fields and SEND in (getattr(task, "config", None) or {}).get("configurable", {})

    @property
    def _function(self) -> Any:
        bound = getattr(self.spec, "bound", None)
        return getattr(bound, "func", None) or getattr(bound, "afunc", None)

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
        return isinstance(getattr(self.spec, "bound", None), PregelProtocol)

    @property
    def blocks_user_input(self) -> bool:
        """It is a hook of LangChain's `PIIMiddleware` that fails the turn over any match in a human message."""
        middleware = getattr(self._function, "__self__", None)
        is_guard = any(kind.__name__ == "PIIMiddleware" for kind in type(middleware).__mro__)
        return is_guard and getattr(middleware, "strategy", None) == "block"

    @property
    def namespace(self) -> str:
        return str(self._task.config["configurable"]["checkpoint_ns"])

    @property
    def is_langchains_model(self) -> bool:
        """It is the node of `create_agent` or `create_react_agent` that calls the model, and does nothing else."""
        function = self._function
        return (getattr(function, "__module__", ""), getattr(function, "__name__", "")) in _MODEL_NODES

    @property
    def is_known_to_pass_on(self) -> bool:
        """It is a middleware's hook or has a subgraph, so it is not the last to see the list before a model does."""
        middleware = getattr(self._function, "__self__", None)
        return self.has_subgraph or hasattr(middleware, "before_model")

    @property
    def may_run_again(self) -> bool:
        """Any other node may have charged a card before it called the model."""
        return self.is_langchains_model or bool(self._task.retry_policy)

    @property
    def has_unknown_reader(self) -> bool:
        """A later LangGraph may let tools read the state by a key that we do not know, and so pass us by."""
        config = self._task.config["configurable"]
        return any(
            isinstance(v, partial) for k, v in config.items() if k.startswith(PRIVATE_KEY) and k not in _USUAL_KEYS
        )

    @property
    def lists(self) -> list[list[Any]]:
        """A place that each of our savers can reach, for the lists that they have given this task."""
        config = self._task.config["configurable"]
        if config.get(_LISTS, [None])[0] != self._task.id:  # it is inherited from the parent graph's task
            config[_LISTS] = self._task.id, []
        lists: list[list[Any]] = config[_LISTS][1]
        return lists

    def watch(self, watcher: CallWatcher) -> None:
        """Have `watcher` see the task's model calls, in the place of the one that it inherits from a parent graph."""
        if manager := self._task.config.get("callbacks"):
            for handler in list(manager.handlers):
                if isinstance(handler, CallWatcher) and handler.owner == watcher.owner:
                    manager.remove_handler(handler)
            manager.add_handler(watcher, inherit=True)

    def run_again(self, read: Callable[[Any], Any]) -> None:
        """Have LangGraph run the task again after the error that it has just raised, with its input read anew."""
        self._is_to_run_again = True
        object.__setattr__(self._task, "input", read(self._input))

    def _takes_retry(self, _: Exception) -> bool:
        is_to_run_again, self._is_to_run_again = self._is_to_run_again, False
        return is_to_run_again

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
            if self.may_run_again:
                policy = RetryPolicy(initial_interval=0, max_attempts=1000, jitter=False, retry_on=self._takes_retry)
                object.__setattr__(task, "retry_policy", (policy, *task.retry_policy))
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
