"""The pieces that a digest is made of, and its written form: a line for each speaker's run of excerpts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from langchain_core.messages import BaseMessage

from .cues import RULE
from .messages import calls_of, parse_arguments, parse_json, speakers, text_of
from .words import identifiers, sentences

EARLIER = "earlier summary"
_GAP = " … "
_LINE = re.compile(rf'(user|assistant|system|{EARLIER}|assistant called \S+): (.+)|(tool \S* ?returned): "(.+)"')
_CLAUSE = re.compile(
    r"(\s[-–—…]\s|;\s|,? (?:and|but) (?=(?:I|my|it|we|they)\b)|, (?=(?:so|which)\b)|(?<=\])\s|\s(?=\[))"
)
_LEAD_IN = re.compile(
    r"(?:(?:[-*•]|oh|ah|well|wow|hey|hi|yeah|yep|yup|so|and|also|plus|anyway|btw),? )*", re.IGNORECASE
)
_LONGEST = 280
_READ_OF_EACH_END = 30_000
_VALUES_PER_EXCERPT = 5


@dataclass(frozen=True, slots=True)
class Excerpt:
    speaker: str
    text: str
    follows: str | None = field(default=None, compare=False)
    joint: str = field(default="", compare=False)
    """What stood between it and the clause that it `follows`, so that a sentence kept whole reads as it was said."""

    @property
    def is_data(self) -> bool:
        """It comes from a tool's arguments or result."""
        return self.speaker.startswith(("tool", "assistant called"))


def from_messages(messages: Sequence[BaseMessage]) -> Iterator[Excerpt]:
    for message, (role, tool) in zip(messages, speakers(messages), strict=True):
        text = text_of(message)
        if role == "tool":
            data = parse_json(text)
            speaker = " ".join(filter(None, ["tool", _one_word(tool), "returned"]))
            yield from _prose(speaker, text) if data is None else _fields(speaker, data)
            continue
        yield from _prose(role, text)
        for name, args in calls_of(message):
            speaker = f"assistant called {_one_word(name) or 'tool'}"
            yield from _fields(speaker, parse_arguments(args))


def from_digest(text: str) -> Iterator[Excerpt]:
    """Read `render`'s output back. Any other summary, such as a model's, is taken sentence by sentence."""
    lines = [_LINE.fullmatch(line) for line in text.split("\n")]
    if not all(lines):
        yield from _prose(EARLIER, text)
        return
    for line in filter(None, lines):
        for piece in (line[2] or line[4]).split(_GAP):
            yield from _prose(line[1] or line[3], piece)


def render(excerpts: Sequence[Excerpt]) -> str:
    """No excerpt holds a line break, so a tool's text cannot start a line and pass for the user's."""
    lines = []
    for speaker, group in groupby(excerpts, key=lambda excerpt: excerpt.speaker):
        run = list(group)
        text = run[0].text + "".join((b.joint if b.follows == a.text else _GAP) + b.text for a, b in pairwise(run))
        lines.append(f'{speaker}: "{text}"' if speaker.startswith("tool") else f"{speaker}: {text}")
    return "\n".join(lines)


def _one_word(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)


def _prose(speaker: str, text: str) -> Iterator[Excerpt]:
    if len(text) > 2 * _READ_OF_EACH_END:
        text = f"{text[:_READ_OF_EACH_END]}\n{text[-_READ_OF_EACH_END:]}"
    for sentence in sentences(text):
        pieces = _CLAUSE.split(sentence)
        if len(pieces) > 1 and RULE.search(sentence):
            pieces = [sentence]  # a rule stays whole, with its exceptions
        previous = None
        for joint, clause in zip(["", *pieces[1::2]], pieces[::2], strict=True):
            lead_in = found[0] if (found := _LEAD_IN.match(clause)) else ""
            for piece in _in_lengths(clause.removeprefix(lead_in)):
                yield Excerpt(speaker, piece.strip(), previous, joint + lead_in)
                previous, joint, lead_in = piece.strip(), " " * piece.endswith(" "), ""


def _in_lengths(clause: str) -> Iterator[str]:
    while clause.strip():
        breaks = (clause.rfind(mark, _LONGEST // 3, _LONGEST) + len(mark) for mark in (", ", "，", "、", " "))
        end = next((end for end in breaks if end > _LONGEST // 3), _LONGEST) if len(clause) > _LONGEST else _LONGEST
        yield clause[:end]
        clause = clause[end:]


def _fields(speaker: str, data: Any) -> Iterator[Excerpt]:
    """JSON as `key=value`. Where a key repeats, only its identifiers are listed: other values need their record."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    for key, value in _leaves(data):
        values[key].append(value)
    for key, found in values.items():
        label = f"{key}=" if key else ""
        if len(found) == 1:
            yield from _prose(speaker, label + found[0]) if found[0] else ()
            continue
        names = [*dict.fromkeys(name for value in found for name in identifiers(value[:_READ_OF_EACH_END]))]
        for i in range(0, len(names), _VALUES_PER_EXCERPT):
            yield Excerpt(speaker, label + ", ".join(names[i : i + _VALUES_PER_EXCERPT]))
        yield from (piece for value in found if value.count(" ") > 3 for piece in _prose(speaker, value))


def _leaves(data: Any) -> Iterator[tuple[str, str]]:
    stack = [("", data)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            for name, inner in reversed(value.items()):
                # A key that is itself an identifier is data about its parent.
                is_data = bool(identifiers(str(name))) and sum(map(str.isdigit, str(name))) > 2
                stack += [(key, inner), (key, name)] if is_data else [(_one_word(str(name))[:40], inner)]
        elif isinstance(value, list | tuple):
            stack += [(key, inner) for inner in reversed(value)]
        elif value is not None:
            yield key, str(value)
