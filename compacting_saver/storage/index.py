"""A full-text index of numbered texts, in SQLite's FTS5, in memory. Nothing of it reaches a disk."""

import json
import re
import sqlite3
from collections.abc import Iterable

from ..core.words import COMMON, UNSPACED_RUN, folded, pairs

MOST_TERMS = 200
_MATCHES, _SHARING = 2000, 100
_NEIGHBOURS = {-2: 0.25, -1: 0.25, 1: 0.4, 2: 0.3}
"""The share of a match's score that goes to the messages around it: an answer rarely repeats its question's words."""
_NEARBY = dict.fromkeys([-6, -5, -4, -3, 3, 4, 5, 6], 0.08)
_SCHEMA = """
    PRAGMA temp_store = MEMORY;
    CREATE TABLE entries (position INTEGER PRIMARY KEY, handle TEXT, length INT, asks INT, kind TEXT, data BLOB);
    CREATE INDEX handles ON entries (handle);
    CREATE VIRTUAL TABLE words USING fts5 (
        text, content = '', tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
    );
"""
_TERM = re.compile(r"[^\s\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f\u2000-\u206f\u3000-\u303f]+")


def _spaced(text: str) -> str:
    text = folded(text).encode(errors="replace").decode()
    return text if text.isascii() else UNSPACED_RUN.sub(lambda run: f" {' '.join([*run[0], *pairs(run[0])])} ", text)


def query_terms(query: str) -> list[str]:
    terms = [*dict.fromkeys(_TERM.findall(_spaced(query)))]
    return ([term for term in terms if term not in COMMON] or terms)[:MOST_TERMS]


def _phrase(term: str) -> str:
    """Quoted, and free of punctuation, so never syntax. Porter only stems English, so elsewhere a prefix must do."""
    inflected = len(term) > 4 and term.isalpha() and not term.isascii()
    return f'"{term[: max(4, len(term) - 2)]}"*' if inflected else f'"{term}"'


class Index:
    def __init__(self) -> None:
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.executescript(_SCHEMA)

    def __del__(self) -> None:
        self.db.close()

    @property
    def size(self) -> int:
        size: int = self.db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]
        return size

    def add(self, entries: Iterable[tuple[int, str, str, tuple[str, bytes]]]) -> None:
        """Each entry is a position, a handle, the text to find it by, and the serialized value to give back."""
        entries = list(entries)
        rows = [
            (at, _spaced(handle), len(text), "?" in text or "？" in text, *value) for at, handle, text, value in entries
        ]
        self.db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
        self.db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", [(e[0], _spaced(e[2])) for e in entries])

    def value(self, position: int) -> tuple[str, bytes]:
        kind, data = self.db.execute("SELECT kind, data FROM entries WHERE position = ?", (position,)).fetchone()
        return kind, data

    def named(self, handle: str) -> list[int]:
        return [row[0] for row in self.db.execute("SELECT position FROM entries WHERE handle = ?", (_spaced(handle),))]

    def ranked(self, query: str, limit: int) -> list[int]:
        """The best match and those that hold every term come first. The rest go by BM25, shared with neighbours."""
        phrases = [*map(_phrase, query_terms(query))]
        matches = self._matches(" OR ".join(phrases), max(limit, _MATCHES))
        best = [*matches][: max(limit, _SHARING)]
        complete = self._matches(" AND ".join(phrases), limit) if len(phrases) > 1 else matches
        around = json.dumps([*{position + offset for position in best for offset in (0, *_NEIGHBOURS)}])
        sql = "SELECT position, length, asks FROM entries WHERE position IN (SELECT value FROM json_each(?))"
        shapes = {position: (length, asks) for position, length, asks in self.db.execute(sql, (around,))}
        scores = {position: matches.get(position, 0.0) for position in shapes}
        for position in best:
            for offset, share in (_NEIGHBOURS | _NEARBY).items():
                if position + offset in shapes:
                    is_answer = offset == 1 and shapes[position][1]
                    scores[position + offset] += matches[position] * share * (2 if is_answer else 1)

        def order(position: int) -> tuple[bool, float, int]:
            # BM25 favours short texts, but a short message seldom holds what is being looked for.
            weight = min(shapes[position][0], 400) ** 0.3
            return position in complete or position == best[0], scores[position] * weight, position

        return sorted(shapes, key=order, reverse=True)[:limit]

    def _matches(self, expression: str, limit: int) -> dict[int, float]:
        sql = (
            "SELECT rowid, -bm25(words) AS score FROM words WHERE words MATCH ? ORDER BY score DESC, rowid DESC LIMIT ?"
        )
        return dict(self.db.execute(sql, (expression, limit)).fetchall()) if expression else {}
