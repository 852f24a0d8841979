"""A full-text index of numbered messages, in memory, ranked by BM25 over their passages."""

import functools
import heapq
import html
import math
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections import Counter

from ..plan.words import COMMON, UNSPACED_RUN, folded, pairs

MOST_TERMS = 200
PASSAGE_LENGTH = 700
_K1, _B = 1.2, 0.4
_NEIGHBOURS = {-2: 0.2, -1: 0.3, 1: 0.4, 2: 0.25}
"""The share of a match's score that goes to the messages around it: an answer rarely repeats its question's words."""
_USUAL_LENGTH = 600
_MOST_POSTINGS = 8000
"""Read for one query, from its rarest term on. What is left out is too common to change the order."""
_SHARING = 100
_WORD = re.compile(r"[^\s\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\xbf\u2000-\u206f\u3000-\u303f]+")
_ACCENTS = dict.fromkeys(range(0x300, 0x370))
_ENDING = re.compile(r"(?<=\w{3})(?:ations?|ings?|ied|ies|ed|(?<!s)s|ly|ments?)$")


def terms_of(text: str) -> list[str]:
    text = html.unescape(text)
    text = text.lower() if text.isascii() else folded(text)
    if not text.isascii():
        text = UNSPACED_RUN.sub(lambda run: f" {' '.join([*run[0], *pairs(run[0])])} ", text)
    return [*map(_stem, _WORD.findall(text))]


@functools.lru_cache(maxsize=50_000)
def _stem(word: str) -> str:
    """English words lose their endings. In other languages, the first letters must do."""
    if not word.isascii() and not UNSPACED_RUN.match(word):
        word = unicodedata.normalize("NFD", word).translate(_ACCENTS)
        if not word.isascii():
            return word[:5]
    if not word.isalpha() or len(word) < 4:
        return word
    stem = _ENDING.sub("", word)
    stem = stem[:-1] if len(stem) > 3 and (stem[-1] in "eyi" or stem[-1] == stem[-2]) else stem
    return stem[:8]


_COMMON_STEMS = frozenset(map(_stem, COMMON))


def query_terms(query: str) -> list[str]:
    terms = [*dict.fromkeys(terms_of(query[:20_000]))]
    return ([term for term in terms if term not in _COMMON_STEMS] or terms)[:MOST_TERMS]


class Index:
    """Messages are added in order, and taken back from the end."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._postings: dict[str, array[int]] = {}
        """For each term, the passages that hold it: each as its number times 16, plus how often it does."""
        self._spans: list[range] = []
        self._owners: array[int] = array("i")
        """For each passage, the number of its message."""
        self._ends: array[int] = array("q", [0])
        """How many terms the passages before each hold."""
        self.size = 1000
        """In bytes, roughly. An empty index counts too, or a cache would keep any number of them."""

    def add(self, text: str) -> None:
        for span in _passages(text):
            terms, number = terms_of(text[span.start : span.stop]), len(self._spans) << 4
            for term, count in Counter(terms).items():
                if term not in self._postings:
                    self._postings[term] = array("i")
                    self.size += 150
                self._postings[term].append(number + (count if count < 16 else 15))
            self._spans.append(span)
            self._owners.append(len(self._texts))
            self._ends.append(self._ends[-1] + len(terms))
        self._texts.append(text)
        self.size += 1000 + 2 * len(text)

    def pop(self) -> None:
        """Take back the last message."""
        text = self._texts.pop()
        first = bisect_left(self._owners, len(self._texts))
        for term in {term for span in self._spans[first:] for term in terms_of(text[span.start : span.stop])}:
            del self._postings[term][bisect_left(self._postings[term], first << 4) :]
        del self._spans[first:], self._owners[first:], self._ends[first + 1 :]
        self.size -= 1000 + 2 * len(text)

    def ranked(self, query: str, limit: int, among: int) -> dict[int, list[range]]:
        """Rank the first `among` messages, as if there were no others.

        Each comes with the places in its text that match, best first. One that is only next to a match has none.
        """
        by_message: dict[int, list[int]] = {}
        scores = self._scores(query_terms(query), bisect_left(self._owners, among))
        for _, passage in heapq.nlargest(max(limit, _SHARING) * 3, zip(scores.values(), scores, strict=True)):
            by_message.setdefault(self._owners[passage], []).append(passage)
        # A very long message matches almost anything somewhere.
        own = {at: scores[best[0]] * self._brevity(at) ** 0.15 for at, best in by_message.items()}
        totals = dict(own)
        for at in heapq.nlargest(max(limit, _SHARING), own, key=own.__getitem__):
            for offset, share in _NEIGHBOURS.items():
                if 0 <= at + offset < among and self._texts[at + offset]:
                    share *= self._brevity(at + offset) ** 0.5  # or a wordy reply would bury the user's turn
                    totals[at + offset] = totals.get(at + offset, 0) + own[at] * share
        best = heapq.nlargest(limit, totals, key=lambda at: (totals[at], at))
        return {at: [self._spans[passage] for passage in by_message.get(at, ())] for at in best}

    def _brevity(self, at: int) -> float:
        return min(1, _USUAL_LENGTH / len(self._texts[at]))

    def _scores(self, terms: list[str], passages: int) -> dict[int, float]:
        found = [(bisect_left(p, passages << 4), term) for term in terms if (p := self._postings.get(term))]
        scores: dict[int, float] = {}
        ends, budget = self._ends, _MOST_POSTINGS
        base, per_term = _K1 * (1 - _B), _K1 * _B * passages / max(1, ends[passages])
        for count, term in sorted(found):
            if scores and count > budget:
                break
            budget -= count
            rarity = math.log(1 + (passages - count + 0.5) / (count + 0.5))
            for posting in self._postings[term][max(0, count - _MOST_POSTINGS) : count]:
                passage, often = posting >> 4, posting & 15
                score = rarity * often / (often + base + per_term * (ends[passage + 1] - ends[passage]))
                scores[passage] = scores.get(passage, 0) + score
        return scores


def _passages(text: str) -> list[range]:
    """Each ends with a paragraph, a sentence or at least a word, where it can."""
    spans, start = [], 0
    while len(text) - start > PASSAGE_LENGTH:
        within = (start + PASSAGE_LENGTH // 2, start + PASSAGE_LENGTH)
        breaks = (at + len(mark) for mark in ("\n\n", "\n", ". ", "。", " ") if (at := text.rfind(mark, *within)) >= 0)
        spans.append(range(start, start := next(breaks, within[1])))
    return [*spans, range(start, len(text))]
