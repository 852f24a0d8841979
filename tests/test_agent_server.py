"""The example in docs/agent-server.md, under `langgraph dev`, through the SDK; and what the server does to a saver."""

import contextlib
import os
import sys
import time

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.mongodb import MongoDBSaver
from langgraph_sdk import get_sync_client

from compacting_saver import CompactingSaver

from .servers import serving
from .test_docs import ROOT, blocks
from .test_other_savers import mongod  # noqa: F401

FAKES = '''
import logging

import langchain.agents.factory
import langchain.chat_models
from langchain_core.messages import AIMessage

from tests.support import Model


def respond(messages):
    """A request gives a number of calls. The last reply tells how long its prompt was."""
    last = messages[-1]
    left = int(last.tool_call_id.split("/")[0] if last.type == "tool" else last.text)
    call = {"name": "recall", "args": {"query": "0"}, "id": f"{left - 1}/{last.id[-36:]}"}
    return AIMessage(str(len(messages)), tool_calls=[call] if left else [])


langchain.agents.factory.init_chat_model = lambda name: Model(respond=respond)
langchain.chat_models.init_chat_model = lambda name: Model(respond=lambda messages: "Notes.")
handler = logging.FileHandler("warnings.log")
handler.setLevel(logging.WARNING)
logging.getLogger("compacting_saver").addHandler(handler)
'''
ON_MONGODB = """
import os
from contextlib import contextmanager

from langchain.agents import create_agent
from langgraph.checkpoint.mongodb import MongoDBSaver

from compacting_saver import CompactingSaver, recall_tool

agent = create_agent("openai:gpt-4o", tools=[recall_tool()])


@contextmanager
def checkpointer():
    with MongoDBSaver.from_conn_string(os.environ["DATABASE_URL"]) as inner:
        yield CompactingSaver(inner)
"""
PAGE = ROOT / "docs/agent-server.md"
OFFLINE = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGSMITH_TRACING": "false", "LANGGRAPH_NO_VERSION_CHECK": "true"}
LIMITS = {"configurable": {"compaction": {"trigger": ["messages", 12]}}, "recursion_limit": 10_000}


@contextlib.contextmanager
def server(folder, app, url):
    """The library must warn before the first run that the saver cannot roll one back, and of nothing else at all."""

    def warnings():
        lines = (folder / "warnings.log").read_text().splitlines()
        return {"rollback" if "has no adelete_for_runs" in line else line for line in lines}

    (folder / "app.py").write_text(FAKES + app)
    (folder / "langgraph.json").write_text(blocks(PAGE, "json")[0])
    env = {**os.environ, **OFFLINE, "DATABASE_URL": url, "PYTHONPATH": str(ROOT), "PGAPPNAME": folder.name}
    command = f"{sys.executable} -m langgraph_cli dev --host 127.0.0.1 --port {{port}} --no-browser --no-reload"
    with serving(command, folder, env) as port:
        client = get_sync_client(url=f"http://127.0.0.1:{port}")
        for _ in range(600):
            with contextlib.suppress(httpx.TransportError):
                client.assistants.search()
                break
            time.sleep(0.1)
        assert warnings() == {"rollback"}
        yield client
    assert warnings() == {"rollback"}


def ask(client, thread_id, calls, start="wait"):
    given = {"messages": [{"role": "user", "content": str(calls)}]}
    return getattr(client.runs, start)(thread_id, "agent", input=given, config=LIMITS)


@pytest.mark.parametrize("full_state", [True, False])
def test_a_long_run_a_restart_copy_prune_cancel_and_delete(open_store, tmp_path, full_state):
    store = open_store("postgres-sync")
    app = blocks(PAGE, "python")[0].replace("full_state=True", f"full_state={full_state}")
    saver = CompactingSaver(store.connect())

    def history(thread_id):
        return saver.history({"configurable": {"thread_id": thread_id}})

    with server(tmp_path, app, store.location) as client:
        thread_id = client.threads.create()["thread_id"]
        messages = ask(client, thread_id, 30)["messages"]
        assert len(messages) == 62
        assert max(int(message["content"]) for message in messages if message["type"] == "ai") <= 15
        assert all(message["status"] == "success" for message in messages if message["type"] == "tool")

    with server(tmp_path, app, store.location) as client:
        client.threads.create(thread_id=thread_id, if_exists="do_nothing")
        assert client.threads.get_state(thread_id)["values"]
        # To the server, this is a restart of Postgres.
        its_own = f"pg_stat_activity WHERE application_name = '{tmp_path.name}'"
        assert set(store.sql(f"SELECT pg_terminate_backend(pid, 10000) FROM {its_own}")) == {(True,)}
        assert int(ask(client, thread_id, 0)["messages"][-1]["content"]) <= 15
        state = client.threads.get_state(thread_id)["values"]["messages"]
        assert len(state) == 64 if full_state else len(state) <= 15
        before = history(thread_id)
        assert len(before) == 64

        copy_id = client.threads.copy(thread_id)["thread_id"]
        saver.prune([thread_id])  # `langgraph dev` refuses "keep_latest" itself, whatever the saver
        assert len(client.threads.get_history(thread_id)) == 1
        assert history(copy_id) == history(thread_id) == before

        run_id = ask(client, copy_id, 4000, "create")["run_id"]
        while len(history(copy_id)) < 100:
            time.sleep(0.05)
        client.runs.cancel(copy_id, run_id, wait=True)
        assert int(ask(client, copy_id, 0)["messages"][-1]["content"]) <= 15
        assert history(copy_id)[:64] == before

        client.threads.delete(thread_id)
        client.threads.prune([copy_id], strategy="delete")
        assert store.sql("SELECT thread_id FROM checkpoints") == []


@pytest.mark.warns("cannot prune, so erased messages stay")
def test_the_servers_versions_of_text_on_a_saver_that_only_counts(mongod, tmp_path):  # noqa: F811
    with (
        server(tmp_path, ON_MONGODB, mongod) as client,
        MongoDBSaver.from_conn_string(mongod) as inner,
    ):
        thread_id = client.threads.create()["thread_id"]
        saver, config = CompactingSaver(inner), {"configurable": {"thread_id": thread_id}}
        for _ in range(6):  # the last reply is the twelfth message, so the list is compacted after that run
            ask(client, thread_id, 0)
        assert len(client.threads.get_state(thread_id)["values"]["messages"]) < 12
        before = saver.history(config)
        assert saver.erase(config, [before[0].id]) == [before[0].id]
        ask(client, thread_id, 0)
        assert saver.restore(config) == len(inner.get(config)["channel_values"]["messages"]) == 13
        assert int(ask(client, thread_id, 0)["messages"][-1]["content"]) <= 15
        history = saver.history(config)
        assert (history[:11], len(history)) == (before[1:], 15)


def test_rollback_is_warned_of_only_on_the_server_and_only_if_it_would_fail(monkeypatch, warned):
    class Complete(InMemorySaver):
        async def adelete_for_runs(self, run_ids):
            pass

    CompactingSaver(InMemorySaver())
    monkeypatch.setenv("LANGGRAPH_CHECKPOINTER", '{"path": "./app.py:checkpointer"}')
    CompactingSaver(Complete())
    assert warned() == []
    CompactingSaver(InMemorySaver())
    assert [text.partition(",")[0] for text in warned()] == ["InMemorySaver has no adelete_for_runs"]
