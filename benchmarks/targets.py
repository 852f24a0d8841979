"""The figures that the project is held to. Each is a ratio between runs that took turns."""

import itertools
import statistics
import time
from functools import partial

from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from compacting_saver import CompactingSaver
from compacting_saver.cli.scores import Bill, Prices

from .fakes import Script
from .operations import swollen_thread
from .peers import BARE, MIDDLEWARE, OURS, PRUNING, UNTRIMMED
from .race import CONFIG, Runner, lined_up, p95, score, take_turns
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
        for label, runner, cpu, size in [
            ("ours", ours, None if theirs.store.kind == "memory" else 0.85, 0.8),
            ("ours with DeltaChannel", delta, None, 0.07),
            ('ours with durability="exit"', on_exit[1], None, None),
            ("the middleware with DeltaChannel", their_delta, None, None),
            ('the middleware with durability="exit"', on_exit[0], None, None),
        ]:
            yield _row(f"CPU, {label} / the middleware", sum(runner.cpu) / sum(theirs.cpu), cpu)
            yield _row(
                f"bytes, {label} / the middleware", runner.store.bytes_stored() / theirs.store.bytes_stored(), size
            )


def realistic(open_store, quick):
    """Results of 2,000 tokens, at the default trigger."""
    work = synthetic("realistic", 30 if quick else 200)
    with lined_up(open_store, [UNTRIMMED, OURS, PRUNING], work, ("tokens", 32_000), ("tokens", 8_000)) as runners:
        take_turns(runners, work.turns, lambda runner, turn: (runner.take(turn), runner.read_prompts(turn)))
        theirs, ours, pruning = (runner.results() for runner in runners)
        for label, row in (("", ours), (" with time_travel=False", pruning)):
            for measure, key in (("CPU", "CPU ms, mean"), ("bytes", "MB stored")):
                yield _row(f"{measure}{label}, realistic prompts / the middleware", row[key] / theirs[key])
        for key in ("billed tokens, thousands", "prompt tokens, median"):
            yield _row(f"{key}, realistic prompts / the middleware", ours[key] / theirs[key])


def sharing(open_store, quick):
    """The bill where the agent's own model writes the summaries, against another model at the same price."""
    work, bills = synthetic("realistic", 40 if quick else 200), []
    for shares in (True, False):
        script, bill = Script(work), Bill(Prices())
        model, play = script.model, script.model.respond
        model.respond = lambda sent, play=play: (
            AIMessage("word " * 600) if "Write the notes" in sent[-1].text else play(sent)
        )
        writer = model if shares else model.model_copy()  # which keeps the same log of requests
        with open_store() as store:
            saver = CompactingSaver(store.connect(), writer, trigger=("tokens", 32_000))
            graph = create_agent(model, script.tools, system_prompt="word " * 5000, checkpointer=saver)
            for turn in work.turns:
                store.call(graph, "invoke", script.begin(turn), CONFIG)
        for request, reply in zip(model.requests, model.replies, strict=True):
            score(bill, request, reply)
        bills.append(bill.total)
    yield _row("the bill with summaries that share the cache / a separate summarizer", bills[0] / bills[1], 0.9)


def long_run(open_store, quick):
    """One run of many calls. A step is held up for as long as its pause exceeds the bare saver's longest."""
    work, limits = synthetic("long-run", 150 if quick else 400), (("tokens", 16_000), ("tokens", 4_000))
    with lined_up(open_store, [UNTRIMMED, OURS], work, *limits) as (theirs, ours):
        take_turns([theirs, ours], work.turns)
        assert theirs.summarizer.requests, "the run was meant to be compacted"
        on_sqlite = ours.store.kind == "sqlite"
        yield _row("CPU in one long run / the middleware", ours.cpu[0] / theirs.cpu[0], 0.85 if on_sqlite else None)
        ratio = ours.store.bytes_stored() / theirs.store.bytes_stored()
        yield _row("bytes in one long run / the middleware", ratio, 0.9 if on_sqlite else None)
    if quick:
        return
    work, limits = synthetic("long-run", 100), (("tokens", 4_000), ("tokens", 1_000))
    with lined_up(open_store, [BARE, UNTRIMMED, OURS], work, *limits, model_delay=0.2, summary_delay=1) as runners:
        take_turns(runners, work.turns)
        usual, theirs, ours = (runner.script.model.pauses for runner in runners)
        held = [sum(max(0, pause - max(usual)) for pause in pauses) for pauses in (ours, theirs)]
        yield _row("time that steps are held up, 0.2 s model, 1 s summarizer / the middleware", held[0] / held[1], 0.1)


