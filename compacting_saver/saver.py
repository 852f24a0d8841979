"""`CompactingSaver`: the public methods. Each operation is written once; its `a` twin only moves it off the loop."""

from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from .checkpointer import Checkpointer
from .compaction import Compaction, Status
from .core.limits import Amount, TriggerSpec
from .core.strategies import Strategy
from .core.summarize import DEFAULT_PREFIX, DEFAULT_PROMPT, Summarize
from .extras import require
from .jobs.requests import compact_now, compactions, restore, status
from .jobs.settings import checked
from .jobs.task import Task
from .jobs.threads import Conversation
from .storage.internals import live_channels
from .storage.pages import whole_history

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.tools import BaseTool

T = TypeVar("T")


class CompactingSaver(Checkpointer):
    """A checkpointer that compacts a thread's messages when they are saved, and keeps the originals.

        graph = builder.compile(checkpointer=CompactingSaver(InMemorySaver()))

    Args:
        inner: Any checkpointer, sync or async.
        model: A chat model or "provider:name". It writes the summaries and gives the window.
        trigger: `("tokens" | "messages" | "fraction", n)`; a list for any of several, a dict for all of them, None for
            never. By default 32,000 tokens, or 70% of the window where that is less.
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
        on_compaction: Callable[[Compaction], object] | None = None,
    ) -> None:
        settings = checked(
            model=model,
            trigger=trigger,
            keep=keep,
            strategy=strategy,
            summarizer=summarizer,
            summary_prompt=summary_prompt,
            summary_prefix=summary_prefix,
            summary_timeout=summary_timeout,
            token_counter=token_counter,
            context_window=context_window,
            pin=pin,
            channel=channel,
            background=background,
            on_compaction=on_compaction,
        )
        super().__init__(inner, settings)

    def history(self, config: RunnableConfig, limit: int | None = None, before: str | None = None) -> list[Any]:
        """The original messages, oldest first: all of them, or the last `limit` before the one whose id is `before`."""
        return self._do(config, partial(self._history, limit, before))

    async def ahistory(self, config: RunnableConfig, limit: int | None = None, before: str | None = None) -> list[Any]:
        return await self._ado(config, partial(self._history, limit, before))

    def search(self, config: RunnableConfig, query: str, limit: int = 10) -> list[Any]:
        """The messages of the whole history that best match `query`, best first. The query is plain text."""
        return self._do(config, partial(self._search, query, limit))

    async def asearch(self, config: RunnableConfig, query: str, limit: int = 10) -> list[Any]:
        return await self._ado(config, partial(self._search, query, limit))

    def compact(self, config: RunnableConfig) -> Compaction | None:
        """Compact now, whatever the trigger says. None if the list holds nothing beyond what `keep` keeps."""
        self._engine.compactor.refuse_to_block("compact")
        return self._do(config, compact_now)

    async def acompact(self, config: RunnableConfig) -> Compaction | None:
        return await self._ado(config, compact_now)

    def restore(self, config: RunnableConfig, *, offline: bool = False) -> int:
        """Put the originals back in the list, for the bare saver too. Returns the list's new length."""
        self._engine.compactor.refuse_to_block("restore")
        return self._do(config, partial(restore, offline))

    async def arestore(self, config: RunnableConfig, *, offline: bool = False) -> int:
        return await self._ado(config, partial(restore, offline))

    def compactions(self, config: RunnableConfig) -> list[Compaction]:
        """The thread's compactions, oldest first, those of its subgraphs and forks included."""
        return self._do(config, compactions)

    async def acompactions(self, config: RunnableConfig) -> list[Compaction]:
        return await self._ado(config, compactions)

    def status(self, config: RunnableConfig) -> Status | None:
        """The size and summary of the list that the next run would load. None if the thread has no such list."""
        return self._do(config, status)

    async def astatus(self, config: RunnableConfig) -> Status | None:
        return await self._ado(config, status)

    def flush(self) -> None:
        """Wait for background work."""
        self._engine.compactor.refuse_to_block("flush")
        self._engine.compactor.workers.drain()

    async def aflush(self) -> None:
        await self._engine.off_loop(self._engine.compactor.workers.drain)

    def recall_tool(self) -> "BaseTool":
        """A tool with which the agent searches its own thread, and reads cleared or cut messages back."""
        from .recall import recall_tool

        return recall_tool(self._engine)

    def middleware(self) -> "AgentMiddleware[Any, Any]":
        """For `create_agent`: also compact inside a run, before each model call."""
        require("langchain.agents.middleware", "langchain", "middleware()")
        from .middleware import CompactionMiddleware

        return CompactionMiddleware(self._engine)

    def node(self) -> Runnable[Any, Any]:
        """For a hand-written graph: a node that compacts inside a run. Put it before the model's node."""
        from .node import compaction_node

        return compaction_node(self._engine)

    def _history(self, limit: int | None, before: str | None, task: Task, checkpoint_id: str | None) -> list[Any]:
        _check_limit(0 if limit is None else limit)
        head = task.head(checkpoint_id)
        if head and limit is None and before is None:
            return whole_history(head.items, task.archive())
        return self._engine.pager.page(head, task.archive(), limit, before) if head else []

    def _search(self, query: str, limit: int, task: Task, checkpoint_id: str | None) -> list[Any]:
        _check_limit(limit)
        if not isinstance(query, str):
            raise TypeError(f"query={query!r} must be text")
        head = task.head(checkpoint_id)
        hits = self._engine.searcher.search(head.items, task.archive(), query, limit) if head else []
        return [hit.item for hit in hits]

    def _do(self, config: RunnableConfig, operation: Callable[[Task, str | None], T]) -> T:
        return self._engine.do(*self._request(config, operation))

    async def _ado(self, config: RunnableConfig, operation: Callable[[Task, str | None], T]) -> T:
        return await self._engine.ado(*self._request(config, operation))

    def _request(
        self, config: RunnableConfig, operation: Callable[[Task, str | None], T]
    ) -> tuple[Callable[[Task], T], Conversation, RunnableConfig]:
        if not (isinstance(config, dict) and config.get("configurable", {}).get("thread_id") is not None):
            raise ValueError(f"config={config!r} names no thread; pass {{'configurable': {{'thread_id': ...}}}}")
        engine, checkpoint_id = self._engine, config["configurable"].get("checkpoint_id")
        in_a_task = live_channels(config)
        conversation = engine.conversation_of_task(config) if in_a_task else engine.threads.of(config, remember=False)
        return lambda task: operation(task, checkpoint_id), conversation, config


def _check_limit(limit: object) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
        raise ValueError(f"limit={limit!r} must be a whole number, 0 or more")
