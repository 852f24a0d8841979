"""Takes turns on a thread of its own and on a shared one until it is killed, and prints each turn that finishes."""

import itertools
import sys
import time

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver

from compacting_saver import CompactingSaver

from .support import SMALL, chat, user

url, name = sys.argv[1:]
with PostgresSaver.from_conn_string(url) as inner, psycopg.connect(url, autocommit=True) as locks:
    saver = CompactingSaver(
        inner, summarizer=lambda _: time.sleep(0.02) or "notes", background=name[-1] != "0", **SMALL
    )
    graph = chat(saver)
    for n in itertools.count():
        thread, message = ("shared" if n % 2 else f"own-{name[-1]}"), user(f"{name}.{n}")
        # LangGraph itself needs one run at a time on a thread. Background jobs take no such lock.
        locks.execute("SELECT pg_advisory_lock(hashtext(%s))", [url + thread])
        graph.invoke({"messages": [message]}, {"configurable": {"thread_id": thread}})
        locks.execute("SELECT pg_advisory_unlock_all()")
        print(thread, message.id, flush=True)
