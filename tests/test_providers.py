"""The requests that the providers' own packages build from a compacted list, held against the providers' rules."""

import base64
import threading
import warnings
from itertools import pairwise

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, LLMToolSelectorMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_google_genai._interactions_request import _get_last_interaction_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.types import Command

from benchmarks.validity import alternates, problems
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
    is_ours,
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


CLAUDE = {"model_provider": "anthropic", "model_name": "claude-opus-5-5"}


def said(content, identity, calls=(), **metadata):
    return AIMessage(content, id=identity, tool_calls=list(calls), response_metadata=CLAUDE | metadata)


def text(words):
    return {"type": "text", "text": words}


def through_many_folds(messages, state=MessagesState, later=(), **settings):
    """Add `messages`, and then many turns one at a time. Returns each list that was loaded with a summary."""
    settings = {"trigger": ("tokens", 1500), "keep": ("messages", 2), **settings}
    saver = CompactingSaver(InMemorySaver(), **settings)
    graph, whole, lists = chat(saver, state=state), [], []
    turns = [[user(n, filler(350)), AIMessage("ok", id=f"a{n}")] for n in range(100, 116)]
    for added in [messages, *turns, *filter(None, [later])]:
        added = [m if state is MessagesState else m.model_copy(update={"id": None}) for m in added]
        graph.update_state(CONFIG, {"messages": added}, as_node="model")
        whole += added
        lists.append(graph.get_state(CONFIG).values["messages"])
    assert saver.history(CONFIG) == whole
    assert len({m.id for short in lists for m in without_notes(short) if is_ours(m)}) >= 3
    return [short for short in lists if any(map(is_ours, short))]


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize("from_code", [False, True], ids=["server tool", "call from code"])
def test_only_results_follow_a_reply_whose_server_tool_is_open(memory, from_code, approval):
    thinker = claude(30)

    def respond(messages):
        """Every other reply leaves a server tool open, and the next one has its result."""
        sent = claude_request(messages)["messages"]
        opened = blocks(sent[-2], "server_tool_use") if len(sent) > 1 else []
        assert not opened or {block["type"] for block in sent[-1]["content"]} == {"tool_result"}
        reply = thinker.respond(messages)
        if opened:
            reply.content.append({"type": "code_execution_tool_result", "tool_use_id": opened[0]["id"], "content": []})
        elif reply.tool_calls:
            server = {"type": "server_tool_use", "id": f"srv{len(model.requests)}", "name": "code_execution"}
            caller = {"type": "code_execution_20260120", "tool_id": server["id"]}
            own = {"type": "tool_use", "id": reply.tool_calls[0]["id"], "name": "lookup", "input": {}}
            reply.content += [{**server, "input": {}}, *[{**own, "caller": caller}] * from_code]
        return reply

    model, saver = Model(respond=respond), CompactingSaver(memory.connect(), trigger=("tokens", 1300))
    middleware = [HumanInTheLoopMiddleware({"lookup": True})] * approval
    graph, given = agent(saver, model, [lookup_tool(100)], middleware=middleware), {"messages": [user(0)]}
    while "__interrupt__" in memory.call(graph, "invoke", given, CONFIG):
        given = Command(resume={"decisions": [{"type": "approve"}]})
    assert max(map(tokens, model.requests)) < 1900
    assert len(memory.call(saver, "history", CONFIG)) == 62


def test_a_tool_selector_is_asked_about_the_request_after_a_fold_in_claudes_turn(memory):
    queries = []

    class Selector(Model):
        def with_structured_output(self, schema, **kwargs):
            return RunnableLambda(lambda messages: queries.append(messages[-1].text) or {"tools": ["lookup"]})

    saver = CompactingSaver(memory.connect(), trigger=("tokens", 900))
    graph = agent(saver, claude(14), [lookup_tool(100)], middleware=[LLMToolSelectorMiddleware(model=Selector())])
    for n in range(2):
        queries.clear()
        talk(memory, graph, [n])
        assert any(query.startswith("Go on") for query in queries)
        assert all(query.endswith(user(n).text) for query in queries)


