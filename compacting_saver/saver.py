"""`CompactingSaver`: the public methods. Each operation is written once; its `a` twin only moves it off the loop."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver

from . import operations
from .adapter.calls import window_of
from .adapter.loop import live_channels
from .checkpointer import Checkpointer
from .extras import require
from .in_graph import compaction_node, make_recall_tool, scope_of_task
from .plan.limits import Amount, Limits, TriggerSpec
from .plan.messages import Item
from .reports import Compaction, Status
from .run.engine import Scope
from .settings import Settings, checked_models, checked_policy, checked_summarizer
from .strategies.simple import Strategy
from .strategies.summarize import DEFAULT_PREFIX, DEFAULT_PROMPT, Summarize
from .strategies.writer import chat_model_in

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

# A checkpointer has a method called `list`, which hides the type.
Messages = list[Item]
Ids = list[str]
Compactions = list[Compaction]


class CompactingSaver(Checkpointer):
    """A checkpointer that keeps the messages that a graph's nodes get short, and keeps the originals.

        graph = builder.compile(checkpointer=CompactingSaver(InMemorySaver()))

    Args:
        inner: Any checkpointer, sync or async.
        model: A chat model or "provider:name". It writes the summaries and gives the window.
        trigger: `("tokens" | "messages" | "fraction", n)`; a list for any of several, a dict for all of them, None for
            never. By default 70% of the window, at most 100,000 tokens; 32,000 if the window is unknown.
        keep: How much of the end of the list stays, in the same units. By default a quarter of the trigger.
        strategy: One, or a list that is tried in order until the list fits. By default `Summarize()`, or `Digest()`
            if there is no model.
        summarizer: Writes in `model`'s place: a chat model, or a Runnable or function from messages to text.
        summary_prompt: Holds `{messages}`, and may hold `{max_words}`.
        summary_prefix: The first line of the summary message.
        summary_timeout: Seconds for each call to the summarizer.
        token_counter: A function of messages, a chat model, or a tiktoken encoding or model name. By default an
            offline estimate.
        context_window: The model's limit in tokens, if its profile does not say.
        pin: A function of a message. True keeps it word for word, with its tool group.
        channel: The state key that holds the messages.
        background: False: a compaction is stored by the time `invoke` returns. True: no turn waits for a summary.
        auto_recall: True: each request comes with the archived passages that match it best.
        full_state: True: the state keeps every original, for a UI that draws it; only the nodes get the short list.
        time_travel: False: old checkpoints are pruned as the thread goes on.
        on_compaction: Called with each `Compaction`, for successes and failures, and never on an event loop.
    """

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        model: Runnable[Any, Any] | str | None = None,
        *,
        trigger: TriggerSpec | EllipsisType = ...,
        keep: Amount | None = None,
        strategy: Strategy | Summarize | Sequence[Strategy | Summarize] | None = None,
        summarizer: Runnable[Any, Any] | Callable[..., Any] | str | None = None,
        summary_prompt: str = DEFAULT_PROMPT,
        summary_prefix: str = DEFAULT_PREFIX,
        summary_timeout: float | None = 60,
        token_counter: Any = None,
        context_window: int | None = None,
        pin: Callable[[BaseMessage], bool] | None = None,
        channel: str = "messages",
        background: bool = False,
        auto_recall: bool = False,
        full_state: bool = False,
        time_travel: bool = True,
        on_compaction: Callable[[Compaction], object] | None = None,
    ) -> None:
        model, summarizer = checked_models(model, summarizer)
        window = window_of(chat_model_in(model)) if context_window is None else context_window
        limits, has_writer = Limits.parse(trigger, keep, window), model is not None or summarizer is not None
        policy = checked_policy(strategy, has_writer, token_counter, summary_prefix, pin)
        settings = Settings(
            policy=policy,
            limits=limits,
            given_limits={"trigger": trigger, "keep": keep, "context_window": window},
            states_window=context_window is not None,
            summarizer=checked_summarizer(model, summarizer, summary_prompt, summary_timeout, policy, limits),
            channel=channel,
            background=background,
            auto_recall=auto_recall,
            full_state=full_state,
            time_travel=time_travel,
            on_compaction=on_compaction,
        )
        super().__init__(inner, settings)

    def history(
        self, config: RunnableConfig, limit: int | None = None, before: str | None = None, *, skip_missing: bool = False
    ) -> Messages:
        """The original messages, oldest first: all of them, or the last `limit` before the one whose id is `before`.

        With `skip_missing`, a damaged archive gives what is left of it, and no `ArchiveError`.
        """
        return operations.history(self._scope(config), limit, before, skip_missing)

    async def ahistory(
        self, config: RunnableConfig, limit: int | None = None, before: str | None = None, *, skip_missing: bool = False
    ) -> Messages:
        return await self._ado(config, operations.history, limit, before, skip_missing)

    def view(self, config: RunnableConfig) -> Messages:
        """The short list that nodes get from a checkpoint, without the passages of `auto_recall`."""
        return operations.short_list(self._scope(config))

    async def aview(self, config: RunnableConfig) -> Messages:
        return await self._ado(config, operations.short_list)

    def search(self, config: RunnableConfig, query: str, limit: int = 10) -> Messages:
        """The messages of the whole history that best match `query`, best first. The query is plain text."""
        return operations.search(self._scope(config), query, limit)

    async def asearch(self, config: RunnableConfig, query: str, limit: int = 10) -> Messages:
        return await self._ado(config, operations.search, query, limit)

    def compact(self, config: RunnableConfig) -> Compaction | None:
        """Compact now, whatever the trigger says. None if the list holds nothing beyond what `keep` keeps."""
        self._engine.refuse_to_block("compact")
        return operations.compact(self._scope(config))

    async def acompact(self, config: RunnableConfig) -> Compaction | None:
        return await self._ado(config, operations.compact)

    def restore(self, config: RunnableConfig, *, offline: bool = False) -> int:
        """Put the originals back in the list, for the bare saver too. Returns the list's new length.

        `offline` says that nothing else is using the thread. Redis, Valkey and shallow savers need that promise.
        """
        self._engine.refuse_to_block("restore")
        return operations.restore(self._scope(config), offline)

    async def arestore(self, config: RunnableConfig, *, offline: bool = False) -> int:
        return await self._ado(config, operations.restore, offline)

    def erase(self, config: RunnableConfig, ids: Iterable[str] | str) -> Ids:
        """Remove messages for good, archived or not, each with its tool group. Returns the ids that were removed.

        Prompts, the summary, `history` and `search` lose them at once, and the store at the next `prune` of a
        thread that is not in the middle of a run.
        """
        self._engine.refuse_to_block("erase")
        return operations.erase(self._scope(config), ids)

    async def aerase(self, config: RunnableConfig, ids: Iterable[str] | str) -> Ids:
        return await self._ado(config, operations.erase, ids)

    def compactions(self, config: RunnableConfig) -> Compactions:
        """The thread's compactions, oldest first, those of its subgraphs and forks included."""
        return operations.compactions(self._scope(config))

    async def acompactions(self, config: RunnableConfig) -> Compactions:
        return await self._ado(config, operations.compactions)

    def status(self, config: RunnableConfig) -> Status | None:
        """The size and summary of the list that the next run's nodes would get. None if the thread has no such list."""
        return operations.status(self._scope(config))

    async def astatus(self, config: RunnableConfig) -> Status | None:
        return await self._ado(config, operations.status)

    def flush(self) -> None:
        """Wait for background work."""
        self._engine.refuse_to_block("flush")
        self._engine.shared.jobs.drain()

    async def aflush(self) -> None:
        await self._engine.off_loop(self._engine.shared.jobs.drain, may_wait=True)

    def recall_tool(self) -> BaseTool:
        """A tool with which the agent searches its own thread, and reads cleared or cut messages back."""
        return make_recall_tool(self._engine)

    def middleware(self) -> "AgentMiddleware[Any, Any]":  # noqa: UP037 (unquoted, `inspect.signature` would raise)
        """For `create_agent`: put the summary in the state itself, before each model call."""
        require("langchain.agents.middleware", "langchain", "middleware()")
        from .middleware import CompactionMiddleware

        return CompactionMiddleware(self._engine)

    def node(self) -> Runnable[Any, Any]:
        """For a hand-written graph: a node that puts the summary in the state. Put it before the model's node."""
        return compaction_node(self._engine)

    async def _ado[T](self, config: RunnableConfig, operation: Callable[..., T], *arguments: Any) -> T:
        may_wait = operation in (operations.compact, operations.erase)
        return await self._engine.off_loop(partial(operation, self._scope(config, is_async=True), *arguments), may_wait)

    def _scope(self, config: RunnableConfig, is_async: bool = False) -> Scope:
        if not (isinstance(config, dict) and config.get("configurable", {}).get("thread_id") is not None):
            raise ValueError(f"config={config!r} names no thread; pass {{'configurable': {{'thread_id': ...}}}}")
        if live_channels(config):
            return scope_of_task(self._engine, config, is_async)
        return Scope(self._engine, config, is_async, remember=False)
