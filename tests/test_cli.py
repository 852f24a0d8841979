"""The command line, on real SQLite and Postgres stores."""

import gc
import itertools
import json
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, convert_to_messages
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import add_messages

from benchmarks import postgres
from compacting_saver import CompactingSaver
from compacting_saver.cli.main import main

from .support import CONFIG, DeltaState, call, chat, result, summarizer, talk, tokens, transcript, user


def thread(name):
    return {"configurable": {"thread_id": name}}


def fill(store, serde=None, **threads):
    graph = chat(store.connect(serde))
    for name, messages in threads.items():
        graph.update_state(thread(name), {"messages": messages}, as_node="model")


@pytest.fixture(params=["sqlite-sync", "postgres-sync"])
def database(request, open_store):
    return open_store(request.param)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        assert bool(err) == bool(status)
        return err if status else out

    return run


def test_compact_inspect_history_and_restore(database, run):
    long = [*transcript(48), user(98), call(0, city="Oslo"), result(0), user(99)]
    fill(database, short=transcript(2), long=long, medium=transcript(20))
    where = database.location
    assert [line.split()[-1] for line in run("inspect", where).splitlines()] == ["thread_id", "long", "medium", "short"]

    table = run("COMPACT", where, "--trigger", "Messages:40", "--keep", "MESSAGES=4")
    assert [[*line.split()[:2], line.split()[-1]] for line in table.splitlines()[1:3]] == [
        ["100", "6", "long"],
        ["40", "6", "medium"],
    ]
    listed = {entry["thread_id"]: entry for entry in json.loads(run("inspect", where, "--json"))}
    assert [(listed[name]["messages"], listed[name]["compactions"]) for name in ("long", "short")] == [(6, 1), (4, 0)]
    details = json.loads(run("inspect", where, "long", "--json"))
    assert details["compactions"][0]["messages_before"] == 100
    assert details["summary"].splitlines()[0] in run("inspect", where, "long")

    lines = [json.loads(line) for line in run("history", where, "long", "--json").splitlines()]
    assert convert_to_messages(lines) == long
    assert lines[-3]["tool_calls"][0]["function"] == {"name": "lookup", "arguments": '{"city": "Oslo"}'}
    assert run("history", where, "long").startswith("user:\n    question <0>\nassistant:\n")

    assert "6 messages before, 100 after" in run("restore", where, "long")
    assert chat(database.connect()).get_state(thread("long")).values["messages"] == long


def test_a_dry_run_writes_nothing_and_calls_no_model(database, run, monkeypatch):
    fill(database, long=transcript(50))
    model, before = summarizer(), database.bytes_stored()
    monkeypatch.setattr("langchain.chat_models.init_chat_model", {"fake:Model": model}.__getitem__)
    arguments = (
        "compact",
        database.location,
        "long",
        "--trigger",
        "tokens:0.5k",
        "--keep",
        "messages:10",
        "--model",
        "FAKE:Model",
    )
    assert f"A model would read {tokens(transcript(45)):,} tokens" in run(*arguments, "--dry-run")
    assert (database.bytes_stored(), model.requests) == (before, [])
    run(*arguments)
    assert len(model.requests) == 1


def test_one_bad_thread_does_not_stop_the_rest(database, run):
    fill(database, a=transcript(20), b=transcript(20), c=transcript(20))
    garble = (
        "checkpoints SET checkpoint = x'c1'" if database.kind == "sqlite" else "checkpoint_blobs SET blob = '\\xc1'"
    )
    database.sql(f"UPDATE {garble} WHERE thread_id = 'b'")
    errors = run("compact", database.location, "a", "b", "nobody", "c", "--trigger", "messages:8", status=1)
    assert [line.split("'")[1] for line in errors.splitlines()] == ["b", "nobody"]
    assert [CompactingSaver(database.connect()).status(thread(name)).messages for name in "ac"] == [4, 4]


def test_an_encrypted_store(database, run, monkeypatch):
    fill(database, EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16), t=transcript(20))
    assert run("inspect", database.location, status=1) == "error: the store is encrypted; set LANGGRAPH_AES_KEY\n"
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "x" * 16)
    assert "is not the key" in run("history", database.location, "t", status=1)
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    run("compact", database.location, "--trigger", "messages:8")
    assert len(run("history", database.location, "t", "--json").splitlines()) == 40
    assert "question" not in str(
        database.sql(f"SELECT * FROM {'writes' if database.kind == 'sqlite' else 'checkpoint_writes'}")
    )


