"""One run of one graph, joined. Its list is only watched until it needs more, and then a compactor takes over."""

import threading
from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig

from ..adapter.channels import list_channel
from ..adapter.loop import Loop
from ..adapter.names import PREVIOUS
from ..archive.records import Served
from .compactor import Compactor
from .engine import Engine, Scope
from .saves import Saves
from .view import View
from .watch import Watch, can_be_watched


class Run:
    def __init__(self, scope: Scope, loop: Loop, loaded: Served | None, view: View | None) -> None:
        """`view` is given where the list had to be changed as it was loaded."""
        self.scope, self._loop, self._loaded = scope, loop, loaded
        self._channel = list_channel(loop.specs, scope.settings.channel)
        """The one that holds the list."""
        self.saves = Saves(scope, self._channel, loaded.saved.checkpoint["id"] if loaded else "")
        self._watch = Watch(scope, loop, self.saves.loaded_id)
        self._compactor: Compactor | None = None
        self._taking_over = threading.Lock()
        self._step: tuple[int, str] | None = None
        """The number and the checkpoint of the last step that was prepared."""
        self.is_joined = True
        if view or self._channel in (None, PREVIOUS) or not can_be_watched(scope, loaded):
            self._compactor = self._compactor_of(view or View(scope, saves_at_once=True))

    def join(self) -> None:
        step, end = (self._astep, self._aend) if self._loop.is_async else (self._sync_step, self._sync_end)
        self.scope.thread.runs.add(self)
        self._loop.join(self.scope.engine.key, self, step, end)

    def compactor(self) -> Compactor:
        """The first call has it go on from where the watch stands. Tasks call this too, and may do so all at once."""
        with self._taking_over:
            if self._compactor is None:
                view, watch = View(self.scope, saves_at_once=True), self._watch
                if watch.items:
                    view.begin_with(watch.items, watch.meter.reading_of(watch.items))
                self._compactor = self._compactor_of(view)
            return self._compactor

    def _compactor_of(self, view: View) -> Compactor:
        scope = self.scope
        caller = run_in(scope.engine, scope.config, any_namespace=True) if scope.namespace else None
        parent = caller.compactor() if caller else None
        return Compactor(view, self._loop, self._loaded, self.saves, self._watch.input, parent)

    # Before each step.

    def _sync_step(self) -> None:
        self._prepare()
        self._intercept()

    async def _astep(self) -> None:
        await self.scope.engine.attempt(self._prepare, may_wait=True)
        self._intercept()

    def _prepare(self) -> None:
        loop = self._loop
        if self._step is None and not loop.is_as_expected:
            self.is_joined = False
        if not self.is_joined or (self._step and self._step[0] == loop.step):
            return
        if self._channel and self._channel != PREVIOUS:  # an entrypoint is one step, and is compacted when it ends
            try:
                if self._compactor or not self._watch.is_enough_for_step():
                    self.compactor().prepare()
            except Exception as fault:
                self.scope.survive(fault)
        self._step = loop.step, loop.checkpoint_id

    def _intercept(self) -> None:
        if self.is_joined and self._channel:
            read = self._compactor.show() if self._compactor else None
            self._loop.intercept(self.scope.engine.key, self, read, self._write)

    def _write(self, writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
        """The compactor may have taken over since the task began."""
        return self._compactor.tasks.write(writes) if self._compactor else writes

    # At the end. Every turn on a delta channel writes a checksum, so an async run does that last, and needs no worker.

    def _sync_end(self, error: BaseException | None) -> None:
        self._end(error)
        if self.saves.checksum and not self.scope.thread.is_deleted:
            with self.scope.logging_faults("has no checksum of its list"):
                self.scope.store.saver.put_writes(*self.saves.checksum)

    async def _aend(self, error: BaseException | None) -> None:
        await self.scope.engine.attempt(lambda: self._end(error), may_wait=True)
        if self.saves.checksum and not self.scope.thread.is_deleted:
            with self.scope.logging_faults("has no checksum of its list"):
                await self.scope.store.saver.aput_writes(*self.saves.checksum)

    def _end(self, error: BaseException | None) -> None:
        scope = self.scope
        # A run that is cancelled, or whose stream is dropped, waits for nothing. Its checkpoints are short already.
        if self.is_joined and (error is None or isinstance(error, Exception)):
            try:
                self._settle(error)
            except Exception as fault:
                scope.survive(fault)
        scope.thread.runs.discard(self)
        if not scope.namespace:
            scope.thread.end_turn(self._compactor.view.short if self._compactor else self._watch.items)
        self.is_joined = False

    def _settle(self, error: Exception | None) -> None:
        loop, watch = self._loop, self._watch
        is_usual_end = loop.is_finished and not error and self.scope.settings.time_travel
        # An empty list may mean that the messages are in another channel, of which the compactor warns.
        if is_usual_end and not self._compactor and watch.follow() and watch.items:
            self.saves.vouch_for(loop.channels, watch.items)
            if watch.has_room():
                self.scope.state.leave(self.saves.last_id, watch.items, watch.meter)
                return
        # Where a step was cut short, the channels may hold writes that its checkpoint does not.
        is_cut_short = bool(self._step and self._step[1] == loop.checkpoint_id)
        self.compactor().settle(error, is_cut_short)


def run_in(engine: Engine, config: RunnableConfig, any_namespace: bool = False) -> Run | None:
    """The joined run that makes a save with this config; or, in `any_namespace`, the one whose task has it."""
    where = config["configurable"]
    run = where.get(engine.key)
    if not (isinstance(run, Run) and run.is_joined and run.scope.engine.shared is engine.shared):
        return None
    is_here = any_namespace or run.scope.namespace == where.get("checkpoint_ns", "")
    return run if is_here and run.scope.thread.id == str(where.get("thread_id")) else None
