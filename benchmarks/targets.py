"""The figures that the project is held to. Each is a ratio between runs that took turns."""

import itertools
import statistics
import time
from functools import partial

from compacting_saver import CompactingSaver

from .operations import swollen_thread
from .peers import BARE, MIDDLEWARE, OURS
from .race import CONFIG, Runner, lined_up, p95, take_turns
from .workloads import synthetic

TRIGGER, KEEP = ("messages", 240), ("messages", 20)
CYCLE = 55
"""Turns of four messages from one compaction to the next."""


def _row(measure, ratio, target=None, **more):
    met = None if target is None else ratio <= target
    return {"measure": measure, "ratio": ratio, "at most": target, "met": met, **more}


def cost(open_store, quick):
    """CPU and bytes against the middleware."""
    work = synthetic("tool-heavy", 60 + CYCLE * (1 if quick else 6))
    names = [MIDDLEWARE, OURS, "ours, DeltaChannel", f"{MIDDLEWARE}, DeltaChannel"]
    with (
        lined_up(open_store, names, work, TRIGGER, KEEP) as runners,
        lined_up(open_store, names[:2], work, TRIGGER, KEEP, durability="exit") as on_exit,
    ):
        take_turns(runners + on_exit, work.turns)
        theirs, ours, delta, their_delta = runners
        on_sqlite = theirs.store.kind == "sqlite"
        for label, runner, cpu, size in [
            ("ours", ours, 0.8 if on_sqlite else None, 0.8),
            ("ours with DeltaChannel", delta, None, 0.07),
            ('ours with durability="exit"', on_exit[1], None, None),
            ("the middleware with DeltaChannel", their_delta, None, None),
            ('the middleware with durability="exit"', on_exit[0], None, None),
        ]:
            yield _row(f"CPU, {label} / the middleware", sum(runner.cpu) / sum(theirs.cpu), cpu)
            yield _row(
                f"bytes, {label} / the middleware", runner.store.bytes_stored() / theirs.store.bytes_stored(), size
            )


def below_the_trigger(open_store, quick):
    """With the default trigger, which has to count tokens. The median of each turn's ratio sets pauses aside."""
    for name, turns in (("chat", 5), ("chat", 80), ("tool-heavy", 80)):
        ratios = []
        for seed in range((40 if quick else 240) // turns or 1):
            work = synthetic(name, turns, seed)
            with lined_up(open_store, [BARE, OURS], work, ..., None) as (bare, ours):
                take_turns([bare, ours], work.turns)
                assert not ours.summarizer.requests, "the thread was meant to stay below the trigger"
                ratios += [a / b for a, b in zip(ours.cpu, bare.cpu, strict=True)]
        yield _row(f"CPU below the trigger, {turns} turns of {name} / the bare saver", statistics.median(ratios), 1.05)


def waiting(open_store, quick):
    """With a summarizer that takes a second. A trigger of 40 messages makes one turn in eight or nine a compaction."""
    work = synthetic("tool-heavy", 25 if quick else 100)
    with lined_up(
        open_store, [MIDDLEWARE, "ours, background"], work, ("messages", 40), ("messages", 8), summary_delay=1
    ) as (theirs, ours):
        take_turns([theirs, ours], work.turns)
        yield _row(
            "p95 turn, 1 s summarizer, background=True / the middleware", p95(ours.latency) / p95(theirs.latency), 0.1
        )

    # The model takes a second too, on the turns that count. The fifth question is the ninth message.
    work, added = synthetic("chat", 5), {MIDDLEWARE: [], OURS: []}
    for _ in range(1 if quick else 5):
        with lined_up(open_store, [BARE, *added], work, ("messages", 9), ("messages", 3), summary_delay=1) as runners:
            take_turns(runners, work.turns[:-1])
            for runner in runners:
                runner.script.model.delay = 1
            take_turns(runners, work.turns[-1:])
            for runner in runners[1:]:
                assert len(runner.summarizer.requests) == 1, "the last turn was meant to compact"
                added[runner.name].append(runner.latency[-1] - runners[0].latency[-1])
    ratio = statistics.median(added[OURS]) / statistics.median(added[MIDDLEWARE])
    yield _row("time that a compaction adds to invoke / the middleware's", ratio, 0.1)


def ageing(open_store, quick):
    """An old and a young thread take turns, over whole cycles of compaction."""
    ages, cycle, limits = ([300] if quick else [2_000, 10_000]), 40, (("messages", 100), ("messages", 19))
    work = synthetic("chat", ages[-1] + 11 * cycle)
    steps = [Runner.take] * cycle * (1 if quick else 4) + [Runner.trace] * cycle
    turns, unmeasured = iter(work.turns), partial(Runner.take, measured=False)

    def compare(old, when):
        with lined_up(open_store, [OURS], work, *limits) as (young,):
            take_turns([young], work.turns[:100], unmeasured)
            old.cpu, old.latency, old.peaks = [], [], []
            for n, (step, turn) in enumerate(zip(steps, work.turns[100:], strict=False)):
                for runner, its_turn in [(young, turn), (old, next(turns))][:: 1 if n % 2 else -1]:
                    step(runner, its_turn)
            for label, measure in (("CPU", "cpu"), ("latency", "latency"), ("peak memory", "peaks")):
                yield _row(
                    f"{label}, {when} / turn 100", sum(getattr(old, measure)) / sum(getattr(young, measure)), 1.15
                )

    with lined_up(open_store, [OURS], work, *limits) as (old,):
        taken = 0
        for age in ages:
            take_turns([old], itertools.islice(turns, age - taken), unmeasured)
            yield from compare(old, f"turn {age:,}")
            taken = age + len(steps)
        if old.store.kind == "postgres":
            old.store.call(old.graph.checkpointer, "prune", [CONFIG["configurable"]["thread_id"]])
            old.store.sql("VACUUM ANALYZE checkpoints, checkpoint_blobs, checkpoint_writes")
            yield from compare(old, f"turn {ages[-1]:,} after prune")


def paging(open_store, quick):
    with open_store() as short, open_store() as long:
        savers, seconds = [], ([], [])
        for store, messages in ((short, 2_000), (long, 20_000)):
            saver = CompactingSaver(store.connect(), summarizer=lambda _: "notes", trigger=TRIGGER, keep=KEEP)
            swollen_thread(store, saver, messages, step=250)
            savers.append((store, saver))
        for _ in range(10 if quick else 50):
            for (store, saver), times in zip(savers, seconds, strict=True):
                started = time.perf_counter()
                assert len(store.call(saver, "history", CONFIG, limit=150)) == 150
                times.append(time.perf_counter() - started)
    yield _row(
        "history(limit=150), 20,000 messages / 2,000", statistics.median(seconds[1]) / statistics.median(seconds[0]), 2
    )
