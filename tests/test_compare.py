"""`compacting-saver compare`, and the scores that it shares with the benchmarks."""

import json
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, convert_to_openai_messages
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph

from benchmarks.peers import BARE
from benchmarks.race import race
from benchmarks.stores import Store
from benchmarks.workloads import synthetic
from compacting_saver import CompactingSaver
from compacting_saver.cli.main import main
from compacting_saver.cli.replay import Player, Recording, Replay
from compacting_saver.cli.scores import Bill, InView, Prices, Reuse

from .support import (
    AppendState,
    DeltaState,
    Model,
    call,
    chat,
    filler,
    lookup_tool,
    result,
    talk,
    tokens,
    transcript,
    user,
)
from .test_cli import database, fill, run, thread  # noqa: F401

# ruff: noqa: F811

TOOL_HEAVY = synthetic("tool-heavy", 30).messages


@pytest.fixture
def sqlite(open_store):
    return open_store("sqlite-sync")


@pytest.fixture
def rows(run):
    return lambda store, *options: json.loads(run("compare", store.location, *options, "--json"))


def replayed(messages, trigger, model=None):
    replay = Replay(Recording(messages), trigger, Prices(), model)
    replay.run()
    return replay


def with_usage(messages, system_tokens, cached=0.0):
    def usage(before):
        sent = system_tokens + tokens(before)
        details = {"cache_read": round(cached * sent)}
        return {"input_tokens": sent, "output_tokens": 1, "total_tokens": sent + 1, "input_token_details": details}

    return [
        message.model_copy(update={"usage_metadata": usage(messages[:i])}) if message.type == "ai" else message
        for i, message in enumerate(messages)
    ]


def test_a_cached_prefix_is_billed_at_a_tenth_and_nothing_after_a_change_is():
    bill, reply, first, second, other = Bill(Prices(), 100), AIMessage("Yes."), [user(0)], [user(1)], [user(2)]
    for prompt in (first, first + second, other + second):
        bill.start()
        bill.extend(prompt)
        bill.answer(reply)
    new, cached = 100 + tokens(first + second + other + second), 200 + tokens(first)
    assert bill.total == pytest.approx(1.25 * new + 0.1 * cached + 5 * 3 * tokens([reply]))


@pytest.mark.parametrize(
    ("source", "reply", "reused"),
    [
        ("Your booking is VY7Q42K.", call(1, booking="VY7Q42K"), 1),
        ('{"log": "done\\n/srv/app/main.py"}', AIMessage("It is in /srv/app/main.py."), 1),
        (
            "7:  total = price * count\n8:  return total + tax",
            call(1, old="total = price * count\nreturn total + tax"),
            2,
        ),
        ("Error: no space left on device", AIMessage('It said "no space left", so I stopped.'), 1),
        ("我想去故宫博物院看看。", AIMessage("“故宫博物院”周一闭馆。"), 1),
        ("Is there anything else?", AIMessage("Is there anything else? Your new code is AB12CD."), 0),
    ],
)
def test_what_a_reply_reuses_is_in_view_only_with_its_source(source, reply, reused):
    messages = [result(0, source), user(1), reply]
    score = InView(Reuse(messages))
    for prompt in (messages[:2], messages[1:2]):
        score.start()
        score.extend(prompt)
        score.answer(reply)
    assert (score.reused, score.shown) == (2 * reused, reused)


