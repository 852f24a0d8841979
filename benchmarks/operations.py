"""The other operations, at the usual size and at ten times it, each beside a yardstick from the same run."""

import statistics
import subprocess
import sys
import time

from langgraph.graph import START, MessagesState, StateGraph

from compacting_saver import CompactingSaver

from .race import CONFIG
from .workloads import synthetic


def _graph(saver):
    return StateGraph(MessagesState).add_node("model", lambda state: None).add_edge(START, "model").compile(saver)


def swollen_thread(store, saver, messages, step=None, config=CONFIG):
    """Save a tool-heavy thread of that many messages: at once, or `step` at a time."""
    graph, everything = _graph(saver), synthetic("tool-heavy", messages // 4).messages
    for start in range(0, messages, step or messages):
        store.call(
            graph, "update_state", config, {"messages": everything[start : start + (step or messages)]}, as_node="model"
        )


def _seconds(action, *args, **kwargs):
    started = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - started


def _row(operation, size, seconds, yardstick, its_seconds):
    return {"operation": operation, "size": size, "ms": 1000 * seconds, "ratio": seconds / its_seconds, "to": yardstick}


def library(open_store, quick):
    for messages in (2_000,) if quick else (2_000, 20_000):
        with open_store() as store:
            inner = store.connect()
            swollen_thread(store, inner, messages)
            load = min(_seconds(store.call, inner, "get_tuple", CONFIG) for _ in range(3))
            saver = CompactingSaver(inner)
            for label, method, args in [
                ("compact with Digest", "compact", ()),
                ("history", "history", ()),
                ("first search", "search", ("refund for the parcel",)),
                ("next search", "search", ("which station code",)),
                ("erase an archived message", "erase", (["h7"],)),
                ("copy_thread", "copy_thread", ("copy",)),
                ("restore", "restore", ()),
            ]:
                thread = CONFIG["configurable"]["thread_id"] if method == "copy_thread" else CONFIG
                seconds = _seconds(store.call, saver, method, thread, *args)
                yield _row(label, f"{messages:,} messages", seconds, "the bare saver loading the thread", load)
            store.call(saver, "compact", CONFIG)
            yield from _turns(store, f"{messages:,} messages")


def _turns(store, size):
    """Each setting on a new saver, as after a restart. `full_state` goes last, since it unfolds the thread."""
    given = [{"messages": [("assistant", "Yes."), ("user", t.given[0].text)]} for t in synthetic("chat", 6, 1).turns]
    for setting in (None, "auto_recall", "full_state"):
        graph = _graph(CompactingSaver(store.connect(), **{setting: True} if setting else {}))
        first, *later = (_seconds(store.call, graph, "invoke", each, CONFIG) for each in given)
        if setting is None:
            plain = statistics.median(later), "a turn under default settings"
        for label, seconds in (("first turn", first), ("later turns", statistics.median(later))):
            yield _row(f"{label}, {setting or 'default settings'}", size, seconds, plain[1], plain[0])


def _python(*arguments):
    return _seconds(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def command_line(open_store, quick):
    start_up = min(_python("-c", "import langgraph.graph") for _ in range(1 if quick else 3))
    yardstick = ("import langgraph.graph", start_up)
    yield _row(
        "import compacting_saver",
        "",
        min(_python("-c", "import compacting_saver") for _ in range(1 if quick else 3)),
        *yardstick,
    )
    for threads in (100,) if quick else (1_000, 10_000):
        with open_store() as store:
            inner = store.connect()
            for n in range(threads):
                swollen_thread(
                    store, inner, 200 if n % 10 == 0 else 20, config={"configurable": {"thread_id": f"t{n}"}}
                )
            commands = [["inspect"], ["compact", "--trigger", "messages:100"], ["history", "t0"], ["restore", "t0"]]
            for command, *arguments in commands[: 2 if quick else None]:
                seconds = _python("-m", "compacting_saver", command, store.location, *arguments)
                yield _row(f"CLI {command}", f"{threads:,} threads", seconds, *yardstick)
