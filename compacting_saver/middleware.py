"""`saver.middleware()`: the compaction node, before each of an agent's model calls. Needs `langchain`."""

from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.runnables import Runnable


class CompactionMiddleware(AgentMiddleware[Any, Any]):
    def __init__(self, node: Runnable[Any, Any]) -> None:
        self._node = node

    def before_model(self, state: Any, runtime: Any) -> Any:
        return self._node.invoke(None)

    async def abefore_model(self, state: Any, runtime: Any) -> Any:
        return await self._node.ainvoke(None)
