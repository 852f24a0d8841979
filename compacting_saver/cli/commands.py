"""`inspect`, `compact`, `history`, `erase` and `restore`. Each returns its exit status."""

import contextlib
import sqlite3
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from langchain_core.messages import convert_to_openai_messages
from langchain_core.runnables import RunnableConfig
from tqdm import tqdm

from .. import CompactingSaver, Compaction, Status
from ..plan.content import full_text_of
from ..plan.messages import Item, as_message, calls_of, content_of, field, id_of, role_of, to_json
from ..reports import as_dict
from .interrupts import uninterrupted
from .stores import KEY_VARIABLE, Database, opened
from .terminal import UserError, indented, json_line, one_line, row

_SIZES = ("messages before", "messages after", "tokens before", "tokens after")


def _sizes(done: Compaction) -> tuple[int, ...]:
    return done.messages_before, done.messages_after, done.tokens_before, done.tokens_after


def config_of(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}}


def explain(error: Exception) -> str:
    text = str(error)
    if "Unknown serialization type" in text and "+aes" in text:
        return f"the store is encrypted; set {KEY_VARIABLE}"
    if "MAC check failed" in text:
        return f"{KEY_VARIABLE} is not the key that the store was encrypted with"
    kind = "" if isinstance(error, UserError | ImportError) else f"{type(error).__name__}: "
    return kind + text.partition("\n")[0]


def saver_for(database: Database, options: Namespace) -> CompactingSaver:
    try:
        return CompactingSaver(
            database.saver,
            options.model,
            trigger=options.trigger or ...,
            keep=options.keep,
            context_window=options.context_window,
            channel=options.channel,
            full_state=options.full_state,
        )
    except ValueError as error:
        raise UserError(str(error)) from error


class Sweep:
    """Visits many threads. One that is bad gets its line, and does not stop the rest."""

    def __init__(self, database: Database, named: list[str]) -> None:
        self._database, self._named, self.failures = database, [*dict.fromkeys(named)], 0

    def each[T](self, visit: Callable[[str], T | None]) -> Iterator[tuple[str, T]]:
        total = len(self._named) or self._database.count_threads()
        for thread_id in tqdm(
            self._named or self._database.threads(), total=total, unit="thread", disable=None, leave=False
        ):
            try:
                if self._named and not self._database.has_thread(thread_id):
                    raise UserError("there is no such thread")
                with uninterrupted():
                    found = visit(thread_id)
            except Exception as error:
                if KEY_VARIABLE in explain(error):
                    raise
                self._database.value("SELECT 1")  # raises if it is the connection that failed
                self.fail(thread_id, explain(error))
            else:
                if found is not None:
                    yield thread_id, found

    def fail(self, thread_id: str, why: str) -> None:
        self.failures += 1
        tqdm.write(one_line(f"error: thread {thread_id!r}: {why}"), sys.stderr)


@contextlib.contextmanager
def _thread(options: Namespace, writable: bool = False) -> Iterator[tuple[CompactingSaver, RunnableConfig, Status]]:
    with opened(options.store, writable) as database:
        saver, config = saver_for(database, options), config_of(options.thread)
        if not database.has_thread(options.thread):
            raise UserError(f"there is no thread {options.thread!r} in this store")
        status = saver.status(config)
        if status is None:
            raise UserError(
                f"thread {options.thread!r} has no message list in channel {options.channel!r}; try --channel"
            )
        yield saver, config, status


def inspect(options: Namespace) -> int:
    if options.view:
        if options.thread is None:
            raise UserError("--view needs a THREAD")
        return _print_messages(options, CompactingSaver.view)
    return _inspect_store(options) if options.thread is None else _inspect_thread(options)


def _inspect_store(options: Namespace) -> int:
    # The sizes are sorted in a temporary table, so that memory does not grow with the number of threads.
    with opened(options.store, writable=False) as database, contextlib.closing(sqlite3.connect("")) as sizes:
        saver, sweep = saver_for(database, options), Sweep(database, [])

        def measure(thread_id: str) -> tuple[int, int, int]:
            status = saver.status(config_of(thread_id))
            return (
                (status.messages, status.tokens, len(saver.compactions(config_of(thread_id)))) if status else (0, 0, 0)
            )

        columns = ("messages", "tokens", "compactions", "thread_id")
        sizes.execute(f"CREATE TABLE sizes ({', '.join(columns)})")
        sizes.executemany(
            "INSERT INTO sizes VALUES (?, ?, ?, ?)", ((*size, name) for name, size in sweep.each(measure))
        )
        print("[" if options.json else row(*columns), end="")
        for i, cells in enumerate(sizes.execute("SELECT * FROM sizes ORDER BY tokens DESC, thread_id")):
            line = json_line(dict(zip(columns, cells, strict=True))) if options.json else row(*cells)
            print("," if options.json and i else "", line, sep="\n", end="")
        print("\n]" if options.json else "")
    return int(sweep.failures > 0)


