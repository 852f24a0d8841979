"""Single messages that give way to a placeholder: cleared by a strategy, or cut because they are huge."""

from .goal import Policy
from .messages import blocks_of, calls_of, text_of
from .providers import claude_thinking
from .room import SMALLEST_HUGE, Room
from .standins import reference_of
from .tokens import clip

LONGEST_PREVIEW = 2000
_REFERENCE = " [ref 1a2b3c4d5e6f7a8b.12.1a2b3c]"


class Rewrites:
    """Each one is entered in the layout's sizes, so that the cut is chosen for the list as it will be."""

    def __init__(self, policy: Policy, room: Room) -> None:
        self.texts: dict[int, str] = {}
        self._policy, self._room, self._layout = policy, room, room.layout

    def add(self, i: int, text: str) -> bool:
        """False if a placeholder would not be valid there, or no smaller."""
        layout, item = self._layout, self._layout.items[i]
        is_structured = calls_of(item) or any(block.get("type") == "tool_result" for block in blocks_of(item))
        must_stay = i in layout.pinned or layout.roles[i] == "system" or (i > layout.turn and claude_thinking(item))
        size = self._policy.counter.framed(text + _REFERENCE)
        if is_structured or must_stay or reference_of(item) or size >= layout.sizes[i]:
            return False
        self.texts[i], layout.sizes[i] = text, size
        return True

    def cut_huge_messages(self) -> None:
        """Leave a preview of each recent message that no summary of the others could make room for."""
        room, layout, sizes = self._room, self._layout, self._layout.sizes
        if not room.limit:
            return
        overflowed = room.goal.reason == "overflow"
        huge = max(SMALLEST_HUGE, min(room.limit, 2 * room.goal.longest_summary) if overflowed else room.limit)
        last_request = max((i for i, role in enumerate(layout.roles) if role == "user"), default=0)
        for i in range(min(layout.keeping(room.keep), last_request), len(sizes)):
            # The request stays word for word unless the model cannot take it.
            is_unsendable = overflowed or sizes[i] >= (self._policy.window or float("inf"))
            if sizes[i] >= huge and (is_unsendable or i not in layout.request):
                self._preview(i, 1)
        if not room.fits(layout.cut_at(len(sizes))):
            return
        newest = sorted(set(range(layout.newest, len(sizes))) - layout.request, key=sizes.__getitem__, reverse=True)
        for i in newest:
            if sizes[i] < SMALLEST_HUGE or room.fits(layout.cut_at(layout.newest)):
                break
            self._preview(i, len(newest))

    def _preview(self, i: int, sharing: int) -> None:
        tokens = max(40, min(self._room.limit // 8 // sharing, self._room.goal.longest_summary, LONGEST_PREVIEW))
        text = text_of(self._layout.items[i])
        note = f"[Cut to save space. The whole message, {len(text):,} characters, is in the archive.]"
        self.add(i, f"{clip(text, tokens, self._policy.counter.text)}\n{note}")
