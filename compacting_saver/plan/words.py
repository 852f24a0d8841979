"""Words, sentences and identifiers, in scripts with spaces and without."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
"""Thai, Lao, Burmese, Khmer, kana and Han, and Hangul, whose particles are glued to their words."""

_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)(?<!\b[ei]\.[ge]\.)"
    r"\s++(?!(?i:unless|except|but|only if)\b)|(?<=[。！？])(?![」』”）])|\n"
)
_TOKEN = re.compile(r"[A-Za-z0-9_/~][A-Za-z0-9_@./:+~#-]*")
_HINT = re.compile(r"[\d@/]|\.\w")
_SECRET = re.compile(
    r"\b(?:(?:[sprw]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|whsec_|AKIA|ASIA|AIza|ya29\.|eyJ)[\w.-]{8,}"
    r"|(?<=://)[^\s/:@]{1,64}:[^\s/@]{1,128}(?=@)"
    r"|(?<!-)(?=[A-Za-z0-9]{32})(?=[\w-]{0,99}[a-z])(?=[\w-]{0,99}[A-Z])(?=[\w-]{0,99}\d)[A-Za-z0-9]+)"
)
_LABELS = ("pass", "secret", "token", "key", "bearer")
_LABELLED_SECRET = re.compile(
    r"(?:(?:password|passwd|passphrase|secret|token|api[ _-]?key|access[ _-]?key)(?:\W? is|\W?[:=])|\bbearer)"
    r"""[ "']{0,3}[^\s"']{6,}""",
    re.IGNORECASE,
)
_MIXED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?![a-z]+\d$)(?!\d+(?:(?:st|nd|rd|th|am|pm|s)$|:))(?!\d{4}-\d\d-\d\dT)")
_ADDRESS = re.compile(r"\d{5,}$|.+@.+\.|.+://|/\w.*/\w|[\w./~-]*\w\w\.[a-z]{1,4}$")
_LONGEST_IDENTIFIER = 120


def sentences(text: str) -> list[str]:
    return [" ".join(piece.split()) for piece in _SENTENCE_END.split(text) if piece and not piece.isspace()]


def identifiers(text: str) -> list[str]:
    """Strings that must be repeated exactly to be of use: codes, long numbers, paths and addresses."""
    if not _HINT.search(text):
        return []
    tokens = [token.rstrip(".:#+-/") for token in _TOKEN.findall(text) if not token.isalpha()]
    return [
        token
        for token in tokens
        if 5 <= len(token) <= _LONGEST_IDENTIFIER and (_MIXED.match(token) or _ADDRESS.match(token))
    ]


def without_secrets(text: str) -> str:
    """Keys, tokens and passwords are known by their usual prefixes, by the word before them, or by looking random."""
    if any(map(text.lower().__contains__, _LABELS)):  # far quicker than the pattern
        text = _LABELLED_SECRET.sub("[secret]", text)
    return _SECRET.sub("[secret]", text)


def pairs(run: str) -> list[str]:
    """Overlapping character pairs, which do for words where there are no spaces."""
    return [run[i : i + 2] for i in range(max(1, len(run) - 1))]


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
