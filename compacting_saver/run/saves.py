"""Puts the short list into a joined run's checkpoints. LangGraph saves in the background, any number of steps late."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint
from langgraph.types import Send

from ..adapter.channels import find_slot, map_lists
from ..adapter.checkpoints import sends_of, with_list
from ..adapter.names import PREVIOUS, TASKS
from ..plan.fold import NO_FOLD, Fold
from ..plan.limits import Size
from ..plan.messages import Item
from ..plan.tokens import TokenCounter
from .engine import Scope


class _InUse(NamedTuple):
    """Apply `fold` to checkpoints newer than `since`."""

    since: str
    fold: Fold


class Saves:
    def __init__(self, scope: Scope, loaded_id: str) -> None:
        self._scope, self._in_use = scope, deque([_InUse("", NO_FOLD)])
        self.last_id = loaded_id
        """Of the checkpoint that was saved last."""
        self.last_fold = NO_FOLD
        """What the list was last saved with."""
        self.last_sends: Any = None

    @property
    def fold(self) -> Fold:
        return self._in_use[-1].fold

    def use(self, fold: Fold, since: str) -> None:
        self._in_use.append(_InUse(since, fold))

    def skip_to(self, checkpoint_id: str) -> Fold:
        """The fold for this checkpoint. No earlier one will be saved, so their folds are let go."""
        while len(self._in_use) > 1 and self._in_use[1].since < checkpoint_id:
            self._in_use.popleft()
        return self._in_use[0].fold

    def checkpoint(self, checkpoint: Checkpoint, new_versions: ChannelVersions) -> Checkpoint:
        """What to store for one of the run's checkpoints."""
        self.last_id, self.last_sends = checkpoint["id"], sends_of(checkpoint)
        fold = self.skip_to(checkpoint["id"])
        has_fold = fold.before or self.last_fold.before
        slot = find_slot(checkpoint, self._scope.settings.channel) if has_fold else None
        if not slot or slot.items is None or slot.channel == PREVIOUS:
            return checkpoint
        # A saver that stores only the channels that changed keeps the list as it last stored it.
        fold = fold if slot.channel in new_versions else self.last_fold
        short = slot.items if self._scope.thread.is_deleted else fold.applied(slot.items)
        self.last_fold = NO_FOLD if short is slot.items else fold
        if short is slot.items:
            return checkpoint
        return with_list(checkpoint, slot, short, short_sends(self.last_sends or (), fold, self._scope))

    def writes(self, writes: Sequence[tuple[str, Any]], checkpoint_id: str) -> Sequence[tuple[str, Any]]:
        """What to store for the writes of a task that ran after this checkpoint."""
        if not any(to == TASKS for to, _ in writes):
            return writes
        fold = next((each.fold for each in reversed(self._in_use.copy()) if each.since <= checkpoint_id), NO_FOLD)
        return [(to, short_sends([value], fold, self._scope)[0] if to == TASKS else value) for to, value in writes]


def short_sends(sends: Sequence[Any], fold: Fold, scope: Scope) -> list[Any]:
    """The `Send`s with each copy of the list shortened, except those for a node that has opted out."""

    def short(items: list[Item]) -> list[Item]:
        found = fold_of_payload(items, fold, scope)
        return found.after if found else items

    def is_shortened(send: Any) -> bool:
        return bool(fold.before) and isinstance(send, Send) and send.node not in scope.state.opted_out

    return [map_lists(send, None, short) if is_shortened(send) else send for send in sends]


def fold_of_payload(items: list[Item], fold: Fold, scope: Scope) -> Fold | None:
    """How `fold` shortens a list that a router sent to a node. None if it is to be left as it is.

    The router may have filtered the graph's list, or added to it. Such a list is only shortened if it is over the
    trigger by itself, since a short one may be a batch of old messages that the node is meant to work on.
    """
    part = fold.of_part(items)
    if part is None or (whole := fold.moved_to(items)):
        return part and whole
    trigger = scope.limits.trigger
    tokens = sum(map(TokenCounter().message, items)) if trigger.tightest.tokens else 0
    return part if trigger.load(Size(len(items), tokens)) >= 1 else None