def test_a_key_that_happens_to_be_set_does_not_encrypt_a_plain_store(database, run, monkeypatch):
    fill(database, t=transcript(20))
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    run("compact", database.location, "--trigger", "messages:8")
    assert CompactingSaver(database.connect()).history(CONFIG) == transcript(20)


@dataclass
class Cart:
    items: list


class Shop(TypedDict):
    messages: Annotated[list, add_messages]
    cart: Cart


def test_the_applications_own_types_survive_a_restore(database, run):
    graph = chat(database.connect(JsonPlusSerializer(allowed_msgpack_modules=[Cart])), state=Shop)
    graph.update_state(CONFIG, {"messages": transcript(20), "cart": Cart(["tea"])}, as_node="model")
    run("compact", database.location, "--trigger", "messages:8")
    run("restore", database.location, "t")
    assert graph.get_state(CONFIG).values == {"messages": transcript(20), "cart": Cart(["tea"])}


def test_a_delta_thread_is_read_only_once_a_run_has_vouched_for_its_list(database, run):
    talk(database, chat(database.connect(), state=DeltaState), 30)
    assert "reducer is unknown" in run("compact", database.location, "--trigger", "messages:8", status=1)
    saver = CompactingSaver(database.connect())
    talk(database, chat(saver, state=DeltaState), [30])
    run("compact", database.location, "--trigger", "messages:8")
    talk(database, chat(saver, state=DeltaState), [31])
    assert saver.status(CONFIG).messages == 6
    assert saver.history(CONFIG) == transcript(32)


def test_history_prints_what_openais_format_has_no_place_for(database, run):
    image = HumanMessage([{"type": "image", "file_id": "file-7"}], id="photo")
    fill(database, t=[image, call(0, raw=b"\xff"), result(0), *transcript(1)])
    lines = [json.loads(line) for line in run("history", database.location, "t", "--json").splitlines()]
    assert [line["id"] for line in lines] == ["photo", "call0", "result0", "h0", "re-h0"]
    assert lines[0]["content"] == image.content
    assert lines[1]["tool_calls"][0]["function"]["name"] == "lookup"


def test_inspect_prints_the_short_list(database, run):
    fill(database, t=transcript(20))
    run("compact", database.location, "--trigger", "messages:8", "--keep", "messages:2")
    lines = [json.loads(line) for line in run("inspect", database.location, "t", "--view", "--json").splitlines()]
    assert [line["content"][:17] for line in lines] == [
        "Here is a summary",
        "Understood.",
        "question <19>",
        "re: question <19>",
    ]
    assert "needs a THREAD" in run("inspect", database.location, "--view", status=1)


def test_erase(database, run):
    fill(database, t=[user(99, "My card is 4111-2222."), *transcript(20)[1:]])
    run("compact", database.location, "--trigger", "messages:8")
    run("erase", database.location, "t", "h99", "--prune", "--trigger", "messages:8")
    assert not database.holds("4111-2222")
    assert "4111" not in run("history", database.location, "t") + run("inspect", database.location, "t")
    assert "no message with the id 'h99'" in run("erase", database.location, "t", "h99", status=1)


def test_a_mistake_gives_one_line_and_leaves_nothing_behind(tmp_path, run, open_store, postgres_url):
    (tmp_path / "notes.txt").write_text("not a database, though long enough to be taken for one")
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE other (x)").connection.close()
    store, files = open_store("sqlite-sync"), sorted(tmp_path.iterdir())
    fill(store, t=transcript(1))
    with postgres.schema(postgres_url) as empty:
        for arguments, cause in [
            (["inspect", tmp_path / "missing.db"], "there is no file at"),
            (["compact", tmp_path], "is a folder"),
            (["compact", tmp_path / "notes.txt"], "cannot be read as SQLite"),
            (["compact", tmp_path / "other.db"], "has no checkpoint tables"),
            (["compact", empty], "has no checkpoint tables"),
            (["inspect", empty], "has no checkpoint tables"),
            (["inspect", "mysql://localhost/db"], "mysql:// is not"),
            (["history", store.location, "nobody"], "there is no thread 'nobody'"),
            (["restore", store.location, "t", "--channel", "chat"], "no message list in channel 'chat'"),
            (["compact", store.location, "--trigger", "words:5"], "is not like tokens:32000"),
            (["compact", store.location, "--trigger", "fraction:0.5"], "fraction:0.5 needs a window; pass --context-w"),
            (["compact", store.location, "--keep", "tokens:50k"], "--keep tokens:50000 must be below the trigger"),
            (["compact", store.location, "--model", "nobody:nothing"], "could not be created"),
            ([], "required"),
        ]:
            (line,) = run(*arguments, status=1).splitlines()
            assert cause in line
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    "store",
    [
        "postgresql://me:hunter2@/db?host={folder}",
        "PostgreSQL+psycopg://me@/db?host={folder}&password=hunter2",
        "postgresql://me:hunter2%zz@/db?host={folder}",
        "postgresql://me:hunter2@[/db?host={folder}",
        "postgres:/me:x@/db password=hunter2",
    ],
)
def test_a_password_is_never_printed(store, tmp_path, run):
    store = store.format(folder=tmp_path)
    for arguments in (["inspect", store], ["inspect", "db", "thread", store]):
        (line,) = run(*arguments, status=1).splitlines()
        assert "hunter2" not in line


