"""The contenders, each set up as its own docs say, around the same `create_agent` where it can be."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from agentstate_reducer import MessageReducer, ReducerConfig
from agentstate_reducer.langgraph import ReducingSaver
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import AgentMiddleware, SummarizationMiddleware
from langchain_core.messages import HumanMessage, get_buffer_string, trim_messages
from langchain_core.messages.utils import count_tokens_approximately
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langmem.short_term import SummarizationNode

from compacting_saver import CompactingSaver


@dataclass
class Setup:
    inner: Any
    script: Any
    summarizer: Any
    trigger: tuple
    keep: tuple

    @property
    def limits(self):
        return {"trigger": self.trigger, "keep": self.keep}

    def agent(self, saver=None, **options):
        return create_agent(self.script.model, self.script.tools, checkpointer=saver or self.inner, **options)

    def ours(self, **options):
        return CompactingSaver(self.inner, self.summarizer, **self.limits, **options)


class _Shortening(AgentMiddleware):
    """Sends the model a shorter list than the state holds."""

    def wrap_model_call(self, request, handler):
        return handler(request.override(messages=self.shorten(request)))

    async def awrap_model_call(self, request, handler):
        return await handler(request.override(messages=self.shorten(request)))


class _Trimming(_Shortening):
    def __init__(self, tokens):
        self.tokens = tokens

    def shorten(self, request):
        options = {"strategy": "last", "start_on": "human", "end_on": ("human", "tool"), "include_system": True}
        return trim_messages(
            request.messages, max_tokens=self.tokens, token_counter=count_tokens_approximately, **options
        )


class _LangmemState(AgentState):
    context: NotRequired[dict]
    summarized_messages: NotRequired[list]


class _Langmem(_Shortening):
    state_schema = _LangmemState

    def __init__(self, setup):
        tokens = setup.trigger[1]
        self.node = SummarizationNode(
            model=setup.summarizer, max_tokens=tokens, max_tokens_before_summary=tokens - setup.keep[1]
        )

    def before_model(self, state, runtime):
        return self.node.invoke(state)

    async def abefore_model(self, state, runtime):
        return await self.node.ainvoke(state)

    def shorten(self, request):
        return request.state["summarized_messages"]


def _reducing_saver(setup):
    config = ReducerConfig(
        max_messages=None,
        max_tokens=setup.trigger[1],
        target_tokens=setup.keep[1],
        token_counter=lambda message: count_tokens_approximately([message]),
        summarize_fn=lambda pruned: setup.summarizer.invoke([HumanMessage(get_buffer_string(pruned))]).text,
        inject_summary=True,
    )
    return setup.agent(ReducingSaver(setup.inner, MessageReducer(config=config)))


def _deepagents(setup):
    summarization = DeepSummarization(setup.summarizer, backend=StateBackend(), **setup.limits)
    return create_deep_agent(
        setup.script.model, setup.script.tools, middleware=[summarization], checkpointer=setup.inner
    )


def _merge(state, writes):
    return add_messages(
        state, [message for write in writes for message in (write if isinstance(write, list) else [write])]
    )


class _DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_merge)]


def _append_dicts(state, written):
    return [*state, *({"role": message.type, "content": message.content} for message in written)]


class _DictState(TypedDict):
    messages: Annotated[list, _append_dicts]


def _dict_chat(setup, saver):
    """As light as a graph gets: one node, which calls no model through LangChain."""
    reply = setup.script.model.respond
    builder = StateGraph(_DictState).add_node("model", lambda state: {"messages": [reply(state["messages"])]})
    return builder.add_edge(START, "model").compile(saver)


BARE, MIDDLEWARE, OURS = "bare saver", "SummarizationMiddleware", "ours"
UNTRIMMED = f"{MIDDLEWARE}, untrimmed"
"""By default it reads only the last 4,000 tokens, from a human message on: in one long run, nothing."""
PRUNING = "ours, time_travel=False"
PEERS = {
    BARE: lambda s: s.agent(),
    MIDDLEWARE: lambda s: s.agent(middleware=[SummarizationMiddleware(s.summarizer, **s.limits)]),
    UNTRIMMED: lambda s: s.agent(
        middleware=[SummarizationMiddleware(s.summarizer, **s.limits, trim_tokens_to_summarize=None)]
    ),
    "trim_messages": lambda s: s.agent(middleware=[_Trimming(s.trigger[1])]),
    "langmem": lambda s: s.agent(middleware=[_Langmem(s)]),
    "deepagents": _deepagents,
    "ReducingSaver": _reducing_saver,
    OURS: lambda s: s.agent(s.ours()),
    "ours, Digest": lambda s: s.agent(CompactingSaver(s.inner, **s.limits)),
    "ours, auto_recall": lambda s: s.agent(s.ours(auto_recall=True)),
}
VARIANTS = {
    PRUNING: lambda s: s.agent(s.ours(time_travel=False)),
    "ours, dicts": lambda s: _dict_chat(s, s.ours()),
    "bare saver, dicts": lambda s: _dict_chat(s, s.inner),
    "ours, background": lambda s: s.agent(s.ours(background=True)),
    "ours, DeltaChannel": lambda s: s.agent(s.ours(), state_schema=_DeltaState),
    "bare saver, DeltaChannel": lambda s: s.agent(state_schema=_DeltaState),
    f"{MIDDLEWARE}, DeltaChannel": lambda s: s.agent(
        middleware=[SummarizationMiddleware(s.summarizer, **s.limits)], state_schema=_DeltaState
    ),
}
