"""The requests that the providers' own packages build from a compacted list, held against the providers' rules."""

import base64
import threading
from itertools import pairwise

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_google_genai._interactions_request import _get_last_interaction_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.types import Command

from compacting_saver import ClearToolResults, CompactingSaver, Digest, Trim

from .support import (
    CONFIG,
    SMALL,
    AppendState,
    Model,
    agent,
    call,
    chat,
    compacted,
    filler,
    ids,
    loaded,
    lookup_tool,
    result,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
    without_notes,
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
def test_claude_is_sent_no_thinking_from_before_a_compaction(compact, keep):
    payload = claude_request(compact(claude_reply, keep))
    sent = payload["messages"]
    assert payload["system"] == "Be brief."
    assert [message["role"] for message in sent] == ["user", "assistant"] * (len(sent) // 2) + ["user"]
    for asked, answered in pairwise(sent):
        assert [b["id"] for b in blocks(asked, "tool_use")] == [
            b["tool_use_id"] for b in blocks(answered, "tool_result")
        ]
    assert "thinking" not in str(sent)


def test_bare_claude_dicts_gain_no_key_and_keep_no_stale_thinking():
    messages = [{"role": m["role"], "content": m["content"]} for m in claude_request(thread(claude_reply))["messages"]]
    short, saver = compacted_without_a_model(messages)
    assert all(message.keys() == {"role", "content"} for message in short)
    assert "thinking" not in str(short)
    assert (blocks(short[-2], "tool_use"), short[-1]) == (blocks(messages[-2], "tool_use"), messages[-1])
    assert saver.history(CONFIG) == messages


def claude(calls):
    """Enforces both rules: a block's prefix is unchanged, and a turn that is under way opens with thinking."""

    def signature(messages):
        return str(hash(str(claude_request(messages)["messages"])))

    def respond(messages):
        for i, message in enumerate(messages):
            thinking = [b for b in message.content if isinstance(b, dict) and b["type"] == "thinking"]
            assert all(block["signature"] == signature(messages[:i]) for block in thinking), "prefix"
        turn = messages[max(i for i, m in enumerate(messages) if m.type == "human") + 1 :]
        assert not turn or turn[0].content[0]["type"] == "thinking", "opening"
        reply = tool_user(calls).respond(without_notes(messages))
        thought = {"type": "thinking", "thinking": "Hm.", "signature": signature(messages)}
        content = [thought, *([{"type": "text", "text": reply.text}] if reply.text else [])]
        return reply.model_copy(update={"content": content, "response_metadata": {"model_provider": "anthropic"}})

    return Model(respond=respond)


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"summarizer": lambda _: "notes"},
        {"summarizer": lambda _: "notes", "background": True},
        {"strategy": [ClearToolResults(), Digest()]},
        {"full_state": True},
        {"auto_recall": True},
    ],
    ids=["digest", "summarizer", "background", "cleared", "full state", "recall"],
)
def test_claude_accepts_every_prompt_of_long_runs_across_restarts(memory, settings, approval):
    inner, model = memory.connect(), claude(14)
    middleware = [HumanInTheLoopMiddleware({"lookup": True})] if approval else []
    for n in range(3):
        given = {"messages": [user(n)]}
        while given:
            saver = CompactingSaver(inner, trigger=("tokens", 900), **settings)
            out = memory.call(agent(saver, model, [lookup_tool(100)], middleware=middleware), "invoke", given, CONFIG)
            memory.call(saver, "flush")
            given = Command(resume={"decisions": [{"type": "approve"}]}) if "__interrupt__" in out else None
    assert max(map(tokens, model.requests)) <= 1125
    history = memory.call(saver, "history", CONFIG)
    assert len(history) == 90
    assert all(m.content[0]["type"] == "thinking" for m in history if m.type == "ai")
    memory.call(saver, "restore", CONFIG)
    if not settings.get("full_state"):
        talk(memory, agent(inner, claude(0)), [9])


