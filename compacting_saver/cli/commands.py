"""`inspect`, `compact`, `history`, `erase` and `restore`, and the way in which every command visits threads."""

import re
import signal
import sqlite3
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from langchain_core.messages import convert_to_openai_messages
from langchain_core.runnables import RunnableConfig
from tqdm import tqdm

from .. import CompactingSaver, Compaction, Status
from ..operations import UnknownReducerError
from ..plan.content import full_text_of
from ..plan.messages import Item, as_message, calls_with_ids, content_of, field, id_of, role_of, to_json
from ..reports import as_dict
from .stores import KEY_VARIABLE, Database
from .terminal import UserError, indented, json_line, one_line, print_json_list, row

UNKNOWN_REDUCER = (
    "its DeltaChannel's reducer is unknown here, and a guess could show what that reducer removed; "
    "if it merges by id, one turn through CompactingSaver will show that"
)
_SIZES = ("messages before", "messages after", "tokens before", "tokens after")
_TOTALS = "Threads compacted: {threads:,}. Tokens: {tokens before:,} before, {tokens after:,} after."
_DRY_RUN_TOTALS = (
    "Dry run. Threads over the trigger: {threads:,}. A model would read {tokens to read:,} tokens. Nothing was written."
)


class Threads:
    """A store's threads, and the saver that the options ask for. Ctrl-C waits for the thread in hand."""

    def __init__(self, database: Database, options: Namespace) -> None:
        self._database, self._channel = database, options.channel
        self.has_failed = False
        self._has_list: set[bool] = set()
        try:
            self.saver = CompactingSaver(
                database.saver,
                options.model,
                trigger=options.trigger or ...,
                keep=options.keep,
                context_window=options.context_window,
                channel=options.channel,
                full_state=options.full_state,
            )
        except ValueError as error:
            raise UserError(_with_option_names(str(error))) from error

    def status(self, thread_id: str) -> Status | None:
        status = self.saver.status(config_of(thread_id))
        self._has_list.add(status is not None)
        return status

    def check_channel(self) -> None:
        """A store may have threads without messages. If no thread has any, the channel's name is wrong."""
        if self._has_list == {False} and not self.has_failed:
            raise UserError(f"no thread has a message list in channel {self._channel!r}; try --channel")

    @contextmanager
    def one(self, thread_id: str) -> Iterator[tuple[RunnableConfig, Status]]:
        """Work on a thread that has to exist, and to have a message list."""
        config = config_of(thread_id)
        with _uninterrupted():
            if not self._database.has_thread(thread_id):
                raise UserError(f"there is no thread {thread_id!r} in this store")
            if not (status := self.saver.status(config)):
                raise UserError(f"thread {thread_id!r} has no message list in channel {self._channel!r}; try --channel")
            yield config, status

    def each[T](self, visit: Callable[[str], T | None], named: Sequence[str] = ()) -> Iterator[tuple[str, T]]:
        """Yield what `visit` finds in the named threads, or else in all. A bad one does not stop the rest."""
        database, named = self._database, [*dict.fromkeys(named)]
        total = len(named) or sum(1 for _ in database.threads())
        for thread_id in tqdm(named or database.threads(), total=total, unit="thread", disable=None, leave=False):
            try:
                if named and not database.has_thread(thread_id):
                    raise UserError("there is no such thread")
                with _uninterrupted():
                    found = visit(thread_id)
            except Exception as error:
                if KEY_VARIABLE in explain(error):
                    raise
                database.value("SELECT 1")  # raises if it is the connection that failed
                self.fail(f"thread {thread_id!r}: {explain(error)}")
            else:
                if found is not None:
                    yield thread_id, found

    def fail(self, why: str) -> None:
        """Report an error, and go on. The exit status will be 1."""
        self.has_failed = True
        tqdm.write(one_line(f"error: {why}"), sys.stderr)


