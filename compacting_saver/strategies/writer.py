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

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableSerializable
from langchain_core.runnables.config import var_child_runnable_config

from ..adapter.names import feeds_a_stream, has_own_async
from ..adapter.store import LoopStopped, on_loop
from ..plan.limits import DEFAULT_TOKENS, Trigger
from ..plan.tokens import estimate
from ..workers import Exiting, exiting, resolve
from .answers import NoSummary, summary_in
from .sharing import SharedRequest

_MOST_HUNG_CALLS = 32
_TIMES_THE_ROOM, _FEWEST_TOKENS_TO_STOP = 4, 500
_OF_A_STEP = ("langgraph_", "checkpoint_")


class SummaryTimeoutError(NoSummary, TimeoutError):
    pass


class _Stopped(BaseException):
    """Ends a call that nobody waits for. Not an `Exception`, which `with_retry` and `with_fallbacks` would catch."""


class _Listener(BaseCallbackHandler):
    """Collects a chat model's answer as it streams. Once `is_abandoned` is set, the next chunk ends the call."""

    run_inline, text, is_abandoned = True, "", False
    # LangChain has a model stream, even in `invoke`, for a handler that has these two methods.
    tap_output_iter = tap_output_aiter = staticmethod(lambda run_id, output: output)

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self.text = ""  # a retry starts over
        self.on_llm_new_token("")  # unless the call was abandoned meanwhile

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if self.is_abandoned:
            raise _Stopped
        self.text += chunk.text if chunk else ""  # unlike `token`, this leaves out blocks of thinking

    def has_outrun(self, room: int) -> bool:
        with contextlib.suppress(NoSummary):  # it has not begun, or is still thinking
            return estimate(summary_in(self.text)) > max(_TIMES_THE_ROOM * room, _FEWEST_TOKENS_TO_STOP)
        return False


def chat_model_in(runnable: Any) -> BaseChatModel | None:
    """The chat model itself, under any `with_config`, `with_retry` or `with_fallbacks`."""
    while isinstance(runnable, Runnable) and not isinstance(runnable, BaseChatModel):
        runnable = vars(runnable).get("bound") or vars(runnable).get("runnable")
    return runnable if isinstance(runnable, BaseChatModel) else None


