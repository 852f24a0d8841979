"""`compare`: what a store's own threads would cost at each trigger, and what would stay in view."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from heapq import nlargest
from operator import itemgetter
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from tqdm import tqdm

from ..operations import UnknownReducerError, guessed_history
from ..plan.messages import Item
from .commands import UNKNOWN_REDUCER, Threads, config_of
from .replay import Player, Recording, Replay
from .scores import size_of
from .terminal import UserError, print_json_list, row

CAVEAT = (
    "The replies are the recorded ones, so this cannot show how a model would act on a shorter prompt. The bill takes "
    "it that the cache never expires, and that summaries share none of it. 'In view' is the share of the paths, ids "
    "and quoted lines that replies repeat which their prompt still held, word for word: it does not measure whether a "
    "summary is true, or keeps the gist."
)
_USUAL_SUMMARY = " ".join(f"This is note {n} of the summary." for n in range(60))
"""Of about 500 tokens. It stands in for a model's, to find out how much the model will read."""
Row = dict[str, Any]


def compare(threads: Threads, options: Namespace) -> None:
    recordings = _read(threads, options)
    if options.model:
        rehearsal = _replay(recordings, options, Player(play=lambda _: AIMessage(_USUAL_SUMMARY)), threads.fail)
        tokens = sum(each["summarizer_tokens"] for each in rehearsal)
        print(f"The model will read about {tokens:,} tokens. Ctrl-C stops it.", file=sys.stderr)
    recorded = _recorded([*recordings.values()])
    rows = [each | recorded for each in _replay(recordings, options, options.model, threads.fail)]
    if options.json:
        print_json_list(rows)
    else:
        _print_table(rows, bool(options.model))
    if options.plot:
        _draw(rows, options.plot)


def _read(threads: Threads, options: Namespace) -> dict[str, Recording]:
    """The named threads, or else the longest."""
    saver = threads.saver

    def guess(thread_id: str) -> list[Item]:
        """Good enough for scores, which show no text."""
        if not (items := guessed_history(saver._scope(config_of(thread_id)))):
            raise UserError(f"the writes to its DeltaChannel {options.channel!r} cannot be merged as messages")
        return items

    def length(thread_id: str) -> int | None:
        """In tokens, with what compactions have taken out. The log says how much, so the archive is seldom read."""
        try:
            if not (status := saver.status(config_of(thread_id))):
                return None
        except UnknownReducerError:
            return sum(map(size_of, guess(thread_id)))
        compactions = [c for c in saver.compactions(config_of(thread_id)) if not c.checkpoint_ns]
        return status.tokens + sum(c.tokens_before - c.tokens_after for c in compactions)

    def record(thread_id: str) -> Recording | None:
        try:
            recording = Recording(saver.history(config_of(thread_id)))
        except UnknownReducerError as error:
            if options.model:
                raise UserError(f"{UNKNOWN_REDUCER}, or else leave --model out") from error
            recording = Recording(guess(thread_id), is_guess=True)
        if options.threads and not recording.replies:
            raise UserError(f"it has no reply of a model in channel {options.channel!r}")
        return recording if recording.replies else None

    names = options.threads or [name for name, _ in nlargest(options.sample, threads.each(length), key=itemgetter(1))]
    if not (names and (recordings := dict(threads.each(record, names)))):
        hint = "" if threads.has_failed else "; inspect lists the store's threads"
        raise UserError(f"there is no thread to replay in channel {options.channel!r}{hint}")
    return recordings