def test_a_lower_trigger_costs_less_and_shows_less_and_the_store_is_untouched(database, rows):
    lines = [f"the {n} little {n} foxes {filler(20)}" for n in range(60)]
    messages = [user(0)]
    for n, line in enumerate(lines):
        messages += [call(n, old=lines[n // 2]), result(n, f"{filler(100)}\n{line}\n{filler(100)}")]
    fill(database, t=messages)
    before = database.sql("SELECT * FROM checkpoints"), database.bytes_stored()
    low, high, never, none = found = rows(database, "--triggers", "2000,8000,100000")
    assert [each["trigger"] for each in found] == [2000, 8000, 100_000, None]
    assert low["billed"] < high["billed"] < none["billed"]
    assert 0 < low["in_view"] < high["in_view"] < none["in_view"] == 1
    assert low["summaries"] > high["summaries"] > none["summaries"] == 0
    assert low["largest_prompt"] <= 1.25 * 2000 < none["largest_prompt"] == tokens(messages[:-2])
    assert never | {"trigger": None} == none
    assert (database.sql("SELECT * FROM checkpoints"), database.bytes_stored()) == before


@pytest.mark.parametrize("trigger", [800, 3000])
@pytest.mark.parametrize("system_tokens", [0, 300])
@pytest.mark.parametrize("workload", ["chat", "tool-heavy", "large-results", "long-run"])
def test_skipping_the_calls_under_the_trigger_changes_no_score(workload, trigger, system_tokens, monkeypatch):
    messages = with_usage(synthetic(workload, 40).messages, system_tokens)

    def scores():
        replay = replayed(messages, trigger)
        return replay.bill.total, replay.bill.largest_prompt, replay.in_view.shown, len(replay.compactions)

    skipping = scores()
    monkeypatch.setattr(Replay, "_skip_calls", lambda self: min(self._next_reply(), self._turn_end))
    assert scores() == pytest.approx(skipping)
    assert skipping[-1]


@pytest.mark.parametrize("workload", ["chat", "long-run"])
def test_only_the_calls_around_a_compaction_go_through_the_graph(workload, monkeypatch):
    played, generate = [], Player._generate
    monkeypatch.setattr(Player, "_generate", lambda *args, **_: played.append(1) or generate(*args))
    messages = synthetic(workload, 600).messages
    replayed(messages, None)
    assert not played
    summaries = len(replayed(messages, 16_000).compactions)
    assert 0 < summaries <= len(played) <= 5 * summaries


def test_the_bills_are_those_of_a_real_agent_in_the_benchmarks(sqlite, rows):
    work = synthetic("chat", 40)
    fill(sqlite, t=work.messages)
    raced = race(partial(Store, "memory"), work, ("tokens", 1000), None, ["ours, Digest", BARE])
    compared = rows(sqlite, "--triggers", "1000")
    assert [each["billed"] for each in compared] == pytest.approx(
        [1000 * each["billed tokens, thousands"] for each in raced], rel=0.02
    )


def test_the_sample_is_of_the_longest_threads_compacted_or_not(database, rows):
    fill(database, long=TOOL_HEAVY, medium=TOOL_HEAVY[:60], short=transcript(2), unanswered=[user(0)])
    before = rows(database, "long", "--triggers", "2k")
    CompactingSaver(database.connect(), trigger=("tokens", 1000)).compact(thread("long"))
    assert rows(database, "--sample", "1", "--triggers", "2k") == before
    assert rows(database)[0]["threads"] == 3


def test_usage_gives_the_system_prompt_and_the_share_that_was_cached(sqlite, rows, run):
    fill(sqlite, plain=TOOL_HEAVY, used=with_usage(TOOL_HEAVY, 1500, cached=0.6))
    plain, used = (rows(sqlite, name, "--triggers", "4k") for name in ("plain", "used"))
    assert (plain[0]["system_tokens"], plain[0]["recorded_cache_share"]) == (None, None)
    assert (used[0]["system_tokens"], used[0]["recorded_cache_share"]) == (1500, pytest.approx(0.6, abs=0.001))
    assert used[1]["billed"] == pytest.approx(plain[1]["billed"] + 1500 * (1.25 + 0.1 * 59))
    assert plain[0]["summaries"] < used[0]["summaries"] <= 3 * plain[0]["summaries"]
    assert re.search("1,500 tokens.*60% came from the cache", run("compare", sqlite.location, "used"), re.DOTALL)


def test_prices_can_be_set(sqlite, rows):
    fill(sqlite, t=TOOL_HEAVY)
    assert rows(sqlite, "--prices", "0, 0, $2")[0]["billed"] == 2 * tokens(m for m in TOOL_HEAVY if m.type == "ai")


def test_a_model_writes_the_summaries_once_its_reading_has_been_announced(sqlite, capsys, monkeypatch):
    fill(sqlite, t=synthetic("tool-heavy", 100).messages)
    said = []
    model = Model(respond=lambda _: said.append(capsys.readouterr().err) or "word " * 400)  # of the usual length
    monkeypatch.setattr("langchain.chat_models.init_chat_model", {"fake:Model": model}.__getitem__)
    options = ["--triggers", "8k", "--model", " FAKE:Model", "--prices", "0,0,1", "--json"]
    assert main(["compare", sqlite.location, *options]) == 0
    compacted, none = json.loads(capsys.readouterr().out)
    read = sum(map(tokens, model.requests))
    assert int(re.search(r"will read about ([\d,]+)", said[0])[1].replace(",", "")) == pytest.approx(read, rel=0.2)
    assert (compacted["summaries"], compacted["summarizer_tokens"]) == (len(model.requests), read)
    assert compacted["billed"] > none["billed"]


@pytest.mark.warns("the summary failed")
def test_a_model_that_fails_is_reported(sqlite, run, monkeypatch):
    fill(sqlite, t=TOOL_HEAVY)
    monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda _: Model(respond=lambda _: 1 / 0))
    errors = run("compare", sqlite.location, "--triggers", "4k", "--model", "fake:model", status=1)
    assert re.search("thread 't' at 4,000: summaries failed: .*ZeroDivisionError", errors)


def test_threads_of_any_shape_are_replayed(sqlite, rows):
    opening = [AIMessage("Welcome."), SystemMessage("Be brief."), AIMessage("Hello?"), AIMessage("Anyone?")]
    messages = [*opening, *TOOL_HEAVY, *TOOL_HEAVY, HumanMessage(filler(3000))]
    graph = chat(sqlite.connect(), state=AppendState)
    graph.update_state(thread("objects"), {"messages": messages}, as_node="model")
    graph.update_state(thread("dicts"), {"messages": convert_to_openai_messages(messages)}, as_node="model")
    found = rows(sqlite, "objects", "--triggers", "2k")
    assert (found[0]["calls"], found[0]["failed_summaries"]) == (123, 0)
    assert rows(sqlite, "dicts", "--triggers", "2k") == found


def test_a_deep_agent_that_only_the_bare_saver_has_run_is_replayed(database, rows, run):
    script = iter(m for n in range(12) for m in (call(n), AIMessage(f"Done with order AB{n:04}. {filler(200)}")))
    agent = create_deep_agent(Model(respond=lambda _: next(script)), [lookup_tool()], checkpointer=database.connect())
    for n in range(12):
        said = agent.invoke({"messages": [user(n)]}, thread("deep"))["messages"]
    fill(database, plain=said, short=transcript(2))
    deep, plain = (rows(database, name, "--triggers", "1k") for name in ("deep", "plain"))
    assert deep[0]["summaries"]
    assert deep == [each | {"guessed_threads": 1} for each in plain]
    table = run("compare", database.location, "--sample", "2")
    assert re.search("Model calls: 48.*reducer is unknown here: 1", table, re.DOTALL)


def test_a_guessed_thread_is_never_sent_to_a_model(sqlite, run, monkeypatch):
    talk(sqlite, chat(sqlite.connect(), state=DeltaState), 30)
    model = Model()
    monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda _: model)
    for named in ([], ["t"]):
        options = ["--triggers", "200", "--model", "fake:model"]
        assert "leave --model out" in run("compare", sqlite.location, *named, *options, status=1)
    assert not model.requests


def test_a_delta_channel_of_other_things_gets_an_error_that_quotes_none_of_them(sqlite, run):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(lambda state, writes: state)]

    graph = StateGraph(State).add_node("quiet", lambda _: {}).add_edge(START, "quiet").compile(sqlite.connect())
    graph.invoke({"messages": [{"pin": 4471}]}, thread("t"))
    errors = run("compare", sqlite.location, status=1)
    assert "cannot be merged as messages" in errors
    assert "4471" not in errors


