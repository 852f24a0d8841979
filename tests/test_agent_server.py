"""The example in docs/agent-server.md, under `langgraph dev`, through the SDK."""

import contextlib
import os
import sys
import time

import httpx
import pytest
from langgraph_sdk import get_sync_client

from compacting_saver import CompactingSaver

from .servers import serving
from .test_docs import ROOT, blocks

FAKES = '''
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
'''
OFFLINE = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGSMITH_TRACING": "false", "LANGGRAPH_NO_VERSION_CHECK": "true"}
LIMITS = {"configurable": {"compaction": {"trigger": ["messages", 12]}}, "recursion_limit": 10_000}


@contextlib.contextmanager
def server(folder, url):
    env = {**os.environ, **OFFLINE, "DATABASE_URL": url, "PYTHONPATH": str(ROOT)}
    command = f"{sys.executable} -m langgraph_cli dev --host 127.0.0.1 --port {{port}} --no-browser --no-reload"
    with serving(command, folder, env) as port:
        client = get_sync_client(url=f"http://127.0.0.1:{port}")
        for _ in range(600):
            with contextlib.suppress(httpx.TransportError):
                client.assistants.search()
                break
            time.sleep(0.1)
        yield client


def ask(client, thread_id, calls, start="wait"):
    given = {"messages": [{"role": "user", "content": str(calls)}]}
    return getattr(client.runs, start)(thread_id, "agent", input=given, config=LIMITS)


@pytest.mark.parametrize("full_state", [True, False])
def test_a_long_run_a_restart_copy_prune_cancel_and_delete(open_store, tmp_path, full_state):
    store, page = open_store("postgres-sync"), ROOT / "docs/agent-server.md"
    app = blocks(page, "python")[0].replace("full_state=True", f"full_state={full_state}")
    (tmp_path / "app.py").write_text(FAKES + app)
    (tmp_path / "langgraph.json").write_text(blocks(page, "json")[0])
    saver = CompactingSaver(store.connect())

    def history(thread_id):
        return saver.history({"configurable": {"thread_id": thread_id}})

    with server(tmp_path, store.location) as client:
        thread_id = client.threads.create()["thread_id"]
        messages = ask(client, thread_id, 30)["messages"]
        assert len(messages) == 62
        assert max(int(message["content"]) for message in messages if message["type"] == "ai") <= 15
        assert all(message["status"] == "success" for message in messages if message["type"] == "tool")

    with server(tmp_path, store.location) as client:
        client.threads.create(thread_id=thread_id, if_exists="do_nothing")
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
