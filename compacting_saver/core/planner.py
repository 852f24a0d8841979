"""From a list and a goal to a plan: runs the strategies, and has `Digest` stand in for one that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .cut import Cut, Layout
from .digest import Digest
from .goal import Goal, Policy
from .limits import Size
from .messages import Item, as_message
from .rewrites import Rewrites
from .room import Room
from .strategies import Span, Strategy, Trim
from .summarize import Summarize, Writer
from .tokens import clip


class Past(Protocol):
    """What the stand-ins of the list stand for."""

    @property
    def summary(self) -> str: ...

    def originals(self, items: Sequence[Item]) -> list[Item]: ...

    def backlog(self) -> tuple[str, list[Item]]:
        """The last summary that a model wrote, and the archived messages that it does not cover."""


@dataclass
class Plan:
    """Indexes count from the first message after the system prompt and the summary."""

    rewrites: dict[int, str] = field(default_factory=dict)
    cut: Cut | None = None
    text: str = ""
    """Of the stand-in for what `cut` evicts."""
    draft: bool = False
    """`Digest` stood in for `Summarize`."""
    strategies: list[str] = field(default_factory=list)
    error: Exception | None = None


class Planner:
    def __init__(
        self, policy: Policy, goal: Goal, items: Sequence[Item], sizes: Sequence[int], fixed: Size, past: Past
    ) -> None:
        self._policy, self._goal, self._items, self._past = policy, goal, items, past
        self._messages = [as_message(item) for item in items]
        pinned = [bool(policy.pin and policy.pin(message)) for message in self._messages]
        self._layout = Layout(items, list(sizes), pinned, goal.running)
        self._room = Room(policy, goal, self._layout, fixed, past.summary)
        self._rewrites = Rewrites(policy, self._room)
        self._plan = Plan(self._rewrites.texts)

    def run(self, writer: Writer | None) -> Plan | None:
        """Without a `writer`, `Digest` drafts what `Summarize` would write."""
        if cut := self._cut():
            self._apply_strategies(cut, writer)
        return self._plan if self._plan.strategies else None

    def unread(self) -> tuple[str, list[Item]]:
        """What a summarizer would be given: the previous summary, and the messages."""
        cut = self._cut()
        if cut is None:
            return "", []
        previous, backlog = self._past.backlog()
        return previous, [*backlog, *self._past.originals([self._items[i] for i in self._layout.evicted(cut)])]

    def _cut(self) -> Cut | None:
        self._rewrites.cut_huge_messages()
        if self._rewrites.texts:
            self._plan.strategies.append("Preview")
            if not self._goal.forced and self._room.is_under_trigger():
                return None
        return self._room.choose_cut()

    def _apply_strategies(self, cut: Cut, writer: Writer | None) -> None:
        last_resort = [Digest()] if self._goal.reason == "overflow" else []
        for strategy in [*self._policy.strategies, *last_resort]:
            own_cut = self._layout.from_human(cut) if isinstance(strategy, Trim) else cut
            evicted = self._layout.evicted(own_cut)
            span = self._span(evicted, self._room.for_summary(own_cut))
            name, result = self._attempt(strategy, span, writer)
            if isinstance(result, str):
                summary = f"{self._policy.prefix}\n\n{clip(result.strip(), span.max_tokens, span.count)}".strip()
                return self._fold(own_cut, name, result if isinstance(strategy, Trim) else summary)
            if result and sum(self._rewrites.add(evicted[i], text) for i, text in result.items()):
                self._plan.strategies.append(name)
                if self._room.is_under_trigger() and not last_resort:
                    break
        return None

    def _span(self, evicted: list[int], max_tokens: int) -> Span:
        return Span(
            [self._messages[i] for i in evicted],
            self._past.summary,
            max_tokens,
            self._policy.counter.text,
            lambda: [*map(as_message, self._past.originals([self._items[i] for i in evicted]))],
        )

    def _fold(self, cut: Cut, name: str, text: str) -> None:
        """A placeholder that was planned inside the span is moot, and only previews lie outside it."""
        plan = self._plan
        plan.rewrites = {i: rewrite for i, rewrite in plan.rewrites.items() if i >= cut.end or i in cut.held}
        plan.cut, plan.text, plan.strategies = cut, text, [*(plan.strategies[:1] if plan.rewrites else []), name]

    def _attempt(
        self, strategy: Strategy | Summarize, span: Span, writer: Writer | None
    ) -> tuple[str, str | Mapping[int, str] | None]:
        name = getattr(strategy, "__name__", type(strategy).__name__)
        try:
            if not isinstance(strategy, Summarize):
                return name, _checked(strategy(span), name, len(span.messages))
            if writer:
                return name, self._summarize(strategy, span, writer)
        except Exception as error:
            self._plan.error = error
        self._plan.draft = isinstance(strategy, Summarize)
        return "Digest", Digest()(span)

    def _summarize(self, strategy: Summarize, span: Span, writer: Writer) -> str:
        previous, backlog = self._past.backlog()
        owed, leaving = [*map(as_message, backlog), *span.originals()], {*map(id, span.messages)}
        start, unread, ahead = writer.memo.resume(previous, owed, [m for m in self._messages if id(m) not in leaving])
        summary = strategy.write(writer, start, unread, span.max_tokens, span.count)
        writer.memo.note(previous, owed, ahead, summary)
        return summary


def _checked(result: object, name: str, length: int) -> str | Mapping[int, str] | None:
    if result is None or (isinstance(result, str) and result.strip()):
        return result
    if isinstance(result, Mapping) and all(i in range(length) and isinstance(text, str) for i, text in result.items()):
        return result
    raise TypeError(f"strategy {name} must return a summary, a mapping from the span's indexes to text, or None")
