"""`trigger` and `keep`: what they accept, and how full a list is by their measure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

type Amount = tuple[Literal["tokens", "messages", "fraction"], float]
type TriggerSpec = Amount | Mapping[str, float] | Sequence[Amount | Mapping[str, float]] | None

DEFAULT_TOKENS = 32_000
"""The default trigger where the window is unknown."""
MOST_DEFAULT_TOKENS = 100_000
BOUND = 1.25
"""How far over the trigger a run goes on while its summary is being written."""
FULL_WINDOW = 0.9
WINDOW_SHARE = 0.7
"""How much of a window a list may fill, leaving room for the next turn."""


def fills_window(tokens: int, window: int | None) -> bool:
    return bool(window and tokens >= FULL_WINDOW * window)


class Size(NamedTuple):
    """The size of a list, or a limit on it. In a limit, 0 means that the unit does not matter."""

    messages: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Trigger:
    """Fires when any clause is met; a clause is met when all of its units are."""

    clauses: tuple[Size, ...] = ()

    def load(self, size: Size) -> float:
        """How full a list is. It is over the trigger at 1."""
        fullest = 0.0
        for messages, tokens in self.clauses:
            by_count, by_tokens = messages and size.messages / messages, tokens and size.tokens / tokens
            fullest = max(fullest, min(by_count, by_tokens) if messages and tokens else by_count or by_tokens)
        return fullest

    @cached_property
    def tightest(self) -> Size:
        return Size(
            min((clause.messages for clause in self.clauses if clause.messages), default=0),
            min((clause.tokens for clause in self.clauses if clause.tokens), default=0),
        )

    def lowered(self, tokens: int) -> Trigger:
        """Also fire at `tokens`."""
        return Trigger((*self.clauses, Size(tokens=max(1, tokens))))


@dataclass(frozen=True)
class Limits:
    trigger: Trigger
    keep: Size | None
    window: int | None
    """The smallest that is known: as the user stated it, or as the graph's models have shown it."""
    stated_window: int | None = None
    is_default: bool = False
    """The user gave no trigger."""
    overhead: int = 0
    """What requests were seen to carry beside the list."""

    @classmethod
    def parse(cls, trigger: Any, keep: Any, context_window: Any) -> Limits:
        is_number = isinstance(context_window, int | float) and not isinstance(context_window, bool)
        if context_window is not None and not (is_number and 1 <= context_window < math.inf):
            raise ValueError(f"context_window={context_window!r} will not do; pass tokens above 0")
        window = int(context_window) if context_window else None
        parsed = _parse_trigger(trigger, window)
        return cls(parsed, _parse_keep(keep, parsed, window), window, window, trigger is ...)

    def within(self, window: int | None, overhead: int) -> Limits:
        """These limits for a graph whose model has shown this `window`. It can only lower the default trigger."""
        if not window or (self.window and self.window <= window):
            return replace(self, overhead=overhead) if overhead else self
        lower = Trigger((Size(tokens=min(self.trigger.tightest.tokens, max(1, int(WINDOW_SHARE * window)))),))
        return replace(self, trigger=lower if self.is_default else self.trigger, window=window, overhead=overhead)

    @property
    def room_for_results(self) -> int:
        """A trigger that the user did not choose is no reason to cut a result that the window has room for."""
        return int(0.95 * FULL_WINDOW * self.window) if self.is_default and self.window else 0

    @cached_property
    def counts_tokens(self) -> bool:
        """A trigger in messages alone needs no count, unless there is a window to stay within."""
        return bool(self.trigger.clauses and (self.trigger.tightest.tokens or self.window))

    def trigger_beside(self, overhead: int, system: int) -> Trigger:
        """The trigger, raised where what every request carries would leave the conversation less than half of it."""
        if 2 * (overhead + system) <= self.trigger.tightest.tokens:
            return self.trigger
        raised = (
            Size(count, tokens and self._raised(tokens, overhead, system)) for count, tokens in self.trigger.clauses
        )
        return Trigger(tuple(raised))

    def _raised(self, tokens: int, overhead: int, system: int) -> int:
        # A system prompt in the list is part of what the trigger bounds. Without a window to say that there is room,
        # it is only made up for once it leaves next to nothing. One that is over the trigger by itself gets a warning.
        is_made_up_for = system < tokens and (self.window or tokens - system < tokens / 16)
        wanted = overhead + (system if is_made_up_for else 0) + tokens // 2
        return max(tokens, min(wanted, int(0.8 * self.window)) if self.window else wanted)


def _parse_trigger(given: Any, window: int | None) -> Trigger:
    if given is ...:
        tokens = min(MOST_DEFAULT_TOKENS, int(WINDOW_SHARE * window)) if window else DEFAULT_TOKENS
        return Trigger((Size(tokens=tokens),))
    if given is None:
        return Trigger()
    alternatives = given if isinstance(given, list) and not _is_amount(given) else [given]
    return Trigger(tuple(_clause(alternative, window) for alternative in alternatives))


def _parse_keep(given: Any, trigger: Trigger, window: int | None) -> Size | None:
    if given is None:
        return None
    keep = _amount("keep", given, window)
    for messages, tokens in trigger.clauses:
        if (not tokens and keep.messages >= messages) or (not messages and keep.tokens >= tokens):
            limit = f"{messages:,} messages" if messages else f"{tokens:,} tokens"
            raise ValueError(f"keep={given!r} must be below the trigger, which is {limit}")
    return keep


def _is_amount(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)


def _clause(given: Any, window: int | None) -> Size:
    if not (isinstance(given, Mapping) and given):
        return _amount("trigger", given, window)
    amounts = [_amount("trigger", amount, window) for amount in given.items()]
    return Size(max(amount.messages for amount in amounts), max(amount.tokens for amount in amounts))


def _amount(argument: str, given: Any, window: int | None) -> Size:
    if not _is_amount(given):
        raise TypeError(f"{argument}={given!r} is not a unit and a number, such as ('tokens', 8000)")
    unit, number = given
    if unit not in ("tokens", "messages", "fraction"):
        raise ValueError(f"{argument}={given!r} has an unknown unit; use 'tokens', 'messages' or 'fraction'")
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{argument}={given!r} needs a number after the unit")
    if unit != "fraction":
        if not 1 <= number < math.inf:
            raise ValueError(f"{argument}={given!r} needs a number above 0, and at least 1")
        return Size(**{unit: int(number)})
    if not 0 < number <= 1:
        raise ValueError(f"{argument}={given!r} needs a fraction above 0 and at most 1")
    if not window:
        raise ValueError(f"{argument}={given!r} needs a window; pass context_window, or a model that has a profile")
    return Size(tokens=max(1, int(window * number)))