def _inspect_thread(options: Namespace) -> int:
    with _thread(options) as (saver, config, status):
        compactions = saver.compactions(config)
    if options.json:
        sizes = {"thread_id": options.thread, "messages": status.messages, "tokens": status.tokens}
        print(json_line(sizes | {"summary": status.summary, "compactions": [*map(as_dict, compactions)]}))
        return 0
    print(one_line(f"Thread {options.thread}: {status.messages:,} messages, {status.tokens:,} tokens"))
    print(f"\n{row(*_SIZES, 'when, why and how')}" if compactions else "It has not been compacted.")
    for c in compactions:
        print(row(*_sizes(c), f"{c.time:%Y-%m-%d %H:%M:%S} UTC, {c.reason}, {c.strategy} {c.error or ''}".rstrip()))
    if status.summary:
        print(f"\nSummary:\n{indented(status.summary)}")
    return 0


def compact(options: Namespace) -> int:
    with opened(options.store, writable=not options.dry_run) as database:
        saver = saver_for(database, options)
        return (_dry_run if options.dry_run else _compact)(saver, Sweep(database, options.threads))


def _if_over(saver: CompactingSaver, thread_id: str) -> Status | None:
    status = saver.status(config_of(thread_id))
    return status if status and status.over_trigger else None


def _dry_run(saver: CompactingSaver, sweep: Sweep) -> int:
    threads = tokens = 0
    for thread_id, status in sweep.each(lambda thread_id: _if_over(saver, thread_id)):
        heading = "" if threads else row("messages", "tokens", "tokens to read", "thread") + "\n"
        tqdm.write(heading + row(status.messages, status.tokens, status.tokens_to_summarize, thread_id))
        threads, tokens = threads + 1, tokens + status.tokens_to_summarize
    print(f"Dry run. Threads over the trigger: {threads:,}. A model would read {tokens:,} tokens. Nothing was written.")
    return int(sweep.failures > 0)


def _compact(saver: CompactingSaver, sweep: Sweep) -> int:
    def visit(thread_id: str) -> Compaction | None:
        if not _if_over(saver, thread_id):
            return None
        if done := saver.compact(config_of(thread_id)):
            return done
        raise UserError("all of it must stay")

    threads = before = after = 0
    for thread_id, done in sweep.each(visit):
        if not threads:
            tqdm.write(row(*_SIZES, "thread"))
        tqdm.write(row(*_sizes(done), thread_id))
        threads, before, after = threads + 1, before + done.tokens_before, after + done.tokens_after
        if done.error:
            sweep.fail(thread_id, f"the model failed, so a digest stands in: {done.error}")
    print(f"Threads compacted: {threads:,}. Tokens: {before:,} before, {after:,} after.")
    return int(sweep.failures > 0)


def history(options: Namespace) -> int:
    return _print_messages(options, CompactingSaver.history)


def _print_messages(options: Namespace, read: Callable[[CompactingSaver, RunnableConfig], list[Item]]) -> int:
    with _thread(options) as (saver, config, _):
        items = read(saver, config)
    for item in items:
        if options.json:
            print(*map(json_line, _as_openai(item)), sep="\n")
        else:
            print(f"{role_of(item)}:\n{indented(full_text_of(item))}")
    return 0


def _as_openai(item: Item) -> list[dict[str, Any]]:
    """What OpenAI's format has no place for, such as an image by `file_id`, is printed as it is."""
    with contextlib.suppress(Exception):
        return convert_to_openai_messages([as_message(item)], include_id=True)
    ids = [call.get("id") for call in field(item, "tool_calls") or ()]
    calls = [
        {"type": "function", "id": identity, "function": {"name": name, "arguments": to_json(arguments)}}
        for identity, (name, arguments) in zip_longest(ids, calls_of(item))
    ]
    optional = {"name": field(item, "name"), "tool_call_id": field(item, "tool_call_id"), "tool_calls": calls}
    message = {"role": role_of(item), "content": content_of(item), "id": id_of(item)}
    return [message | {key: value for key, value in optional.items() if value}]


def erase(options: Namespace) -> int:
    with uninterrupted(), _thread(options, writable=True) as (saver, config, _):
        erased = saver.erase(config, options.ids)
        if options.prune:
            saver.prune([options.thread])
    print(one_line(f"Erased from thread {options.thread}: {', '.join(erased) or 'nothing'}."))
    if not options.prune:
        print("Old checkpoints and archive parts keep the text until the thread is pruned, as --prune does.")
    if unknown := [identity for identity in options.ids if identity not in erased]:
        raise UserError(f"thread {options.thread!r} has no message with the id {', '.join(map(repr, unknown))}")
    return 0


def restore(options: Namespace) -> int:
    with uninterrupted(), _thread(options, writable=True) as (saver, config, status):
        length = saver.restore(config)
    print(one_line(f"Restored thread {options.thread}: {status.messages:,} messages before, {length:,} after."))
    return 0