@pytest.mark.parametrize("name", ["deepseek-v4-pro", "kimi-k2-thinking"])
def test_another_model_behind_anthropics_package_keeps_its_thinking(compact, name):
    def reply(n, calls):
        return claude_reply(n, calls)[0], {"response_metadata": {"model_provider": "anthropic", "model_name": name}}

    short = compact(reply, 6)
    calling = [message for message in claude_request(short)["messages"] if blocks(message, "tool_use")]
    assert {message["content"][0]["type"] for message in calling} == {"thinking"}
    assert short[-1].type == "tool"


def test_and_so_does_the_placeholder_of_its_reply():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    use = {"type": "tool_use", "id": "c1", "name": "lookup", "input": {}}
    reply = said([thought, text(filler(3000)), use], "a", call(1).tool_calls, model_name="deepseek-v4-pro")
    short, _ = compacted([user(0), reply, result(1)], trigger=("tokens", 1000))
    assert tokens(short) < 1000
    assert blocks(claude_request(short)["messages"][-2], "thinking") == [thought]


@pytest.mark.parametrize(("name", "stays"), [("anthropic/claude-opus-5.5", False), ("google/gemini-3-pro", True)])
def test_through_openrouter_only_claudes_signatures_go(compact, name, stays):
    def reply(n, calls):
        details = [{"type": "reasoning.text", "text": "Hm.", "signature": f"sig{n}"}]
        return filler(30), {
            "response_metadata": {"model_provider": "openrouter", "model_name": name},
            "additional_kwargs": {"reasoning_content": "Hm.", "reasoning_details": details},
        }

    short = compact(reply, 6)
    assert {bool(m.additional_kwargs) for m in short if m.type == "ai" and not is_ours(m)} == {stays}


SEARCHED = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "web_search_result", "url": "u://a"}]},
]
CITATIONS = {
    "document": {"type": "char_location", "document_index": 0, "cited_text": "x"},
    "search result": {"type": "search_result_location", "search_result_index": 0, "source": "kb", "cited_text": "x"},
    "web": {"type": "web_search_result_location", "url": "u://a", "encrypted_index": "e", "cited_text": "x"},
}


@pytest.mark.parametrize("shape", ["message", "standard", "bare dict"])
@pytest.mark.parametrize("citation", CITATIONS.values(), ids=CITATIONS)
def test_a_citation_is_not_sent_without_its_source(citation, shape):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    reply = said([thought, text("It says "), {**text("so."), "citations": [citation]}], "cites")
    if shape == "standard":
        reply = said(reply.content_blocks, "cites", output_version="v1")
    messages = [user(9), said(SEARCHED, "source"), *transcript(4), user(4), reply]
    assert "citations" in str(claude_request(messages))
    if shape == "bare dict":
        messages = claude_request(messages)["messages"]
    short, saver = compacted(messages, state=AppendState, **SMALL)
    assert "citations" not in str(claude_request(short))
    assert "so." in str(claude_request(short))
    assert saver.history(CONFIG) == messages


def test_a_reply_keeps_its_citations_of_the_pages_that_it_found_itself():
    reply = said([*SEARCHED, {**text("So."), "citations": [CITATIONS["web"]]}], "cites")
    short, _ = compacted([*transcript(4), user(4), reply], **SMALL)
    assert (is_ours(short[0]), short[-1]) == (True, reply)


def container_sent(messages):
    model = ChatAnthropic(model="claude-opus-5-5", api_key="-", reuse_last_container=True)
    return model._get_request_payload(messages).get("container")


def test_the_newest_container_outlasts_its_reply():
    ran = [
        user(0),
        said("Ran.", "old", container={"id": "old"}),
        user(1),
        said(filler(900), "r", container={"id": "c"}),
    ]
    later = [user(2), said("Ran.", "new", container={"id": "new"}), *transcript(range(200, 350))]
    *lists, last = through_many_folds(ran, later=later, pin=lambda message: message.id == "old")
    assert {container_sent(short) for short in lists} == {"c"}
    assert container_sent(last) == "new"
    assert not {"r", "new"} & {*ids(lists[-1]), *ids(last)}