class Summarizer:
    def __init__(
        self, writer: Any, prompt: str, prefix: str, timeout: float | None, window: int | None, trigger: Trigger
    ) -> None:
        self.chat = chat_model_in(writer)
        self.runnable: Runnable[Any, Any] = writer if isinstance(writer, Runnable) else RunnableLambda(writer)
        self.prompt, self.prefix, self.timeout = prompt if self.chat else None, prefix, timeout
        # With no window to go by, a model that serves this graph can read about a trigger's worth.
        guess = max(4000, (trigger.tightest.tokens or DEFAULT_TOKENS) * 5 // 4)
        self.request_tokens = window * 3 // 4 if window else guess
        self.only_async = isinstance(self.runnable, RunnableLambda) and not hasattr(self.runnable, "func")
        self.hung: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class SummaryWriter:
    """A `Summarizer` at work on one compaction, for the run that has `config`."""

    def __init__(
        self,
        summarizer: Summarizer,
        config: RunnableConfig,
        loop: asyncio.AbstractEventLoop | None,
        shared: SharedRequest | None,
    ) -> None:
        self._summarizer, self._loop, self.shared = summarizer, loop, shared
        self.has_shared = False
        """The `shared` request gave the summary."""
        self.prompt, self.prefix, self.request_tokens = summarizer.prompt, summarizer.prefix, summarizer.request_tokens
        """`prompt` is None for a function, which gets the messages themselves. `request_tokens` falls at a refusal."""
        self.usage: Counter[str] = Counter()
        self.room: int | None = None
        """The tokens that a summary may take. An answer that runs on to several times as many is stopped."""
        self.failure: Exception | None = None
        """The last error that a call raised, or that its answer was refused with."""
        callbacks, thread_id = config.get("callbacks"), str(config["configurable"]["thread_id"])
        handlers: Any = getattr(callbacks, "inheritable_handlers", callbacks) or ()
        self._handlers = [handler for handler in handlers if not feeds_a_stream(handler)]
        metadata = {k: v for k, v in (config.get("metadata") or {}).items() if not k.startswith(_OF_A_STEP)}
        self._config = RunnableConfig(
            run_name="compacting_saver",
            tags=[*(config.get("tags") or ()), "compacting_saver", "nostream", f"thread:{thread_id}"],
            metadata=metadata | {"thread_id": thread_id, "lc_source": "summarization"},
        )

    def __call__(self, messages: list[BaseMessage], options: dict[str, Any] | None = None) -> str:
        """Send `messages`, with these options bound to the model, and return the summary in the answer."""
        runnable = self._summarizer.runnable.bind(**options) if options else self._summarizer.runnable
        # The context carries the user's tracing, but also the run's config, and through it the graph's stream.
        context, listener = contextvars.copy_context(), _Listener()
        context.run(var_child_runnable_config.set, None)
        try:
            answer = context.run(self._invoke, _set_to_stream(runnable), messages, listener)
            if isinstance(answer, AIMessage) and (usage := answer.usage_metadata):
                counts = {**usage, "cached_tokens": usage.get("input_token_details", {}).get("cache_read")}
                self.usage.update({key: value for key, value in counts.items() if isinstance(value, int)})
            return summary_in(answer)
        except Exception as error:
            self.failure = error
            raise
        finally:
            listener.is_abandoned = True

    def _invoke(self, runnable: Runnable[Any, Any], messages: list[BaseMessage], listener: _Listener) -> Any:
        timeout, started, chat = self._summarizer.timeout, time.monotonic(), self._summarizer.chat
        config: RunnableConfig = {**self._config, "callbacks": [listener, *self._handlers] if chat else self._handlers}

        def check() -> None:
            if exiting.is_set():
                raise Exiting
            if timeout and time.monotonic() - started > timeout:
                raise SummaryTimeoutError(f"the summarizer did not answer within summary_timeout={timeout}")
            if self.room is not None and listener.has_outrun(self.room):
                raise NoSummary(f"the summarizer ran on far past its room of {self.room} tokens, and was stopped")

        # A sync summarizer would occupy the event loop's default executor, which the graph's own nodes need.
        is_lambda = isinstance(runnable, RunnableLambda)
        has_async = has_own_async(chat) if chat else not is_lambda or hasattr(runnable, "afunc")
        if has_async and self._loop and self._loop.is_running():
            with contextlib.suppress(LoopStopped):
                return on_loop(self._loop, runnable.ainvoke(messages, config), check)
        invoke = runnable.ainvoke if self._summarizer.only_async else runnable.invoke
        return self._on_own_thread(lambda: _awaited(invoke(messages, config)), check)

    def _on_own_thread(self, call: Callable[[], Any], check: Callable[[], None]) -> Any:
        """A blocking call cannot be cancelled. It is left behind, until its next chunk if it streams."""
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


def _set_to_stream(runnable: Any) -> Any:
    """The runnable, with a copy of each model in it whose defaults for a stream would not do."""
    fields = vars(runnable) if isinstance(runnable, RunnableSerializable) else {}
    changes: dict[str, Any] = {key: _set_to_stream(fields[key]) for key in fields.keys() & {"bound", "runnable"}}
    if "fallbacks" in fields:
        changes["fallbacks"] = [*map(_set_to_stream, fields["fallbacks"])]
    if fields.get("stream_usage", False) is None:  # `ChatOpenAI` with a `base_url` would report none
        changes["stream_usage"] = True
    if fields.get("stream_chunk_timeout"):  # we keep the time, and with it `ChatAnthropic` may not close when cancelled
        changes["stream_chunk_timeout"] = None
    return runnable.model_copy(update=changes) if changes else runnable


def _awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result
