"""Gets compactions into the store unasked: at a rest point, or in the background."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..core.goal import Goal
from ..core.messages import Item
from ..storage.copies import Tidied, laid_out
from ..storage.folds import Edit
from ..storage.heads import Head
from ..storage.rest import is_at_rest
from .commits import ATTEMPTS, Outcome, commit, keep_late_summary
from .task import Task
from .threads import Occasion, Prepared
from .workers import Workers

BACKGROUND_WORKERS = 16


class Compactor:
    def __init__(self) -> None:
        self.workers = Workers(BACKGROUND_WORKERS)
        self._loops: Counter[asyncio.AbstractEventLoop | None] = Counter()
        """The event loops that unfinished jobs depend on."""
        self._lock = threading.Lock()

    def at_rest(self, task: Task, occasion: Occasion, outrun: bool) -> None:
        """The run has stopped, and its list may need work. A failure here costs no turn."""
        with suppress(Exception), task.reporting_failure(occasion):
            if not task.settings.background:
                with task.desk.planning:
                    _settle(task, occasion, wait=True, inline=True)
            elif outrun or occasion.reason == "overflow":
                _settle(
                    task, occasion if occasion.reason == "overflow" else Occasion("outrun"), wait=False, inline=True
                )
                self.start(task, Occasion("catch-up"))
            elif not _settle(task, occasion, wait=False, inline=True, may_plan=False):
                self.start(task, occasion)

    def start(self, task: Task, occasion: Occasion) -> None:
        """Queue a job, which reads the list when its turn comes. If one is running, this one follows it."""
        self._queue(task, partial(_settle, task, occasion, wait=True), follow=True)

    def start_early(self, task: Task) -> None:
        """Have the summary written while the run goes on. If the run ends before a worker is free, it does its own."""
        conversation, run = task.conversation, task.conversation.run

        def work() -> None:
            if conversation.run == run and conversation.is_running:
                _settle(task, Occasion(), wait=True)

        self._queue(task, work, follow=False)

    def start_on(self, task: Task, items: list[Item], goal: Goal, latest: Prepared | None) -> None:
        """Queue a job on a running graph's own list, unless one is running. `items` were seen after `latest`."""
        self._queue(task, partial(_prepare_live, task, items, goal, latest), follow=False)

    def _queue(self, task: Task, work: Callable[[], object], follow: bool) -> None:
        desk, loop = task.desk, task.needed_loop if task.settings.background else None

        def job() -> None:
            try:
                with suppress(Exception), task.reporting_failure(Occasion()), desk.planning:
                    work()
            finally:
                with self._lock:
                    desk.has_job, following, desk.next_job = False, desk.next_job, None
                    self._loops -= Counter([loop])
                if following:
                    following()

        with self._lock:
            if desk.has_job:
                desk.next_job = partial(self.start, task, Occasion("catch-up")) if follow else desk.next_job
                return
            desk.has_job = True
            self._loops[loop] += 1
        self.workers.submit(job)

    def refuse_to_block(self, method: str) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return
        if self._loops[loop]:
            raise RuntimeError(f"{method}() would block the event loop that its jobs need; use `await a{method}()`")


def _prepare_live(task: Task, items: list[Item], goal: Goal, latest: Prepared | None) -> None:
    """Once another compaction has come in, `items` are out of date. The memo still has whatever was paid for."""
    prepared = task.prepare(items, goal, wait=True) if task.desk.prepared is latest else None
    if task.desk.prepared is latest:
        task.desk.prepared = prepared


def _settle(task: Task, occasion: Occasion, *, wait: bool, inline: bool = False, may_plan: bool = True) -> bool:
    """Work on the head until it needs nothing, or nothing can be done. False if it needs a plan that it may not make.

    `inline` says that the run which stopped is waiting for us, so that nothing else in it is moving.
    """
    for _ in range(ATTEMPTS):
        head = _look(task, inline)
        if head is None:
            return True
        tidied, resting = task.tidied(head.items), is_at_rest(head.saved)
        if occasion.reason != "overflow" and _is_left_alone(task, head, tidied):
            return True
        goal = task.goal(tidied.items, occasion, head.is_running)
        goal = goal and replace(goal, early=not resting)
        prepared = task.desk.prepared
        is_reused = bool(goal and prepared and prepared.edit.applied(head.items, task.archive()))
        if not (prepared and is_reused):
            if goal and head.is_running and task.desk.is_shared and not goal.forced:
                return True  # a subgraph is compacting a longer copy, and will hand it back
            if goal and not task.can_archive():
                return True
            if goal and not may_plan:
                return False
            prepared = task.prepare(head.items, goal, wait)
            if prepared is None and goal and goal.reason == "catch-up":
                occasion = Occasion()
                continue
            if prepared is None:
                _warn_if_stuck(task, goal)
                return True
            task.desk.prepared = prepared
        outcome, after, _ = commit(task, prepared)
        if outcome is Outcome.STALE:
            keep_late_summary(task, prepared)
            occasion = Occasion("catch-up") if wait and task.settings.background else occasion
            continue
        if not is_reused and occasion.reason in ("overflow", "catch-up"):
            occasion = Occasion()
        if outcome is Outcome.NOT_YET or not task.goal(after, occasion, head.is_running):
            break
    return True


def _look(task: Task, inline: bool) -> Head | None:
    conversation = task.conversation
    head = None if task.thread.is_deleted else task.head()
    if head is None:
        return None
    task.learn_edge(head.items)
    if inline:
        conversation.in_doubt = False
        if conversation.follows_writes:
            task.meter.start_from(head.items, task.trigger.counts_tokens)
    return head if task.can_rebuild(head) else None


def _is_left_alone(task: Task, head: Head, tidied: Tidied) -> bool:
    """A caller that resends the transcript undoes each compaction. One resend is repaired; a second is a habit."""
    conversation, checkpoint_id = task.conversation, head.saved.checkpoint["id"]
    is_news = tidied.resent and conversation.counted_resend != checkpoint_id and is_at_rest(head.saved)
    if is_news and not conversation.has_companion:
        conversation.resends, conversation.counted_resend = conversation.resends + 1, checkpoint_id
        conversation.is_resent |= conversation.resends > 1
        if conversation.resends == 2:
            archive = task.archive()
            in_order = laid_out(task.tidied(head.items, archive).items, archive)
            commit(task, Prepared(Edit.between(head.items, in_order, archive), None))
    if not conversation.is_resent or (len(tidied.items) < len(head.items) and conversation.resends < 2):
        return False
    if task.trigger.load(task.meter.measure(head.items, task.trigger.counts_tokens)) >= 1:
        task.reporter.warn_of_resending(conversation)
    return True


def _warn_if_stuck(task: Task, goal: Goal | None) -> None:
    if goal and goal.reason == "trigger" and not goal.running:
        message = (
            "Thread %r stays over the trigger: what must be kept, or what the strategy leaves, is too large. "
            "Raise the trigger, or end the strategy list with Digest()."
        )
        task.reporter.warn_once("over", message, task.thread.id)
