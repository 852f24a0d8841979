"""How the room under the trigger is shared between the summary, the tail and the turns to come."""

from functools import partial

from .content import text_of
from .cut import Cut, Layout, is_waiting
from .goal import Goal
from .limits import Size, fills_window
from .messages import calls_of
from .providers import can_shorten
from .standins import ACKNOWLEDGEMENT, Rewrite, placeholder, reference_of, takes_id
from .tokens import TokenCounter, clip

SUMMARY_SHARE = 0.45
SMALLEST_HUGE = 256
"""No message of fewer tokens counts as huge, however low the trigger."""
LONGEST_PREVIEW = 2000
"""Of a message that a model has read already."""
_PREVIEW_FRAME = 60
_CUT = "[Cut to save space."
_SHORTEST_SUMMARY = "A summary needs about as many words as this one, to say anything."
_NAME_IN_TEXT = "\n[archive 1a2b3c4d-123-1a2b3c4d5e6f7a8b-1a2b-draft]"


class Room:
    """`fixed` is what each request carries besides the list's body and summary, such as the system prompt."""

    def __init__(
        self, counter: TokenCounter, prefix: str, goal: Goal, layout: Layout, fixed: Size, summary: str
    ) -> None:
        self.rewrites: dict[int, Rewrite] = {}
        """Each is entered in the layout's sizes, so that the cut is chosen for the list as it will be."""
        self._counter, self._goal, self._layout, self._fixed = counter, goal, layout, fixed
        self._limit = min((tokens for messages, tokens in goal.trigger.clauses if not messages), default=0)
        """The tokens that fire the trigger by themselves, or 0."""
        name = "" if takes_id(layout.items) else _NAME_IN_TEXT
        self._frame, self._note = counter.framed(f"{prefix}\n\n{name}"), counter.framed(ACKNOWLEDGEMENT + name)
        self._shortest = counter.text(_SHORTEST_SUMMARY)
        self._summary = counter.text(summary) if summary else 0

    @property
    def _free(self) -> int:
        """The tokens that the limit leaves for messages that may come and go."""
        held = sum(self._layout.sizes[i] for i in self._layout.pinned | self._layout.request)
        return self._limit - self._fixed.tokens - held

    @property
    def _keep(self) -> Size:
        messages, tokens = self._goal.trigger.tightest
        tokens = min(tokens, self._free) if self._free > 0 else tokens
        quarter = Size(messages and max(1, messages // 4), tokens and max(1, tokens // 4))
        return self._goal.keep or (quarter if any(quarter) else Size(messages=20))

    def _fits(self, cut: Cut, roomy: bool = True) -> bool:
        """Whether `cut` gets under the trigger: with a short summary, or if `roomy` with a quarter to spare."""
        return self._fits_beside(cut, max(self._frame + self._shortest, self._free // 4 if roomy else 0))

    def _fits_beside(self, cut: Cut, summary: int) -> bool:
        remaining = self._layout.remaining(cut, self._note)
        size = Size(self._fixed.messages + remaining.messages + 1, self._fixed.tokens + remaining.tokens + summary)
        return self._goal.trigger.load(size) < 1

    def for_summary(self, cut: Cut) -> int:
        replaced = self._summary + sum(self._layout.sizes[i] for i in cut.evicted)
        if self._limit:
            left = self._limit - self._fixed.tokens - self._layout.remaining(cut, self._note).tokens - self._frame
            room = min(int(self._free * SUMMARY_SHARE), left * 3 // 4) if left > 0 else self._limit // 4
        else:
            room = max(400, self._summary, replaced // 3)
        if self._goal.forced:
            room = min(room, max(100, self._summary, replaced // 2))
        return max(1, self._shortest - 1, min(room, self._goal.longest_summary))

    def choose_cut(self) -> Cut | None:
        """None if there is nothing worth evicting."""
        layout = self._layout
        cut = layout.choose(self._keep, self._fits) or layout.choose(self._keep, partial(self._fits, roomy=False))
        cut = cut or self._regardless()
        return cut if cut and (cut.evicted or self._is_summary_too_long(cut)) else None

    def _is_summary_too_long(self, cut: Cut) -> bool:
        """Whether it has outgrown its room, or is all that keeps the list over the trigger."""
        is_cause = self._fits(cut, roomy=False) and not self._fits_beside(cut, self._frame + self._summary)
        return is_cause or self._summary > 1.5 * self.for_summary(cut)

    def _regardless(self) -> Cut | None:
        """What must stay is over the trigger by itself. Wait until the rest is too, or every turn would pay."""
        layout, goal = self._layout, self._goal
        shortest, usual = layout.cut_at(layout.newest), layout.cut_at(layout.keeping(self._keep))
        rest = Size(len(shortest.evicted), sum(layout.sizes[i] for i in shortest.evicted))
        if fills_window(self._fixed.tokens + sum(layout.sizes), goal.window):
            return shortest
        if not goal.forced and goal.trigger.load(rest) < 1:
            return None
        return usual if usual.evicted else shortest

    def rewrite(self, i: int, rewrite: Rewrite) -> bool:
        """Plan a placeholder. False if one would not be valid there, or no smaller."""
        layout, item = self._layout, self._layout.items[i]
        if i in layout.pinned or layout.roles[i] == "system" or not can_shorten(item):
            return False
        size = self._counter.message(placeholder(item, rewrite, "1a2b3c4d5e6f7a8b", 12))
        if size >= layout.sizes[i]:
            return False
        self.rewrites[i], layout.sizes[i] = rewrite, size
        return True

    def preview_huge_messages(self) -> None:
        """Leave a preview of each recent message that no summary of the others could make room for."""
        layout, goal, sizes = self._layout, self._goal, self._layout.sizes
        if not self._limit:
            return
        # A call that has yet to run is read by the tool, and needs its arguments.
        end = min(len(sizes) - goal.unanswered, layout.newest if is_waiting(layout.items) else len(sizes))
        overflowed = goal.reason == "overflow"
        huge = max(SMALLEST_HUGE, min(self._limit, 2 * goal.longest_summary) if overflowed else self._limit)
        last_request = max((i for i, role in enumerate(layout.roles) if role == "user"), default=0)
        # The request stays word for word unless the model cannot take it.
        recent = [
            i
            for i in range(min(layout.keeping(self._keep), last_request), end)
            if i not in layout.request or (sizes[i] >= huge and (overflowed or fills_window(sizes[i], goal.window)))
        ]
        reply = max((i for i, role in enumerate(layout.roles) if role == "assistant"), default=-1)
        unread = [i for i in recent if i > reply and i >= layout.newest and not goal.summary_tokens]
        for i in recent:
            if sizes[i] >= huge and i not in unread:
                self._preview(i, self._usual_preview(1))
        if self._share_room(unread, huge) or goal.unanswered or not self._fits(layout.cut_at(len(sizes))):
            return
        newest = sorted(set(range(layout.newest, end)) - layout.request, key=sizes.__getitem__, reverse=True)
        for i in newest:
            if sizes[i] < SMALLEST_HUGE or self._fits(layout.cut_at(layout.newest)):
                break
            self._preview(i, self._usual_preview(len(newest)))

    def _share_room(self, unread: list[int], huge: int) -> bool:
        """Cut the messages that the model is about to read, no more than it takes. False if they have no room."""
        layout, sizes = self._layout, self._layout.sizes
        shortest = layout.cut_at(layout.newest)
        staying = layout.remaining(shortest, self._note).tokens - sum(sizes[i] for i in unread)
        older = self._summary + sum(sizes[i] for i in shortest.evicted)
        for_summary = self._frame + min(older, max(self._limit // 3, self._summary * 4 // 3))
        room = max(self._limit, self._goal.room_for_results) - self._fixed.tokens - staying - for_summary - 1
        has_room = bool(unread) and room >= len(unread) * self._usual_preview(len(unread))
        for left, i in zip(range(len(unread), 0, -1), sorted(unread, key=sizes.__getitem__), strict=True):
            if has_room and sizes[i] > max(room // left, SMALLEST_HUGE):
                self._preview(i, room // left - _PREVIEW_FRAME)
            elif not has_room and sizes[i] >= huge:
                self._preview(i, self._usual_preview(1))
            room -= sizes[i]
        return has_room

    def _usual_preview(self, sharing: int) -> int:
        return min(self._limit // 8 // sharing, self._goal.longest_summary, LONGEST_PREVIEW)

    def _preview(self, i: int, tokens: int) -> None:
        item, tokens = self._layout.items[i], max(40, tokens)
        text, calls = text_of(item), len(calls_of(item))
        whole = "The whole message" if calls else f"The whole message, {len(text):,} characters,"
        notice = f"{_CUT} {whole} is in the archive.]"
        if reference_of(item) and _CUT in text:  # a preview that is cut again
            start = text.rindex(_CUT)
            text, notice = text[:start], text[start:].rpartition(" [ref ")[0]
        preview = f"{clip(text.rstrip(), tokens, self._counter.text)}\n{notice}"
        self.rewrite(i, Rewrite(preview.lstrip(), 2 * tokens // calls if calls else None))
