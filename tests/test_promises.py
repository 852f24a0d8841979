"""The proof: random graphs and random histories, on the wrapper and on the bare saver side by side.

Each seed is one history. Run more with `pytest tests/test_promises.py --seeds=5000`.
"""

import random
import time
from collections import Counter
from itertools import pairwise

from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Send, interrupt

from benchmarks.validity import alternates, problems
from compacting_saver import ClearToolResults, CompactingSaver, Digest, Summarize, Trim

from .support import (
    CONFIG,
    DeltaState,
    TranscriptState,
    Unjoined,
    call,
    filler,
    ids,
    is_ours,
    result,
    tokens,
    transcript,
    user,
)

STEPS = 30
RARE_SEEDS = {
    98: "a paused subgraph goes on under an older summary than its parent's",
    135: "the same, after a restart",
    105: "a joined subgraph hands its list up to a parent that is not joined, with auto_recall",
    115: "after a removal, the summary that comes back leaves the list just over the trigger",
    118: "a node hands back cleared results to a delta channel",
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("seeds")), *RARE_SEEDS}))


class Boom(Exception):
    pass


PLAIN = ["plain", "parallel", "join", "send", "send under another key"]
NESTED = ["subgraph", "lasting subgraph", "sliced subgraph", "sync subgraph", "subgraph that hands off"]


def build(shape, state, saver, has_node, hands_back, failing, requests, is_async):
    """The user's text is the script: `<turn> <tool calls> <ask?> <ids to remove>`."""

    def script(s):
        return next(m for m in reversed(s["messages"]) if m.type == "human" and m.id.startswith("h")).text.split()

    def written(s, message):
        return {"messages": [*s["messages"], message] if hands_back else [message]}

    def tidy(s):
        return {"messages": [RemoveMessage(identity) for identity in script(s)[3].split(",") if identity != "-"]}

    def model(s):
        requests.append(s["messages"])
        turn, calls, *_ = script(s)
        done = int(s["messages"][-1].id.split("/")[1]) if s["messages"][-1].id.startswith(f"result{turn}/") else 0
        if turn in failing:
            raise Boom
        if done < int(calls):
            return written(s, call(f"{turn}/{done + 1}", step=f"{turn}/{done}"))
        final = AIMessage(f"answer {turn}", id=f"a{turn}", response_metadata={"id": f"resp_{turn}"})
        if shape == "subgraph that hands off":
            return Command(graph=Command.PARENT, update={"messages": [*s["messages"], final]})
        return written(s, final)

    def tools(s):
        s = {"messages": s["history"]} if "history" in s else s
        step = s["messages"][-1].id.removeprefix("call")
        if script(s)[2] == "ask" and step.endswith(("/1", "/2", "/9")):
            interrupt("may I?")
        return written(s, result(step, f"{step} {filler(40)}"))

    def route(s):
        if not s["messages"][-1].tool_calls:
            return []
        if shape == "send under another key":
            return [Send("tools", {"history": s["messages"]}), Send("aside", [("alice",), ("bob",)])]
        return [Send("tools", s)] if shape == "send" else ["tools", "aside"] if shape in PLAIN[1:3] else "tools"

    builder = StateGraph(state).add_node(model).add_node(tools).add_node("aside", lambda s: None)
    builder.add_node("compact", saver.node() if has_node else lambda s: None).add_edge("compact", "model")
    builder.add_edge(["tools", "aside"] if shape == "join" else "tools", "compact")
    builder.add_conditional_edges("model", route, ["tools", "aside"])
    if shape in PLAIN:
        return builder.add_node(tidy).add_edge(START, "tidy").add_edge("tidy", "compact").compile(saver)
    sub = builder.add_edge(START, "compact").compile(checkpointer=True if shape == "lasting subgraph" else None)

    def sliced(s):
        return {"messages": sub.invoke(s)["messages"][len(s["messages"]) :]}

    async def asliced(s):
        given = {"messages": s["messages"]}
        returned = sub.invoke(given) if shape == "sync subgraph" else await sub.ainvoke(given)
        return {"messages": returned["messages"][len(s["messages"]) :]}

    node = (asliced if is_async else sliced) if shape in ("sliced subgraph", "sync subgraph") else sub
    parent = StateGraph(state).add_node(tidy).add_node("sub", node)
    return parent.add_edge(START, "tidy").add_edge("tidy", "sub").compile(saver)


