"""Threads to replay: seeded synthetic ones with planted facts, and recorded ones from a folder."""

import json
import random
from dataclasses import dataclass, field

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages

_WORDS = """
    account address afternoon agree answer arrive balance before bridge budget cancel change check coffee compare
    confirm cost country delay deliver detail early evening explain family finish follow garden history invoice
    journey kitchen later letter market meeting morning number office order parcel people perhaps picture place plan
    problem question reason receipt refund remember report return schedule service station street summer ticket travel
    update weather the a of to and in for with that is was on it this we you
""".split()  # noqa: SIM905
FACT = "My {} code is {}."
FACT_PATTERN = r"My \w+ code is \w+\."


@dataclass
class Turn:
    given: list
    """What the caller sends."""
    replies: list = field(default_factory=list)
    """What the model and the tools then say, in order."""


@dataclass
class Workload:
    name: str
    turns: list
    facts: list = field(default_factory=list)

    @property
    def messages(self):
        return [message for turn in self.turns for message in (*turn.given, *turn.replies)]


def _prose(rng, words):
    sentences = [" ".join(rng.choices(_WORDS, k=10)).capitalize() + "." for _ in range(max(1, words // 10))]
    return " ".join(sentences)


def _rows(rng, count):
    return json.dumps(
        [
            {"sku": f"P{rng.randrange(10**5):05}", "price": rng.randrange(999), "note": _prose(rng, 10)}
            for _ in range(count)
        ]
    )


def synthetic(name, length, seed=0):
    """`length` turns; for "long-run", that many tool calls in one turn. Ten facts are planted along the way.

    A result has about 100 tokens. It has about 2,000 in "realistic", and in every fifth turn of "large-results".
    """
    rng, turns, facts = random.Random(f"{name}{seed}"), [], []
    for n in range(length):
        fact = (
            FACT.format(rng.choice(_WORDS[:50]), f"K{rng.randrange(10**5):05}") if n % max(1, length // 10) == 0 else ""
        )
        facts += [fact] if fact else []
        if name != "long-run" or not turns:
            turns.append(Turn([HumanMessage(f"{_prose(rng, 20)} {fact}".strip(), id=f"h{n}")]))
        if name != "chat":
            rows = _rows(rng, 60 if name == "realistic" or (name == "large-results" and n % 5 == 0) else 3)
            call = {"name": "lookup", "args": {"query": _prose(rng, 10)}, "id": f"c{n}"}
            result = f"{fact} {rows}".strip() if name == "long-run" else rows
            turns[-1].replies += [
                AIMessage("", tool_calls=[call], id=f"call{n}"),
                ToolMessage(result, tool_call_id=f"c{n}", name="lookup"),
            ]
        if name != "long-run" or n == length - 1:
            turns[-1].replies.append(AIMessage(_prose(rng, 50), id=f"a{n}"))
    return Workload(name, turns, facts)


SYNTHETIC = ("chat", "tool-heavy", "large-results", "realistic", "long-run")


def recorded_threads(folder):
    """Each line of each `*.jsonl` file is `{"id": ..., "messages": [OpenAI-style dicts]}`."""
    for path in sorted(folder.glob("*.jsonl")):
        lines = enumerate(path.read_bytes().splitlines(), 1)
        yield path.stem, [_thread(line, f"{path}, line {number}") for number, line in lines if line.strip()]


class BadData(ValueError):
    pass


def _thread(line, where):
    try:
        thread = json.loads(line)
        if not (isinstance(thread, dict) and isinstance(thread.get("messages"), list) and thread["messages"]):
            raise ValueError('it must be an object with a list of "messages"')
        convert_to_messages(thread["messages"])
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise BadData(f"{where}: {str(error).splitlines()[0]}") from None
    return thread


def turns_of(messages):
    """Cut a transcript into runs: each ends with an assistant message that calls no tool, or with the transcript."""
    turns = [Turn([])]
    for message in convert_to_messages(messages):
        last = turns[-1].replies[-1:]
        if last and (message.type in ("human", "system") or (last[0].type == "ai" and not last[0].tool_calls)):
            turns.append(Turn([]))
        is_reply = turns[-1].given and message.type in ("ai", "tool")
        (turns[-1].replies if is_reply else turns[-1].given).append(message)
    return turns


def recorded(folder):
    """The longest thread of each file."""
    for name, threads in recorded_threads(folder):
        yield Workload(name, turns_of(max((thread["messages"] for thread in threads), key=len, default=[])))
