"""Words, sentences and identifiers, in scripts with spaces and without."""

import re
import unicodedata
from collections.abc import Iterator

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
"""Thai, Lao, Burmese, Khmer, kana and Han, and Hangul, whose particles are glued to their words."""

BREAK = "⏎"
"""Stands for a line break in text that has to stay on one line."""

_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)(?<!\b[ei]\.[ge]\.)"
    rf"\s++(?!…|(?i:unless|except|but|only if)\b)|(?<=[。！？])(?![」』”）]| …){BREAK}*|{BREAK}++(?! …)|… "
)
_PART = rf"""(?:[^\s"'`,;=|*<>()\[\]{{}}“”‘’«»…{BREAK}\u3000-\u303f\uff01-\uff20]|(?<=/)[\[(][\w.]{{1,40}}[\])])"""
_TOKEN = re.compile(
    r"(?:[A-Za-z]++ )++|"  # plain words, which are passed over many at a time
    rf"""\b\w{{2,9}}://[^\s"'`<>)\]…{BREAK}，。]+"""
    # A path with spaces in it. It is passed over, since nothing tells where it ends.
    rf"|(?:[A-Z]:\\|~?/){_PART}++(?<!\.\w\w)(?<!\.\w\w\w)(?: [\w()-]++){{1,3}}[./\\]\w{_PART}*+|{_PART}++"
)
_WORD = re.compile(r"\w+")
_HINT = re.compile(r"[\d@/\\]|\.\w")
_SECRET = re.compile(
    r"\b(?:(?:[sprw]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|whsec_|AKIA|ASIA|AIza|ya29\.|eyJ)[\w.-]{8,}"
    r"|BEGIN [A-Z ]{0,20}PRIVATE KEY-+[^-]*|(?i:pin|cv[cv]|passcode)(?: is|:)? \d{3,8}\b"
    r"|(?<=://)[^\s/:@]{1,64}:[^\s/@]{1,128}(?=@)"
    r"|(?<!-)(?=[A-Za-z0-9]{32})(?=[\w-]{0,99}[a-z])(?=[\w-]{0,99}[A-Z])(?=[\w-]{0,99}\d)[A-Za-z0-9]+)"
)
_LABELS = ("pass", "secret", "token", "key", "bearer")
_LABELLED_SECRET = re.compile(
    r"((?:(?:pass(?:word|wd|phrase)(?:\W? is)|(?:pass(?:word|wd|phrase)|secret|token|(?:api|access)[ _-]?key)"
    rf"""(?:\W?[:=]| is(?= \S{{0,40}}\d)))|\bbearer)[ "']{{0,3}})[^\s"'{BREAK}]{{6,}}""",
    re.IGNORECASE,
)
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?![a-z]+\d$)(?![\d.]{1,5}[a-zA-Z]{1,3}$|\d+:|\d{4}-\d\d-\d\dT)[\w.:+#-]+$")
_ADDRESS = re.compile(r"\d{5,}$|.+@.+\.|.+://|[\w.~-]*/\w.*/\w|.*\\\w.*\\\w|[A-Z]:\\|.*\w\w\.[a-z]{1,4}(?::\d+)*$")
_LONGEST_IDENTIFIER = 200


def sentences(text: str, longest: int) -> Iterator[str]:
    """Split a line into sentences that add up to it again. One that is over `longest` is split between words."""
    start = 0
    while start < len(text):
        found = _SENTENCE_END.search(text, start + 6, start + longest)
        end = found.end() if found else start + len(opening(text[start : start + longest + 1], longest))
        yield text[start:end]
        start = end


def opening(text: str, length: int) -> str:
    """Return at most `length` characters from the start of `text`, ending between words where that is possible."""
    if len(text) <= length:
        return text
    return text[: max(text.rfind(mark, 0, length) for mark in f" ,，。\n{BREAK}") + 1 or length]


def identifiers(text: str) -> list[str]:
    """Find the strings that must be repeated exactly to be of use: codes, long numbers, paths and addresses."""
    found = []
    for token in _TOKEN.findall(text) if _HINT.search(text) else ():
        if 5 <= len(token) <= _LONGEST_IDENTIFIER and not token.isalpha() and " " not in token:
            token = token.rstrip(".:#+-!?")
            words = [token] if _ADDRESS.match(token) else UNSPACED_RUN.split(token)
            found += [word for word in words if len(word) >= 5 and (_CODE.match(word) or _ADDRESS.match(word))]
    return found


def without_secrets(text: str) -> str:
    """Replace keys, tokens and passwords. They are known by a prefix, by the word before them, or by looking random."""
    if any(map(text.lower().__contains__, _LABELS)):  # far quicker than the pattern
        text = _LABELLED_SECRET.sub(r"\1[secret]", text)
    return _SECRET.sub("[secret]", text)


def pairs(run: str) -> list[str]:
    """Overlapping character pairs, which do for words where there are no spaces."""
    return [run[i : i + 2] for i in range(max(1, len(run) - 1))]


def weighted_terms(text: str) -> dict[str, float]:
    """Return the stems of the words that carry a text's subject. Names and numbers weigh the most."""
    runs = [] if text.isascii() else UNSPACED_RUN.findall(text)
    terms = {pair: 0.5 for run in runs for pair in pairs(run)}
    for i, word in enumerate(_WORD.findall(UNSPACED_RUN.sub(" ", text) if runs else text)):
        if (lower := word.lower()) not in COMMON:
            is_name = (i > 0 and word[0].isupper()) or not word.isalpha()
            terms[lower[:6] if word.isalpha() else lower] = 4 if is_name else 1
    return terms


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


COMMON = frozenset(
    """
    a about after again all also always am an and any are around as at back be because been before being both but by
    can could d did didn do does doesn doing don done down each even ever every for from get gets getting go goes
    going gonna got had has have having he hello her here hers hey hi him his how i if in into is isn it its just let
    like ll lot m made make makes many may me might more most much must my myself need no nor not now of off oh ok
    okay on once one only or other our ours out over own please re really s same shall she should so some something
    still such sure t than thank thanks that the their theirs them then there these they thing things this those
    though through to too under until up us ve very want was wasn way we well were what when where which while who
    whom why will with without won would yeah yes yet you your yours
    """.split()  # noqa: SIM905
)
"""English function words. Other languages rely on how often a word occurs in the text at hand."""
