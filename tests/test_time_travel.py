"""`time_travel=False`: a thread is pruned as it goes on."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from psycopg.errors import SerializationFailure

from compacting_saver import CompactingSaver

from .support import BY_ID, CONFIG, SMALL, Unprunable, chat, ids, loaded, summarizer, talk, transcript


@pytest.fixture(params=["postgres-sync", "postgres-async"])
def store(request, open_store):
    return open_store(request.param)


@pytest.mark.parametrize(("background", "turns", "most"), [(False, 60, 18), (True, 55, 13)])
@pytest.mark.parametrize("state", BY_ID)
def test_old_checkpoints_go_and_the_history_stays(store, state, background, turns, most):
    """With this many parts, not every run prunes. In the background their number varies, but turn 55 always does."""
    saver = CompactingSaver(store.connect(), summarizer(), **SMALL, time_travel=False, background=background)
    graph = chat(saver, state=state)
    talk(store, graph, turns)
    store.call(saver, "flush")
    assert len(store.call(graph, "get_state_history", CONFIG)) <= most
    restarted = CompactingSaver(store.connect())
    assert len(loaded(store, chat(restarted, state=state))) < 8
    assert store.call(restarted, "history", CONFIG) == transcript(turns)


def test_a_thread_that_never_reaches_the_trigger_is_pruned_too(store):
    graph = chat(CompactingSaver(store.connect(), time_travel=False))
    talk(store, graph, 5)
    assert [state.values["messages"] for state in store.call(graph, "get_state_history", CONFIG)] == [transcript(5)]


def test_a_suspended_subgraph_goes_on(store):
    def ask(state):
        return {"messages": [AIMessage(interrupt("?"), id=f"re-{state['messages'][-1].id}")]}

    inner = StateGraph(MessagesState).add_node("ask", ask).add_edge(START, "ask").compile()
    saver = CompactingSaver(store.connect(), **SMALL, time_travel=False)
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile(saver)
    for n in range(12):
        talk(store, graph, [n])
        store.call(graph, "invoke", Command(resume="Yes."), CONFIG)
    assert ids(store.call(saver, "history", CONFIG)) == ids(transcript(12))
    assert len(store.sql("SELECT * FROM checkpoints WHERE checkpoint_ns NOT LIKE '__compacting%'")) <= 13


@pytest.mark.warns("SerializationFailure")
def test_another_process_may_prune_while_turns_are_taken(open_store):
    store = open_store("postgres-sync")
    graph, other = chat(CompactingSaver(store.connect(), **SMALL, time_travel=False)), CompactingSaver(store.connect())
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk, store, graph, 60)
        while not talking.done():
            with contextlib.suppress(SerializationFailure):  # as on the bare saver, where two prunes meet
                other.prune(["t"])
        talking.result()
    assert other.history(CONFIG) == transcript(60)


def test_a_saver_that_cannot_prune_is_refused_at_construction():
    with pytest.raises(ValueError, match=r"time_travel=False .* Unprunable cannot"):
        CompactingSaver(Unprunable(), time_travel=False)
