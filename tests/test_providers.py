"""The requests that the providers' own packages build from a compacted list, held against the providers' rules."""

import base64
import threading
from itertools import pairwise

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, SystemMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_google_genai._interactions_request import _get_last_interaction_messages
from langchain_openai import ChatOpenAI

from compacting_saver import ClearToolResults, CompactingSaver, Digest, Trim

from .support import (
    CONFIG,
    AppendState,
    Model,
    call,
    chat,
    compacted,
    filler,
    loaded,
    result,
    talk,
    tokens,
    user,
)


def openai_reply(n, calls):
    said = (
        {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": "lookup", "arguments": "{}"}
        if calls
        else {"type": "text", "text": "Done.", "id": f"msg_{n}"}
    )
    content = [{"type": "reasoning", "id": f"rs_{n}", "summary": []}, said]
    return content, {"response_metadata": {"id": f"resp_{n}", "model_provider": "openai"}}


def claude_reply(n, calls):
    said = (
        {"type": "tool_use", "id": f"c{n}", "name": "lookup", "input": {}}
        if calls
        else {"type": "text", "text": "Done."}
    )
    thinking = [
        {"type": "thinking", "thinking": "Hm.", "signature": f"sig{n}"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    return [*thinking, said], {"response_metadata": {"model_provider": "anthropic"}}


def gemini_reply(n, calls):
    signature = base64.b64encode(f"sig{n}".encode()).decode()
    content = [{"type": "thinking", "thinking": "Hm."}, *[{"type": "text", "text": "Done."}] * (not calls)]
    return content, {
        "response_metadata": {"model_provider": "google_genai", "interaction_id": f"i{n}", "stored": True},
        "additional_kwargs": {"__gemini_function_call_thought_signatures__": {f"c{n}": signature}},
    }


def thread(style):
    """Three finished turns, and one that is two tool calls in."""

    def reply(n, calls):
        content, fields = style(n, calls)
        return AIMessage(content, tool_calls=call(n).tool_calls * calls, id=f"a{n}", **fields)

    finished = [m for n in (10, 20, 30) for m in (user(n), reply(n, True), result(n, filler(300)), reply(n + 1, False))]
    return [
        SystemMessage("Be brief.", id="s"),
        *finished,
        user(40),
        reply(40, True),
        result(40),
        reply(41, True),
        result(41),
    ]


@pytest.fixture(params=[Digest(), Trim(), ClearToolResults()], ids=lambda strategy: type(strategy).__name__)
def compact(request):
    def compact(style, keep, **settings):
        messages = thread(style)
        short, saver = compacted(
            messages, trigger=("tokens", 950), keep=("messages", keep), strategy=request.param, **settings
        )
        assert tokens(short) < 950
        assert saver.history(CONFIG) == messages
        return short

    return compact


KEEPS = pytest.mark.parametrize("keep", [2, 4, 6, 9])


@KEEPS
def test_openai_chat_completions(compact, keep):
    sent = ChatOpenAI(model="gpt-4o", api_key="-")._get_request_payload(compact(openai_reply, keep))["messages"]
    assert [message["role"] for message in sent[:2]] == ["system", "user"]
    for before, message in pairwise([*sent, {"role": "end"}]):
        assert [c["id"] for c in before.get("tool_calls", [])] == (
            [message["tool_call_id"]] if message["role"] == "tool" else []
        )
    assert not any("compact" in key for message in sent for key in message)


@KEEPS
def test_openai_responses_are_not_chained_to_the_old_history(compact, keep):
    model = ChatOpenAI(model="gpt-5", api_key="-", use_previous_response_id=True)
    assert model._get_request_payload(thread(openai_reply))["previous_response_id"] == "resp_41"
    payload = model._get_request_payload(compact(openai_reply, keep))
    assert "previous_response_id" not in payload
    items = payload["input"]
    assert [item["role"] for item in items[:2]] == ["system", "user"]
    # A reasoning item must come with the item that followed it, and the other way round.
    produced = [item["id"].split("_") for item in items if "id" in item]
    assert [(kind == "rs", n) for kind, n in produced] == [(rs, n) for _, n in produced[::2] for rs in (True, False)]
    assert ["rs", "41"] in produced
    calls, outputs = (
        [i["call_id"] for i in items if i["type"] == kind] for kind in ("function_call", "function_call_output")
    )
    assert calls == outputs


def claude_request(messages):
    return ChatAnthropic(model="claude-sonnet-4-5", api_key="-")._get_request_payload(messages)


def blocks(message, kind):
    return [block for block in message["content"] if isinstance(block, dict) and block["type"] == kind]


@KEEPS
def test_claude_keeps_thinking_only_in_the_turn_under_way(compact, keep):
    payload = claude_request(compact(claude_reply, keep))
    sent = payload["messages"]
    assert payload["system"] == "Be brief."
    assert [message["role"] for message in sent] == ["user", "assistant"] * (len(sent) // 2) + ["user"]
    for asked, answered in pairwise(sent):
        assert [b["id"] for b in blocks(asked, "tool_use")] == [
            b["tool_use_id"] for b in blocks(answered, "tool_result")
        ]
    signatures = [block["signature"] for message in sent for block in blocks(message, "thinking")]
    assert signatures in (["sig41"], ["sig40", "sig41"])
    assert sent[-2]["content"] == claude_reply(41, True)[0]


def test_claudes_turn_still_opens_with_thinking_if_it_only_thought_at_the_start():
    messages = thread(claude_reply)
    messages[-2] = call(41)
    short, saver = compacted(messages, trigger=("messages", 12), keep=("messages", 2))
    assert claude_request(short)["messages"][1]["content"][0]["signature"] == "sig40"
    assert saver.history(CONFIG) == messages


def test_bare_claude_dicts_gain_no_key_and_keep_no_stale_thinking():
    messages = [{"role": m["role"], "content": m["content"]} for m in claude_request(thread(claude_reply))["messages"]]
    short, saver = compacted_without_a_model(messages)
    assert all(message.keys() == {"role", "content"} for message in short)
    assert short[1:] == messages[-5:]
    assert saver.history(CONFIG) == messages


def compacted_without_a_model(messages):
    return compacted(messages, state=AppendState, trigger=("messages", 16), keep=("messages", 9))


@KEEPS
@pytest.mark.parametrize("pinned", [None, "a11"])
def test_gemini_keeps_its_signatures_and_its_turn_order(compact, keep, pinned):
    short = compact(gemini_reply, keep, pin=lambda message: message.id == pinned)
    contents = ChatGoogleGenerativeAI(model="gemini-3-pro-preview", api_key="-")._prepare_request(short)["contents"]
    assert contents[0].role == "user"
    for before, content in pairwise(contents):
        calls = [part for part in content.parts if part.function_call]
        assert not calls or (before.role == "user" and calls[0].thought_signature.startswith(b"sig"))
        assert sum(bool(p.function_call) for p in before.parts) == sum(bool(p.function_response) for p in content.parts)
    assert _get_last_interaction_messages(thread(gemini_reply))[0] == "i41"
    assert _get_last_interaction_messages(short) == (None, short)


def test_a_reply_that_arrives_while_the_summary_is_written_is_cut_loose_too(memory):
    gate, replies = threading.Event(), []

    def respond(messages):
        replies.append(AIMessage("ok", id=f"a{len(replies)}", response_metadata={"id": f"resp_{len(replies)}"}))
        return replies[-1]

    saver = CompactingSaver(
        memory.connect(),
        summarizer=lambda _: gate.wait(10) and "notes",
        background=True,
        trigger=("messages", 12),
        keep=("messages", 2),
    )
    graph = chat(saver, Model(respond=respond))
    talk(memory, graph, 7)
    gate.set()
    memory.call(saver, "flush")
    assert not any("id" in message.response_metadata for message in loaded(memory, graph))
    talk(memory, graph, [7])
    assert loaded(memory, graph)[-1].response_metadata == {"id": "resp_7"}
    memory.call(saver, "flush")
    assert memory.call(saver, "history", CONFIG)[1::2] == replies
