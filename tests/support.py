"""A fake chat model that records what it is sent, and the graphs that most tests share."""

import asyncio
import json
import operator
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from pydantic import Field

from benchmarks.validity import problems
from compacting_saver import CompactingSaver
from compacting_saver.plan.tokens import TokenCounter

CONFIG = {"configurable": {"thread_id": "t"}}
PREFIX = "Here is a summary of the conversation to date:"
SMALL = {"trigger": ("messages", 8), "keep": ("messages", 4)}


def answer(messages):
    last = convert_to_messages(messages[-1:])[0]
    return AIMessage(f"re: {last.text[:40]}", id=f"re-{last.id}" if last.id else None)


class Model(BaseChatModel):
    respond: Any = answer
    requests: list = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.requests.append(list(messages))
        reply = self.respond(messages)
        return ChatResult(generations=[ChatGeneration(message=AIMessage(reply) if isinstance(reply, str) else reply)])

    @property
    def read(self):
        return "\n".join(message.text for request in self.requests for message in request)


def summarizer(**fields):
    """Keeps each word that starts with FACT."""
    return Model(respond=lambda messages: " ".join(["Notes.", *re.findall(r"FACT\w+", messages[0].text)]), **fields)


def tool_user(calls):
    """Makes `calls` tool calls in each turn, one at a time. It counts by the results' ids, which survive compaction."""

    def respond(messages):
        last = messages[-1]
        turn, done = last.tool_call_id.split("/") if last.type == "tool" else (last.id, 0)
        if int(done) == calls:
            return AIMessage(f"done with {turn}", id=f"re-{turn}")
        call = {"name": "lookup", "args": {"key": f"{turn}/{int(done) + 1}"}, "id": f"{turn}/{int(done) + 1}"}
        return AIMessage("", tool_calls=[call], id=f"call-{call['id']}")

    return Model(respond=respond)


def lookup_tool(words=5, log=None):
    @tool
    def lookup(key: str) -> str:
        """Look a key up."""
        if log is not None:
            log.append(key)
        return f"<{key}> " + filler(words)

    return lookup


def agent(saver, model, tools=None, **kwargs):
    return create_agent(model, tools or [lookup_tool()], checkpointer=saver, **kwargs)


def merge_by_id(state, writes):
    for write in writes:
        state = add_messages(state, write)
    return state


class AppendState(TypedDict):
    messages: Annotated[list, operator.add]


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(merge_by_id, snapshot_frequency=50)]


class TranscriptState(TypedDict):
    messages: Annotated[list, TranscriptChannel(list)]


BY_ID = [MessagesState, DeltaState]


class Unjoined(CompactingSaver):
    """Loads on another thread or task, from which the run's loop cannot be found."""

    def get_tuple(self, config):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().get_tuple, config).result()

    async def aget_tuple(self, config):
        return await asyncio.create_task(super().aget_tuple(config))


class Unprunable(InMemorySaver):
    """It reads in its own way, so nothing is known of how it stores."""

    def get_tuple(self, config):
        return super().get_tuple(config)


def is_ours(message):
    return str(getattr(message, "id", "")).startswith("compacted-")


def without_notes(messages):
    """Without the acknowledgement of a summary, and the like."""
    return [message for message in messages if not (is_ours(message) and "-note" in message.id)]


def chat(saver, model=None, state=MessagesState, before=None):
    model = model or Model()
    builder = StateGraph(state).add_node("model", lambda s: {"messages": [model.invoke(s["messages"])]})
    if before:
        return builder.add_node("before", before).add_edge(START, "before").add_edge("before", "model").compile(saver)
    return builder.add_edge(START, "model").compile(saver)


def user(n, text=None):
    return HumanMessage(text or f"question <{n}>", id=f"h{n}")


def talk(store, graph, turns, config=CONFIG, **kwargs):
    for n in range(turns) if isinstance(turns, int) else turns:
        store.call(graph, "invoke", {"messages": [user(n)]}, config, **kwargs)


def loaded(store, graph, config=CONFIG):
    return store.call(graph, "get_state", config).values["messages"]


def transcript(turns):
    """What `talk` leaves on the bare saver."""
    return [m for n in (range(turns) if isinstance(turns, int) else turns) for m in (user(n), answer([user(n)]))]


def call(n, name="lookup", **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"c{n}"}], id=f"call{n}")


def result(n, text="ok"):
    return ToolMessage(text, tool_call_id=f"c{n}", id=f"result{n}")


def compacted(messages, *args, state=MessagesState, **settings):
    """Save `messages` as a thread. Returns the list that its next run loads, and the saver."""
    saver = CompactingSaver(InMemorySaver(), *args, **settings)
    graph = chat(saver, state=state)
    graph.update_state(CONFIG, {"messages": list(messages)}, as_node="model")
    return graph.get_state(CONFIG).values["messages"], saver


def filler(words):
    return " ".join(["word"] * words)


def tokens(messages):
    return sum(map(TokenCounter().message, messages))


def ids(messages):
    return [message.id for message in messages]


def gist(messages):
    """What two runs of one script agree on, where ids are random."""
    return [(m.type, m.text, json.dumps(getattr(m, "tool_calls", None))) for m in convert_to_messages(messages)]


def assert_short_and_valid(messages, below=8):
    assert len(messages) < below
    assert problems(messages) == []


class Refused(Exception):
    def __init__(self, status_code, text):
        super().__init__(text)
        self.status_code = status_code


def refusing(limit, error):
    def respond(messages):
        if tokens(messages) > limit:
            raise error
        return "Yes."

    return Model(respond=respond)
