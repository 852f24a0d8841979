"""The proof: random graphs and random histories, on the wrapper and on the bare saver side by side.

Each seed is one history. Run more with `pytest tests/test_promises.py --seeds=5000`.
"""

import random
import time
from collections import Counter

from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Send, interrupt

from benchmarks.validity import problems
from compacting_saver import ClearToolResults, CompactingSaver, Digest, Summarize, Trim

from .support import CONFIG, DeltaState, TranscriptState, call, filler, result, tokens, transcript, user

STEPS = 30


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


class Boom(Exception):
    pass


def build(shape, state, saver, in_run, failing, requests):
    """The user's text is the script: `<turn> <tool calls> <ask?>`."""

    def model(s):
        requests.append(s["messages"])
        request = next(m for m in reversed(s["messages"]) if m.type == "human" and m.id.startswith("h"))
        turn, calls, _ = request.text.split()[:3]
        done = int(s["messages"][-1].id.split("/")[1]) if s["messages"][-1].id.startswith(f"result{turn}/") else 0
        if turn in failing:
            raise Boom
        final = AIMessage(f"answer {turn}", id=f"a{turn}", response_metadata={"id": f"resp_{turn}"})
        return {"messages": [call(f"{turn}/{done + 1}") if done < int(calls) else final]}

    def tools(s):
        request = next(m for m in reversed(s["messages"]) if m.type == "human" and m.id.startswith("h"))
        if request.text.split()[2] == "ask":
            interrupt("may I?")
        return {"messages": [result(s["messages"][-1].id.removeprefix("call"), filler(40))]}

    def route(s):
        if not s["messages"][-1].tool_calls:
            return []
        return [Send("tools", s)] if shape == "send" else ["tools", "aside"] if shape == "parallel" else "tools"

    builder = StateGraph(state).add_node(model).add_node(tools).add_node("aside", lambda s: None)
    builder.add_node("compact", saver.node() if in_run else lambda s: None)
    builder.add_edge(START, "compact").add_edge("compact", "model").add_edge("tools", "compact")
    builder.add_conditional_edges("model", route, ["tools", "aside"])
    if "subgraph" not in shape:
        return builder.compile(saver)
    sub = builder.compile(checkpointer=True if shape == "lasting subgraph" else None)
    return StateGraph(state).add_node("sub", sub).add_edge(START, "sub").compile(saver)


