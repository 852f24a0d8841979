"""`Digest`: a summary made of excerpts, chosen without a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from langchain_core.messages import BaseMessage

from ..plan.content import text_of
from ..plan.messages import calls_of
from ..plan.tokens import estimate
from ..plan.words import COMMON, UNSPACED_RUN, identifiers, pairs, without_secrets
from . import cues
from .lines import BESIDE, CALL, EARLIER, HEADING, LONGEST_PIECE, PLAN, Line, lines_of
from .simple import Span

Excerpt: TypeAlias = tuple[Line, Sequence[int]]
"""Some pieces of a line, which are kept together or not at all."""

_CALL_TOKENS_BESIDE = 300
"""There are always more calls than room, and these lines go into every prompt and every checkpoint."""
_WORD = re.compile(r"\w+")
_SMALL_NUMBER = re.compile(r"\b\d{1,3}\b")


@dataclass(frozen=True)
class Digest:
    """Keep the user's words, the newest plan and a line for each tool call: word for word, in order, and attributed.

    It works offline, the same input gives the same digest, and it reads only the span and the previous summary.
    """

    def __call__(self, span: Span, /) -> str:
        messages = span.originals()
        choice = _Choice(lines_of(span.summary, messages), span.max_tokens - estimate(HEADING))
        choice.take(choice.plan(), 0.3)
        choice.take(choice.rules(), 0.5)
        choice.take(choice.pieces_of(EARLIER), 0.7)
        is_chat = _is_between_two_people(messages)
        choice.take(choice.telling("user", cue=cues.STATED), 0.25 if is_chat else 0.5)
        choice.take(choice.calls(failed=True), 0.25)
        if is_chat:
            choice.take(choice.telling("user"), 0.4)
            choice.take(choice.telling("user", "assistant"))
        else:
            choice.take(choice.identified(), 0.5)
            choice.take(choice.telling("user", cue=cues.FIRST_PERSON), 0.4)
            choice.take(choice.requests())
            choice.take(choice.identified())
            choice.take(choice.calls())
            choice.take(choice.pieces_of("user"))
            choice.take(choice.pieces_of(CALL), 0.5)
            choice.take(choice.answers(), 0.5)
        return choice.written(HEADING, span.max_tokens, span.count)


def essentials(previous: str, messages: Sequence[BaseMessage], tokens: int, count: Callable[[str], int]) -> str:
    """What goes beside a model's summary: the plan, the user's standing rules and the newest calls."""
    choice = _Choice(lines_of(BESIDE + previous, messages, replies=False), tokens)
    choice.take(choice.plan(), 0.5)
    choice.take(choice.rules(), 0.6)
    choice.leave_at_most(_CALL_TOKENS_BESIDE)
    choice.take(choice.calls(failed=True), 0.3)
    choice.take(choice.identified())
    choice.take(choice.calls())
    return without_secrets(choice.written("", tokens, count))


def _is_between_two_people(messages: Sequence[BaseMessage]) -> bool:
    """No tool is called, and neither side says much more than the other."""
    said = Counter[str]()
    for message in messages:
        said[message.type] += len(text_of(message))
    return not any(map(calls_of, messages)) and said["human"] < 3 * said["ai"] < 6 * said["human"]


class _Choice:
    """Fills the room with excerpts. Each kind, in turn, gets first pick of a share of what is left."""

    def __init__(self, lines: list[Line], tokens: int) -> None:
        self._lines, self._left = _without_repeats(lines), tokens
        self._chosen: dict[Line, set[int]] = {}
        self._order: list[Excerpt] = []
        self._said: set[str] = set()

    def take(self, excerpts: Iterable[Excerpt], share: float = 1.0) -> None:
        room, misses = min(self._left, max(60, int(share * self._left))), 0
        for line, indexes in excerpts if room > 2 else ():
            chosen = self._chosen.get(line)
            new = [i for i in indexes if i not in (chosen or ())]
            if chosen is not None and not new:
                continue
            cost = sum(estimate(line.pieces[i]) + 1 for i in new) + (estimate(line.label) + 1 if chosen is None else 0)
            if cost > room:
                if (misses := misses + 1) > 50:
                    break
                continue
            room, self._left = room - cost, self._left - cost
            self._chosen.setdefault(line, set()).update(new)
            self._order.append((line, new))
            self._said.update(identifiers(" ".join([line.label, *(line.pieces[i] for i in new)])))

    def leave_at_most(self, tokens: int) -> None:
        self._left = min(self._left, tokens)

    def written(self, heading: str, tokens: int, count: Callable[[str], int]) -> str:
        """By the saver's own counter the text may be too long. What was chosen last then goes first."""
        order = self._order
        while order:
            chosen = defaultdict[Line, list[int]](list)
            for line, indexes in order:
                chosen[line] += indexes
            lines = [line.written(sorted(chosen[line])) for line in self._lines if line in chosen]
            if (size := count(text := "\n".join([heading, *lines]).strip())) <= tokens:
                return text
            order = order[: min(len(order) * tokens // size, len(order) - 1)]
        return heading

    # The kinds of excerpt, each with the most deserving first.

    def _newest(self, *kinds: str) -> list[Line]:
        return [line for line in reversed(self._lines) if line.kind in kinds]

    def pieces_of(self, kind: str) -> Iterable[Excerpt]:
        return ((line, [i]) for line in self._newest(kind) for i in range(len(line.pieces)))

    def plan(self) -> Iterable[Excerpt]:
        return sorted(self.pieces_of(PLAN), key=lambda step: step[0].pieces[step[1][0]].startswith(("[comp", "[done")))

    def rules(self) -> Iterable[Excerpt]:
        """Those said in a short message come first: a long one may be a document that has rules of its own."""
        lines = sorted(self._newest("user", "system"), key=_is_long)
        return ((line, [i]) for line in lines for i, text in enumerate(line.pieces) if _states(text, cues.RULE))

    def requests(self) -> Iterable[Excerpt]:
        """Short messages whole, and how long ones begin and end."""
        lines = self._newest("user", "system")
        yield from ((line, _opening(line)) for line in lines)
        yield from ((line, [len(line.pieces) - 1]) for line in lines)

    def calls(self, failed: bool = False) -> Iterable[Excerpt]:
        return ((line, []) for line in self._newest(CALL) if line.has_failed or not failed)

    def identified(self) -> Iterable[Excerpt]:
        """Calls that bring an identifier which is not in the digest yet, five at a time, so that each gets a turn."""
        calls = self._newest(CALL)
        for start in range(0, max((len(line.pieces) + 1 for line in calls), default=0), 5):
            for line in calls:
                new = [i for i, word in enumerate(line.pieces[start : start + 5], start) if word not in self._said]
                if new or (start == 0 and not self._said.issuperset(identifiers(line.label))):
                    yield line, new

    def answers(self) -> Iterable[Excerpt]:
        """How the assistant's messages begin, where that tells something."""
        for line in self._newest("assistant"):
            first = next((i for i, text in enumerate(line.pieces) if len(_terms(text)) > 2 and _states(text)), None)
            if first is not None:
                yield line, [first]

    def telling(self, *speakers: str, cue: cues.Cue | None = None) -> Iterable[Excerpt]:
        """The sentences of these speakers, with this cue if one is given, that say the most for their length."""
        lines = self._newest(*speakers)
        found = [(line, i) for line in lines for i, text in enumerate(line.pieces) if not cue or _states(text, cue)]
        found.sort(key=lambda each: self._worth(each[0].pieces[each[1]]), reverse=True)
        yield from ((line, [i]) for line, i in found if line.kind == "user" or len(_terms(line.pieces[i])) > 1)

    @cached_property
    def _occurrences(self) -> Counter[str]:
        return Counter(term for line in self._newest("user", "assistant") for term in _terms(" ".join(line.pieces)))

    def _worth(self, text: str) -> float:
        """Names, numbers and rare words tell the most, and people give facts when they speak of themselves."""
        terms = _terms(text)
        worth: float = sum(weight / (self._occurrences[term] or 1) ** 0.5 for term, weight in terms.items())
        if cues.FIRST_PERSON.search(text):
            worth *= 2
        if cues.SECOND_PERSON.search(text) or not _states(text):
            worth /= 2
        return worth / (len(text.encode(errors="replace")) + 50)


def _terms(text: str) -> dict[str, float]:
    terms = {pair: 0.5 for run in UNSPACED_RUN.findall(text) for pair in pairs(run)} if not text.isascii() else {}
    for i, word in enumerate(_WORD.findall(UNSPACED_RUN.sub(" ", text) if terms else text)):
        if (lower := word.lower()) not in COMMON:
            is_name = (i > 0 and word[0].isupper()) or not word.isalpha()
            terms[lower[:6] if word.isalpha() else lower] = 4 if is_name else 1
    return terms


def _states(text: str, cue: cues.Cue | None = None) -> bool:
    return not text.endswith(("?", "？")) and (cue is None or bool(cue.search(text)))


def _is_long(line: Line) -> bool:
    return sum(map(len, line.pieces)) > LONGEST_PIECE


def _opening(line: Line) -> Sequence[int]:
    length = 0
    for i, text in enumerate(line.pieces):
        if (length := length + len(text)) > LONGEST_PIECE:
            return range(max(1, i))
    return range(len(line.pieces))


def _without_repeats(lines: list[Line]) -> list[Line]:
    """Of lines that say the same, the last stays. So it is with plans, and with a question asked of many numbers."""
    patterns = Counter(map(_pattern, lines))
    last: dict[tuple[str, ...], Line] = {}
    for line in lines:
        key = (
            _pattern(line) if patterns[_pattern(line)] > 2 or line.kind in (CALL, PLAN) else (line.label, *line.pieces)
        )
        if (earlier := last.pop(key, None)) and line.kind == CALL:
            line.times += earlier.times
            line.pieces += [word for word in earlier.pieces if word not in line.pieces][: max(0, 40 - len(line.pieces))]
        last[key] = line
    return [line for line in last.values() if line.pieces or line.kind == CALL]


def _pattern(line: Line) -> tuple[str, ...]:
    if line.kind in (CALL, PLAN):
        return (line.label,)
    return (line.label, *(text if _states(text) else _SMALL_NUMBER.sub("0", text) for text in line.pieces))
