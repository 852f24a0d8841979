"""Triggers, `keep`, and settings that are refused at construction."""

import sys
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph, add_messages

from compacting_saver import ClearToolResults, CompactingSaver, Summarize, Trim

from .support import CONFIG, SMALL, answer, chat, compacted, filler, summarizer, transcript, user, without_notes


def hundreds(count):
    """Messages of 100 tokens each, by the counter that these tests pass."""
    return [m.model_copy(update={"content": filler(100)}) for m in transcript(count)[:count]]


def words(messages):
    return sum(len(message.text.split()) for message in messages)


@pytest.mark.parametrize(
    ("trigger", "fires_at"),
    [
        (("messages", 12), 12),
        (["messages", 12], 12),
        (("tokens", 1500), 15),
        (("tokens", 0.8 * 1874), 15),
        (("fraction", 0.5), 20),
        ([("messages", 30), ("tokens", 1400)], 14),
        ({"messages": 30, "tokens": 1400}, 30),
        ({"messages": 10, "fraction": 0.4}, 16),
        ([{"messages": 50, "tokens": 100}, ("fraction", 0.45)], 18),
        (..., 28),
    ],
)
def test_a_trigger_fires_when_it_is_reached_and_not_before(trigger, fires_at):
    settings = {"trigger": trigger, "token_counter": words, "context_window": 4000}
    assert compacted(hundreds(fires_at - 1), **settings)[0] == hundreds(fires_at - 1)
    assert len(compacted(hundreds(fires_at), **settings)[0]) < fires_at / 2


@pytest.mark.parametrize(("trigger", "count", "fires"), [(..., 319, False), (..., 320, True), (None, 1000, False)])
def test_the_default_is_32000_tokens_and_none_is_never(trigger, count, fires):
    assert (len(compacted(hundreds(count), trigger=trigger, token_counter=words)[0]) < count) == fires


@pytest.mark.parametrize(
    ("keep", "kept"), [(("messages", 6), 6), (("tokens", 850), 8), (("fraction", 0.1), 4), (None, 5)]
)
def test_keep_says_how_much_of_the_end_stays(keep, kept):
    model = summarizer(profile={"max_input_tokens": 4000})
    short, _ = compacted(hundreds(20), model, trigger=("fraction", 0.5), keep=keep, token_counter=words)
    assert without_notes(short)[1:] == hundreds(20)[-kept:]


def test_keep_gives_way_where_it_would_stay_over_the_trigger():
    short, _ = compacted(hundreds(20), trigger=("tokens", 1000), keep=("messages", 15), token_counter=words)
    assert words(short) < 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trigger": ("words", 5)}, "trigger=.*unknown unit"),
        ({"trigger": {"words": 5}}, "trigger=.*unknown unit"),
        ({"trigger": 500}, "trigger=500"),
        ({"trigger": {}}, "trigger={}"),
        ({"trigger": ("tokens", 0)}, "trigger=.*above 0"),
        ({"trigger": ("tokens", True)}, "trigger=.*a number"),
        ({"trigger": ("fraction", 0.5)}, "trigger=.*context_window"),
        ({"trigger": ("fraction", 80), "context_window": 100}, "trigger=.*at most 1"),
        ({"trigger": ("messages", 8), "keep": ("messages", 8)}, "keep=.*below the trigger"),
        ({"keep": ("tokens", 50_000)}, "keep=.*32,000 tokens"),
        ({"keep": ("fraction", 0.1)}, "keep=.*context_window"),
        ({"summary_prompt": "Summarize."}, "summary_prompt=.*{messages}"),
        ({"summary_timeout": -1}, "summary_timeout=-1"),
        ({"context_window": "8k"}, "context_window='8k'"),
        ({"strategy": Summarize()}, "strategy=.*needs model or summarizer"),
        ({"strategy": Trim}, "strategy=.*an instance"),
        ({"strategy": []}, r"strategy=\[\]"),
        ({"token_counter": 4}, "token_counter=4"),
        ({"token_counter": "no-such-model"}, "token_counter='no-such-model'"),
        ({"model": 4}, "model=4"),
        ({"model": "nobody:nothing"}, "model='nobody:nothing'"),
        ({"summarizer": 4}, "summarizer=4"),
        ({"pin": True}, "pin=True"),
        ({"channel": ""}, "channel=''"),
        ({"background": "no"}, "background='no'"),
        ({"full_state": 1}, "full_state=1"),
        ({"auto_recall": "yes"}, "auto_recall='yes'"),
        ({"on_compaction": []}, r"on_compaction=\[\]"),
    ],
)
def test_a_bad_setting_is_named_at_construction(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CompactingSaver(InMemorySaver(), **settings)


def test_something_that_is_not_a_saver_is_refused():
    with pytest.raises(TypeError, match=r"inner=.*enter it first"):
        CompactingSaver(SqliteSaver.from_conn_string(":memory:"))
    with pytest.raises(TypeError, match="inner=None"):
        CompactingSaver(None)
    with pytest.raises(ValueError, match="min_tokens=-1"):
        ClearToolResults(min_tokens=-1)
    with pytest.raises(ValueError, match="names no thread"):
        CompactingSaver(InMemorySaver()).history({"thread_id": "t"})


def test_a_missing_extra_names_its_install_command(monkeypatch):
    for module in ("langchain.chat_models", "langchain.agents.middleware"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'compacting-saver\[langchain\]'"):
        CompactingSaver(InMemorySaver(), "openai:gpt-4o")
    with pytest.raises(ImportError, match=r"pip install 'compacting-saver\[langchain\]'"):
        CompactingSaver(InMemorySaver()).middleware()


def test_a_model_name_gives_its_window(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    with pytest.raises(ValueError, match="64,000 tokens"):
        CompactingSaver(InMemorySaver(), "openai:gpt-4o", trigger=("fraction", 0.5), keep=("fraction", 0.5))


class Chatlog(TypedDict):
    chatlog: Annotated[list, add_messages]
    notes: list


@pytest.mark.parametrize("channel", ["messages", "chatlog"])
def test_a_channel_that_the_graph_lacks_gets_one_warning(channel, warned):
    saver = CompactingSaver(InMemorySaver(), channel=channel, **SMALL)
    builder = StateGraph(Chatlog).add_node("model", lambda s: {"chatlog": [answer(s["chatlog"])], "notes": ["x"]})
    outputs = [builder.add_edge(START, "model").compile(saver).invoke({"chatlog": [user(n)]}, CONFIG) for n in range(9)]
    if channel == "chatlog":
        assert (warned(), len(outputs[-1]["chatlog"])) == ([], 8)
    else:
        assert [warning.endswith("one of: 'chatlog'.") for warning in warned()] == [True]


def test_a_saver_that_ignores_namespaces_is_left_alone(warned):
    class Flat(InMemorySaver):
        def get_tuple(self, config):
            return super().get_tuple({"configurable": {**config["configurable"], "checkpoint_ns": ""}})

    graph = chat(CompactingSaver(Flat(), **SMALL))
    assert [graph.invoke({"messages": [user(n)]}, CONFIG) for n in range(9)][-1]["messages"] == transcript(9)
    assert ["ignores checkpoint_ns" in warning for warning in warned()] == [True]
