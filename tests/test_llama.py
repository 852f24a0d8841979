"""Against a real provider, which counts tokens, applies a chat template, caches, and has one slot."""

import itertools

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langgraph.checkpoint.memory import InMemorySaver

from compacting_saver import CompactingSaver, Digest, Trim

from . import llama
from .support import CONFIG, agent, chat, is_ours, loaded, summarizer, talk, tool_user, transcript, user

SYSTEM = "You keep the log of a harbour. " + "Answer in a few words, and never guess at a ship's cargo. " * 4


@pytest.fixture
def server():
    with llama.server(window=2048) as started:
        yield started


@pytest.fixture
def small_server():
    with llama.server(window=768) as started:
        yield started


def entry(n, ships=5):
    """A user's message of about 18 tokens for each ship."""
    return user(n, " ".join(f"On day {n}, ship {k} came in with timber and left with salt." for k in range(ships)))


def say(graph, message):
    return graph.invoke({"messages": [message]}, CONFIG)["messages"][-1]


def test_a_node_that_cannot_be_run_again_learns_the_window_from_one_refusal(small_server):
    saver, refused = CompactingSaver(InMemorySaver()), []
    graph = chat(saver, small_server.model())
    for n in range(8):
        try:
            say(graph, entry(n, ships=7))
        except openai.BadRequestError as error:
            refused.append(error.body["type"])
            graph.invoke(None, CONFIG)
    assert refused == ["exceed_context_size_error"]
    assert (saver.compactions(CONFIG)[0].reason, len(saver.history(CONFIG))) == ("overflow", 16)


@pytest.mark.parametrize("summarizes", [False, True])
def test_an_agent_with_a_small_window_that_nobody_stated_loses_no_turn(small_server, summarizes):
    model = small_server.model()
    saver = CompactingSaver(InMemorySaver(), model if summarizes else None, summary_timeout=None)
    graph, said = create_agent(model, checkpointer=saver), [entry(n, ships=7) for n in range(7)]
    replies = [say(graph, message) for message in said]
    assert saver.history(CONFIG) == [message for turn in zip(said, replies, strict=True) for message in turn]
    first = saver.compactions(CONFIG)[0]
    assert (first.reason, first.error) == ("overflow", None)


def test_a_template_that_demands_alternating_roles_accepts_every_compacted_list(server):
    assert not server.fits_template([user(0), user(1)])
    strategies = [{"strategy": Digest()}, {"strategy": Trim()}, {"summarizer": summarizer()}]
    for strategy, keep, calls, system in itertools.product(strategies, [1, 2, 3], [0, 1, 5], [None, SYSTEM]):
        saver = CompactingSaver(InMemorySaver(), trigger=("messages", 7), keep=("messages", keep), **strategy)
        model = tool_user(calls)
        graph = agent(saver, model, system_prompt=system)
        for n in range(2 if calls == 5 else 5):
            say(graph, user(n))
        assert saver.compactions(CONFIG)
        assert [request for request in model.requests if not server.fits_template(request)] == []


def test_a_chat_goes_on_behind_the_models_own_summary(server, memory, warned):
    settings = {"trigger": ("messages", 9), "keep": ("messages", 2), "summary_timeout": None}
    saver = CompactingSaver(memory.connect(), server.model(), **settings)
    graph = chat(saver, server.model())
    memory.call(graph, "invoke", {"messages": [SystemMessage("Be brief."), user(0)]}, CONFIG)
    talk(memory, graph, range(1, 4))
    assert memory.call(graph, "invoke", {"messages": [user(4)]}, CONFIG)["messages"][-1].text.startswith("Noted")
    (compaction,) = memory.call(saver, "compactions", CONFIG)
    assert (compaction.strategy, warned()) == ("Summarize", [])
    assert compaction.usage.keys() == {"input_tokens", "output_tokens", "total_tokens", "cached_tokens"}
    assert "Noted" in next(filter(is_ours, loaded(memory, graph))).text


def test_the_cache_serves_every_request_between_compactions(server):
    saver = CompactingSaver(InMemorySaver(), trigger=("tokens", 500))
    graph = create_agent(server.model(), system_prompt=SYSTEM, checkpointer=saver)
    replies, compactions = [], []
    for n in range(12):
        before = len(saver.compactions(CONFIG))
        replies.append(say(graph, entry(n, ships=3)))
        compactions.append(len(saver.compactions(CONFIG)) - before)
    # A request that finds less in the cache than the whole request before it has had its beginning changed.
    misses = sum(
        reply.usage_metadata["input_token_details"]["cache_read"] < earlier.usage_metadata["input_tokens"]
        for earlier, reply in itertools.pairwise(replies)
    )
    assert 2 <= misses <= sum(compactions) <= 4


def test_a_summary_by_the_agents_own_model_is_read_from_the_cache(server, warned):
    model = server.model()
    saver = CompactingSaver(InMemorySaver(), model, trigger=("tokens", 600), summary_timeout=None)
    graph = create_agent(model, system_prompt=SYSTEM, checkpointer=saver)
    for n in range(6):
        say(graph, entry(n))
    compaction = saver.compactions(CONFIG)[0]
    assert (compaction.strategy, warned()) == ("Summarize", [])
    assert compaction.usage["cached_tokens"] > 0.5 * compaction.usage["input_tokens"]


def stopped_summary(store, server, **settings):
    """Compact with a model that never ends. Returns the error, and how many tokens the server wrote."""
    # The prompt is short, so that the model soon begins to write. Left alone, it fills the window.
    settings["summary_prompt"] = "Sum up: {messages}"
    saver = CompactingSaver(store.connect(), server.model(llama.ENDLESS), **settings)
    store.call(chat(saver), "update_state", CONFIG, {"messages": transcript(7)}, as_node="model")
    (compaction,) = store.call(saver, "compactions", CONFIG)
    written = server.wait_until_idle()
    assert server.model().invoke("Hello.").text.startswith("Noted")
    return compaction.error, written


@pytest.mark.warns("did not answer within")
def test_a_summary_that_has_timed_out_frees_the_server(server, memory):
    error, written = stopped_summary(memory, server, trigger=("messages", 14), summary_timeout=3)
    assert "summary_timeout=3" in error
    assert written < 1000


@pytest.mark.warns("ran on far past")
def test_a_summary_that_has_outrun_its_room_frees_the_server(server, open_store):
    error, written = stopped_summary(open_store("memory-sync"), server, trigger=("tokens", 120), summary_timeout=None)
    assert "past its room" in error
    assert written < 1000