class Pair:
    def __init__(self, seed, open_store):
        self.rng = rng = random.Random(seed)
        name = f"{rng.choice(['memory', 'memory', 'sqlite', 'postgres'])}-{rng.choice(['sync', 'async'])}"
        self.store, self.bare_store = open_store(name), open_store(name)
        self.shape = rng.choice(["plain", "parallel", "send", "subgraph", "lasting subgraph"])
        self.state = rng.choice(
            [MessagesState, MessagesState, DeltaState, TranscriptState][: 4 if "memory" in name else 3]
        )
        self.durability, self.in_run = rng.choice(["sync", "async", "exit"]), rng.random() < 0.25
        self.is_held_elsewhere = self.shape == "send" or (self.in_run and "subgraph" in self.shape)
        """While the graph waits, the list that it goes on with is in a `Send` or a subgraph."""
        self.settings = {
            "trigger": rng.choice([("messages", 10), ("messages", 15), ("tokens", 400)]),
            "keep": rng.choice([None, ("messages", 1), ("messages", 4), ("tokens", 60)]),
            "strategy": rng.choice([None, None, Digest(), Trim(), [ClearToolResults(), Summarize()]]),
            "background": rng.random() < 0.3,
            "pin": rng.choice([None, lambda message: message.id == "h2"]),
        }
        self.failing, self.requests, self.read, self.points = set(), [], Counter(), []
        self.turn, self.waiting, self.summarizer_is, self.paid_once = 0, None, "fine", True
        self.bare = build(self.shape, self.state, self.bare_store.connect(), False, self.failing, [])
        self.saver = None
        self.restart()
        if rng.random() < 0.5:
            self.update([SystemMessage("Be brief.", id="s")])

    def summarize(self, messages):
        if self.summarizer_is == "failing":
            raise Boom
        time.sleep(0.01 * (self.summarizer_is == "slow"))
        self.read.update(message.id for message in messages if message.id)
        return "notes"

    def both(self, method, *args, config=(CONFIG, CONFIG), **kwargs):
        outcomes = []
        for store, graph, own in zip((self.store, self.bare_store), (self.graph, self.bare), config, strict=True):
            try:
                ordered = (own, *args) if method == "update_state" else (*args, own)
                outcomes.append(
                    "interrupt" if "__interrupt__" in store.call(graph, method, *ordered, **kwargs) else None
                )
            except Boom:
                outcomes.append("error")
        assert outcomes[0] == outcomes[1]
        return outcomes[0]

    def invoke(self, given, **kwargs):
        self.waiting = self.both("invoke", given, durability=self.durability, **kwargs)

    def update(self, messages):
        self.both("update_state", {"messages": messages}, as_node="sub" if "subgraph" in self.shape else "aside")

    def message(self, calls=0, ask=False):
        self.turn += 1
        return user(self.turn, f"{self.turn} {calls} {'ask' if ask else 'go'} {filler(self.rng.randrange(30))}")

    # The operations.

    def plain_turn(self):
        self.invoke({"messages": [self.message()]})

    def tool_turn(self):
        self.invoke({"messages": [self.message(self.rng.randint(1, 4), ask=self.rng.random() < 0.4)]})

    def error(self):
        self.failing.add(str(self.turn + 1))
        self.plain_turn()

    def resume(self):
        self.failing.clear()
        self.invoke(Command(resume=True) if self.waiting == "interrupt" else None)

    def edit(self):
        visible = [m for m in self.list() if m.type == "ai" and not m.tool_calls]
        if visible:
            self.update([AIMessage(f"edited {self.rng.random()}", id=self.rng.choice(visible).id)])
            self.paid_once &= not self.settings["background"]

    def update_state(self):
        self.update([m for _ in range(self.rng.randint(1, 6)) for m in transcript([self.message() and self.turn])])

    def clear(self):
        if self.shape != "lasting subgraph":  # which would hand its own copy back
            self.update([RemoveMessage(REMOVE_ALL_MESSAGES)])

    def fork(self):
        if self.points and self.shape != "lasting subgraph":
            self.paid_once = False
            self.invoke({"messages": [self.message()]}, config=self.rng.choice(self.points))

    def copy(self):
        if self.list():
            self.both("update_state", None, as_node="__copy__")

    def prune(self):
        if self.store.kind == "postgres":
            self.store.call(self.saver, "prune", ["t"])
            self.points.clear()

    def compact(self):
        self.store.call(self.saver, "compact", CONFIG)

    def restart(self):
        if self.saver:
            self.store.call(self.saver, "flush")
            self.paid_once &= not self.waiting  # a summary that no checkpoint could take yet goes with its process
        self.saver = CompactingSaver(self.store.connect(), summarizer=self.summarize, **self.settings)
        self.graph = build(self.shape, self.state, self.saver, self.in_run, self.failing, self.requests)

    def change_summarizer(self):
        self.summarizer_is = self.rng.choice(["fine", "failing", "slow"])

    def step(self):
        anytime = [self.prune, self.compact, self.restart, self.change_summarizer]
        at_rest = [self.edit, self.update_state, self.error, self.fork, self.clear, self.copy]
        turns = [self.resume] * 8 if self.waiting else [self.plain_turn, self.tool_turn] * 5 + at_rest
        operation = self.rng.choice(anytime + turns)
        operation()
        return operation.__name__

    # The promises.

    def list(self):
        return self.store.call(self.graph, "get_state", CONFIG).values.get("messages", [])

    def check(self):
        if flushed := not self.settings["background"] or self.rng.random() < 0.5:
            self.store.call(self.saver, "flush")
        ours, theirs = (
            s.call(g, "get_state", CONFIG) for s, g in ((self.store, self.graph), (self.bare_store, self.bare))
        )
        short, whole = ours.values.get("messages", []), theirs.values.get("messages", [])
        history = self.store.call(self.saver, "history", CONFIG)
        assert history == whole, "lossless"
        assert self.store.call(self.saver, "history", CONFIG, limit=5) == whole[-5:], "paged"
        assert (ours.next, len(ours.interrupts)) == (theirs.next, len(theirs.interrupts)), "invisible"
        assert not problems(short), "valid"
        assert not any(map(problems, self.requests)), "valid when sent"
        self.requests.clear()
        unit, limit = self.settings["trigger"]
        if flushed and whole and not (self.waiting and self.is_held_elsewhere):
            assert (len(short) if unit == "messages" else tokens(short)) < limit, "bounded"
        if self.paid_once:
            assert set(self.read.values()) <= {1}, "paid once"
        if whole and not self.waiting:
            self.points.append((ours.config, theirs.config))


def test_the_promises_hold_after_every_step(seed, open_store, warned):
    pair = Pair(seed, open_store)
    print(pair.store.kind, pair.shape, pair.state.__name__, pair.durability, pair.in_run, pair.settings)
    try:
        for _ in range(STEPS):
            print(pair.step())
            pair.check()
    finally:
        pair.store.call(pair.saver, "flush")
    assert not [warning for warning in warned() if "was not compacted" in warning or "measuring" in warning]