def _with_option_names(error: str) -> str:
    """The saver's complaint about one of its arguments, as the command line spells that argument."""
    error = re.sub(r"^(\w+)=", r"--\1 ", error).replace("context_window", "--context-window")
    return re.sub(r"\('(\w+)', (\S+?)\)", r"\1:\2", error)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Delivers a Ctrl-C when the block ends. A second one kills the process, which the stores survive.

    LangGraph's deserializer turns a `KeyboardInterrupt` into an ordinary error, which would pass for a damaged thread.
    """
    pressed = False

    def hold(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def config_of(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}}


def explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, UnknownReducerError):
        return UNKNOWN_REDUCER
    if "Unknown serialization type" in text and "+aes" in text:
        return f"the store is encrypted; set {KEY_VARIABLE}"
    if "MAC check failed" in text:
        return f"{KEY_VARIABLE} is not the key that the store was encrypted with"
    kind = "" if isinstance(error, UserError | ImportError) else f"{type(error).__name__}: "
    return kind + text.partition("\n")[0]


def inspect(threads: Threads, options: Namespace) -> None:
    if options.view:
        if options.thread is None:
            raise UserError("--view needs a THREAD")
        _print_messages(threads, options, threads.saver.view)
    elif options.thread is None:
        _inspect_store(threads, options)
    else:
        _inspect_thread(threads, options)


def _inspect_store(threads: Threads, options: Namespace) -> None:
    def measure(thread_id: str) -> tuple[int, int, int]:
        if not (status := threads.status(thread_id)):
            return 0, 0, 0
        return status.messages, status.tokens, len(threads.saver.compactions(config_of(thread_id)))

    columns = ("messages", "tokens", "compactions", "thread_id")
    # The sizes are sorted in a temporary table, so that memory does not grow with the number of threads.
    with closing(sqlite3.connect("")) as sizes:
        sizes.execute(f"CREATE TABLE sizes ({', '.join(columns)})")
        for thread_id, size in threads.each(measure):
            sizes.execute("INSERT INTO sizes VALUES (?, ?, ?, ?)", (*size, thread_id))
        largest_first = sizes.execute("SELECT * FROM sizes ORDER BY tokens DESC, thread_id")
        if options.json:
            print_json_list(dict(zip(columns, cells, strict=True)) for cells in largest_first)
        else:
            print(row(*columns))
            for cells in largest_first:
                print(row(*cells))


def _inspect_thread(threads: Threads, options: Namespace) -> None:
    with threads.one(options.thread) as (config, status):
        compactions = threads.saver.compactions(config)
    if options.json:
        sizes = {"thread_id": options.thread, "messages": status.messages, "tokens": status.tokens}
        print(json_line(sizes | {"summary": status.summary, "compactions": [*map(as_dict, compactions)]}))
        return
    print(one_line(f"Thread {options.thread}: {status.messages:,} messages, {status.tokens:,} tokens"))
    print(f"\n{row(*_SIZES, 'when, why and how')}" if compactions else "It has not been compacted.")
    for c in compactions:
        print(row(*_sizes(c), f"{c.time:%Y-%m-%d %H:%M:%S} UTC, {c.reason}, {c.strategy} {c.error or ''}".rstrip()))
    if status.summary:
        print(f"\nSummary:\n{indented(status.summary)}")


def compact(threads: Threads, options: Namespace) -> None:
    def visit(thread_id: str) -> tuple[int, ...] | None:
        status = threads.status(thread_id)
        if options.threads and not status:
            raise UserError(f"it has no message list in channel {options.channel!r}; try --channel")
        if not (status and status.over_trigger):
            return None
        if options.dry_run:
            return status.messages, status.tokens, status.tokens_to_summarize
        if not (done := threads.saver.compact(config_of(thread_id))):
            raise UserError("all of it must stay")
        if done.error:
            threads.fail(f"thread {thread_id!r}: the model failed, so a digest stands in: {done.error}")
        return _sizes(done)

    headings = ("messages", "tokens", "tokens to read") if options.dry_run else _SIZES
    totals = Counter[str]()
    for thread_id, sizes in threads.each(visit, options.threads):
        if not totals:
            tqdm.write(row(*headings, "thread"))
        tqdm.write(row(*sizes, thread_id))
        totals.update(dict(zip(headings, sizes, strict=True)), threads=1)
    print((_DRY_RUN_TOTALS if options.dry_run else _TOTALS).format_map(totals))


def _sizes(done: Compaction) -> tuple[int, ...]:
    return done.messages_before, done.messages_after, done.tokens_before, done.tokens_after


def history(threads: Threads, options: Namespace) -> None:
    _print_messages(threads, options, threads.saver.history)


def _print_messages(threads: Threads, options: Namespace, read: Callable[[RunnableConfig], list[Item]]) -> None:
    with threads.one(options.thread) as (config, _):
        items = read(config)
    for item in items:
        if options.json:
            print(*map(json_line, _as_openai(item)), sep="\n")
        else:
            print(f"{role_of(item)}:\n{indented(full_text_of(item))}")


def _as_openai(item: Item) -> list[dict[str, Any]]:
    """What OpenAI's format has no place for, such as an image by `file_id`, is printed as it is."""
    with suppress(Exception):
        return convert_to_openai_messages([as_message(item)], include_id=True)
    calls = [
        {"type": "function", "id": identity, "function": {"name": name, "arguments": to_json(arguments)}}
        for identity, (name, arguments) in calls_with_ids(item)
    ]
    optional = {"name": field(item, "name"), "tool_call_id": field(item, "tool_call_id"), "tool_calls": calls}
    message = {"role": role_of(item), "content": content_of(item), "id": id_of(item)}
    return [message | {key: value for key, value in optional.items() if value}]


def erase(threads: Threads, options: Namespace) -> None:
    with threads.one(options.thread) as (config, _):
        erased = threads.saver.erase(config, options.ids)
        if options.prune:
            threads.saver.prune([options.thread])
    print(one_line(f"Erased from thread {options.thread}: {', '.join(erased) or 'nothing'}."))
    if erased and not options.prune:
        print("Old checkpoints and archive parts keep the text until the thread is pruned, as --prune does.")
    if unknown := [identity for identity in options.ids if identity not in erased]:
        raise UserError(f"thread {options.thread!r} has no message with the id {', '.join(map(repr, unknown))}")


def restore(threads: Threads, options: Namespace) -> None:
    with threads.one(options.thread) as (config, status):
        length = threads.saver.restore(config)
    print(one_line(f"Restored thread {options.thread}: {status.messages:,} messages before, {length:,} after."))
