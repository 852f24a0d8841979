"""Token counts."""

import copy
import json
import random
import uuid
from collections import Counter

import pytest
import tiktoken
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, HumanMessage

from compacting_saver import CompactingSaver
from compacting_saver.plan.tokens import estimate

from .support import (
    CONFIG,
    Model,
    agent,
    chat,
    compacted,
    filler,
    is_ours,
    loaded,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)

_random = random.Random(0)
SAMPLES = {
    "English": "We left early on Saturday, because the forecast promised rain by noon. My sister had packed "
    "far too much, "
    "and the dog refused to get in the car until somebody found his blanket. ",
    "Chinese": "上个星期我们全家去了一趟杭州，本来打算坐船游西湖，结果下了一整天的雨。"
    "后来只好在茶馆里聊天，反而觉得很放松。",
    "Japanese": "先週は家族で京都へ行きました。朝から雨が降っていたので、"
    "お寺を回るのはやめて、駅の近くの喫茶店でゆっくり話しました。",
    "Russian": "На прошлой неделе мы всей семьёй ездили в Казань. С утра шёл дождь, поэтому прогулку по набережной "
    "пришлось отложить, и мы долго сидели в маленькой чайной. ",
    "JSON": json.dumps(
        [{"id": str(uuid.UUID(int=_random.getrandbits(128))), "price": n * 1.37, "in_stock": True} for n in range(9)]
    ),
    "indented JSON": json.dumps(
        {"orders": [{"number": n, "status": "shipped", "tags": ["gift"]} for n in range(9)]}, indent=2
    ),
    "code": '''\
def merge(left: list[int], right: list[int]) -> list[int]:
    """Merge two sorted lists."""
    out, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            out.append(left[i]); i += 1
        else:
            out.append(right[j]); j += 1
    return out + left[i:] + right[j:]
''',
}
# What tiktoken's o200k_base gives for the first 12,000 characters of each sample, repeated.
O200K = {
    "English": 2495,
    "Chinese": 10000,
    "Japanese": 9933,
    "Russian": 3461,
    "JSON": 6143,
    "indented JSON": 3700,
    "code": 3486,
}


def long_sample(name):
    return (SAMPLES[name] * 1000)[:12_000]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_default_count_is_within_a_fifth_of_o200k_base(name):
    assert estimate(long_sample(name)) == pytest.approx(O200K[name], rel=0.2)


def test_a_sampled_count_of_a_very_long_text_agrees_with_its_parts():
    parts = [long_sample(name) for name in SAMPLES] * 5
    assert estimate("".join(parts)) == pytest.approx(sum(map(estimate, parts)), rel=0.1)


DATA = "iVBORw0K" * 125_000


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "file", "file": {"file_data": DATA}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DATA}},
        {"type": "input_audio", "input_audio": {"data": DATA}},
        {"image": {"format": "png", "source": {"bytes": DATA}}},
    ],
    ids=lambda block: block.get("type", "bedrock"),
)
def test_media_counts_as_media(block):
    assert 100 < tokens([HumanMessage([block])]) < 2000


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize("in_run", [True, False])
def test_the_overhead_that_replies_report_counts(memory, usage, in_run):
    def respond(messages):
        sent = 3500 + tokens(messages)
        return AIMessage(
            "ok", usage_metadata={"input_tokens": sent, "output_tokens": 1, "total_tokens": sent + 1} if usage else None
        )

    model, saver = (
        Model(respond=respond),
        CompactingSaver(memory.connect(), trigger=("fraction", 0.8), context_window=8000),
    )
    graph = chat(saver, model, before=saver.node() if in_run else None)
    for n in range(60):
        memory.call(graph, "invoke", {"messages": [user(n, filler(200))]}, CONFIG)
    assert max(map(tokens, model.requests)) == pytest.approx(6400 - 3500 * usage, abs=250)
    assert (
        1 <= len(memory.call(saver, "compactions", CONFIG)) <= 6
    )  # the kept replies' old usage does not fire it again


def bytewise():
    ranks = {bytes([byte]): byte for byte in range(256)}
    return tiktoken.Encoding("bytes", pat_str=r"(?s:.)", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256})


