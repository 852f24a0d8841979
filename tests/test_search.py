"""`search` and `recall_tool`."""

import json
import re

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from compacting_saver import ClearToolResults, CompactingSaver, recall_tool
from compacting_saver.plan.tokens import estimate
from compacting_saver.recall import search

from .support import CONFIG, SMALL, Model, agent, call, chat, compacted, filler, loaded, result, talk, transcript, user

NEEDLES = {
    "runs": "She was running late.",
    "CAFE": "Meet at the café.",
    "火锅": "我们昨天去吃了火锅，很好吃。",
    "猫": "我家有一只猫。",
    "ラーメン": "昨日はラーメンを食べました。",
    "Москве": "Я люблю Москву.",
    "서울": "저는 서울에서 살아요.",
    "किताब": "यह मेरी किताब है।",
    "gift_card_8887": 'Paid with {"id": "gift_card_8887"}',
}


def test_search_finds_archived_and_live_messages_in_any_script(store):
    saver = CompactingSaver(store.connect(), **SMALL)
    graph, said = chat(saver, Model(respond=lambda _: "ok")), [user(n, text) for n, text in enumerate(NEEDLES.values())]
    for n, message in enumerate(said):
        store.call(graph, "invoke", {"messages": [message]}, CONFIG)
        assert [store.call(saver, "search", CONFIG, query, 1) for query in NEEDLES][: n + 1] == [
            [m] for m in said[: n + 1]
        ]
    assert store.call(saver, "search", CONFIG, "zebra") == []


@pytest.mark.parametrize(
    "query", ['"', "NEAR(a b)", "text: *", "a OR", "'; DROP TABLE words; --", "", "\0", "\ud800", "_", "-^"]
)
def test_a_query_is_never_syntax(query):
    _, saver = compacted([user(99, "zebra"), *transcript(5)], **SMALL)
    assert saver.search(CONFIG, query) == []
    assert saver.search(CONFIG, f"{query} zebra", 1) == [user(99, "zebra")]


def test_search_follows_a_fork_and_finds_cleared_results():
    messages = [user(0), call(0), result(0, f"zebra {filler(400)}"), *transcript([1])]
    _, saver = compacted(messages, trigger=("tokens", 300), strategy=ClearToolResults())
    assert saver.search(CONFIG, "zebra", 1) == [messages[2]]
    graph = chat(CompactingSaver(saver.inner, **SMALL))
    start = graph.get_state(CONFIG).config
    for animal in ("okapi", "tapir"):
        graph.update_state(start, {"messages": [user(2, animal), *transcript(range(3, 9))]})
        assert [len(saver.search(CONFIG, word, 1)) for word in ("okapi", "tapir", "zebra")] == [
            animal == "okapi",
            animal == "tapir",
            1,
        ]


class CountingReads(InMemorySaver):
    reads = 0

    def get_tuple(self, config):
        self.reads += bool(config["configurable"].get("checkpoint_ns"))
        return super().get_tuple(config)


@pytest.fixture
def large():
    saver = CompactingSaver(CountingReads(), **SMALL)
    chat(saver).update_state(CONFIG, {"messages": transcript(5000)}, as_node="model")
    return saver


def test_a_repeated_search_does_not_read_the_archive_again(large):
    assert large.search(CONFIG, "question 77", 1)[0].id in ("h77", "re-h77")
    large.inner.reads = 0
    assert large.search(CONFIG, "question 1234", 1)[0].id in ("h1234", "re-h1234")
    assert large.inner.reads == 0


def test_a_page_of_history_reads_only_its_own_parts(large):
    large.inner.reads = 0
    large.history(CONFIG)
    everything, large.inner.reads = large.inner.reads, 0
    page = large.history(CONFIG, limit=150)
    assert large.inner.reads <= 2 < everything / 5
    while page:
        page = large.history(CONFIG, limit=150, before=page[0].id) if len(page) == 150 else []
    assert large.inner.reads <= everything


def test_the_cache_of_indexes_is_bounded(monkeypatch):
    monkeypatch.setattr(search, "CACHE_BYTES", 100_000)
    saver, configs = CompactingSaver(CountingReads(), **SMALL), [{"configurable": {"thread_id": n}} for n in range(10)]
    for config in configs:
        chat(saver).update_state(config, {"messages": transcript(20)}, as_node="model")
        saver.search(config, "question")
    saver.inner.reads = 0
    saver.search(configs[-1], "question")
    assert saver.inner.reads == 0
    saver.search(configs[0], "question")
    assert saver.inner.reads > 0


def asker(saver, kind):
    """A graph whose model passes the user's text on to the tool, as `query` or `query@page`."""

    def respond(messages):
        if messages[-1].type == "tool":
            return AIMessage("ok")
        query, _, page = messages[-1].text.partition("@")
        return AIMessage(
            "", tool_calls=[{"name": "recall", "args": {"query": query, "page": int(page or 1)}, "id": "r"}]
        )

    if kind == "create_agent":
        return agent(saver, Model(respond=respond), [saver.recall_tool()])
    builder = StateGraph(MessagesState).add_node("model", lambda s: {"messages": [respond(s["messages"])]})
    builder.add_node("tools", ToolNode([saver.recall_tool()]))
    return builder.add_edge(START, "model").add_edge("model", "tools").compile(saver)


