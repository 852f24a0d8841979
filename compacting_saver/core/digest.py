"""`Digest`: a summary made of excerpts, chosen without a model."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from . import cues
from .excerpts import EARLIER, Excerpt, from_digest, from_messages, render
from .salience import IDENTIFIER, emphasis, phrases, terms
from .strategies import Span
from .tokens import estimate

_EMPTY = "(Nothing of note.)"
_LEAST_GAIN = 0.008
_CHEAPEST = 3


@dataclass(frozen=True)
class Digest:
    """Keep the sentences and identifiers that say the most: word for word, in order, and with who said them.

    It works offline, the same input gives the same digest, and it reads only the span and the previous digest.
    """

    def __call__(self, span: Span, /) -> str:
        found = [*from_digest(span.summary.removeprefix(_EMPTY)), *from_messages(span.originals())]
        excerpts = _without_corrected([*dict.fromkeys(reversed(found))][::-1])  # of two alike, the later stays
        chosen = _Selection(excerpts).best(span.max_tokens)
        while chosen:
            text = render([excerpts[i] for i in sorted(chosen)])
            if (size := span.count(text)) <= span.max_tokens:
                return text
            del chosen[min(len(chosen) * span.max_tokens // size, len(chosen) - 1) :]
        return _EMPTY


def _states(excerpt: Excerpt, cue: cues.Cue) -> bool:
    return excerpt.speaker == "user" and not excerpt.text.endswith(("?", "？")) and bool(cue.search(excerpt.text))


def _without_corrected(excerpts: list[Excerpt]) -> list[Excerpt]:
    """Drop what the user later corrected: a statement whose wording, and half of whose terms, a correction repeats."""
    corrections = [
        i for i, e in enumerate(excerpts) if _states(e, cues.CORRECTION) and not cues.ADDITION.search(e.text)
    ]
    by_phrase = defaultdict(list)
    for i in corrections:
        for phrase in phrases(excerpts[i].text):
            by_phrase[phrase].append(i)

    def is_corrected(i: int, excerpt: Excerpt) -> bool:
        if excerpt.is_data or not corrections or i >= corrections[-1]:
            return False
        later = {j for phrase in phrases(excerpt.text) for j in by_phrase.get(phrase, ())[-3:] if j > i}
        said = (
            terms(excerpt.text).keys() - terms(" ".join(m[0] for m in cues.CORRECTION.finditer(excerpt.text)))
            if later
            else set()
        )
        return any(2 * len(said & terms(excerpts[j].text).keys()) >= len(said) for j in later)

    return [excerpt for i, excerpt in enumerate(excerpts) if not is_corrected(i, excerpt)]


class _Selection:
    """Greedy coverage: take the excerpt that adds the most for its length, then discount the terms that it covers."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts = excerpts
        self._terms = [terms(excerpt.text) for excerpt in excerpts]
        self._rarity = {term: n**-0.5 for term, n in Counter(chain.from_iterable(self._terms)).items()}
        self._costs = [estimate(excerpt.text) + (4 if excerpt.is_data else 2) for excerpt in excerpts]
        self._values = [self._value(i) for i in range(len(excerpts))]
        self._covered: Counter[str] = Counter()
        self._chosen: list[int] = []

    def best(self, tokens: int) -> list[int]:
        """Indexes, the most deserving first. Three kinds of excerpt each get first pick of a share of the room."""
        rules, earlier, personal = [], [], []
        for i, excerpt in enumerate(self._excerpts):
            if excerpt.speaker == "system" or _states(excerpt, cues.RULE):
                rules.append(i)
            elif excerpt.speaker == EARLIER:
                earlier.append(i)
            elif _states(excerpt, cues.SELF) or _states(excerpt, cues.CORRECTION):
                personal.append(i)
        left = tokens * 21 // 20  # the costs allow for a speaker's label, which neighbours share
        for kind, share in ((rules, 0.5), (earlier, 0.7), (personal, 0.3)):
            left -= self._pick(kind, min(left, max(int(left * share), 60)))
        self._pick(set(range(len(self._excerpts))) - set(self._chosen), left)
        return self._chosen

    def _value(self, i: int) -> list[tuple[str, float, float]]:
        """Each term, its worth here, and how much of that is left for each time that it is already covered."""
        excerpt = self._excerpts[i]
        stress = emphasis(excerpt) * (1 + 0.1 * i / len(self._excerpts))
        listed, data = (0.6 if excerpt.speaker.startswith("tool") else 1.0), (0.3 if excerpt.is_data else 1.0)
        return [
            (term, stress * weight * listed, 0.05)
            if weight == IDENTIFIER
            else (term, stress * weight * data * self._rarity[term], 0.8)
            for term, weight in self._terms[i].items()
        ]

    def _gain(self, i: int) -> float:
        covered = self._covered
        return sum([worth * fade ** covered.get(term, 0) for term, worth, fade in self._values[i]]) / (
            self._costs[i] + 6
        )

    def _pick(self, candidates: Iterable[int], tokens: int) -> int:
        """Choose within `tokens`, and return how many were spent. Gains only fall, so a stale one is an upper bound."""
        heap, spent = [(-self._gain(i), -i) for i in candidates], 0
        heapq.heapify(heap)
        while heap and tokens - spent >= _CHEAPEST:
            i = -heapq.heappop(heap)[1]
            if spent + self._costs[i] > tokens or (gain := self._gain(i)) < _LEAST_GAIN:
                continue
            if heap and gain < -heap[0][0]:
                heapq.heappush(heap, (-gain, -i))
                continue
            spent += self._costs[i]
            self._covered.update(self._terms[i].keys())
            self._chosen.append(i)
        return spent
