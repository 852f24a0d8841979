"""What the recall tool answers: matches from the agent's own thread, or one message a page at a time."""

import json
from collections.abc import Callable, Sequence

from ..archive.parts import Archive
from ..plan.content import full_text_of, speaker_of
from ..plan.limits import Limits
from ..plan.messages import Item, id_of
from ..plan.standins import REFERENCE, reference_of
from ..plan.tokens import clip
from ..plan.words import folded
from .index import query_terms
from .search import NOTHING, QUOTED, TOOL, Hit, Searcher

NAME = TOOL
DESCRIPTION = (
    "Search this conversation's full history, including messages that were summarized, cleared or cut. "
    "`query` is a few keywords, or a message's id or a placeholder's ref to read that message in full. "
    "`page` turns the pages of a long message or of the results."
)
MOST_TOKENS = 2000
_MOST_HITS_PER_PAGE = 8
_MOST_HITS = 200
_HEADING_TOKENS = 60
_DAMAGED = " Some earlier messages are missing from the archive, and were not searched."


class Answer:
    def __init__(self, query: str, page: int, count: Callable[[str], int], limits: Limits) -> None:
        self._query, self._page, self._count = query.strip(), max(1, page), count
        limit = limits.trigger.tightest.tokens or limits.window or 4 * MOST_TOKENS
        self._tokens = max(150, min(MOST_TOKENS, limit // 4))

    def of(self, items: list[Item], shown: Sequence[Item], archive: Archive, searcher: Searcher) -> str:
        """`items` is the list in the state, and `shown` the one that the model has."""
        query = self._query
        if ref := REFERENCE.search(query):
            place = ref["key"], int(ref["index"])
            # Through its id where it is in view, since the original may have been edited or erased by now.
            named = next((id_of(item) for item in shown if reference_of(item) == place), None)
            archived = [m for part in archive.chain(place[0], missing=[]) for m in part.messages[place[1] :][:1]]
            if archived and not id_of(archived[0]):
                return self._read(ref[0], archived[0])
            query = named or next(map(id_of, archived), None) or query
        hits, missing = searcher.search(items, archive, query, _MOST_HITS, by_handle=True)
        if len(hits) == 1 and folded(hits[0].handle) == folded(query):
            return self._read(hits[0].handle, hits[0].item)
        return clip(self._listed(hits, _DAMAGED if missing else ""), self._tokens, self._count)

    def _listed(self, hits: list[Hit], warning: str) -> str:
        shown = max(2, min(_MOST_HITS_PER_PAGE, self._tokens // 100))
        hits = [*{each.position: each for hit in hits for each in (hit, *hit.later)}.values()]
        hits = hits[(self._page - 1) * shown :][:shown]
        if not hits:
            return NOTHING + warning
        each, labels = (self._tokens - _HEADING_TOKENS) // len(hits), [_label(hit.handle, hit.item) for hit in hits]
        lines = [f"{a}: {self._snippet(hit, each - self._count(a) - 4)}" for a, hit in zip(labels, hits, strict=True)]
        return "\n".join([f"{QUOTED}, best first. Pass an id as the query to read all of one.{warning}", *lines])

    def _snippet(self, hit: Hit, tokens: int) -> str:
        """The text around the query's rarest word in the best passage, as one quoted line."""
        text, best = hit.text, hit.passages[0] if hit.passages else range(0)
        lower = text[best.start : best.stop].lower()
        rarest = min((term for term in query_terms(self._query) if term in lower), key=lower.count, default="")
        start = 0 if self._count(text) <= tokens else max(0, best.start + lower.find(rarest) - max(0, tokens) // 2)
        end = self._end(text, start, tokens)
        quoted = ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
        return json.dumps(quoted, ensure_ascii=False)

    def _read(self, handle: str, item: Item) -> str:
        text, start, label = full_text_of(item), 0, _label(handle, item)
        room = self._tokens - self._count(label) - _HEADING_TOKENS
        for _ in range(self._page - 1):
            if (start := self._end(text, start, room)) >= len(text):
                return f"{NOTHING} That message has fewer than {self._page} pages."
        end = self._end(text, start, room)
        more = f"more on page {self._page + 1}" if end < len(text) else "the last"
        return f"{QUOTED}: {label}, page {self._page} ({more}):\n{text[start:end]}"

    def _end(self, text: str, start: int, tokens: int) -> int:
        """Where `tokens` tokens from `start` end."""
        tokens = max(1, tokens)
        length = min(tokens * 6, len(text) - start)
        while length > 1 and (size := self._count(text[start : start + length])) > tokens:
            length = int(length * tokens / size * 0.97)
        return start + max(1, length)


def _label(handle: str, item: Item) -> str:
    role, name = speaker_of(item)
    return f"[{role}{name and f' {name!r}'}, id {handle}]"
