"""How the room under the trigger is shared between the summary, the tail and the turns to come."""

from functools import partial

from .cut import Cut, Layout
from .goal import Goal, Policy
from .limits import Size
from .messages import calls_of
from .standins import takes_id

SUMMARY_SHARE = 0.45
SMALLEST_HUGE = 256
"""No message of fewer tokens counts as huge, however low the trigger."""
_SHORTEST_SUMMARY = "A summary needs about as many words as this one, to say anything."
_NAME_IN_TEXT = "\n[archive 1a2b3c4d-123-1a2b3c4d5e6f7a8b-1a2b-draft]"


class Room:
    """`fixed` is what each request carries besides the list's body and summary, such as the system prompt."""

    def __init__(self, policy: Policy, goal: Goal, layout: Layout, fixed: Size, summary: str) -> None:
        self.goal, self.layout, self._fixed = goal, layout, fixed
        counter = policy.counter
        self.limit = min((tokens for messages, tokens in goal.trigger.clauses if not messages), default=0)
        """The tokens that fire the trigger by themselves, or 0."""
        self._frame = counter.framed(f"{policy.prefix}\n\n{'' if takes_id(layout.items) else _NAME_IN_TEXT}")
        self._shortest = counter.text(_SHORTEST_SUMMARY)
        self._summary = Size(1, counter.text(summary)) if summary else Size()

    @property
    def free(self) -> int:
        """The tokens that the limit leaves for messages that may come and go."""
        held = sum(self.layout.sizes[i] for i in self.layout.pinned | self.layout.request)
        return self.limit - self._fixed.tokens - held

    @property
    def keep(self) -> Size:
        messages, tokens = self.goal.trigger.tightest
        tokens = min(tokens, self.free) if self.free > 0 else tokens
        quarter = Size(messages and max(1, messages // 4), tokens and max(1, tokens // 4))
        keep = self.goal.keep or (quarter if any(quarter) else Size(messages=20))
        return keep._replace(messages=keep.messages - 1) if self.goal.early and keep.messages > 1 else keep

    def fits(self, cut: Cut, roomy: bool = True) -> bool:
        """Whether `cut` gets under the trigger: with a short summary, or if `roomy` with a quarter to spare."""
        remaining, reserve = self.layout.remaining(cut), max(self._frame + self._shortest, roomy * self.free // 4)
        return self._is_under(Size(remaining.messages + 1 + self.goal.early, remaining.tokens + reserve))

    def is_under_trigger(self) -> bool:
        """With no cut, but with the placeholders planned so far."""
        messages, tokens = self._summary
        return self._is_under(
            Size(messages + len(self.layout.items), messages * self._frame + tokens + sum(self.layout.sizes))
        )

    def _is_under(self, size: Size) -> bool:
        return self.goal.trigger.load(Size(self._fixed.messages + size.messages, self._fixed.tokens + size.tokens)) < 1

    def for_summary(self, cut: Cut) -> int:
        previous = self._summary.tokens
        replaced = previous + sum(self.layout.sizes[i] for i in self.layout.evicted(cut))
        if self.limit:
            left = self.limit - self._fixed.tokens - self.layout.remaining(cut).tokens - self._frame
            room = min(int(self.free * SUMMARY_SHARE), left * 3 // 4) if left > 0 else self.limit // 4
        else:
            room = max(400, previous, replaced // 3)
        if self.goal.forced:
            room = min(room, max(100, previous, replaced // 2))
        return max(1, self._shortest - 1, min(room, self.goal.longest_summary))

    def choose_cut(self) -> Cut | None:
        """None if there is nothing worth evicting."""
        if self.goal.reason == "catch-up":
            return Cut(0, frozenset())
        layout = self.layout
        cut = layout.choose(self.keep, self.fits) or self._without_a_huge_call()
        cut = cut or layout.choose(self.keep, partial(self.fits, roomy=False)) or self._regardless()
        # With nothing to evict, only a summary that has outgrown its room is worth another pass.
        return cut if cut and (layout.evicted(cut) or self._summary.tokens > 1.5 * self.for_summary(cut)) else None

    def _without_a_huge_call(self) -> Cut | None:
        """A finished call with huge arguments has no preview that is still a valid call, so it leaves whole."""
        layout = self.layout
        if layout.is_waiting or not layout.items or not calls_of(layout.items[layout.newest]):
            return None
        cut = layout.cut_at(len(layout.items))
        return cut if sum(layout.sizes[layout.newest :]) >= SMALLEST_HUGE and self.fits(cut) else None

    def _regardless(self) -> Cut | None:
        """What must stay is over the trigger by itself. Wait until the rest is too, or every turn would pay."""
        layout = self.layout
        shortest, usual = layout.cut_at(layout.newest), layout.cut_at(layout.keeping(self.keep))
        rest = layout.evicted(shortest)
        if not self.goal.forced and self.goal.trigger.load(Size(len(rest), sum(layout.sizes[i] for i in rest))) < 1:
            return None
        return usual if layout.evicted(usual) else shortest