def storage(open_store, quick):
    work = synthetic("tool-heavy", 70 if quick else 200)
    with lined_up(open_store, [MIDDLEWARE, PRUNING], work, TRIGGER, KEEP) as (theirs, ours):
        take_turns([theirs, ours], work.turns)
        ratio = ours.store.bytes_stored() / theirs.store.bytes_stored()
        yield _row("bytes with time_travel=False / the middleware", ratio, 0.05)
        yield _row("CPU with time_travel=False / the middleware", sum(ours.cpu) / sum(theirs.cpu))
        yield _row("latency with time_travel=False / the middleware", sum(ours.latency) / sum(theirs.latency))


def below_the_trigger(open_store, quick):
    """With the default trigger, which has to count tokens. The median of each turn's ratio sets pauses aside."""
    usual = [("chat", 5, ""), ("chat", 80, ""), ("tool-heavy", 80, "")]
    for name, turns, variant in [*usual, ("chat", 80, ", DeltaChannel"), ("chat", 80, ", dicts")]:
        ratios = []
        for seed in range((40 if quick else 240) // turns or 1):
            work = synthetic(name, turns, seed)
            with lined_up(open_store, [BARE + variant, OURS + variant], work, ..., None) as (bare, ours):
                take_turns([bare, ours], work.turns)
                assert not ours.summarizer.requests, "the thread was meant to stay below the trigger"
                ratios += [a / b for a, b in zip(ours.cpu, bare.cpu, strict=True)]
        measure = f"CPU below the trigger, {turns} turns of {name}{variant} / the bare saver"
        yield _row(measure, statistics.median(ratios), 1.05)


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
    """An old and a young thread take turns, over whole cycles of compaction. With time_travel=False."""
    ages, cycle, limits = ([300] if quick else [2_000, 10_000]), 40, (("messages", 100), ("messages", 19))
    work = synthetic("chat", ages[-1] + 11 * cycle)
    steps = [Runner.take] * cycle * (1 if quick else 4) + [Runner.trace] * cycle
    turns, unmeasured = iter(work.turns), partial(Runner.take, measured=False)

    def compare(old, when):
        with lined_up(open_store, [PRUNING], work, *limits) as (young,):
            take_turns([young], work.turns[:100], unmeasured)
            old.cpu, old.latency, old.peaks = [], [], []
            for n, (step, turn) in enumerate(zip(steps, work.turns[100:], strict=False)):
                for runner, its_turn in [(young, turn), (old, next(turns))][:: 1 if n % 2 else -1]:
                    step(runner, its_turn)
            for label, measure in (("CPU", "cpu"), ("latency", "latency"), ("peak memory", "peaks")):
                yield _row(
                    f"{label}, {when} / turn 100", sum(getattr(old, measure)) / sum(getattr(young, measure)), 1.15
                )

    with lined_up(open_store, [PRUNING], work, *limits) as (old,):
        taken = 0
        for age in ages:
            take_turns([old], itertools.islice(turns, age - taken), unmeasured)
            yield from compare(old, f"turn {age:,}")
            taken = age + len(steps)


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


def headline(open_store, quick):
    """For the README's plot: the wait at each step of one long run, and the bytes as a thread goes on."""
    work, limits = synthetic("long-run", 30 if quick else 100), (("tokens", 4_000), ("tokens", 1_000))
    with lined_up(open_store, [UNTRIMMED, OURS], work, *limits, model_delay=0.2, summary_delay=1) as runners:
        take_turns(runners, work.turns)
        waits = {runner.name: runner.script.model.pauses for runner in runners}
    work = synthetic("realistic", 30 if quick else 200)
    with lined_up(open_store, [UNTRIMMED, OURS, PRUNING], work, ("tokens", 32_000), ("tokens", 8_000)) as runners:
        stored = {runner.name: [0] for runner in runners}
        for start in range(0, len(work.turns), 10):
            take_turns(runners, work.turns[start : start + 10])
            for runner in runners:
                stored[runner.name].append(runner.store.bytes_stored() / 1e6)
    return waits, stored
