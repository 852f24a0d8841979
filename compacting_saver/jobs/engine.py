"""The working parts of one saver, and the two ways to run an operation on them: at once, or off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from ..storage.pages import Pager
from ..storage.search import Searcher
from ..storage.store import address
from .compactor import Compactor
from .reports import Reporter
from .settings import Settings
from .task import Task
from .threads import Conversation, Threads
from .watcher import Watcher
from .workers import Workers

T = TypeVar("T")

AWAITED_WORKERS = 64
"""How many async callers this library works for at once."""


class Engine:
    def __init__(self, inner: BaseCheckpointSaver[Any], settings: Settings) -> None:
        self.inner, self.settings = inner, settings
        self.threads = Threads(settings.policy.counter)
        self.reporter = Reporter(settings.on_compaction)
        self.compactor = Compactor()
        self.watcher = Watcher(settings, self.reporter, self.compactor)
        self.pager, self.searcher = Pager(), Searcher()
        self._awaited = Workers(AWAITED_WORKERS)

    def do(self, work: Callable[[Task], T], conversation: Conversation, config: RunnableConfig) -> T:
        return work(Task(self.settings, self.reporter, conversation, self.inner, config, None))

    async def ado(self, work: Callable[[Task], T], conversation: Conversation, config: RunnableConfig) -> T:
        task = Task(self.settings, self.reporter, conversation, self.inner, config, asyncio.get_running_loop())
        return await self.off_loop(lambda: work(task))

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._awaited.submit(work))

    async def counting(self, work: Callable[[], T]) -> T:
        """For work that only counts tokens, which is too quick to move unless it goes over the network."""
        return work() if self.settings.policy.counter.local else await self.off_loop(work)

    def conversation_of_task(self, config: RunnableConfig) -> Conversation:
        """That of the graph which a node or a tool runs in. Its namespace is the task's, less one level."""
        configurable = config.get("configurable", {})
        if configurable.get("thread_id") is None:
            raise ValueError("this step needs a thread; compile its graph with the saver, and give it a thread_id")
        namespace = configurable.get("checkpoint_ns", "").rpartition("|")[0]
        return self.threads.of(address(configurable["thread_id"], namespace))

    def forget(self, thread_ids: Sequence[str]) -> None:
        """Before a delete: drop what is cached, and let a job finish the writes that it has begun."""
        for thread_id in map(str, thread_ids):
            for cache in (self.pager, self.searcher):
                cache.forget(thread_id)
            if thread := self.threads.delete(thread_id):
                with thread.writing:
                    pass