def _replay(
    recordings: dict[str, Recording], options: Namespace, model: BaseChatModel | None, fail: Callable[[str], None]
) -> list[Row]:
    """A row of scores for each trigger, and a last one for no compaction."""
    rows, triggers = [], [*options.triggers, None]
    with tqdm(total=len(recordings) * len(triggers), unit="replay", disable=None, leave=False) as progress:
        for trigger in triggers:
            sums: Counter[str] = Counter()
            billed, largest = 0.0, 0
            for thread_id, recording in recordings.items():
                replay = Replay(recording, trigger, options.prices, model)
                replay.run()
                summaries = [c for c in replay.compactions if "Digest" in c.strategy or "Summarize" in c.strategy]
                errors = [c.error for c in replay.compactions if c.error]
                if errors:
                    fail(f"thread {thread_id!r} at {trigger:,}: summaries failed: {len(errors)} ({errors[0]})")
                billed += replay.bill.total + replay.summaries_bill.total
                largest = max(largest, replay.bill.largest_prompt)
                sums.update(
                    summaries=len(summaries),
                    failed_summaries=len(errors),
                    summarizer_tokens=replay.summaries_bill.tokens_sent,
                    reused=replay.in_view.reused,
                    shown=replay.in_view.shown,
                )
                progress.update()
            shown = sums.pop("shown")
            scores = {"billed": round(billed, 6), "in_view": shown / sums["reused"] if sums["reused"] else 1.0}
            rows.append({"trigger": trigger, **scores, "largest_prompt": largest, **sums})
    return rows


def _recorded(threads: list[Recording]) -> Row:
    """What the threads themselves say, whatever the trigger. None where no reply says it."""
    usages = [usage for thread in threads for usage in thread.usage.values()]
    reads = [read for u in usages if (read := (u.get("input_token_details") or {}).get("cache_read")) is not None]
    sent = sum(usage.get("input_tokens", 0) for usage in usages)
    return {
        "threads": len(threads),
        "guessed_threads": sum(thread.is_guess for thread in threads),
        "calls": sum(len(thread.replies) for thread in threads),
        "system_tokens": max(thread.system_tokens for thread in threads) if usages else None,
        "recorded_cache_share": sum(reads) / sent if reads and sent else None,
    }


def _print_table(rows: list[Row], has_model: bool) -> None:
    whole = rows[-1]
    print(f"Threads: {whole['threads']:,}. Model calls: {whole['calls']:,}. Things reused: {whole['reused']:,}.\n")
    print(row("trigger", "billed", "largest prompt", "summaries", "in view", "bill against none"))
    for each in rows:
        in_view = f"{each['in_view']:.1%}" if each["reused"] else "-"
        ratio = f"{each['billed'] / whole['billed']:.2f}x" if whole["billed"] else "-"
        cells = round(each["billed"]), each["largest_prompt"], each["summaries"], in_view, ratio
        print(row(each["trigger"] or "none", *cells))
    print()
    if guessed := whole["guessed_threads"]:
        print(f"Threads in a DeltaChannel whose reducer is unknown here: {guessed:,}. Their writes were merged by id.")
    if not any(each["summaries"] for each in rows):
        print("No thread got a summary at these triggers. Try lower --triggers.")
    elif not has_model:
        print("Digest wrote the summaries, at no cost. With --model, a model does, and is billed too.")
    if whole["system_tokens"] is None:
        print("No reply has usage_metadata, so a system prompt that is not in the list is left out.")
    else:
        print(f"By the replies' usage, the system prompt and tools take up to {whole['system_tokens']:,} tokens.")
    if (share := whole["recorded_cache_share"]) is not None:
        print(f"Of the recorded input, {share:.0%} came from the cache. The bills above count no expiry.")
    print("compare --help says what these scores can and cannot show.")


def _draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    points = [(each["billed"], 100 * each["in_view"]) for each in rows]
    axes.plot(*zip(*points, strict=True), color="lightgray")
    for i, (each, point) in enumerate(zip(rows, points, strict=True)):
        label = f"{each['trigger']:,}" if each["trigger"] else "no compaction"
        # Each ring is wider than the last, since triggers that no thread reaches share a point.
        axes.plot(*point, "o", label=label, markersize=6 + 14 * i / len(rows), fillstyle="none", markeredgewidth=1.5)
    axes.margins(0.1)
    axes.set(title="The bill against what stays in view", xlabel="billed", ylabel="in view when reused, %")
    axes.set_yticks([tick for tick in axes.get_yticks() if max(0, axes.get_ylim()[0]) <= tick <= 100])
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="trigger", loc="outside right center", frameon=False, labelspacing=1.2)
    figure.savefig(path, dpi=120)
