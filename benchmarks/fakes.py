"""The models and tools. They are fakes: the agent reads a script, and the summarizer copies the planted facts."""

import asyncio
import re
import time
from collections import deque
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from pydantic import Field

from .workloads import FACT_PATTERN


class Fake(BaseChatModel):
    respond: Any
    delay: float = 0.0
    requests: list = Field(default_factory=list)
    replies: list = Field(default_factory=list)
    pauses: list = Field(default_factory=list)
    """The seconds between each answer and the next request."""
    answered: float | None = None

    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _answer(self, messages):
        self.requests.append(messages)
        self.replies.append(reply := self.respond(messages))
        if self.delay and self.answered:
            self.pauses.append(time.perf_counter() - self.answered - self.delay)
        self.answered = time.perf_counter()
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        if self.delay:
            time.sleep(self.delay)
        return self._answer(messages)

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        await asyncio.sleep(self.delay)
        return self._answer(messages)


def summarizer(delay=0.0):
    """A perfect reader of planted facts, so that a fact is lost only if it was never shown to it."""

    def respond(messages):
        facts = dict.fromkeys(re.findall(FACT_PATTERN, "\n".join(message.text for message in messages)))
        return AIMessage(" ".join(["The user and the assistant went through a number of requests."] * 12 + [*facts]))

    return Fake(respond=respond, delay=delay)


class Script:
    """Hands a turn's replies to the model and the tools that ask for them."""

    def __init__(self, workload, delay=0.0):
        self._replies, self._results = deque(), deque()
        self.model = Fake(
            respond=lambda _: self._replies.popleft() if self._replies else AIMessage("(end)"), delay=delay
        )
        names = {call["name"] for message in workload.messages for call in getattr(message, "tool_calls", ())}
        self.tools = [self._tool(name) for name in sorted(names or {"lookup"})]

    def _tool(self, name):
        def run(**_):
            return self._results.popleft() if self._results else ""

        async def arun(**_):
            return run()

        return StructuredTool(
            name=name, description=name, func=run, coroutine=arun, args_schema={"type": "object", "properties": {}}
        )

    def begin(self, turn):
        """Returns the graph's input."""
        self._replies = deque(message.model_copy() for message in turn.replies if message.type == "ai")
        self._results = deque(message.content for message in turn.replies if message.type == "tool")
        return {"messages": [message.model_copy() for message in turn.given]}
