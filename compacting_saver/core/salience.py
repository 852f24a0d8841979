"""How much a word or a sentence is likely to tell, judged by its form alone."""

import functools
import re
from itertools import pairwise

from . import cues
from .excerpts import Excerpt
from .words import COMMON, UNSPACED_RUN, identifiers, pairs

IDENTIFIER = 16.0
"""The weight of an identifier. No word weighs the same."""

_WORD = re.compile(r"\w+")
_BEFORE_A_THING = frozenset({"a", "an", "the", "my", "called", "named"})
_STEM = 6


def terms(text: str) -> dict[str, float]:
    """What a text is about, with a weight for each term. Names, numbers and things outweigh the rest."""
    found: dict[str, float] = {}
    if not text.isascii():
        for run in UNSPACED_RUN.findall(text):
            found |= {pair: 0.1 if _is_hiragana(pair[-1]) else 0.8 for pair in pairs(run)}  # hiragana is mostly grammar
        text = UNSPACED_RUN.sub(" ", text)
    names = identifiers(text)
    for name in names:
        text = text.replace(name, "a")
    before = ""
    for word in _WORD.findall(text):
        lower, stem, weights = _word(word)
        if stem:
            opens = not before or (word[0].isupper() and (f": {word}" in text or f"] {word}" in text))
            found[stem] = weights[opens] * (2.4 if before in _BEFORE_A_THING else 1)
        before = lower
    return found | dict.fromkeys(names, IDENTIFIER)


@functools.lru_cache(maxsize=8192)
def _word(word: str) -> tuple[str, str, tuple[float, float]]:
    """In lower case; its stem, or "" for a function word; and its weight within a sentence and at the start of one."""
    lower = word.lower()
    stem = "" if lower in COMMON else lower[:_STEM] if word.isalpha() else lower
    return lower, stem, (_weight(word, False), _weight(word, True))


def _weight(word: str, opens_sentence: bool) -> float:
    if word[0].isdigit():
        return 2.0
    weight: float = (min(len(word), 8) / 6) ** 0.5  # longer words are rarer
    if word[0].isupper() and not opens_sentence:
        return 4 * weight
    if word.endswith(("ly", "ful", "ness")):  # manner and mood
        return 0.4 * weight
    return 1.3 * weight if word.endswith("s") else weight


def _is_hiragana(character: str) -> bool:
    return "\u3040" < character < "\u30a0"


def phrases(text: str) -> set[str]:
    """Each telling word with the word after it. Two sentences that share one are likely to make the same claim."""
    words = _WORD.findall(UNSPACED_RUN.sub(" ", text).lower())
    spaced = {f"{word} {following}" for word, following in pairwise(words) if word not in COMMON}
    return spaced | {run[i : i + 3] for run in UNSPACED_RUN.findall(text) for i in range(len(run) - 2)}


def emphasis(excerpt: Excerpt) -> float:
    """People tell facts when they speak of themselves and of when; questions and replies to the other seldom do."""
    if excerpt.is_data:
        return 1.0
    if (
        excerpt.speaker == "assistant"
        and excerpt.text.isascii()
        and excerpt.text[:-1].isalpha()
        and excerpt.text[-1] in ".!"
    ):
        return 0.05  # most likely a bare acknowledgement
    stress = 1.1 if excerpt.speaker == "user" else 1.0
    for cue, factor in ((cues.FIRST_PERSON, 2.2), (cues.WHEN, 1.5), (cues.SECOND_PERSON, 0.6)):
        stress *= factor if cue.search(excerpt.text) else 1
    return stress * (0.25 if excerpt.text.endswith(("?", "？")) else 1)
