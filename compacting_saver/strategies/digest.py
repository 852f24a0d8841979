"""`Digest`: a summary made of quotations, chosen without a model."""

import re
from bisect import bisect_right
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from langchain_core.messages import BaseMessage

from ..plan.messages import calls_of
from ..plan.tokens import estimate
from ..plan.words import identifiers, weighted_terms, without_secrets
from . import cues
from .lines import CALL, EARLIER, GAP, HEADING, PLAN, SHORT_REPLY, Line, lines_of
from .simple import Span

type Excerpt = Sequence[tuple[Line, Collection[int | str]]]
"""Pieces and identifiers of some lines, which are kept together or not at all."""

_CALL_TOKENS_BESIDE = 300
"""There are always more calls than room, and these lines go into every prompt and every checkpoint."""
_SHORT_MESSAGE, _SHORT_RESULT = 400, 120
_SMALLEST_LINE = 8
"""In tokens. With less room than this, to keep looking is seldom worth the time."""


@dataclass(frozen=True)
class Digest:
    """Quote the user's words, what they agreed to, the newest plan and the tool calls: in order, and attributed.

    It works offline, the same input gives the same digest, and it reads only the span and the previous summary.
    """

    def __call__(self, span: Span, /) -> str:
        messages = span.originals()
        choice = _Choice(lines_of(span.summary, messages), span.max_tokens - estimate(HEADING))
        choice.take(choice.plan(), 0.3)
        choice.take(choice.rules(), 0.5)
        choice.take(choice.all_of(EARLIER), 0.7)
        if _is_between_two_people(messages):
            choice.take(choice.facts(), 0.25)
            choice.take(choice.agreed(), 0.05)
            choice.take(choice.telling("user"), 0.4)
            choice.take(choice.telling("user", "assistant"))
        else:
            choice.take(choice.facts(), 0.5)
            choice.take(choice.calls(lambda call: call.is_troubled), 0.15)
            choice.take(choice.identified(), 0.5)
            choice.take(choice.about_the_user(), 0.3)
            choice.take(choice.agreed(), 0.25)
            choice.take(choice.requests(), 0.9)
            choice.take(choice.identified(), 0.5)
            choice.take(choice.calls(lambda call: cues.is_prose(call.text), whole=True), 0.4)
            choice.take(choice.calls(), 0.6)
        for rest in (choice.requests(), choice.agreed(), choice.all_of(PLAN, EARLIER, "user", "system")):
            choice.take(rest)
        choice.take(choice.calls())
        choice.take(choice.all_of("assistant", "harness"))
        choice.take(choice.all_of(CALL))
        return choice.written(HEADING, span.max_tokens, span.count)


def essentials(previous: str, messages: Sequence[BaseMessage], tokens: int, count: Callable[[str], int]) -> str:
    """Write the lines that go beside a model's summary: the plan, the user's words and the newest calls."""
    choice = _Choice(lines_of(previous, messages, without_secrets), tokens)
    choice.take(choice.plan(), 0.4)
    choice.take(choice.rules(), 0.5)
    choice.take(choice.facts(), 0.5)
    for calls in (choice.calls(lambda call: call.is_troubled), chain(choice.identified(), choice.calls())):
        choice.take(calls, min(0.4, _CALL_TOKENS_BESIDE / 2 / max(1, choice.left)))
    choice.take(choice.agreed(), 0.3)
    choice.take(choice.telling("user"), 0.3)
    choice.take(chain(choice.requests(), choice.all_of(PLAN, "user", "system")))
    return choice.written("", tokens, count)


def _is_between_two_people(messages: Sequence[BaseMessage]) -> bool:
    """Guess that this is a chat: no tool is called, and neither side says much more than the other."""
    human, ai = (sum(len(message.text) for message in messages if message.type == kind) for kind in ("human", "ai"))
    return not any(map(calls_of, messages)) and human / 3 < ai < 2 * human


