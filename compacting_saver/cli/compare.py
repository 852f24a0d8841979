"""`compare`: what a store's own threads would cost at each trigger, and what would stay in view."""

import heapq
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from tqdm import tqdm

from ..extras import require
from ..plan.messages import as_message
from .commands import Sweep, config_of, saver_for
from .replay import Player, Recording, Replay
from .stores import Database, opened
from .terminal import UserError, json_line, one_line, row

CAVEAT = (
    "The replies are the recorded ones, so this cannot show how a model would act on a shorter prompt. The bill takes "
    "it that the cache never expires. 'In view' is the share of the paths, ids and quoted lines that replies repeat "
    "which their prompt still held, word for word: it does not measure whether a summary is true, or keeps the gist."
)
_USUAL_SUMMARY = " ".join(f"This is note {n} of the summary." for n in range(60))
"""Of about 500 tokens. It stands in for a model's, to find out how much the model will read."""
Row = dict[str, Any]


def compare(options: Namespace) -> int:
    plot = None if options.plot is None else _plot_file(options.plot)
    model = _chat_model(options.summarizer) if options.summarizer else None
    with opened(options.store, writable=False) as database:
        threads, has_failed = _read(database, options)
    if model:
        rehearsal = _replay(threads, options, Player(play=lambda _: AIMessage(_USUAL_SUMMARY)))
        tokens = sum(each["summarizer_tokens"] for each in rehearsal)
        print(one_line(f"{options.summarizer} will read about {tokens:,} tokens. Ctrl-C stops it."), file=sys.stderr)
    recorded = _recorded([*threads.values()])
    rows = [each | recorded for each in _replay(threads, options, model)]
    print("[\n" + ",\n".join(map(json_line, rows)) + "\n]" if options.json else _table(rows, bool(model)))
    if plot:
        _draw(rows, plot)
    return int(has_failed or any(each["failed_summaries"] for each in rows))


def _plot_file(name: str) -> Path:
    require("matplotlib", "plot", "--plot")
    path = Path(name.strip()).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise UserError(f"--plot {name!r} must name a file that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UserError(f"--plot {name!r}: there is no folder {path.parent}")
    return path


def _chat_model(name: str) -> BaseChatModel:
    try:
        model: BaseChatModel = require("langchain.chat_models", "langchain", "--model").init_chat_model(name)
    except ValueError as error:
        raise UserError(f"--model {name!r} could not be created: {error}") from error
    return model


def _read(database: Database, options: Namespace) -> tuple[dict[str, Recording], bool]:
    """The named threads, or else the longest, and whether any thread could not be read."""
    saver, every_thread = saver_for(database, options), Sweep(database, [])

    def length(thread_id: str) -> int | None:
        """In tokens, with what compactions have taken out, but without reading the archive."""
        if not (status := saver.status(config_of(thread_id))):
            return None
        compactions = [c for c in saver.compactions(config_of(thread_id)) if not c.checkpoint_ns]
        return status.tokens + sum(c.tokens_before - c.tokens_after for c in compactions)

    def record(thread_id: str) -> Recording | None:
        recording = Recording([as_message(item) for item in saver.history(config_of(thread_id))])
        if options.threads and not recording.replies:
            raise UserError(f"it has no reply of a model in channel {options.channel!r}")
        return recording if recording.replies else None

    names = options.threads or [
        name for name, _ in heapq.nlargest(options.sample, every_thread.each(length), key=lambda found: found[1])
    ]
    chosen = Sweep(database, names)
    if not (names and (threads := dict(chosen.each(record)))):
        raise UserError(f"found no thread to replay in channel {options.channel!r}; inspect lists the store's threads")
    return threads, every_thread.failures + chosen.failures > 0


def _replay(threads: dict[str, Recording], options: Namespace, model: BaseChatModel | None) -> list[Row]:
    """A row of scores for each trigger, and a last one for no compaction."""
    rows, triggers = [], [*options.triggers, None]
    with tqdm(total=len(threads) * len(triggers), unit="replay", disable=None, leave=False) as progress:
        for trigger in triggers:
            sums: Counter[str] = Counter()
            billed, largest = 0.0, 0
            for thread_id, recording in threads.items():
                replay = Replay(recording, trigger, options.prices, model)
                replay.run()
                summaries = [c for c in replay.compactions if "Digest" in c.strategy or "Summarize" in c.strategy]
                errors = [c.error for c in replay.compactions if c.error]
                if errors:
                    why = f"error: thread {thread_id!r} at {trigger:,}: summaries failed: {len(errors)} ({errors[0]})"
                    tqdm.write(one_line(why), sys.stderr)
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
        "calls": sum(len(thread.replies) for thread in threads),
        "system_tokens": max(thread.system_tokens for thread in threads) if usages else None,
        "recorded_cache_share": sum(reads) / sent if reads and sent else None,
    }


def _table(rows: list[Row], has_model: bool) -> str:
    whole = rows[-1]
    lines = [
        f"Threads: {whole['threads']:,}. Model calls: {whole['calls']:,}. Things reused: {whole['reused']:,}.\n",
        row("trigger", "billed", "largest prompt", "summaries", "in view", "bill against none"),
    ]
    for each in rows:
        in_view = f"{each['in_view']:.1%}" if each["reused"] else "-"
        ratio = f"{each['billed'] / whole['billed']:.2f}x" if whole["billed"] else "-"
        cells = round(each["billed"]), each["largest_prompt"], each["summaries"], in_view, ratio
        lines.append(row(each["trigger"] or "none", *cells))
    lines.append("")
    if not has_model:
        lines.append("Digest wrote the summaries, at no cost. With --model, a model does, and is billed too.")
    if whole["system_tokens"] is None:
        lines.append("No reply has usage_metadata, so a system prompt that is not in the list is left out.")
    else:
        lines.append(
            f"By the replies' usage, the system prompt and tools take up to {whole['system_tokens']:,} tokens."
        )
    if (share := whole["recorded_cache_share"]) is not None:
        lines.append(f"Of the recorded input, {share:.0%} came from the cache. The bills above count no expiry.")
    return "\n".join([*lines, "compare --help says what these scores can and cannot show."])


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
