"""From a list and a goal to a plan: runs the strategies, and has `Digest` stand in for one that fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from langchain_core.messages import BaseMessage

from ..plan.cut import Cut, Layout, is_reply, prompts_in, request_in
from ..plan.goal import Goal
from ..plan.limits import FULL_WINDOW, Size
from ..plan.messages import Item, as_message, role_of
from ..plan.room import Room
from ..plan.standins import Rewrite, with_prefix
from ..plan.tokens import TokenCounter, clip
from .answers import NoSummary
from .digest import Digest
from .simple import Span, Strategy, Trim
from .summarize import Summarize
from .writer import SummaryWriter


@dataclass(frozen=True)
class Policy:
    """How a saver compacts, whatever the occasion."""

    strategies: tuple[Strategy | Summarize, ...]
    counter: TokenCounter
    prefix: str
    pin: Callable[[BaseMessage], bool] | None


class Past(Protocol):
    """What the stand-ins of the list stand for."""

    @property
    def summary(self) -> str: ...

    def originals(self, items: Sequence[Item]) -> list[Item]: ...

    def unread(self, evicted: Sequence[Item], kept: Sequence[Item]) -> tuple[str, list[Item]]:
        """The newest summary that a model wrote, and the originals that it has yet to read, up to the `evicted`."""


class Sizes(NamedTuple):
    body: list[int]
    fixed: Size
    """The system prompt, and what requests carry beside the list."""
    whole: Size
    noted: frozenset[int]
    """The messages that follow an acknowledgement of ours."""


@dataclass
class Plan:
    """Indexes count the messages after the system prompt and the summary, without our notes."""

    rewrites: dict[int, Rewrite] = field(default_factory=dict)
    cut: Cut | None = None
    text: str = ""
    """Of the stand-in for what `cut` evicts."""
    draft: bool = False
    """`Digest` stood in for `Summarize`."""
    shown: list[Item] = field(default_factory=list)
    """The messages that stay in the list, and that the summary may repeat."""
    strategies: list[str] = field(default_factory=list)
    error: Exception | None = None
    """Why the summarizer, or a strategy of the user's, gave no summary."""
    fault: Exception | None = None
    """A bug of ours that kept the summary from being written."""


