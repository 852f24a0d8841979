"""`saver.node()`: compaction as a step of the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.channels import LastValue
from langgraph.config import get_stream_writer
from langgraph.types import Overwrite

from .checkpointer import Checkpointer
from .core.messages import Item
from .jobs.in_run import InRun
from .jobs.reports import as_dict
from .jobs.signs import may_be_untidy
from .jobs.subgraphs import live_list, share_roots_desk
from .jobs.task import Task
from .storage.internals import DEEPAGENTS_EVENT, ROOT, live_channels


def compaction_node(saver: Checkpointer) -> Runnable[Any, Any]:
    """The node reads the list from the graph's channel, so it works with any kind of state."""

    def compact(_: Any, config: RunnableConfig) -> Any:
        step = _Step(saver, config)
        return step.update(saver._do(step.work, step.conversation, config)) if step.has_work() else None

    async def acompact(_: Any, config: RunnableConfig) -> Any:
        step = _Step(saver, config)
        has_work = step.has_work() if saver._settings.policy.counter.local else await saver._off_loop(step.has_work)
        return step.update(await saver._ado(step.work, step.conversation, config)) if has_work else None

    return RunnableLambda(compact, acompact, name="compact")


class _Step:
    def __init__(self, saver: Checkpointer, config: RunnableConfig) -> None:
        self.saver, self.channels = saver, live_channels(config)
        self.conversation = saver._of_task(config)
        self.name = ROOT if ROOT in self.channels else saver._settings.channel
        self.items: list[Item] = live_list(config, self.name)
        self.work: Callable[[Task], InRun] = partial(InRun, saver._compactor, self.items)
        self.conversation.has_companion = True
        share_roots_desk(self.conversation, self.items)
        if self.name not in self.channels:
            message = "Thread %r is not compacted inside its runs: the graph has no channel %r. Pass channel=."
            saver._reporter.warn_once("channel", message, self.conversation.thread.id, self.name)

    def has_work(self) -> bool:
        trigger = self.saver._settings.trigger.lowered(self.conversation.edge.ceiling)
        size = self.conversation.meter.measure(self.items, trigger.counts_tokens)
        return trigger.load(size) >= 1 or may_be_untidy(self.conversation, self.items)

    def update(self, done: InRun) -> Any:
        for report in done.reports:
            get_stream_writer()({"type": "compaction", **as_dict(report)})
        if done.items is self.items:
            return None
        # `Overwrite` goes around any reducer, and keeps the summary out of the `messages` stream.
        value = done.items if isinstance(self.channels[self.name], LastValue) else Overwrite(done.items)
        cleared = {DEEPAGENTS_EVENT: None} if DEEPAGENTS_EVENT in self.channels else {}
        return value if self.name == ROOT else {self.name: value, **cleared}
