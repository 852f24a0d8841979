"""What a released version stored opens, whole, in every later one.

`format-1.sql` is a dump of a SQLite store after `MESSAGES` were saved, four at a time, by a saver with `SETTINGS`.
It has chained parts, holes, placeholders, a draft, replies cut loose, records and the log. It never changes.
"""

import contextlib
import sqlite3
from pathlib import Path

from langchain_core.messages import AIMessage

from compacting_saver import ClearToolResults, CompactingSaver, Summarize

from .support import (
    CONFIG,
    assert_short_and_valid,
    call,
    chat,
    filler,
    loaded,
    result,
    summarizer,
    talk,
    transcript,
    user,
)

MESSAGES = [
    message
    for n in range(7)
    for message in (
        user(n),
        call(n),
        result(n, f"FACT{n} {filler(90)}"),
        AIMessage("ok", id=f"a{n}", response_metadata={"id": f"resp_{n}"}),
    )
]
SETTINGS = {
    "trigger": [("messages", 12), ("tokens", 220)],
    "keep": ("messages", 4),
    "strategy": [ClearToolResults(), Summarize()],
    "pin": lambda message: message.id == "h1",
}


def test_format_1(open_store):
    store = open_store("sqlite-sync")
    with contextlib.closing(sqlite3.connect(store.location)) as connection:
        connection.executescript(Path(__file__).with_name("format-1.sql").read_text())
    saver = CompactingSaver(store.connect(), summarizer(), **SETTINGS)
    assert saver.history(CONFIG) == MESSAGES
    assert {c.strategy for c in saver.compactions(CONFIG)} == {"ClearToolResults", "Summarize", "Digest"}
    assert_short_and_valid(loaded(store, chat(saver)), 12)
    talk(store, chat(saver), range(7, 12))
    assert all(f"FACT{n}" in saver.status(CONFIG).summary for n in range(7))
    assert saver.history(CONFIG) == [*MESSAGES, *transcript(range(7, 12))]
