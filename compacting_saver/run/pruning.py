"""`prune`, which also drops the archive parts that nothing refers to, and pruning as a thread goes on."""

from collections.abc import Sequence

from ..adapter.channels import delta_counters
from ..archive.upkeep import build_in_erasures, drop_unreferenced_parts
from ..plan.standins import Name
from .engine import Scope
from .view import View

_FEW_PARTS = 16


def prune(scope: Scope, sweep: bool = True) -> None:
    """Keep the thread's latest checkpoints. With `sweep`, which reads the archive, drop the unused parts too."""
    store, thread = scope.store, scope.thread
    if not _is_safe_to_prune(scope):
        return
    store.call("prune", [thread.id], strategy="keep_latest")
    if not sweep:
        return
    with thread.writing:
        left = store.verbatim().everything_in(thread.id)
        if build_in_erasures(store, left):
            store.call("prune", [thread.id], strategy="keep_latest")
            left = store.verbatim().everything_in(thread.id)
        has_other_runs = any(run.scope is not scope for run in list(thread.runs))
        if not has_other_runs and drop_unreferenced_parts(scope.archive(), left):
            store.call("prune", [thread.id], strategy="keep_latest")
            scope.engine.forget(thread.id)


def _is_safe_to_prune(scope: Scope) -> bool:
    """A delta channel lives in its checkpoint's ancestors, and only the Postgres saver is known to spare them."""
    saver = scope.store.saver
    if any(kind.__name__ == "BasePostgresSaver" for kind in type(saver).__mro__):
        return True
    head = scope.store.verbatim().get(scope.at())
    if head and delta_counters(head.metadata):
        message = "prune skips threads with a DeltaChannel, which %s might lose; call inner.prune if it cannot."
        scope.reporter.warn_once("prune", message, type(saver).__name__)
        return False
    return True


def prune_as_it_goes(scope: Scope, view: View, loaded: Name | None, steps: Sequence[int] | None) -> None:
    """For `time_travel=False`, after a run that took these `steps` and began under the summary `loaded`."""
    if scope.settings.time_travel or scope.namespace:
        return
    summary = view.summary
    # Parts lose their use only when the list is cleared, or an archived message is edited.
    sweep = bool(loaded and not (summary and view.archive.descends(summary.name, loaded)))
    # A prune visits every part, so an old thread is pruned that much less often, and a turn's share stays the same.
    # The period is a power of two, since one that grew with each part could keep missing the step's number.
    parts = summary.name.depth if summary else 0
    period = 2 ** (parts.bit_length() - 1) if parts > _FEW_PARTS else 1
    if steps and not sweep and not any(step % period == 0 for step in steps):
        return

    def work() -> None:
        with scope.logging_faults("was not pruned this time"):
            prune(scope, sweep)

    if scope.settings.background:
        scope.in_background(scope.thread.job("prune"), work, queue=True)
    else:
        work()
