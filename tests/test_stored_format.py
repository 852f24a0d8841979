"""What a released version stored opens, whole, in every later one.

`format-N.sql` is a dump of a SQLite store after `MESSAGES` were saved, four at a time, by a saver with `SETTINGS`.
Each has chained parts, holes, placeholders, a draft, unbound replies, records and the log. They never change.
"""

import contextlib
import sqlite3
from pathlib import Path

import pytest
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


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_thread_opens_whole_and_goes_on(open_store, version):
    store = open_store("sqlite-sync")
    with contextlib.closing(sqlite3.connect(store.location)) as connection:
        connection.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text())
    saver = CompactingSaver(store.connect(), summarizer(), **SETTINGS)
    assert saver.history(CONFIG) == MESSAGES
    assert {c.strategy for c in saver.compactions(CONFIG)} == {"ClearToolResults", "Summarize", "Digest"}
    assert_short_and_valid(loaded(store, chat(saver)), 12)
    talk(store, chat(saver), range(7, 12))
    assert all(f"FACT{n}" in saver.status(CONFIG).summary for n in range(7))
    assert saver.history(CONFIG) == [*MESSAGES, *transcript(range(7, 12))]
    chat(saver).update_state(CONFIG, {"messages": [user(0, "Edited.")]})
    assert saver.history(CONFIG) == [user(0, "Edited."), *MESSAGES[1:], *transcript(range(7, 12))]
