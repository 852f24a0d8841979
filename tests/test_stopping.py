"""The calls to a summarizer: how they are stopped, and what they report. The providers' own clients make them."""

import asyncio
import gc
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI

from compacting_saver import CompactingSaver
from compacting_saver.adapter.calls import name_of_model
from compacting_saver.plan.limits import Trigger
from compacting_saver.strategies.answers import NoSummary
from compacting_saver.strategies.writer import Summarizer, SummaryTimeoutError, SummaryWriter

from .support import CONFIG, SMALL, Model, chat, filler, lookup_tool, summarizer, user

USAGE = {
    "prompt_tokens": 70,
    "completion_tokens": 5,
    "total_tokens": 75,
    "prompt_tokens_details": {"cached_tokens": 60},
}
REPORTED = {"input_tokens": 70, "output_tokens": 5, "total_tokens": 75, "cached_tokens": 60}
ENDLESS = itertools.repeat(filler(50) + " ")
ASKED = [user(0)]


class Provider(ThreadingHTTPServer):
    """Gives each request the next of `answers`: an error's status, or pieces of text and of `("thinking", text)`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers, self.requests, self.hung_up, self.closing = [], [], threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def openai(self, **fields):
        return ChatOpenAI(model="small", base_url=self.url, api_key="-", max_retries=0, **fields)

    def anthropic(self, **fields):
        return ChatAnthropic(model="small", base_url=self.url, api_key="-", max_retries=0, **fields)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        answer = self.server.answers.pop(0)
        if isinstance(answer, int):
            return self.send_error(answer)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        if not request.get("stream"):
            choice = {"message": {"role": "assistant", "content": "".join(answer)}, "finish_reason": "stop"}
            return self.wfile.write(json.dumps({"choices": [choice], "usage": USAGE}).encode())
        events = anthropic_events(answer) if self.path.endswith("/messages") else openai_events(answer, request)
        try:
            for event in itertools.takewhile(lambda _: not self.server.closing.wait(0.01), events):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        except ConnectionError:
            self.server.hung_up.set()
        return None


def openai_events(pieces, request):
    for piece in pieces:
        yield {"choices": [{"delta": {"role": "assistant", "content": piece}}]}
    yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": USAGE}


def anthropic_events(pieces):
    usage = {"input_tokens": 70, "output_tokens": 5}
    yield {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": [], "usage": usage}}
    for piece in pieces:
        kind, text = piece if isinstance(piece, tuple) else ("text", piece)
        delta = {"type": f"{kind}_delta", kind: text}
        yield {"type": "content_block_delta", "index": int(kind == "text"), "delta": delta}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}


@pytest.fixture
def provider():
    """With no garbage collector, which would close sooner or later a connection that we had left open."""
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        gc.disable()
        yield server
        gc.enable()
        server.closing.set()
        server.shutdown()


@pytest.fixture
def writer_of(memory):
    async def running_loop():
        return asyncio.get_running_loop()

    def writer_of(model, timeout=30, room=None, config=CONFIG):
        loop = memory.run(running_loop()) if memory.is_async else None
        writer = SummaryWriter(Summarizer(model, "{messages}", "", timeout, None, Trigger()), config, loop, None)
        writer.room = room
        return writer

    return writer_of


WRAPPED = {
    "openai": lambda provider: provider.openai(),
    "anthropic": lambda provider: provider.anthropic(),
    "bind": lambda provider: provider.openai().bind(seed=1).with_config(tags=["mine"]),
    "retry": lambda provider: provider.openai().with_retry(wait_exponential_jitter=False),
    "fallbacks": lambda provider: provider.openai().with_fallbacks([provider.openai()]),
}


@pytest.mark.parametrize("wrapped", WRAPPED)
def test_an_answer_that_outruns_its_room_is_hung_up_on_and_not_asked_for_again(provider, writer_of, wrapped):
    provider.answers, tracer = [ENDLESS, ["Notes."]], RunCollectorCallbackHandler()
    writer = writer_of(WRAPPED[wrapped](provider), room=100, config={**CONFIG, "callbacks": [tracer]})
    with pytest.raises(NoSummary, match="past its room of 100 tokens") as raised:
        writer(ASKED)
    assert writer.failure is raised.value
    assert provider.hung_up.wait(30)
    assert ended(tracer).error
    assert len(provider.requests) == 1


def ended(tracer):
    """The trace of a call that was left behind, once it has ended."""
    deadline = time.monotonic() + 30
    while not tracer.traced_runs and time.monotonic() < deadline:
        time.sleep(0.01)
    return tracer.traced_runs[0]


@pytest.mark.warns("did not answer within")
def test_a_summary_that_times_out_is_hung_up_on_and_costs_no_turn(provider, memory):
    provider.answers = [["Ready."], itertools.repeat(" ")]
    model = provider.openai()
    memory.call(model, "invoke", ASKED)  # a client's first call is slow, and might time out before it is sent
    saver = CompactingSaver(memory.connect(), model, summary_timeout=1, **SMALL)
    for n in range(4):
        memory.call(chat(saver), "invoke", {"messages": [user(n)]}, CONFIG)
    (compaction,) = memory.call(saver, "compactions", CONFIG)
    assert compaction.strategy == "Digest"
    assert "summary_timeout=1" in compaction.error
    assert provider.hung_up.wait(30)


def test_only_our_timeout_limits_the_wait_for_a_chunk(provider, writer_of):
    provider.answers = [["Notes."]]
    assert writer_of(provider.anthropic(stream_chunk_timeout=0.001))(ASKED) == "Notes."


def test_a_call_that_fails_after_its_timeout_is_not_retried(writer_of):
    timed_out, tracer = threading.Event(), RunCollectorCallbackHandler()
    model = Model(respond=lambda _: timed_out.wait(30) / 0)
    retrying = model.with_retry(wait_exponential_jitter=False)
    with pytest.raises(SummaryTimeoutError):
        writer_of(retrying, timeout=0.5, config={**CONFIG, "callbacks": [tracer]})(ASKED)
    timed_out.set()
    assert ended(tracer).error
    assert len(model.requests) <= 1


@pytest.mark.parametrize(("room", "words"), [(300, 900), (10, 400), (None, 3000)])
def test_an_answer_that_is_merely_too_long_is_left_to_be_clipped(provider, writer_of, room, words):
    provider.answers = [[filler(words), *[""] * 20]]
    assert writer_of(provider.openai(), room=room)(ASKED) == filler(words)


@pytest.mark.parametrize("in_tags", [False, True])
def test_thinking_takes_no_room(provider, writer_of, in_tags):
    thoughts = [filler(200)] * 20
    thinking = ["<think>", *thoughts, "</think>"] if in_tags else [("thinking", text) for text in thoughts]
    provider.answers = [[*thinking, "Notes.", *[""] * 20]]
    assert writer_of(provider.openai() if in_tags else provider.anthropic(), room=100)(ASKED) == "Notes."


def test_what_a_failed_attempt_wrote_takes_no_room(provider, writer_of):
    provider.answers = [[filler(400)], [filler(400), *[""] * 20]]

    class BreaksOff(ChatOpenAI):
        def _convert_chunk_to_generation_chunk(self, chunk, *args):
            if len(provider.requests) == 1 and chunk["choices"][0].get("finish_reason"):
                raise ConnectionError
            return super()._convert_chunk_to_generation_chunk(chunk, *args)

    model = BreaksOff(model="small", base_url=provider.url, api_key="-").with_retry(wait_exponential_jitter=False)
    assert writer_of(model, room=100)(ASKED) == filler(400)
    assert len(provider.requests) == 2


@pytest.mark.parametrize(("wrapped", "failures"), [("openai", 0), ("bind", 0), ("retry", 1), ("fallbacks", 1)])
def test_wrappers_work_and_usage_is_reported(provider, writer_of, wrapped, failures):
    provider.answers = [*[500] * failures, ["No", "tes."]]
    writer = writer_of(WRAPPED[wrapped](provider))
    assert writer(ASKED) == "Notes."
    assert (writer.usage, writer.failure) == (REPORTED, None)
    assert provider.requests[-1].get("seed") == (1 if wrapped == "bind" else None)


def test_cached_tokens_are_left_out_where_none_are_reported(provider, writer_of):
    provider.answers, writer = [["Notes."]], writer_of(provider.anthropic())
    writer(ASKED)
    assert dict(writer.usage) == {"input_tokens": 70, "output_tokens": 5, "total_tokens": 75}


def test_the_users_model_is_not_changed_and_its_refusal_of_usage_holds(provider, writer_of):
    provider.answers, model = [["Notes."]] * 2, provider.openai()
    writer_of(model)(ASKED)
    writer_of(provider.openai(stream_usage=False))(ASKED)
    assert model.stream_usage is None
    assert ["stream_options" in request for request in provider.requests] == [True, False]


@pytest.mark.parametrize("kind", ["disable_streaming", "streaming", "function"])
def test_a_function_and_a_model_that_may_not_stream_answer_in_one_piece(provider, writer_of, kind):
    provider.answers = [[filler(3000)]]
    model = {
        "disable_streaming": provider.openai(disable_streaming=True),
        "streaming": provider.openai(streaming=False),
        "function": lambda messages: provider.openai().invoke(messages),
    }[kind]
    writer = writer_of(model, room=100)
    assert (writer(ASKED), writer.usage) == (filler(3000), REPORTED)
    assert not any(map(provider.requests[0].get, ["stream", "stream_options"]))


def test_a_streamed_summary_stays_out_of_the_graphs_stream(provider, memory):
    provider.answers = [["SEC", "RET"]]
    saver = CompactingSaver(memory.connect(), provider.openai(), trigger=("messages", 7))
    graph = chat(saver, before=saver.node())
    for n in range(4):
        chunks = memory.call(graph, "stream", {"messages": [user(n)]}, CONFIG, stream_mode="messages")
        assert [chunk.text for chunk, _ in chunks] == [f"re: question <{n}>"]
    assert memory.call(saver, "compactions", CONFIG)[0].usage == REPORTED


def test_a_request_with_options_is_sent_under_the_same_rules(provider, writer_of):
    provider.answers, tracer = [["Notes."], ["  "], 400, ENDLESS], RunCollectorCallbackHandler()
    writer = writer_of(provider.openai(), room=100, config={**CONFIG, "callbacks": [tracer]})
    options = provider.openai().bind_tools([lookup_tool()]).kwargs
    assert (writer(ASKED, options), writer.usage) == ("Notes.", REPORTED)
    assert provider.requests[0]["tools"][0]["function"]["name"] == "lookup"
    assert tracer.traced_runs[0].name == "compacting_saver"
    for kind, words in [(NoSummary, "no text"), (openai.BadRequestError, "400"), (NoSummary, "past its room")]:
        with pytest.raises(kind, match=words) as raised:
            writer(ASKED, options)
        assert writer.failure is raised.value
    assert provider.hung_up.wait(30)


def test_a_summarizer_knows_its_models_name(provider):
    writers = [*(wrap(provider) for wrap in WRAPPED.values()), summarizer(), str, RunnableLambda(str)]
    names = [name_of_model(Summarizer(writer, "{messages}", "", None, None, Trigger()).chat) for writer in writers]
    assert names == [*["small"] * len(WRAPPED), None, None, None]
