"""A list that has no summary and is under the trigger, as most are, needs no view. It only has to be counted."""

from ..adapter.channels import live_list
from ..adapter.loop import Loop
from ..archive.records import Served
from ..plan.limits import Size, fills_window
from ..plan.messages import Item, begins_with, leading_systems
from ..plan.meter import Meter
from ..plan.standins import name_of
from .engine import Scope
from .timing import Input


class Watch:
    def __init__(self, scope: Scope, loop: Loop, loaded_id: str) -> None:
        self._scope, self._loop, self._loaded_id = scope, loop, loaded_id
        self.items: list[Item] = []
        """The list as it last was while it had no summary."""
        self.meter = Meter(scope.thread.counts, scope.store.will_block)
        self.input = Input()

    def is_enough_for_step(self) -> bool:
        if not self.follow():
            return False
        if self._loop.input is not None:
            self.input.is_coming(self.items)
            return True
        self.input.has_come(self.items)
        return self.has_room()

    def follow(self) -> bool:
        """Take the list as it is now. False if it has a summary, or a note that goes with one."""
        live = live_list(self._loop.channels, self._scope.settings.channel)
        left = None if self.items else self._scope.state.left_at(self._loaded_id, live)
        if left:  # a run leaves its list in order, so any summary is right after the system prompt
            unchecked = live[: leading_systems(live) + 1]
        else:
            unchecked = live[len(self.items) :] if begins_with(live, self.items) else live
        if any(map(name_of, unchecked)):
            return False
        if left:
            self.meter.resume(left.reading, live)
        self.items = list(live)
        return True

    def has_room(self) -> bool:
        limits, tokens = self._scope.limits, 0
        if limits.counts_tokens:
            self.meter.follow(self.items)
            tokens = self.meter.tokens
        return limits.trigger.load(Size(len(self.items), tokens)) < 1 and not fills_window(tokens, limits.window)


def can_be_watched(scope: Scope, loaded: Served | None) -> bool:
    """A subgraph has its parent's list to look after, and a record or `auto_recall` changes what the nodes get."""
    has_record = loaded and (loaded.is_replaced or loaded.outline)
    return not (scope.namespace or has_record or scope.settings.auto_recall)
