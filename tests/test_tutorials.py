"""The graphs that LangGraph's tutorials teach, each against the bare saver: the same result, from short prompts."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from benchmarks.validity import problems
from compacting_saver import CompactingSaver

from .support import CONFIG, Model, agent, call, filler, gist, lookup_tool, summarizer, tool_user, user

ROUNDS = 15


def agentic_rag(saver, model):
    """It retrieves, grades and rewrites until the documents will do. Each node takes `messages[0]` for the question."""
    tries = iter(range(1, 999))

    def decide(state):
        model.invoke(state["messages"])
        return {"messages": [call(n := next(tries), key=f"try {n}")]}

    def grade(state):
        return "answer" if f"try {ROUNDS}>" in state["messages"][-1].text else "rewrite"

    def rewrite(state):
        return {"messages": [HumanMessage(f"In other words: {state['messages'][0].text}")]}

    def answer(state):
        return {"messages": [AIMessage(f"{state['messages'][0].text} is answered by {state['messages'][-1].text}")]}

    builder = StateGraph(MessagesState).add_node(decide).add_node("tools", ToolNode([lookup_tool(50)]))
    builder.add_node(rewrite).add_node(answer).add_edge(START, "decide").add_edge("rewrite", "decide")
    return builder.add_conditional_edges("decide", tools_condition).add_conditional_edges("tools", grade).compile(saver)


def reflection(saver, model):
    """A critic reads the essay with the roles swapped, and a router stops the two by counting their messages."""
    drafts = iter(range(999))

    def write(state):
        model.invoke(state["messages"])
        return {"messages": [AIMessage(f"Draft {next(drafts)}: {filler(50)}")]}

    def reflect(state):
        first, *rest = state["messages"]
        swapped = [first, *({"ai": HumanMessage, "human": AIMessage}[m.type](m.text) for m in rest)]
        return {"messages": [HumanMessage(f"On {swapped[-1].text[:8]}, for {first.text}")]}

    builder = StateGraph(MessagesState).add_node(write).add_node(reflect).add_edge(START, "write")
    builder.add_conditional_edges("write", lambda s: END if len(s["messages"]) > 2 * ROUNDS else "reflect")
    return builder.add_edge("reflect", "write").compile(saver)


def supervisor(saver, model):
    """Each worker is an agent that gets the list, and reports in a human message under its own name."""
    turns = iter(range(999))

    def supervise(state):
        model.invoke([("system", "Who is next?"), *state["messages"]])
        return Command(goto=END if (n := next(turns)) == ROUNDS else ["researcher", "coder"][n % 2])

    def worker(name):
        def work(state):
            report = agent(None, model).invoke(state)["messages"][-1].text
            return Command(update={"messages": [HumanMessage(f"{report} {filler(50)}", name=name)]}, goto="supervise")

        return work

    builder = StateGraph(MessagesState).add_node(supervise).add_edge(START, "supervise")
    return builder.add_node("researcher", worker("researcher")).add_node("coder", worker("coder")).compile(saver)


class Plan(TypedDict):
    messages: Annotated[list, add_messages]
    plan: list
    past_steps: Annotated[list, operator.add]


def plan_and_execute(saver, model):
    """An agent with a list of its own does each step, and the replanner reads the steps so far from another channel."""

    def plan(state):
        return {"plan": [f"step{n}" for n in range(ROUNDS)]}

    def execute(state):
        step = state["plan"][0]
        done = agent(None, tool_user(8)).invoke({"messages": [user(step)]})["messages"]
        return {"past_steps": [(step, len(done))], "messages": done[-1:]}

    def replan(state):
        model.invoke(state["messages"])
        question = HumanMessage(f"{len(state['past_steps'])} done for {state['messages'][0].text}", name="planner")
        return Command(
            update={"plan": state["plan"][1:], "messages": [question]}, goto="execute" if state["plan"][1:] else END
        )

    builder = StateGraph(Plan).add_node(plan).add_node(execute).add_node(replan)
    return builder.add_edge(START, "plan").add_edge("plan", "execute").add_edge("execute", "replan").compile(saver)


@pytest.mark.parametrize("writes_summaries", [False, True])
@pytest.mark.parametrize("tutorial", [agentic_rag, reflection, supervisor, plan_and_execute])
def test_it_does_what_it_does_on_the_bare_saver(memory, tutorial, writes_summaries):
    saver = CompactingSaver(memory.connect(), summarizer() if writes_summaries else None, trigger=("messages", 10))
    model, config = Model(), {**CONFIG, "recursion_limit": 200}
    ours = memory.call(tutorial(saver, model), "invoke", {"messages": [user(0)]}, config)
    theirs = tutorial(InMemorySaver(), Model()).invoke({"messages": [user(0)]}, config)
    assert ours | {"messages": gist(ours["messages"])} == theirs | {"messages": gist(theirs["messages"])}
    assert memory.call(saver, "history", CONFIG) == ours["messages"]
    assert len(ours["messages"]) > 13 >= max(map(len, model.requests))
    assert not any(map(problems, model.requests))
