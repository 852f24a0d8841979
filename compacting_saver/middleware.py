"""`saver.middleware()`: the compaction node, before each of an agent's model calls. Needs `langchain`."""

from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langgraph.config import get_config

from .in_graph import acompact_state, compact_state
from .run.engine import Engine


class CompactionMiddleware(AgentMiddleware[Any, Any]):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def before_model(self, state: Any, runtime: Any) -> Any:
        return compact_state(self._engine, get_config())

    async def abefore_model(self, state: Any, runtime: Any) -> Any:
        return await acompact_state(self._engine, get_config())