@pytest.mark.parametrize("full_state", [False, True])
def test_the_container_is_reused_at_every_step_of_long_runs(memory, full_state):
    def respond(messages):
        reply = tool_user(14).respond(without_notes(messages))
        return (
            reply if model.requests[1:] else reply.model_copy(update={"response_metadata": {"container": {"id": "c"}}})
        )

    inner, model = memory.connect(), Model(respond=respond)
    for n in range(2):
        saver = CompactingSaver(inner, trigger=("tokens", 900), full_state=full_state)
        talk(memory, agent(saver, model, [lookup_tool(100)]), [n])
    assert {container_sent(request) for request in model.requests[1:]} == {"c"}
    assert [m.id for m in memory.call(saver, "history", CONFIG) if m.response_metadata] == ["call-h0/1"]


ON, OFF = SystemMessage("Read-only is ON.", id="on"), SystemMessage("Read-only is OFF.", id="off")
CLOCK = {"type": "tool_reference", "name": "clock"}
ADDS = SystemMessage([{"type": "tool_addition", "tool": CLOCK}], id="adds")
REMOVES = SystemMessage([{"type": "tool_removal", "tool": CLOCK}], id="removes")


def with_systems(*systems):
    """A turn for each, in the place where Claude takes one."""
    return [m for n, system in enumerate(systems, 1) for m in (user(n), system, AIMessage("ok", id=f"a{n}"))]


