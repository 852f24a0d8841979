"""What a prompt weighs, where the limits come from, and which errors are the model's refusal for size."""

import asyncio
import contextlib

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.validity import problems
from compacting_saver import CompactingSaver

from .support import (
    CONFIG,
    Model,
    Refused,
    agent,
    chat,
    compacted,
    filler,
    loaded,
    refusing,
    summarizer,
    tokens,
    tool_user,
    user,
)


def say(store, graph, n, words=0, text=None):
    return store.call(graph, "invoke", {"messages": [user(n, text or f"<{n}> {filler(words)}")]}, CONFIG)


def reporting(extra):
    """A model whose usage gives the list's tokens, and `extra(messages)` more."""

    def respond(messages):
        used = tokens(messages) + extra(messages)
        return AIMessage("Yes.", usage_metadata={"input_tokens": used, "output_tokens": 1, "total_tokens": used + 1})

    return Model(respond=respond)


@pytest.mark.parametrize(("window", "trigger"), [(None, 32_000), (20_000, 14_000), (1_000_000, 100_000)])
def test_the_default_trigger_follows_the_window(window, trigger):
    for share, is_compacted in ((0.95, False), (1.05, True)):
        turn = [user(0, filler(int(share * trigger / 10))), AIMessage("Yes.")]
        messages = [message.model_copy(update={"id": f"{n}{message.type}"}) for n in range(10) for message in turn]
        assert (compacted(messages, context_window=window)[0] != messages) is is_compacted


def test_ollamas_num_ctx_is_the_window():
    class Ollama(Model):
        num_ctx: int = 8192

    messages = [m for n in range(10) for m in (user(n, filler(700)), AIMessage("Yes."))]
    assert tokens(compacted(messages, Ollama(profile={"max_input_tokens": 128_000}))[0]) < 0.7 * 8192


def test_a_trigger_may_be_computed():
    assert compacted([user(0)], trigger=("tokens", 0.8 * 8191))[0] == [user(0)]


def test_a_large_system_prompt_leaves_the_conversation_half_of_the_trigger(memory):
    writer = summarizer()
    saver = CompactingSaver(memory.connect(), writer, trigger=("tokens", 32_000), context_window=200_000)
    graph = chat(saver, reporting(lambda _: 30_500))
    for n in range(100):
        say(memory, graph, n, 300)
    assert 1 <= len(writer.requests) <= 3


def test_a_documents_cost_goes_to_the_message_that_brought_it(memory):
    model = reporting(lambda messages: 60_000 * any("base64" in str(m.content) for m in messages))
    saver = CompactingSaver(memory.connect(), trigger=("tokens", 32_000))
    graph, pdf = chat(saver, model), {"type": "file", "base64": "JVBERi0=", "mime_type": "application/pdf"}
    say(memory, graph, 0)
    memory.call(graph, "invoke", {"messages": [HumanMessage([{"type": "text", "text": "Read it."}, pdf])]}, CONFIG)
    for n in range(1, 12):
        say(memory, graph, n)
    assert "base64" not in str([message.content for message in model.requests[-1]])
    assert len(saver.compactions(CONFIG)) == 1


def test_the_usage_of_a_server_side_search_says_nothing_about_the_list(memory):
    blocks = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
    ]
    usage = {"input_tokens": 90_000, "output_tokens": 1, "total_tokens": 90_001}
    saver = CompactingSaver(memory.connect())
    graph = chat(saver, Model(respond=lambda _: AIMessage(blocks, usage_metadata=usage)))
    for n in range(10):
        say(memory, graph, n, 400)
    assert saver.compactions(CONFIG) == []