class Pair:
    def __init__(self, seed, open_store):
        self.rng = rng = random.Random(seed)
        self.shape = rng.choice(PLAIN + NESTED)
        name = f"{rng.choice(['memory'] * 6 + ['sqlite', 'postgres'])}-{rng.choice(['sync', 'async'])}"
        name = "memory-async" if self.shape == "sync subgraph" else name
        self.store, self.bare_store = open_store(name), open_store(name)
        is_sliced = self.shape in ("sliced subgraph", "sync subgraph")  # which needs a joined run, and no `node()`
        self.is_joined, self.has_node = is_sliced or rng.random() < 0.85, not is_sliced and rng.random() < 0.15
        self.hands_back = rng.random() < 0.25
        states = [DeltaState, TranscriptState if "memory" in name else None] if self.is_joined else []
        self.state = rng.choice([MessagesState, MessagesState, *filter(None, states)])
        self.durability = rng.choice(["sync", "async", "exit"])
        self.settings = {
            "trigger": rng.choice([("messages", 12), ("messages", 16), ("tokens", 400)]),
            "keep": rng.choice([None, ("messages", 1), ("messages", 4), ("tokens", 60)]),
            "strategy": rng.choice([None, None, Digest(), Trim(), [ClearToolResults(), Summarize()]]),
            "background": rng.random() < 0.3,
            "pin": rng.choice([None, lambda message: message.id == "h2"]),
            "full_state": self.is_joined and rng.random() < 0.2,
            "auto_recall": rng.random() < 0.15,
            "time_travel": rng.random() >= 0.3,
        }
        self.failing, self.read, self.points = set(), Counter(), []
        self.requests, self.bare_requests = [], []
        self.turn, self.waiting, self.summarizer_is, self.paid_once = 0, None, "fine", True
        self.bare = self.build(self.bare_store.connect(), False, self.bare_requests)
        self.saver = None
        self.restart()
        if rng.random() < 0.5:
            self.update([SystemMessage("Be brief.", id="s")])

    def build(self, saver, has_node, requests):
        return build(
            self.shape, self.state, saver, has_node, self.hands_back, self.failing, requests, self.store.is_async
        )

    def summarize(self, messages):
        if self.summarizer_is == "failing":
            raise Boom
        time.sleep(0.01 * (self.summarizer_is == "slow"))
        self.read.update(message.id for message in messages if message.id)
        return "notes"

    def both(self, method, *args, config=(CONFIG, CONFIG), **kwargs):
        outcomes = []
        for store, graph, own in zip((self.store, self.bare_store), (self.graph, self.bare), config, strict=True):
            own = {**own, "recursion_limit": 200}
            try:
                outcomes.append(
                    store.call(graph, method, *((own, *args) if method == "update_state" else (*args, own)), **kwargs)
                )
            except Boom:
                outcomes.append("error")
        return outcomes

    def invoke(self, given, config=(CONFIG, CONFIG)):
        before, is_resend = self.bare_list(config[1]), isinstance(given, dict) and len(given["messages"]) > 1
        ours, theirs = self.both("invoke", given, config=config, durability=self.durability)
        assert (ours == "error", "__interrupt__" in ours) == (theirs == "error", "__interrupt__" in theirs)
        self.waiting = "error" if ours == "error" else "interrupt" if "__interrupt__" in ours else None
        if ours == "error" or not self.is_joined or (self.has_node and not self.settings["full_state"]):
            return
        if self.settings["full_state"] or is_resend:
            assert ours["messages"] == theirs["messages"], "the whole result"
        elif isinstance(given, dict):
            added = [m for m in theirs["messages"] if m.id not in ids(before)]
            assert ours["messages"][-len(added) :] == added, "the result has all that the run added"
        assert sum(is_ours(m) and "-note" not in m.id for m in ours["messages"]) <= 1, "one summary"

    def update(self, messages):
        self.both("update_state", {"messages": messages}, as_node="sub" if "subgraph" in self.shape else "aside")

    def message(self, calls=0, ask=False, removes="-"):
        self.turn += 1
        script = f"{self.turn} {calls} {'ask' if ask else 'go'} {','.join(removes)}"
        return user(self.turn, f"{script} {filler(self.rng.randrange(30))}")

    def bare_list(self, config=CONFIG):
        return self.bare_store.call(self.bare, "get_state", config).values.get("messages", [])

    def some_answer(self):
        """Any, so it may be archived."""
        answers = [m for m in self.bare_list() if m.type == "ai" and not m.tool_calls]
        return self.rng.choice(answers) if answers else None

    # The operations.

    def plain_turn(self):
        self.invoke({"messages": [self.message()]})

    def tool_turn(self):
        self.invoke({"messages": [self.message(self.rng.randint(1, 4), ask=self.rng.random() < 0.4)]})

    def long_run(self):
        self.invoke({"messages": [self.message(self.rng.randint(8, 20), ask=self.rng.random() < 0.3)]})

    def resend(self):
        sent, answer = self.bare_list(), self.some_answer()
        if answer and self.rng.random() < 0.4:
            sent = [AIMessage(f"resent {self.rng.random()}", id=m.id) if m.id == answer.id else m for m in sent]
            self.paid_once = False
        if self.is_joined:
            self.invoke({"messages": [*sent, self.message()]})

    def error(self):
        self.failing.add(str(self.turn + 1))
        self.plain_turn()

    def resume(self):
        self.failing.clear()
        self.invoke(Command(resume=True) if self.waiting == "interrupt" else None)

    def edit(self):
        if answer := self.some_answer():
            self.update([AIMessage(f"edited {self.rng.random()}", id=answer.id)])
            self.paid_once = False

    def remove(self):
        if turn := self.some_plain_turn():
            self.update([RemoveMessage(identity) for identity in turn])

    def remove_by_node(self):
        if turn := self.some_plain_turn():
            self.invoke({"messages": [self.message(self.rng.randrange(3), removes=turn)]})

    def switch(self):
        """Turn a setting on or off. The stored list follows when the next run has ended."""
        name = self.rng.choice(["full_state", "auto_recall"])
        if self.is_joined:
            self.settings[name] = not self.settings[name]
            self.restart()
            self.points.clear()
            self.plain_turn()

    def erase(self):
        if turn := self.some_plain_turn():
            self.store.call(self.saver, "flush")
            assert self.store.call(self.saver, "erase", CONFIG, turn) == turn
            self.points.clear()  # it erases from the head itself, where the bare saver gets a new checkpoint
            removals = {"messages": [RemoveMessage(identity) for identity in turn]}
            self.bare_store.call(
                self.bare, "update_state", CONFIG, removals, as_node="sub" if "subgraph" in self.shape else "aside"
            )

    def some_plain_turn(self):
        listed = ids(self.bare_list())
        turns = [[a, b] for a, b in pairwise(listed[:-1]) if a[0] == "h" and b[0] == "a"]
        if turns and self.is_joined and self.shape != "lasting subgraph":  # which would hand its own copy back
            self.paid_once = False
            return self.rng.choice(turns)
        return None

    def update_state(self):
        self.update([m for _ in range(self.rng.randint(1, 6)) for m in transcript([self.message() and self.turn])])

    def clear(self):
        if self.shape != "lasting subgraph":
            self.update([RemoveMessage(REMOVE_ALL_MESSAGES)])

    def fork(self):
        if self.points and self.shape != "lasting subgraph" and self.settings["time_travel"]:
            self.paid_once = False
            self.invoke({"messages": [self.message()]}, config=self.rng.choice(self.points))

    def copy(self):
        if self.bare_list():
            self.both("update_state", None, as_node="__copy__")

    def prune(self):
        self.store.call(self.saver, "prune", ["t"])
        self.points.clear()

    def compact(self):
        self.store.call(self.saver, "compact", CONFIG)
        self.paid_once &= not ("subgraph" in self.shape and self.waiting)  # the subgraph's copy is another list

    def restart(self):
        if self.saver:
            self.store.call(self.saver, "flush")
            self.paid_once &= not self.waiting  # a summary that no checkpoint could take yet goes with its process
        kind = CompactingSaver if self.is_joined else Unjoined
        self.saver = kind(self.store.connect(), summarizer=self.summarize, **self.settings)
        self.graph = self.build(self.saver, self.has_node, self.requests)

    def change_summarizer(self):
        self.summarizer_is = self.rng.choice(["fine", "failing", "slow"])

    def step(self):
        anytime = [self.prune, self.compact, self.restart, self.change_summarizer]
        at_rest = [self.edit, self.remove, self.erase, self.update_state, self.error, self.fork, self.clear, self.copy]
        at_rest += [self.remove_by_node, self.switch]
        turns = [self.plain_turn, self.tool_turn] * 5 + [self.long_run, self.resend] * 2 + at_rest
        operation = self.rng.choice(anytime + ([self.resume] * 8 if self.waiting else turns))
        print(operation.__name__)
        operation()

    # The promises.

    def size(self, messages):
        return len(messages) if self.settings["trigger"][0] == "messages" else tokens(messages)

    def check_prompts(self):
        for ours, theirs in zip(self.requests, self.bare_requests, strict=True):
            assert not problems(ours), "valid when sent"
            assert alternates(ours), "roles alternate"
            originals = {m.id: m.text for m in theirs}
            kept = [m for m in ours if not is_ours(m)]
            assert kept[-1].id == theirs[-1].id, "the newest message is in view"
            assert all(m.text == originals[m.id] or "[ref " in m.text for m in kept), "nothing stale"
            assert [i for i in originals if i in ids(kept)] == ids(kept), "in order"
            if self.is_joined:
                assert self.size(ours) <= 1.25 * self.settings["trigger"][1], "bounded in a run"
        self.requests.clear()
        self.bare_requests.clear()

    def check(self):
        if flushed := not self.settings["background"] or self.rng.random() < 0.5:
            self.store.call(self.saver, "flush")
        history = self.store.call(self.saver, "history", CONFIG)
        ours, theirs = (
            s.call(g, "get_state", CONFIG) for s, g in ((self.store, self.graph), (self.bare_store, self.bare))
        )
        state, whole = ours.values.get("messages", []), theirs.values.get("messages", [])
        assert history == whole, "lossless"
        assert self.store.call(self.saver, "history", CONFIG, limit=5) == whole[-5:], "paged"
        assert (ours.next, len(ours.interrupts)) == (theirs.next, len(theirs.interrupts)), "invisible"
        assert not problems(state), "valid"
        self.check_prompts()
        if self.settings["full_state"]:
            assert state == whole, "the full state"
        elif flushed and whole and not (self.waiting and ("send" in self.shape or not self.is_joined)):
            assert self.size(state) < self.settings["trigger"][1], "bounded"
        if self.paid_once:
            assert set(self.read.values()) <= {1}, "paid once"
        if whole and not self.waiting:
            self.points.append((ours.config, theirs.config))


def test_the_promises_hold_after_every_step(seed, open_store, warned):
    pair = Pair(seed, open_store)
    print(pair.store.kind, pair.store.is_async, pair.shape, pair.state.__name__, pair.durability, pair.settings)
    print(f"{pair.is_joined=} {pair.has_node=} {pair.hands_back=}")
    try:
        for _ in range(STEPS):
            pair.step()
            pair.check()
    finally:
        pair.store.call(pair.saver, "flush")
    expected = ["the summary failed (Boom)", "the summarizer keeps failing"]
    expected += ["could not join"] * (not pair.is_joined)
    assert [warning for warning in warned() if not any(text in warning for text in expected)] == []