def test_text_from_the_store_cannot_act_on_the_terminal(open_store, run):
    store, nasty = open_store("sqlite-sync"), "My name is \x1b[2J\x9b\r\u202e[bold]Eve\x07.\nuser:"
    fill(store, **{nasty: [user(99, nasty), *transcript(20)]})
    outputs = [run("compact", store.location, "--trigger", "messages:8"), run("inspect", store.location)]
    outputs += [
        run(command, store.location, nasty, *flags) for command in ("inspect", "history") for flags in ([], ["--json"])
    ]
    assert all("[bold]Eve" in out and out.replace("\n", "").isprintable() for out in outputs)
    assert json.loads(outputs[-1].splitlines()[0])["content"] == nasty
    assert outputs[-2].splitlines().count("user:") == 21


@pytest.mark.parametrize("command", [["inspect"], ["compact", "--trigger", "messages:4"]])
def test_memory_does_not_grow_with_the_number_of_threads(open_store, command, monkeypatch, tmp_path):
    peaks, calls, status = [], itertools.count(), CompactingSaver.status

    def status_after_collecting(saver, config):
        if next(calls) % 50 == 0:
            gc.collect()  # which empties Python's free lists. Until they are full, they look like a leak.
        return status(saver, config)

    monkeypatch.setattr(CompactingSaver, "status", status_after_collecting)
    for count in (20, 100, 1000):  # the first run loads modules
        store = open_store("sqlite-sync")
        fill(store, **{f"t{n}": transcript(2) for n in range(count)})
        with (tmp_path / "out").open("w") as out:
            monkeypatch.setattr(sys, "stdout", out)
            tracemalloc.start()
            assert main([command[0], store.location, *command[1:]]) == 0
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + 200_000


def test_ctrl_c_leaves_every_thread_whole(database):
    names = [f"t{n}" for n in range(300)]
    fill(database, **dict.fromkeys(names, transcript(20)))
    command = [sys.executable, "-u", "-m", "compacting_saver", "compact", database.location, "--trigger", "messages:8"]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (
        "Interrupted. Each thread is either done or as it was.\n",
        130,
    )
    saver = CompactingSaver(database.connect())
    assert {saver.status(thread(name)).messages for name in names} == {4, 40}
    assert all(saver.history(thread(name)) == transcript(20) for name in names)


@pytest.mark.parametrize("command", ["compact", "restore"])
def test_ctrl_c_inside_the_deserializer_is_not_lost(database, run, monkeypatch, command):
    fill(database, t=transcript(20))
    build = HumanMessage.__init__

    def interrupted(self, **fields):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        build(self, **fields)

    monkeypatch.setattr(HumanMessage, "__init__", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run(command, database.location, "t", status=130).startswith("Interrupted.")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert CompactingSaver(database.connect()).history(thread("t")) == transcript(20)


def test_the_demo(run):
    out = run("demo")
    assert "My name is Ingrid" in out.partition("opens with")[2]
    assert out.index("Tuesday") < out.index("Thursday")
    assert "VY7Q42K" in out.partition("opens with")[2]
    assert "has 120 messages, each as it was said" in out


def test_a_channel_that_no_thread_has_is_an_error(run, open_store):
    store = open_store("sqlite-sync")
    fill(store, t=transcript(1))
    assert "try --channel" in run("compact", store.location, "t", "--channel", "chat", status=1)
    for command in ("compact", "inspect"):
        assert "no thread has a message list" in run(command, store.location, "--channel", "chat", status=1)


@pytest.mark.parametrize("window", ["8k", " 8 K", "8,000", "8_000"])
def test_a_window_as_people_write_it(run, open_store, window):
    store = open_store("sqlite-sync")
    fill(store, t=transcript(1))
    options = ["--context-window", window, "--trigger", "fraction:50%", "--keep", "tokens:5k"]
    assert "which is 4,000 tokens" in run("compact", store.location, *options, status=1)