def recall(store, graph, text, config=CONFIG):
    out = store.call(graph, "invoke", {"messages": [("user", text)]}, config)["messages"]
    return next(message.text for message in reversed(out) if message.type == "tool")


@pytest.mark.parametrize("kind", ["create_agent", "ToolNode"])
def test_the_agent_searches_its_own_thread_and_no_other(store, kind):
    saver = CompactingSaver(store.connect(), **SMALL)
    said = [user(99, f"{filler(3000)} The vault code is 8841. {filler(3000)}"), *transcript(10)]
    store.call(chat(saver), "update_state", CONFIG, {"messages": said}, as_node="model")
    graph = asker(saver, kind)
    found = recall(store, graph, "vault")
    assert re.search(r"\[user, id h99\]: .*The vault code is 8841", found)
    assert estimate(found) <= 2000
    assert "8841" not in recall(store, graph, "vault", {"configurable": {"thread_id": "other"}})
    assert set(saver.recall_tool().args) == {"query", "page"}


@pytest.mark.parametrize("by", ["ref", "id"])
def test_the_agent_reads_a_cleared_result_back_a_page_at_a_time(memory, by):
    text = " ".join(f"row{n}" for n in range(1500))
    saver = CompactingSaver(memory.connect(), trigger=("tokens", 2000))
    memory.call(chat(saver), "update_state", CONFIG, {"messages": [user(0), call(0), result(0, text)]}, as_node="model")
    query = re.search(r"\[ref (\S+)\]", loaded(memory, chat(saver))[2].text)[1] if by == "ref" else "result0"
    graph, pages = asker(saver, "create_agent"), []
    while not pages or "the last" not in pages[-1]:
        pages.append(recall(memory, graph, f"{query}@{len(pages) + 1}"))
        assert estimate(pages[-1]) <= 500
        assert len(pages) < 30
    assert "".join(page.partition("\n")[2] for page in pages) == text
    assert "fewer than 99 pages" in recall(memory, graph, f"{query}@99")


def test_the_free_recall_tool_finds_the_runs_own_saver(store):
    model = Model(respond=lambda m: "Found." if m[-1].type == "tool" else call(0, "recall", query="flowerpot"))
    tools, saver = [recall_tool()], CompactingSaver(store.connect(), **SMALL)
    past = [user("k", "The key is under the flowerpot."), AIMessage("Yes."), *transcript(12)]
    store.call(chat(saver), "update_state", CONFIG, {"messages": past}, as_node="model")
    talk(store, agent(saver, model, tools), [12])
    assert "The key is under the flowerpot." in model.requests[-1][-1].text


@pytest.mark.parametrize("part", ["middleware", "tool", "free tool"])
def test_a_part_whose_saver_is_not_the_runs_own_is_refused(memory, part):
    other, model = CompactingSaver(InMemorySaver()), Model(respond=lambda _: call(0, "recall", query="key"))
    own = InMemorySaver() if part == "free tool" else CompactingSaver(InMemorySaver())
    tools = [recall_tool() if part == "free tool" else other.recall_tool()]
    with pytest.raises(ValueError, match="checkpointer"):
        talk(memory, agent(own, model, tools, middleware=[other.middleware()] if part == "middleware" else []), 1)


def test_the_tool_finds_neither_its_own_call_nor_its_earlier_answers(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    talk(memory, chat(saver), 8)
    model = Model(
        respond=lambda m: "No." if m[-1].type == "tool" else call(len(model.requests), "recall", query="zeppelin")
    )
    talk(memory, agent(saver, model, [recall_tool()]), [8, 9])
    assert [request[-1].text for request in model.requests[1::2]] == ["Nothing in this conversation matches."] * 2


@pytest.mark.parametrize(
    "said",
    [
        [call(0, text="Guests:\nZoë\tOkafor"), result(0)],
        [call(0), result(0, json.dumps({"text": "Guests:\nZoë\tOkafor"}))],
        [call(0), result(0, "Guests: Zo&euml; \x1b[1mOkafor\x1b[0m")],
    ],
)
def test_text_is_found_as_a_reader_sees_it(said):
    _, saver = compacted([user(0), *said, *transcript(range(1, 5))], **SMALL)
    assert all(saver.search(CONFIG, name, 1)[0] in said for name in ("Zoë", "Okafor"))


def test_the_tool_gives_the_correction_that_followed_a_match(memory):
    said = [user(98, "The vault code is 8841."), *transcript(9), user(99, "Sorry, the code is 9952."), *transcript([9])]
    assert "9952" in recall(memory, asker(compacted(said, **SMALL)[1], "ToolNode"), "vault")
