"""One caller's work on one conversation: decide what a list needs, and prepare it."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from ..compaction import Compaction
from ..core.goal import Goal
from ..core.limits import Size, Trigger
from ..core.messages import Item, id_of
from ..core.planner import Planner
from ..storage.archive import Archive, ArchiveError
from ..storage.copies import Tidied, tidy
from ..storage.folds import Edit, Sections, carry_out
from ..storage.heads import Head, load_head
from ..storage.history import ArchivedPast, summary_text
from ..storage.store import Store, address
from .reports import Reporter, describe
from .settings import Settings
from .threads import Conversation, Edge, Occasion, Prepared


class Task:
    def __init__(
        self,
        settings: Settings,
        reporter: Reporter,
        conversation: Conversation,
        inner: BaseCheckpointSaver[Any],
        config: RunnableConfig,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.settings, self.reporter, self.conversation, self.loop = settings, reporter, conversation, loop
        self.thread, self.meter, self.desk = conversation.thread, conversation.meter, conversation.desk
        self.store = Store(inner, loop)
        self._callbacks = config.get("callbacks")

    @property
    def needed_loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that this task cannot finish without."""
        return self.store.loop or (
            self.loop if self.settings.summarizer and self.settings.summarizer.has_async else None
        )

    @property
    def trigger(self) -> Trigger:
        return self.settings.trigger.lowered(self.conversation.edge.ceiling)

    @contextlib.contextmanager
    def reporting_failure(self, occasion: Occasion) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.conversation.in_doubt = True
            self.reporter.announce(self._blank_report(occasion.reason, error))
            raise

    def archive(self) -> Archive:
        return Archive(self.store, self.thread.id)

    def head(self, checkpoint_id: str | None = None) -> Head | None:
        config = address(self.thread.id, self.conversation.namespace, checkpoint_id)
        head = load_head(
            self.store,
            self.conversation.latest.named(self.store.saver, config),
            self.settings.channel,
            self.conversation.channel,
        )
        if head and head.record:
            self.meter.compacted(head.items, head.record["overhead"])
        return head

    def can_archive(self) -> bool:
        if self.archive().honours_namespaces():
            return True
        message = "%s ignores checkpoint_ns, so there is nowhere to archive; wrap a saver that supports subgraphs."
        self.reporter.warn_once("namespaces", message, type(self.store.saver).__name__)
        return False

    def can_rebuild(self, head: Head) -> bool:
        if head.is_exact(self.store):
            return True
        message = (
            "Thread %r is not compacted: its DeltaChannel's reducer is unknown. Load it with graph.get_state first."
        )
        self.reporter.warn_once("reducer", message, self.thread.id)
        return False

    def tidied(self, items: Sequence[Item], archive: Archive | None = None, spare_lone: bool = False) -> Tidied:
        try:
            return tidy(items, archive or self.archive(), spare_lone)
        except ArchiveError:  # `history` names the damage. The thread still has to stay short.
            return Tidied(list(items))

    def learn_edge(self, items: Sequence[Item], archive: Archive | None = None) -> None:
        archive = archive or self.archive()
        sections, edge = Sections.of(items, archive), Edge()
        if sections.name:
            edge = Edge(id_of(sections.summary[0]), ceiling=sections.name.ceiling)
            if edge.summary_id and edge.summary_id == self.conversation.edge.summary_id:
                return
            with contextlib.suppress(ArchiveError):
                if (top := archive.read(sections.name.key)).by_id:
                    edge = edge._replace(ids=frozenset({top.first, *map(id_of, top.messages)} - {None}))
        self.conversation.edge = edge

    def goal(self, items: Sequence[Item], occasion: Occasion, running: bool) -> Goal | None:
        """None if the list needs nothing."""
        name = Sections.of(items, self.archive()).name
        ceiling = name.ceiling if name else 0
        trigger = self.settings.trigger.lowered(ceiling)
        goal = Goal(occasion.reason, trigger, self.settings.keep, running, ceiling=ceiling)
        if occasion.reason == "overflow":
            failed = max(self.meter.measure(items).tokens, self.thread.overflowed_at)
            return goal.after_overflow(failed, occasion.stated_window, self.settings.policy.window)
        if occasion.reason == "catch-up":
            if name and name.draft and self.settings.summarizer and not self.desk.failures:
                return goal
            goal = replace(goal, reason="trigger")
        return goal if goal.forced or trigger.load(self.meter.measure(items, trigger.counts_tokens)) >= 1 else None

    def summary(self, sections: Sections) -> str:
        return summary_text(sections.summary[0], self.settings.policy.prefix) if sections.summary else ""

    def planner(self, sections: Sections, archive: Archive, goal: Goal) -> Planner:
        policy = self.settings.policy
        fixed = Size(len(sections.system), sum(self.meter.sizes(sections.system)) + self.meter.overhead)
        past = ArchivedPast(archive, sections.name, self.summary(sections))
        return Planner(policy, goal, sections.body, self.meter.sizes(sections.body), fixed, past)

    def prepare(self, items: list[Item], goal: Goal | None, wait: bool, spare_lone: bool = False) -> Prepared | None:
        """Tidy `items`, and compact them towards `goal`. Without `wait`, no summarizer is called."""
        archive, started = self.archive(), time.monotonic()
        after = self.tidied(items, archive, spare_lone).items
        sections = Sections.of(after, archive)
        if goal and goal.trigger.counts_tokens:
            self.meter.measure(after)  # for the overhead that the latest reply shows
        planner = goal and self.planner(sections, archive, goal)
        backs_off = bool(goal and wait and not goal.forced) and self._backs_off()
        summarizer = self.settings.summarizer if wait and not backs_off else None
        writer = summarizer.at_work(self.desk.memo, self.thread.id, self._callbacks, self.loop) if summarizer else None
        plan = planner and planner.run(writer)
        if not (goal and planner and plan):
            unchanged = len(after) == len(items) and all(a is b for a, b in zip(after, items, strict=True))
            return None if unchanged else Prepared(Edit.between(items, after, archive), None)
        if backs_off and plan.draft:
            plan.error = RuntimeError("the summarizer keeps failing, and was given this turn off")
        elif writer and summarizer and "Summarize" in plan.strategies:
            summarizer.request_tokens, self.desk.failures = writer.request_tokens, 0
        elif writer and plan.error:
            self.desk.failures, self.desk.failed_in_run = self.desk.failures + 1, self.conversation.run
        if goal.reason == "catch-up" and plan.draft:
            self.reporter.announce(replace(self._blank_report(goal.reason, plan.error), strategy="Digest"))
            return None  # the draft that is there already stays
        edit = Edit.between(items, carry_out(plan, sections, archive, goal.ceiling), archive)
        if plan.draft and sections.name and not sections.name.draft:
            edit.summaries[sections.name.key] = self.summary(sections)
        report = replace(
            self._blank_report(goal.reason, plan.error),
            strategy="+".join(plan.strategies),
            seconds=time.monotonic() - started,
            usage=dict(writer.usage) if writer and writer.usage else None,
        )
        return Prepared(edit, report)

    def _backs_off(self) -> bool:
        """A summarizer that keeps failing is left alone until the run after next."""
        return self.desk.failures >= 2 and self.conversation.run - self.desk.failed_in_run <= 1

    def _blank_report(self, reason: str, error: BaseException | None) -> Compaction:
        size = self.meter.size or Size()
        return Compaction(
            thread_id=self.thread.id,
            checkpoint_ns=self.conversation.namespace,
            time=datetime.now(UTC),
            reason=reason,
            strategy="",
            messages_before=size.messages,
            messages_after=size.messages,
            tokens_before=size.tokens,
            tokens_after=size.tokens,
            seconds=0.0,
            error=describe(error) if error else None,
        )

    def file_report(self, prepared: Prepared, before: Sequence[Item], after: Sequence[Item]) -> Compaction | None:
        """Add a compaction to the thread's records, the first time that it is applied."""
        report, prepared.report = prepared.report, None
        if report is None:
            return None
        report = replace(
            report,
            time=datetime.now(UTC),
            messages_before=len(before),
            messages_after=len(after),
            tokens_before=sum(self.meter.sizes(before)),
            tokens_after=sum(self.meter.sizes(after)),
        )
        self.reporter.store(report, self.archive())
        return report