class _Choice:
    """Fills the room with excerpts. Each kind, in turn, gets first pick of a share of what is left."""

    def __init__(self, lines: list[Line], tokens: int) -> None:
        self._lines, self.left = lines, tokens - 2
        self._chosen: dict[Line, set[int | str]] = {}
        self._order: list[Excerpt] = []
        self._known: set[str] = set()
        self._sizes = {0: estimate(GAP) + 1}
        """By place, the tokens of what is written there so far. Until it is chosen, the first line is a `…`."""
        self._last_call = {key: line for line in self._lines if line.kind == CALL for key in (line.label, line.tool)}
        short = [line for line in self._lines if line.kind in ("user", "system") and len(line.text) <= _SHORT_MESSAGE]
        rules = {line.pieces[i]: (line.place, i) for line in short for i in line.rules}
        self._rules = sorted(rules.values())
        self._last_mention = {
            term: (line.place, i) for line in short for i in line.statements for term in line.terms[i]
        }
        self._uses = Counter(chain(*(weighted_terms(line.text) for line in self._newest("user", "assistant"))))

    def take(self, excerpts: Iterable[Excerpt], share: float = 1.0) -> None:
        """Take those of `excerpts` that fit, each with the later ones that may have replaced it."""
        room, misses = min(self.left, max(60, int(share * self.left))), 0
        offers = iter(excerpts)
        while room >= _SMALLEST_LINE and misses <= 50 and (offered := next(offers, None)):
            if not (excerpt := [each for each in offered if not self._has(*each)]):
                continue
            excerpt += [later for line, parts in excerpt for later in self._later(line, parts) if not self._has(*later)]
            wanted = _merged([*excerpt, *((line, self._chosen.get(line, ())) for line, _ in excerpt)])
            if len(wanted) > room:  # each line takes a token at least, so there is no need to count
                misses += 1
                continue
            sizes = self._sizes_with(wanted)
            cost = sum(size - self._sizes.get(place, 0) for place, size in sizes.items())
            if cost > room:
                misses += 1
                continue
            room, self.left = room - cost, self.left - cost
            self._sizes |= sizes
            self._chosen |= wanted
            self._order.append(excerpt)
            self._known.update(*(identifiers(line.written(parts)) for line, parts in wanted.items()))

    def _has(self, line: Line, parts: Collection[int | str]) -> bool:
        return line in self._chosen and self._chosen[line].issuperset(parts)

    def _sizes_with(self, wanted: dict[Line, set[int | str]]) -> dict[int, int]:
        """Count the tokens at each place that would change if `wanted` were taken too."""
        places = {line.place + offset for line in wanted for offset in (-1, 0)} - {-1}
        chosen = ChainMap(wanted, self._chosen)
        return {place: sum(estimate(row) + 1 for row in self._rows(place, chosen)) for place in places}

    def _rows(self, place: int, chosen: Mapping[Line, set[int | str]]) -> list[str]:
        """Write a chosen line, and a mark if the next is left out. A mark at the line's own end does for both."""
        line, *following = self._lines[place : place + 2]
        if line not in chosen:
            return [] if place else [GAP]
        row = line.written(chosen[line])
        return [row, GAP] if following and following[0] not in chosen and not row.endswith(GAP) else [row]

    def written(self, heading: str, tokens: int, count: Callable[[str], int]) -> str:
        """Write the digest. If the saver's own counter finds it too long, what was taken last goes first."""
        order = self._order
        while order:
            chosen = _merged(chain(*order))
            rows = [row for place in range(len(self._lines)) for row in self._rows(place, chosen)]
            if (size := count(text := "\n".join([heading, *rows]).strip())) <= tokens:
                return text
            order = order[: min(len(order) * tokens // size, len(order) - 1)]
        return heading

    def _later(self, line: Line, parts: Collection[int | str]) -> Iterator[tuple[Line, Collection[int | str]]]:
        """Yield what these parts would mislead without: later outcomes, later rules, the last word on their subject."""
        place = line.place
        if line.kind == CALL:
            calls = {self._last_call[line.label]} - ({line} if len(line.text) > _SHORT_RESULT else set())
            if line.is_troubled:  # the retry may have had other arguments
                retries = [c for c in self._lines[place : place + 30] if c.tool == line.tool and not c.is_troubled]
                calls |= {line, *retries[:1], self._last_call[line.tool]}
            yield from ((call, _outcome(call)) for call in calls)
        for i in (i for i in parts if isinstance(i, int) and line.kind in ("user", "system")):
            if i in line.rules:
                newer = self._rules[bisect_right(self._rules, (place, i)) :]
                yield from ((self._lines[other], [j]) for other, j in newer)
            for term in line.terms[i] if i in line.rules or i in line.facts else ():
                other, j = self._last_mention.get(term, (place, i))
                if self._uses[term] <= 10 and (other, j) > (place, i):
                    yield self._lines[other], [j]

    # The kinds of excerpt, each with the most deserving first.

    def _newest(self, *kinds: str) -> list[Line]:
        """Return the lines of these kinds. Those under a name come last, since they may be workers' reports."""
        lines = [line for line in reversed(self._lines) if line.kind in kinds]
        return sorted(lines, key=lambda line: line.label.endswith("(user)"))

    def all_of(self, *kinds: str) -> Iterator[Excerpt]:
        """Whole lines, and then the pieces of those that did not fit."""
        yield from ([(line, [*line.indexes, *line.ids])] for line in self._newest(*kinds))
        yield from ([(line, [i])] for line in self._newest(*kinds) for i in line.indexes)

    def plan(self) -> Iterator[Excerpt]:
        steps = [(line, i) for line in self._newest(PLAN) for i in line.indexes]
        steps.sort(key=lambda step: step[0].pieces[step[1]].startswith(("[comp", "[done")))
        return ([(line, [i])] for line, i in steps)

    def rules(self) -> Iterator[Excerpt]:
        """Those said in a short message come first: a long one may be a document that has rules of its own."""
        lines = sorted(self._newest("user", "system"), key=lambda line: len(line.text) > _SHORT_MESSAGE)
        return ([(line, [i])] for line in lines for i in line.rules)

    def requests(self) -> Iterator[Excerpt]:
        """Short messages whole, and how long ones begin and end. Of messages that repeat, the newest."""
        lines = self._newest("user", "system")
        newest = {line.text: line for line in reversed(lines)}
        yield from ([(line, _first(line, line.indexes, _SHORT_MESSAGE))] for line in lines if newest[line.text] is line)
        yield from ([(line, line.indexes[-1:])] for line in lines if newest[line.text] is line)

    def agreed(self) -> Iterator[Excerpt]:
        """What the user said yes to or answered, and their answers that came through a tool."""
        answer: Excerpt = []
        is_answered = is_agreed = True  # the answer to the last offer may be among the messages that stay
        for line in reversed(self._lines):
            if line.kind == "user":
                answer, is_agreed = [(line, [0])], 0 in line.statements and cues.is_assent(line.text)
                is_answered = is_agreed or len(line.text) <= SHORT_REPLY
            elif line.kind == CALL and cues.ASKS_A_PERSON.search(f"{line.label} {line.text[:40]}"):
                yield [(line, line.indexes)]
            elif line.kind == "assistant" and is_answered and not line.has_calls:
                is_adjacent = any(reply.place == line.place + 1 for reply, _ in answer)
                if re.search("[?？]", line.text) or (is_agreed and (is_adjacent or len(line.pieces) > 2)):
                    yield [*answer, (line, line.indexes)]
                    yield from ([*answer, (line, [i])] for i in [*line.indexes[-1:], *line.indexes[:20]])
                    is_answered = False

    def calls(self, wanted: Callable[[Line], bool] = bool, whole: bool = False) -> Iterator[Excerpt]:
        """The newest call of each tool, then the one before it, so that a busy tool does not crowd out the others."""
        seen, turns = Counter[str](), {}
        for line in filter(wanted, self._newest(CALL)):
            seen[line.tool] += 1
            turns[line] = (self._last_call[line.label] is not line, seen[line.tool])
        lines = sorted(turns, key=turns.__getitem__)
        yield from ([(line, line.indexes)] for line in lines if whole)
        yield from ([(line, _outcome(line))] for line in lines)

    def identified(self) -> Iterator[Excerpt]:
        """Calls that bring an identifier which is not in the digest yet, five at a time, so that each gets a turn."""
        calls = self._newest(CALL)
        for start in range(0, max((len(line.ids) + 1 for line in calls), default=0), 5):
            for line in calls:
                new = [word for word in line.ids[start : start + 5] if word not in self._known]
                if new or (start == 0 and not self._known.issuperset(identifiers(line.label))):
                    yield [(line, new)]

    def facts(self) -> Iterator[Excerpt]:
        return self._by_worth((line, i) for line in self._newest("user") for i in line.facts)

    def about_the_user(self) -> Iterator[Excerpt]:
        return self._by_worth((line, i) for line in self._newest("user") for i in line.matching(cues.is_first_person))

    def telling(self, *speakers: str) -> Iterator[Excerpt]:
        """All the sentences of these speakers."""
        return self._by_worth((line, i) for line in self._newest(*speakers) for i in line.indexes)

    def _by_worth(self, pieces: Iterable[tuple[Line, int]]) -> Iterator[Excerpt]:
        """Those that say the most for their length come first."""
        yield from ([(line, [i])] for line, i in sorted(pieces, key=lambda each: self._worth(*each), reverse=True))

    def _worth(self, line: Line, i: int) -> float:
        """Names, numbers and rare words tell the most, and people give facts when they speak of themselves."""
        text = line.pieces[i]
        worth: float = sum(weight / (self._uses[term] or 1) ** 0.5 for term, weight in line.terms[i].items())
        if cues.is_first_person(text):
            worth *= 2
        if cues.is_second_person(text) or i not in line.statements:
            worth /= 2
        return worth / (len(text.encode(errors="replace")) + 80)


def _merged(excerpt: Iterable[tuple[Line, Collection[int | str]]]) -> dict[Line, set[int | str]]:
    merged: dict[Line, set[int | str]] = {}
    for line, parts in excerpt:
        merged.setdefault(line, set()).update(parts)
    return merged


def _first(line: Line, indexes: Sequence[int], length: int) -> Sequence[int]:
    """Return as many of `indexes` as fit in `length` characters, and at least one."""
    ends = accumulate(len(line.pieces[i]) for i in indexes)
    return indexes[: max(1, sum(end <= length for end in ends))]


def _outcome(call: Line) -> list[int]:
    """Choose how a result begins, how it ends, and its last sign of trouble."""
    trouble = [i for i in call.indexes if call.is_troubled and cues.is_trouble(call.pieces[i])]
    return [*_first(call, call.indexes, _SHORT_RESULT), *_first(call, call.indexes[::-1], _SHORT_RESULT), *trouble[-1:]]