@pytest.mark.parametrize("given", [bytewise(), "o200k_base", "gpt-4o", "OpenAI:GPT-4o"])
def test_tiktoken_counts_a_special_token_as_text(given, monkeypatch):
    monkeypatch.setattr(tiktoken, "get_encoding", {"o200k_base": bytewise()}.__getitem__)
    _, saver = compacted([user(0, "<|endoftext|>")], token_counter=given)
    assert saver.status(CONFIG).tokens == 4 + len("<|endoftext|>")


def test_a_chat_model_can_count(memory):
    class Counting(Model):
        def get_num_tokens_from_messages(self, messages, tools=None):
            return 96

    saver = CompactingSaver(memory.connect(), token_counter=Counting(), trigger=("tokens", 2000))
    talk(memory, chat(saver), 10)
    assert memory.call(saver, "compactions", CONFIG)[0].tokens_before == 2000


def test_no_message_is_counted_again_on_every_step(store):
    counted = Counter()

    def counter(messages):
        counted.update(message.id for message in messages if message.id)
        return 10 * len(messages)

    talk(
        store, agent(CompactingSaver(store.connect(), token_counter=counter, trigger=("tokens", 500)), tool_user(1)), 30
    )
    assert len(counted) > 120
    assert max(counted.values()) <= 2


def lengthen(message, words):
    if isinstance(message.content, str):
        message.content += filler(words)
    else:
        message.content[0]["text"] += filler(words)


@pytest.mark.parametrize("content", ["Question ", [{"type": "text", "text": "Question "}]], ids=["text", "blocks"])
@pytest.mark.parametrize("back", [1, 9], ids=["the newest", "an older one"])
def test_text_that_a_node_adds_to_a_message_in_place_is_counted(memory, content, back):
    def add_context(state):
        if len(state["messages"]) >= back and not is_ours(message := state["messages"][-back]):
            lengthen(message, 300)

    model = Model()
    graph = chat(CompactingSaver(memory.connect(), trigger=("tokens", 3000)), model, before=add_context)
    sizes = []
    for n in range(40):
        memory.call(graph, "invoke", {"messages": [user(n, copy.deepcopy(content))]}, CONFIG)
        sizes.append(tokens(model.requests[-1]))
    assert 2000 < max(sizes) < 1.25 * 3000


def test_results_that_grow_in_place_are_counted_within_the_run(memory):
    class Annotating(AgentMiddleware):
        def before_model(self, state, runtime):
            if state["messages"][-1].type == "tool":
                lengthen(state["messages"][-1], 300)

    model, saver = tool_user(30), CompactingSaver(memory.connect(), trigger=("tokens", 3000))
    graph = agent(saver, model, middleware=[Annotating()])
    memory.call(graph, "invoke", {"messages": [user(0)]}, CONFIG | {"recursion_limit": 200})
    assert 2000 < max(map(tokens, model.requests)) <= 1.25 * 3000


def test_a_counter_that_raises_costs_no_turn(memory, warned):
    graph = chat(CompactingSaver(memory.connect(), token_counter=lambda _: 1 / 0))
    talk(memory, graph, 3)
    assert loaded(memory, graph) == transcript(3)
    assert ["ZeroDivisionError" in warning for warning in warned()] == [True]


@pytest.mark.parametrize(("counter", "limit"), [(len, 10), (lambda messages: sum(len(m.text) for m in messages), 400)])
def test_any_unit_will_do_for_tokens(memory, counter, limit):
    graph = chat(CompactingSaver(memory.connect(), summarizer(), token_counter=counter, trigger=("tokens", limit)))
    for n in range(30):
        talk(memory, graph, [n])
        assert counter(loaded(memory, graph)) < limit
    assert loaded(memory, graph)[0].text.split("\n\n")[1] == "Notes."


def test_a_call_that_was_cut_off_is_counted_by_its_own_arguments():
    def cut_off(n, words):
        return AIMessage("", invalid_tool_calls=[{"name": "write", "args": "{" + filler(words), "id": "c"}], id=f"a{n}")

    _, saver = compacted([user(0), cut_off(0, 1), user(1), cut_off(1, 9000)])
    assert saver.status(CONFIG).tokens > 8000
