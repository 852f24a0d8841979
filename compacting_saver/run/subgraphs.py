"""A subgraph works on a copy of its parent's list, and may hand it back shortened."""

from ..archive.history import unfolding
from ..plan.messages import Item
from .job import Step
from .view import View


def handed_up(own: View, parent: View, is_finished: bool) -> tuple[list[Step], list[Item]]:
    """The compactions that the parent has to undo in what it is handed, and any messages that it may have archived.

    While the subgraph was suspended, its list and the parent's may each have been compacted.
    """
    steps, archive = [*own.inherited, *own.steps], own.archive
    ours, shown, stored = own.summary_in_state, parent.summary, parent.summary_in_state
    if not is_finished or parent.origin != own.origin or (ours and ours.name) == (shown and shown.name):
        return steps, []
    own.scope.store.will_block()
    handed = own.items
    if ours and not (stored and archive.descends(stored.name, ours.name)):
        earlier = [(shown, parent.short), (stored, parent.items)]
        like = next((items for summary, items in earlier if summary and archive.descends(ours.name, summary.name)), [])
        steps.insert(0, Step.saved(unfolding(own.items, archive, like)))
        handed = steps[0].fold.before
    return steps, handed
