"""`saver.middleware()`: the compaction step, before each of an agent's model calls. Needs `langchain`."""

from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langgraph.config import get_config

from .jobs.engine import Engine
from .node import Step


class CompactionMiddleware(AgentMiddleware[Any, Any]):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def before_model(self, state: Any, runtime: Any) -> Any:
        return Step(self._engine, get_config()).run()

    async def abefore_model(self, state: Any, runtime: Any) -> Any:
        return await Step(self._engine, get_config()).arun()
