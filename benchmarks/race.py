"""Runs contenders on one workload, taking turns, so that whatever else the machine does falls on all alike."""

import contextlib
import gc
import html
import math
import random
import re
import statistics
import time
import tracemalloc
from functools import cached_property

from langchain_core.messages import convert_to_messages

from compacting_saver import CompactingSaver
from compacting_saver.cli.scores import Bill, InView, Prices, Reuse, size_of

from .fakes import Script, summarizer
from .peers import PEERS, VARIANTS, Setup
from .validity import problems

CONFIG = {"configurable": {"thread_id": "benchmark"}, "recursion_limit": 100_000}
_order = random.Random(0)


class Runner:
    """One contender, on a store of its own."""

    def __init__(self, name, store, workload, trigger, keep, model_delay=0.0, summary_delay=0.0, durability=None):
        self.name, self.store, self.workload, self.durability = name, store, workload, durability
        self.script, self.summarizer = Script(workload, model_delay), summarizer(summary_delay)
        self.graph = (PEERS | VARIANTS)[name](Setup(store.connect(), self.script, self.summarizer, trigger, keep))
        self.cpu, self.latency, self.prompt_tokens, self.peaks = [], [], [], []
        self.invalid_prompts, self.last_prompt, self.bill = 0, [], Bill(Prices())

    def take(self, turn, measured=True):
        given = self.script.begin(turn)
        cpu, started = time.process_time(), time.perf_counter()
        self.store.call(self.graph, "invoke", given, CONFIG, durability=self.durability)
        if measured:
            self.cpu.append(time.process_time() - cpu)
            self.latency.append(time.perf_counter() - started)
        model = self.script.model
        self._calls, model.requests, model.replies = zip(model.requests, model.replies, strict=True), [], []

    def trace(self, turn):
        """Take a turn for its peak memory. Tracing is slow, so it is not timed."""
        tracemalloc.start()
        self.take(turn, measured=False)
        self.peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    @cached_property
    def in_view(self):
        return InView(Reuse(self.workload.messages))

    def read_prompts(self, turn):
        recorded = (message for message in turn.replies if message.type == "ai")
        for prompt, reply in self._calls:
            score(self.bill, prompt, reply)
            if original := next(recorded, None):
                score(self.in_view, prompt, original)
            self.prompt_tokens.append(self.bill.tokens)
            self.invalid_prompts += bool(problems(prompt)) or not prompt
            self.last_prompt = prompt

    def flush(self):
        if isinstance(self.graph.checkpointer, CompactingSaver):
            self.store.call(self.graph.checkpointer, "flush")

    def retrievable(self):
        """What can be read back without walking old checkpoints."""
        if isinstance(self.graph.checkpointer, CompactingSaver):
            return self.store.call(self.graph.checkpointer, "history", CONFIG)
        return self.store.call(self.graph, "get_state", CONFIG).values["messages"]

    def results(self):
        said = [_letters(message.text) for message in self.workload.messages if message.text]
        in_view = _letters(" ".join(message.text for message in self.last_prompt))
        read = _letters(" ".join(message.text for request in self.summarizer.requests for message in request))
        kept = {_letters(message.text) for message in convert_to_messages(self.retrievable())}
        live = {_letters(message.text) for message in self.last_prompt}
        evicted = [text for text in said[:-1] if text not in live]
        facts = self.workload.facts
        for request, reply in zip(self.summarizer.requests, self.summarizer.replies, strict=True):
            score(self.bill, request, reply)
        return {
            "contender": self.name,
            "prompt tokens, median": statistics.median(self.prompt_tokens),
            "prompt tokens, worst": max(self.prompt_tokens),
            "billed tokens, thousands": self.bill.total / 1000,
            "prompts that some provider rejects": self.invalid_prompts,
            **spread("CPU ms", self.cpu),
            **spread("latency ms", self.latency),
            "MB stored": self.store.bytes_stored() / 1e6,
            "peak MB in a turn": max(self.peaks) / 1e6 if self.peaks else None,
            "summarizer calls": len(self.summarizer.requests),
            "summarizer tokens": sum(size_of(message) for request in self.summarizer.requests for message in request),
            "evicted text read %": _percent(sum(len(t) for t in evicted if t[-60:] in read), sum(map(len, evicted))),
            "facts in view %": _percent(sum(_letters(fact) in in_view for fact in facts), len(facts)),
            "reused text in view %": _percent(self.in_view.shown, self.in_view.reused),
            "retrievable %": _percent(sum(text in kept for text in said), len(said)),
            "prompt tokens": self.prompt_tokens,
        }


def score(score, prompt, reply):
    score.start()
    score.extend(prompt)
    score.answer(reply)


def _letters(text):
    """Contenders quote and escape text in their own ways."""
    return re.sub(r"\\[nrt]|[\W_]", "", html.unescape(text))


def _percent(part, whole):
    return 100 * part / whole if whole else None


def p95(values):
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def spread(label, seconds):
    measures = {"mean": statistics.mean, "median": statistics.median, "p95": p95, "worst": max}
    return {f"{label}, {name}": 1000 * measure(seconds) for name, measure in measures.items()}


def take_turns(runners, turns, take=Runner.take):
    """In a new order each turn, since whoever follows a heavy contender finds the caches cold."""
    for turn in turns:
        for runner in _order.sample(runners, len(runners)):
            take(runner, turn)


@contextlib.contextmanager
def lined_up(open_store, names, workload, trigger, keep, **options):
    with contextlib.ExitStack() as stack:
        runners = [
            Runner(name, stack.enter_context(open_store()), workload, trigger, keep, **options) for name in names
        ]
        gc.collect()
        gc.freeze()  # or a full collection, of every peer's modules, would fall on one contender by chance
        yield runners
        gc.unfreeze()
        for runner in runners:
            runner.flush()


def race(open_store, workload, trigger, keep, names=tuple(PEERS)):
    """One row of results for each contender."""

    def step(take):
        return lambda runner, turn: (take(runner, turn), runner.read_prompts(turn))

    timed = len(workload.turns) - min(3, len(workload.turns) // 10)
    with lined_up(open_store, names, workload, trigger, keep) as runners:
        take_turns(runners, workload.turns[:timed], step(Runner.take))
        take_turns(runners, workload.turns[timed:], step(Runner.trace))
        return [runner.results() for runner in runners]
