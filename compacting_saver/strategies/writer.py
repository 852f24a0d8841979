"""Calls the user's model or function: with a timeout, inside their tracing, and outside the graph's stream."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config

from ..adapter.names import feeds_a_stream, has_own_async
from ..adapter.store import LoopStopped, on_loop
from ..plan.limits import DEFAULT_TOKENS, Trigger
from ..workers import Exiting, exiting, resolve
from .answers import NoSummary, summary_in
from .memo import Memo

_MOST_HUNG_CALLS = 32
_OF_A_STEP = ("langgraph_", "checkpoint_")


class SummaryTimeoutError(NoSummary, TimeoutError):
    pass


def chat_model_in(runnable: Any) -> BaseChatModel | None:
    """The chat model itself, under any `with_config`, `with_retry` or `with_fallbacks`."""
    while isinstance(runnable, Runnable) and not isinstance(runnable, BaseChatModel):
        runnable = vars(runnable).get("bound") or vars(runnable).get("runnable")
    return runnable if isinstance(runnable, BaseChatModel) else None


class Summarizer:
    def __init__(
        self, writer: Any, prompt: str, prefix: str, timeout: float | None, window: int | None, trigger: Trigger
    ) -> None:
        chat = chat_model_in(writer)
        self.runnable: Runnable[Any, Any] = writer if isinstance(writer, Runnable) else RunnableLambda(writer)
        self.prompt, self.prefix, self.timeout = prompt if chat else None, prefix, timeout
        # With no window to go by, a model that serves this graph can read about a trigger's worth.
        guess = max(4000, (trigger.tightest.tokens or DEFAULT_TOKENS) * 5 // 4)
        self.request_tokens = window * 3 // 4 if window else guess
        is_lambda = isinstance(self.runnable, RunnableLambda)
        self.only_async = is_lambda and not hasattr(self.runnable, "func")
        # A sync summarizer would occupy the event loop's default executor, which the graph's own nodes need.
        self.has_async = has_own_async(chat) if chat else not is_lambda or hasattr(self.runnable, "afunc")
        self.hung: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class SummaryWriter:
    """A `Summarizer` at work on one compaction, for the run that has `config`."""

    def __init__(
        self, summarizer: Summarizer, memo: Memo, config: RunnableConfig, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._summarizer, self._loop, self.memo = summarizer, loop, memo
        self.prompt, self.prefix, self.request_tokens = summarizer.prompt, summarizer.prefix, summarizer.request_tokens
        self.usage: Counter[str] = Counter()
        callbacks, thread_id = config.get("callbacks"), str(config["configurable"]["thread_id"])
        handlers: Any = getattr(callbacks, "inheritable_handlers", callbacks) or ()
        metadata = {k: v for k, v in (config.get("metadata") or {}).items() if not k.startswith(_OF_A_STEP)}
        self._config = RunnableConfig(
            run_name="compacting_saver",
            tags=[*(config.get("tags") or ()), "compacting_saver", "nostream", f"thread:{thread_id}"],
            metadata=metadata | {"thread_id": thread_id, "lc_source": "summarization"},
            callbacks=[handler for handler in handlers if not feeds_a_stream(handler)],
        )

    def __call__(self, messages: list[BaseMessage], /) -> str:
        # The context carries the user's tracing, but also the run's config, and through it the graph's stream.
        context = contextvars.copy_context()
        context.run(var_child_runnable_config.set, None)
        answer = context.run(self._invoke, messages)
        if isinstance(answer, AIMessage) and (usage := answer.usage_metadata):
            self.usage.update({key: value for key, value in usage.items() if isinstance(value, int)})
        return summary_in(answer)

    def _invoke(self, messages: list[BaseMessage]) -> Any:
        summarizer, started = self._summarizer, time.monotonic()

        def check() -> None:
            if exiting.is_set():
                raise Exiting
            if summarizer.timeout and time.monotonic() - started > summarizer.timeout:
                raise SummaryTimeoutError(f"the summarizer did not answer within summary_timeout={summarizer.timeout}")

        if summarizer.has_async and self._loop and self._loop.is_running():
            with contextlib.suppress(LoopStopped):
                return on_loop(self._loop, summarizer.runnable.ainvoke(messages, self._config), check)
        invoke = summarizer.runnable.ainvoke if summarizer.only_async else summarizer.runnable.invoke
        return self._on_own_thread(lambda: _awaited(invoke(messages, self._config)), check)

    def _on_own_thread(self, call: Callable[[], Any], check: Callable[[], None]) -> Any:
        """A blocking call cannot be cancelled, only left behind."""
        hung = self._summarizer.hung
        if len(hung) >= _MOST_HUNG_CALLS:
            raise SummaryTimeoutError(f"{_MOST_HUNG_CALLS} earlier calls to the summarizer have still not returned")
        future: Future[Any] = Future()
        thread = threading.Thread(target=contextvars.copy_context().run, args=(resolve, future, call), daemon=True)
        thread.start()
        try:
            while not wait([future], timeout=0.05).done:
                check()
        except TimeoutError:
            hung.add(thread)
            raise
        return future.result()


def _awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result
