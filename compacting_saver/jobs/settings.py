"""The constructor's arguments, checked once, so that a mistake shows at start-up and not on turn 200."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable

from ..compaction import Compaction
from ..core.digest import Digest
from ..core.goal import Policy
from ..core.limits import Size, Trigger, parse_keep, parse_trigger
from ..core.strategies import Strategy
from ..core.summarize import Summarize
from ..core.tokens import token_counter_from
from ..extras import require
from .summarizer import Summarizer, chat_model_in


@dataclass(frozen=True)
class Settings:
    policy: Policy
    trigger: Trigger
    keep: Size | None
    summarizer: Summarizer | None
    channel: str
    background: bool
    on_compaction: Callable[[Compaction], object] | None


def checked(
    *,
    model: Any,
    trigger: Any,
    keep: Any,
    strategy: Any,
    summarizer: Any,
    summary_prompt: Any,
    summary_prefix: Any,
    summary_timeout: Any,
    token_counter: Any,
    context_window: Any,
    pin: Any,
    channel: Any,
    background: Any,
    on_compaction: Any,
) -> Settings:
    _expect("channel", channel, isinstance(channel, str) and channel, "the name of a state key, such as 'messages'")
    _expect("summary_prefix", summary_prefix, isinstance(summary_prefix, str), "a string")
    _expect("background", background, isinstance(background, bool), "True or False")
    _expect(
        "summary_timeout", summary_timeout, summary_timeout is None or _is_positive(summary_timeout), "seconds above 0"
    )
    _expect("context_window", context_window, context_window is None or _is_positive(context_window), "tokens above 0")
    for name, function in (("pin", pin), ("on_compaction", on_compaction)):
        plain = callable(function) and not inspect.iscoroutinefunction(function)
        _expect(name, function, function is None or plain, "a plain function of one argument")
    prompt = _template(summary_prompt)

    model, summarizer = _resolved("model", model), _resolved("summarizer", summarizer)
    _expect("model", model, model is None or chat_model_in(model), "a chat model or 'provider:name'")
    usable = summarizer is None or callable(summarizer) or isinstance(summarizer, Runnable)
    _expect("summarizer", summarizer, usable, "a chat model, a Runnable or a function from messages to text")

    window = int(context_window) if context_window else _window_of(model)
    limits = parse_trigger(trigger, window)
    writer = model if summarizer is None else summarizer
    strategies = _strategies(strategy, writer is not None)
    writer_window = window if summarizer is None else _window_of(summarizer)
    writes = any(isinstance(each, Summarize) for each in strategies)
    return Settings(
        Policy(strategies, token_counter_from(token_counter), summary_prefix, window, pin),
        limits,
        parse_keep(keep, limits, window),
        Summarizer(writer, prompt, summary_prefix, summary_timeout, writer_window, limits) if writes else None,
        channel,
        background,
        on_compaction,
    )


def _expect(argument: str, value: object, holds: object, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{argument}={value!r} will not do; pass {wanted}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _resolved(argument: str, model: Any) -> Any:
    if not isinstance(model, str):
        return model
    chat_models = require("langchain.chat_models", "langchain", f"{argument}={model!r}")
    try:
        return chat_models.init_chat_model(model)
    except ValueError as error:
        raise ValueError(f"{argument}={model!r} could not be created: {error}") from error


def _window_of(model: Any) -> int | None:
    chat: BaseChatModel | None = chat_model_in(model)
    profile = getattr(chat, "profile", None)
    window = profile.get("max_input_tokens") if isinstance(profile, Mapping) else None
    return window if isinstance(window, int) else None


def _template(prompt: Any) -> str:
    """A `str.format` template, as in LangChain. Where other braces would break that, they are taken as text."""
    _expect(
        "summary_prompt", prompt, isinstance(prompt, str) and "{messages}" in prompt, "a string that holds {messages}"
    )
    try:
        if "\0" in prompt.format(messages="\0", max_words=0):
            return str(prompt)
    except (KeyError, IndexError, ValueError, AttributeError):
        pass
    return re.sub(r"\{(?:messages|max_words)\}|[{}]", lambda m: m[0] * 2 if len(m[0]) == 1 else m[0], prompt)


def _strategies(given: Any, has_writer: bool) -> tuple[Strategy | Summarize, ...]:
    if given is None:
        return (Summarize() if has_writer else Digest(),)
    chain = tuple(given) if isinstance(given, list | tuple) else (given,)
    _expect("strategy", given, chain, "at least one strategy")
    for each in chain:
        is_async = inspect.iscoroutinefunction(each)
        usable = isinstance(each, Summarize) or (callable(each) and not isinstance(each, type) and not is_async)
        _expect("strategy", each, usable, "an instance such as Trim(), or a plain function of a Span")
        if isinstance(each, Summarize) and not has_writer:
            raise ValueError("strategy=Summarize() needs model or summarizer; Digest() works without either")
    return chain