class Planner:
    def __init__(self, policy: Policy, goal: Goal, items: Sequence[Item], sizes: Sizes, past: Past) -> None:
        self._policy, self._goal, self._items, self._sizes, self._past = policy, goal, items, sizes, past
        self._messages = [as_message(item) for item in items]
        pinned = {i for i, message in enumerate(self._messages) if policy.pin and policy.pin(message)}
        pinned |= prompts_in(items, has_summary=bool(past.summary))
        self._layout = Layout(
            items, list(sizes.body), sizes.noted, pinned, self._request(), goal.unanswered, self._room_for_body()
        )
        self._room = Room(policy.counter, policy.prefix, goal, self._layout, sizes.fixed, past.summary)
        self._plan = Plan(self._room.rewrites)

    def _room_for_body(self) -> Size:
        """What the trigger leaves beside the system prompt. At the last try after an overflow, next to nothing."""
        (messages, tokens), fixed = self._goal.trigger.tightest, self._sizes.fixed
        return Size(messages, self._goal.summary_tokens or (tokens and max(1, tokens - fixed.tokens)))

    def _request(self) -> Sequence[int]:
        """All of the request stays, unless the model cannot take it."""
        goal, request = self._goal, request_in(self._items, self._goal.running, self._goal.asked)
        most = goal.trigger.tightest.tokens if goal.reason == "overflow" else FULL_WINDOW * (goal.window or 0)
        is_unsendable = most and self._sizes.fixed.tokens + sum(self._sizes.body[i] for i in request) >= most
        return [i for i in (request[-1:] if is_unsendable else request) if role_of(self._items[i]) == "user"]

    def run(self, writer: SummaryWriter | None) -> Plan | None:
        """Without a `writer`, `Digest` drafts what `Summarize` would write."""
        if cut := self._cut():
            self._apply_strategies(cut, writer)
        return self._plan if self._plan.strategies else None

    def unread(self) -> tuple[str, list[Item]]:
        """What a summarizer would be given: the previous summary, and the messages."""
        cut = self._cut()
        return self._unread(cut) if cut else ("", [])

    def _unread(self, cut: Cut) -> tuple[str, list[Item]]:
        return self._past.unread(
            *([self._items[i] for i in each] for each in (cut.evicted, cut.kept(len(self._items))))
        )

    def _cut(self) -> Cut | None:
        if self._goal.reason == "catch-up":
            return Cut(0, frozenset())
        self._room.preview_huge_messages()
        if self._room.rewrites:
            self._plan.strategies.append("Preview")
            if not self._goal.forced and self._is_under_trigger():
                return None
        return self._room.choose_cut()

    def _is_under_trigger(self) -> bool:
        """With no cut, but with the placeholders planned so far."""
        whole, saved = self._sizes.whole, sum(self._sizes.body) - sum(self._layout.sizes)
        return self._goal.trigger.load(Size(whole.messages, whole.tokens - saved)) < 1

    def _apply_strategies(self, cut: Cut, writer: SummaryWriter | None) -> None:
        last_resort = [Digest()] if self._goal.reason == "overflow" else []
        strategies = [Summarize()] if self._goal.reason == "catch-up" else [*self._policy.strategies, *last_resort]
        for strategy in strategies:
            own_cut = self._layout.from_human(cut) if isinstance(strategy, Trim) else cut
            evicted = own_cut.evicted
            span = self._span(evicted, self._room.for_summary(own_cut))
            name, result = self._attempt(strategy, span, own_cut, writer)
            if isinstance(result, str):
                summary = with_prefix(self._policy.prefix, clip(result.strip(), span.max_tokens, span.count))
                return self._fold(own_cut, name, result if isinstance(strategy, Trim) else summary)
            if result and sum(self._room.rewrite(evicted[i], Rewrite(text)) for i, text in result.items()):
                self._plan.strategies.append(name)
                if self._is_under_trigger() and not last_resort:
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
        self, strategy: Strategy | Summarize, span: Span, cut: Cut, writer: SummaryWriter | None
    ) -> tuple[str, str | Mapping[int, str] | None]:
        name = getattr(strategy, "__name__", type(strategy).__name__)
        try:
            if not isinstance(strategy, Summarize):
                return name, _checked(strategy(span), name, len(span.messages))
            if writer:
                return name, self._summarize(strategy, span, cut, writer)
        except Exception as error:
            is_theirs = isinstance(error, NoSummary) or (writer and error is writer.failure)
            if is_theirs or not isinstance(strategy, Summarize):
                self._plan.error = error
            else:
                self._plan.fault = error
        self._plan.draft = isinstance(strategy, Summarize)
        return "Digest", Digest()(span)

    def _summarize(self, strategy: Summarize, span: Span, cut: Cut, writer: SummaryWriter) -> str:
        previous, unread = self._unread(cut)
        # A request that no model has answered led to nothing in the span, and a node may yet redact it.
        reply = max((i for i, item in enumerate(self._items) if is_reply(item)), default=0)
        request = [i for i in sorted(self._layout.request) if i < reply]
        span = replace(span, summary=previous, messages=[*map(as_message, unread)])
        summary = strategy.write(writer, span, [self._messages[i] for i in request])
        self._plan.shown = [self._items[i] for i in request]
        return summary


def _checked(result: object, name: str, length: int) -> str | Mapping[int, str] | None:
    if result is None or (isinstance(result, str) and result.strip()):
        return result
    if isinstance(result, Mapping) and all(i in range(length) and isinstance(text, str) for i, text in result.items()):
        return result
    raise NoSummary(f"strategy {name} must return a summary, a mapping from the span's indexes to text, or None")
