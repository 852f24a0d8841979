"""The constructor's arguments, checked once, so that a mistake shows at start-up and not on turn 200."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from .adapter.calls import window_of
from .extras import require
from .plan.limits import Limits
from .plan.tokens import token_counter_from
from .reports import Compaction
from .strategies.digest import Digest
from .strategies.planner import Policy
from .strategies.simple import Strategy
from .strategies.summarize import Summarize
from .strategies.writer import Summarizer, chat_model_in


@dataclass(frozen=True)
class Settings:
    policy: Policy
    limits: Limits
    given_limits: Mapping[str, Any]
    """`trigger` and `keep` as they were passed, and the window in force, for a run that changes some of them."""
    states_window: bool
    """The user gave `context_window`, which overrules what any model's profile says."""
    summarizer: Summarizer | None
    channel: str
    background: bool
    auto_recall: bool
    full_state: bool
    time_travel: bool
    on_compaction: Callable[[Compaction], object] | None

    def __post_init__(self) -> None:
        is_key = isinstance(self.channel, str) and self.channel
        _expect("channel", self.channel, is_key, "the name of a state key, such as 'messages'")
        for name in ("background", "auto_recall", "full_state", "time_travel"):
            _expect(name, getattr(self, name), isinstance(getattr(self, name), bool), "True or False")
        _expect_function("on_compaction", self.on_compaction)

    def states_window_for(self, config: RunnableConfig) -> bool:
        return self.states_window or "context_window" in (config["configurable"].get("compaction") or ())

    def limits_for(self, config: RunnableConfig) -> Limits:
        own = config["configurable"].get("compaction")
        if own is None:
            return self.limits
        is_known = isinstance(own, Mapping) and own.keys() <= self.given_limits.keys()
        _expect("compaction", own, is_known, f"a dict with any of {', '.join(self.given_limits)}")
        try:
            return Limits.parse(**{**self.given_limits, **own})
        except (TypeError, ValueError) as error:
            raise ValueError(f'in the config\'s "compaction", {error}') from None


def checked_models(model: Any, summarizer: Any) -> tuple[Any, Any]:
    """The two arguments, with a chat model in the place of a name."""
    model, summarizer = _resolved("model", model), _resolved("summarizer", summarizer)
    _expect("model", model, model is None or chat_model_in(model), "a chat model or 'provider:name'")
    usable = summarizer is None or callable(summarizer) or isinstance(summarizer, Runnable)
    _expect("summarizer", summarizer, usable, "a chat model, a Runnable or a function from messages to text")
    return model, summarizer


def checked_policy(strategy: Any, has_writer: bool, token_counter: Any, prefix: Any, pin: Any) -> Policy:
    _expect("summary_prefix", prefix, isinstance(prefix, str), "a string")
    _expect_function("pin", pin)
    return Policy(_strategies(strategy, has_writer), token_counter_from(token_counter), prefix, pin)


def checked_summarizer(
    model: Any, summarizer: Any, prompt: Any, timeout: Any, policy: Policy, limits: Limits
) -> Summarizer | None:
    """None if no strategy needs one."""
    is_positive = isinstance(timeout, int | float) and not isinstance(timeout, bool) and timeout > 0
    _expect("summary_timeout", timeout, timeout is None or is_positive, "seconds above 0")
    template = _template(prompt)
    if not any(isinstance(each, Summarize) for each in policy.strategies):
        return None
    window = limits.window if summarizer is None else window_of(chat_model_in(summarizer))
    writer = model if summarizer is None else summarizer
    return Summarizer(writer, template, policy.prefix, timeout, window, limits.trigger)


def _expect(argument: str, value: object, holds: object, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{argument}={value!r} will not do; pass {wanted}")


def _expect_function(argument: str, function: object) -> None:
    is_plain = callable(function) and not inspect.iscoroutinefunction(function)
    _expect(argument, function, function is None or is_plain, "a plain function of one argument")


def _resolved(argument: str, model: Any) -> Any:
    if not isinstance(model, str):
        return model
    chat_models = require("langchain.chat_models", "langchain", f"{argument}={model!r}")
    try:
        return chat_models.init_chat_model(model)
    except ValueError as error:
        raise ValueError(f"{argument}={model!r} could not be created: {error}") from error


def _template(prompt: Any) -> str:
    """A `str.format` template, as in LangChain. Where other braces would break that, they are taken as text."""
    _expect(
        "summary_prompt", prompt, isinstance(prompt, str) and "{messages}" in prompt, "a string that holds {messages}"
    )
    try:
        if "\0" in prompt.format(messages="\0", max_words=0):
            return str(prompt)
    except KeyError, IndexError, ValueError, AttributeError:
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
