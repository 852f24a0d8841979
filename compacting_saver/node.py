"""`saver.node()`: compaction as a step of the graph. It reads the graph's channel, so any kind of state will do."""

from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.channels import LastValue
from langgraph.config import get_stream_writer
from langgraph.types import Overwrite

from .jobs.engine import Engine
from .jobs.in_run import InRun
from .jobs.reports import as_dict
from .jobs.signs import may_be_untidy
from .jobs.subgraphs import live_list, share_roots_desk
from .storage.internals import DEEPAGENTS_EVENT, ROOT, live_channels


def compaction_node(engine: Engine) -> Runnable[Any, Any]:
    def compact(_: Any, config: RunnableConfig) -> Any:
        return Step(engine, config).run()

    async def acompact(_: Any, config: RunnableConfig) -> Any:
        return await Step(engine, config).arun()

    return RunnableLambda(compact, acompact, name="compact")


class Step:
    """Gives the update that shortens the running graph's list, or None."""

    def __init__(self, engine: Engine, config: RunnableConfig) -> None:
        self._engine, self._channels = engine, live_channels(config)
        self._conversation = conversation = engine.conversation_of_task(config)
        self._name = ROOT if ROOT in self._channels else engine.settings.channel
        self._items = live_list(config, self._name)
        self._work = (partial(InRun, engine.compactor, self._items), conversation, config)
        conversation.has_companion = True
        share_roots_desk(conversation, self._items)
        if self._name not in self._channels:
            message = "Thread %r is not compacted inside its runs: the graph has no channel %r. Pass channel=."
            engine.reporter.warn_once("channel", message, conversation.thread.id, self._name)

    def run(self) -> Any:
        return self._update(self._engine.do(*self._work)) if self._has_work() else None

    async def arun(self) -> Any:
        has_work = await self._engine.counting(self._has_work)
        return self._update(await self._engine.ado(*self._work)) if has_work else None

    def _has_work(self) -> bool:
        conversation = self._conversation
        trigger = self._engine.settings.trigger.lowered(conversation.edge.ceiling)
        try:
            size = conversation.meter.measure(self._items, trigger.counts_tokens)
        except Exception as error:
            self._engine.reporter.warn_of_measuring(conversation, error)
            return False
        return trigger.load(size) >= 1 or may_be_untidy(conversation, self._items)

    def _update(self, done: InRun) -> Any:
        for report in done.reports:
            get_stream_writer()({"type": "compaction", **as_dict(report)})
        if done.items is self._items:
            return None
        # `Overwrite` goes around any reducer, and keeps the summary out of the `messages` stream.
        value = done.items if isinstance(self._channels[self._name], LastValue) else Overwrite(done.items)
        cleared = {DEEPAGENTS_EVENT: None} if DEEPAGENTS_EVENT in self._channels else {}
        return value if self._name == ROOT else {self._name: value, **cleared}