def test_no_thread_is_sent_to_a_tracer(monkeypatch):
    from langsmith import tracing_context, utils

    seen = []
    with tracing_context(enabled="local"):
        replayed(TOOL_HEAVY, 4000, Model(respond=lambda _: seen.append(utils.tracing_is_enabled()) or "Notes."))
    assert set(seen) == {False}


@pytest.mark.parametrize("text", ["16k,32K", " 32_000 , 16 k,", "16,000, 32,000", "16000 0.032M 16k", "Tokens:16k,32k"])
def test_triggers_as_people_write_them(sqlite, rows, text):
    fill(sqlite, t=transcript(1))
    assert [each["trigger"] for each in rows(sqlite, "--triggers", text)] == [16_000, 32_000, None]


@pytest.mark.parametrize(("name", "start"), [("bill.PNG", b"\x89PNG"), ("bill.svg", b"<?xml")])
def test_the_table_and_the_plot(sqlite, run, rows, tmp_path, name, start):
    fill(sqlite, t=TOOL_HEAVY)
    table = run("compare", sqlite.location, "--triggers", "2k", "--plot", tmp_path / name)
    first = rows(sqlite, "--triggers", "2k")[0]
    assert re.search(rf"2,000 +{first['billed']:,.0f} +{first['largest_prompt']:,} +{first['summaries']} ", table)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_pages_commands_run(sqlite, monkeypatch):
    page = (Path(__file__).parent.parent / "docs/compare.md").read_text(encoding="utf-8")
    fill(sqlite, **{"support-42": TOOL_HEAVY})
    monkeypatch.chdir(Path(sqlite.location).parent)
    monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda _: Model())
    commands = re.findall(r"^\$ compacting-saver (.*)", page, re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0] * 3


def test_an_unreadable_thread_gets_its_line_and_the_rest_are_scored(database, capsys):
    nasty = "b\x1b[2J"
    fill(database, **{"a": transcript(2), nasty: transcript(2), "c": [user(0)]})
    table = "checkpoints SET checkpoint = x'c1'" if database.kind == "sqlite" else "checkpoint_blobs SET blob = '\\xc1'"
    database.sql(f"UPDATE {table} WHERE thread_id LIKE 'b%'")
    for named, errors in [([], 1), (["a", nasty, "c", "nobody"], 3)]:
        assert main(["compare", database.location, *named, "--json"]) == 1
        out, err = capsys.readouterr()
        assert (json.loads(out)[0]["threads"], len(err.splitlines()), "\x1b" in err) == (1, errors, False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *((["--triggers", text], "is not a number of tokens") for text in ("", "0", "16", "12,500", "8k,x", "1e9")),
        *((["--prices", text], "is not three prices") for text in ("1,2", "1,-2,3", "nan,1,1")),
        (["--sample", "0"], "is not a whole number above 0"),
        (["--plot", "bill.txt"], "ends in .png"),
        (["--plot", "no/such/bill.png"], "there is no folder"),
        (["--model", "nobody:nothing"], "could not be created"),
        (["--channel", "chat"], "no thread to replay in channel 'chat'"),
    ],
)
def test_a_mistake_gives_one_line(sqlite, run, options, cause):
    fill(sqlite, t=transcript(1))
    (line,) = run("compare", sqlite.location, *options, status=1).splitlines()
    assert cause in line