def failed_turns(store, graph, turns, words, first=0):
    failed = 0
    for n in range(first, turns):
        try:
            say(store, graph, n, words)
        except Refused:
            failed += 1
    return failed


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (413, "<html>nginx</html>"),
        (400, "input length and `max_tokens` exceed context limit: 6100 + 2000 > 8000, decrease input length"),
        (400, "This model's maximum prompt length is 6000 but the request contains 6300 tokens."),
        (400, "The input (6300 tokens) is longer than the model's context length (6000 tokens)."),
        (400, "The input token count (6300) exceeds the maximum number of tokens allowed (6000)."),
        (400, "Input is too long for requested model."),
        (
            422,
            "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 6500. Given: 500 `max_new_tokens`",
        ),
        (400, "the request exceeds the available context size, try increasing it"),
        (400, "Please reduce the length of the messages or completion."),
    ],
)
def test_one_turn_fails_whatever_the_providers_words(memory, status, text):
    graph = chat(CompactingSaver(memory.connect()), refusing(6000, Refused(status, text)))
    assert failed_turns(memory, graph, 60, 300) == 1


def test_room_for_the_reply_is_taken_off_the_window(memory):
    text = "maximum context length is 16384 tokens. However, you requested 16500 tokens (6500 in the messages, "
    model = refusing(6384, Refused(400, text + "10000 in the completion)."))
    assert failed_turns(memory, chat(CompactingSaver(memory.connect()), model), 60, 300) == 1


def test_an_error_of_a_tool_or_a_node_is_no_overflow(memory):
    @tool
    def lookup(key: str) -> str:
        """Embeds the key."""
        raise Refused(400, "This model's maximum context length is 8192 tokens")

    def send(state):
        raise Refused(400, "SMS: input is too long")

    saver = CompactingSaver(memory.connect())
    for n in range(30):
        say(memory, chat(saver), n, 300)
    for n, graph in enumerate([agent(saver, tool_user(1), [lookup]), chat(saver, before=send)]):
        with pytest.raises(Refused):
            say(memory, graph, f"failing{n}")
    assert saver.compactions(CONFIG) == []


def test_a_learned_limit_gives_way_to_a_stated_window(memory):
    inner = memory.connect()
    assert failed_turns(memory, chat(CompactingSaver(inner), refusing(3000, Refused(413, ""))), 20, 300) == 1
    graph = chat(CompactingSaver(inner, context_window=100_000))
    for n in range(20, 50):
        say(memory, graph, n, 300)
    assert tokens(loaded(memory, graph)) > 9000


def test_a_users_counter_gets_valid_lists_off_the_event_loop(open_store):
    store, faults = open_store("memory-async"), []

    def count(messages):
        with contextlib.suppress(RuntimeError):
            faults.append(asyncio.get_running_loop())
        faults.extend(problems(messages))
        return tokens(messages)

    saver = CompactingSaver(store.connect(), token_counter=count, trigger=("tokens", 600))
    graph = agent(saver, tool_user(3))
    for n in range(12):
        say(store, graph, n, 20)
    assert saver.compactions(CONFIG)
    assert faults == []


def test_a_script_that_we_do_not_know_is_never_counted_low():
    text = "ሰላም እንዴት ነህ ዛሬ የአየር ሁኔታው በጣም ጥሩ ነው " * 50
    assert tokens([HumanMessage(text)]) >= 1.5 * len(text.replace(" ", ""))  # o200k_base takes about 2 a letter


def test_limits_for_one_run_come_from_its_config(memory):
    saver = CompactingSaver(InMemorySaver())
    for thread_id, own in (("small", {"compaction": {"trigger": ("messages", 8)}}), ("plain", {})):
        config = {"configurable": {"thread_id": thread_id, **own}}
        for n in range(10):
            memory.call(chat(saver), "invoke", {"messages": [user(n)]}, config)
        assert (len(loaded(memory, chat(saver), config)) < 8) is bool(own)


@pytest.mark.parametrize(("own", "named"), [({"trigger": ("words", 5)}, "trigger"), ({"triger": None}, "triger")])
def test_a_bad_limit_in_a_runs_config_is_named(own, named):
    with pytest.raises(ValueError, match=named):
        chat(CompactingSaver(InMemorySaver())).invoke(
            {"messages": [user(0)]}, {"configurable": {"thread_id": "t", "compaction": own}}
        )