def test_redacted_thinking_goes_in_the_standard_shape_too():
    hidden = {"type": "non_standard", "value": {"type": "redacted_thinking", "data": "x"}}
    metadata = {"model_provider": "anthropic", "output_version": "v1"}
    reply = AIMessage([hidden, {"type": "text", "text": "Done."}], id="a", response_metadata=metadata)
    short, saver = compacted([*transcript(4), user(4), reply], **SMALL)
    assert "redacted" not in str(claude_request(short))
    assert saver.history(CONFIG)[-1] == reply


TIED = {
    "server tool": ({"type": "server_tool_use", "id": "x"}, {"type": "web_search_tool_result", "tool_use_id": "x"}),
    "standard": ({"type": "server_tool_call", "id": "x"}, {"type": "server_tool_result", "tool_call_id": "x"}),
    "mcp": ({"type": "mcp_approval_request", "id": "x"}, {"type": "mcp_call", "approval_request_id": "x"}),
    "code": ({"type": "server_tool_use", "id": "x"}, {"type": "tool_use", "id": "y", "caller": {"tool_id": "x"}}),
    "wrapped": (
        {"type": "non_standard", "value": {"type": "mcp_tool_use", "id": "x"}},
        {"type": "non_standard", "value": {"type": "mcp_tool_result", "tool_use_id": "x"}},
    ),
}


@pytest.mark.parametrize("keep", [1, 2, 3, 4])
@pytest.mark.parametrize(("asks", "answers"), TIED.values(), ids=TIED)
def test_blocks_that_answer_one_another_stay_or_go_together(asks, answers, keep):
    tied = [AIMessage([asks], tool_calls=call(1).tool_calls, id="asks"), result(1), AIMessage([answers], id="answers")]
    short, _ = compacted(
        [*transcript(4), user(4), *tied, *transcript([5])], trigger=("messages", 12), keep=("messages", keep)
    )
    assert ("asks" in ids(short)) == ("answers" in ids(short)) == (keep > 2)


def test_a_placeholder_keeps_the_shape_that_openai_builds_from():
    custom = {"type": "custom_tool_call", "id": "ct", "call_id": "c1", "name": "run", "input": filler(3000)}
    screenshot = {"additional_kwargs": {"type": "computer_call_output"}, "tool_call_id": "c2", "id": "shot"}
    messages = [
        user(0),
        AIMessage([{"type": "computer_call", "id": "cu", "call_id": "c2", "action": {}}], id="a2"),
        ToolMessage("data:image/png;base64," + "iVBO" * 50_000, **screenshot),
        AIMessage([custom], tool_calls=[{"name": "run", "args": {"__arg1": filler(3000)}, "id": "c1"}], id="a1"),
        ToolMessage([{"type": "custom_tool_call_output", "output": filler(3000)}], tool_call_id="c1", id="t1"),
    ]
    short, saver = compacted(messages, trigger=("tokens", 2500), strategy=ClearToolResults())
    model = ChatOpenAI(model="gpt-5", api_key="-", use_responses_api=True)
    before, after = ([i for i in model._get_request_payload(m)["input"] if "call_id" in i] for m in (messages, short))
    assert [item["type"] for item in after] == [item["type"] for item in before]
    assert after[1] == before[1]
    assert "Cut to save space" in after[3]["output"]
    assert tokens(short) < 2500
    assert saver.history(CONFIG) == messages


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("where", ["after a welcome", "pinned"])
def test_a_system_prompt_stays_one_in_a_place_that_claude_accepts(where, with_ids):
    prompt = SystemMessage("Answer in French.", id="prompt")
    opening = (
        [AIMessage("Welcome!"), prompt] if where != "pinned" else [SystemMessage("Hi."), *transcript([99]), prompt]
    )
    messages = [m if with_ids else m.model_copy(update={"id": None}) for m in [*opening, *transcript(12)]]
    saver = CompactingSaver(InMemorySaver(), pin=lambda m: where == "pinned" and "French" in m.text, **SMALL)
    graph = chat(saver, state=MessagesState if with_ids else AppendState)
    for part in (messages[:-12], messages[-12:]):
        graph.update_state(CONFIG, {"messages": part}, as_node="model")
    assert "Answer in French." in str(claude_request(graph.get_state(CONFIG).values["messages"])["system"])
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