def systems_in_place(messages):
    """ChatAnthropic raises or warns if it cannot send a system message where it stands."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sent = ChatAnthropic(model="claude-opus-5-5", api_key="-")._get_request_payload(messages)["messages"]
    return blocks_in(message["content"] for message in sent if message["role"] == "system")


def blocks_in(contents):
    return [block for content in contents for block in ([text(content)] if isinstance(content, str) else content)]


@pytest.mark.parametrize("state", [MessagesState, AppendState])
@pytest.mark.parametrize("prompt", [[], [SystemMessage("Be brief.", id="s")]], ids=["no prompt", "prompt"])
@pytest.mark.parametrize("pinned", [None, "ok first"])
@pytest.mark.parametrize("systems", [(ON, OFF), (ON, ADDS, OFF, REMOVES)], ids=["text", "tools"])
def test_system_messages_on_the_way_keep_their_order_in_a_place_that_claude_accepts(systems, pinned, prompt, state):
    messages = [*prompt, user(0), AIMessage("ok first", id="a0"), *with_systems(*systems)]
    for short in through_many_folds(messages, state, pin=lambda message: message.text == pinned):
        assert systems_in_place(short) == blocks_in(system.content for system in systems)
        assert pinned or alternates(short)


@pytest.mark.parametrize("thinks", [False, True])
def test_a_tool_that_the_first_turn_adds_stays_added_while_that_turn_goes_on(memory, thinks):
    def respond(messages):
        assert systems_in_place(messages) == ADDS.content
        reply = tool_user(14).respond([m for m in without_notes(messages) if m.type != "system"])
        thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}] * thinks
        return said([*thinking, text("ok")], reply.id, reply.tool_calls)

    saver, model = CompactingSaver(memory.connect(), trigger=("tokens", 900)), Model(respond=respond)
    graph = agent(saver, model, [lookup_tool(100)])
    memory.call(graph, "invoke", {"messages": [user(0), ADDS]}, CONFIG)
    assert (model.requests[-1][0], is_ours(model.requests[-1][1])) == (user(0), True)
    talk(memory, graph, [1])
    history = memory.call(saver, "history", CONFIG)
    assert (history[:2], len(history)) == ([user(0), ADDS], 61)


def test_of_system_messages_that_say_the_same_the_newest_stays():
    again = ON.model_copy(update={"id": "again"})
    short = through_many_folds([*transcript([0]), *with_systems(ON, OFF, again)])[-1]
    assert [message for message in short if message.type == "system"] == [OFF, again]


@pytest.mark.parametrize(("words", "staying"), [(1, 8), (50, 2), (200, 0)])
def test_a_system_message_at_every_turn_neither_piles_up_nor_outlasts_a_later_one(words, staying):
    notices = [SystemMessage(f"{n} {filler(words)}", id=f"s{n}") for n in range(12)]
    short = through_many_folds([*transcript([0]), *with_systems(ADDS, ON, *notices)])[-1]
    assert [message for message in short if message.type == "system"] == [ADDS, *notices[12 - staying :]]


def test_a_prompt_that_a_node_adds_after_the_first_request_stays_whatever_its_size():
    prompt = SystemMessage(filler(600), id="prompt")
    assert all(short[0] == prompt for short in through_many_folds(with_systems(prompt)))


def openai_request(messages):
    return ChatOpenAI(model="gpt-6", api_key="-", use_responses_api=True)._get_request_payload(messages)


FOUND = {"type": "tool_reference", "tool_name": "get_tides"}
TIDES = [{"type": "function", "name": "get_tides", "parameters": {}}]
CLAUDES_SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_regex", "input": {}},
    {
        "type": "tool_search_tool_result",
        "tool_use_id": "s",
        "content": {"type": "tool_search_tool_search_result", "tool_references": [FOUND]},
    },
]
OPENAIS_SEARCH = [
    {"type": "tool_search_call", "id": "ts", "arguments": {}, "execution": "server", "status": "completed"},
    {"type": "tool_search_output", "id": "to", "tools": TIDES, "execution": "server", "status": "completed"},
]
SWITCHES = {
    "claude's search": (claude_request, [said(CLAUDES_SEARCH, "x")]),
    "claude's, standard": (claude_request, [said(said(CLAUDES_SEARCH, "x").content_blocks, "x", output_version="v1")]),
    "the graph's search": (claude_request, [call(1), result(1, [FOUND])]),
    "an upload": (claude_request, [user(1, [{"type": "container_upload", "file_id": "get_tides.csv"}])]),
    "openai's search": (openai_request, [said(OPENAIS_SEARCH, "x", model_provider="openai", model_name="gpt-6")]),
    "openai's, standard": (
        openai_request,
        [
            said(
                said(OPENAIS_SEARCH, "x", model_provider="openai").content_blocks,
                "x",
                model_provider="openai",
                model_name="gpt-6",
                output_version="v1",
            )
        ],
    ),
    "more tools": (openai_request, [SystemMessage([{"type": "additional_tools", "tools": TIDES}], id="x")]),
}


@pytest.mark.parametrize("strategy", [Digest(), [ClearToolResults(), Trim()]], ids=["digest", "cleared"])
@pytest.mark.parametrize(("build", "switch"), SWITCHES.values(), ids=SWITCHES)
def test_what_an_old_message_turned_on_is_still_on(build, switch, strategy):
    for short in through_many_folds([user(0), *switch, *transcript([2])], strategy=strategy):
        assert "get_tides" in str(build([message for message in short if not is_ours(message)]))
        assert problems(short) == []


def effort(level, identity):
    return HumanMessage([{"type": "configuration_update", "reasoning": {"effort": level}}], id=identity)


def test_the_last_change_of_a_setting_is_still_the_last():
    changes = [m for n, level in enumerate(["high", "low", "high"]) for m in (effort(level, f"e{n}"), *transcript([n]))]
    items = openai_request(through_many_folds(changes)[-1])["input"]
    assert [item["reasoning"]["effort"] for item in items if "reasoning" in item] == ["low", "high"]


def test_a_reply_with_the_providers_own_summary_is_not_kept_to_hide_ours():
    reply = said([{"type": "compaction", "content": "Earlier."}, *CLAUDES_SEARCH], "theirs")
    assert "theirs" not in ids(through_many_folds([user(0), reply])[-1])
