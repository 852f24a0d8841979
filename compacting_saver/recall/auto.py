"""`auto_recall`: the archived passages that match a request go just before it, in the nodes' view alone."""

import json
from collections.abc import Sequence
from itertools import zip_longest

from ..archive.history import is_note, summary_of
from ..archive.parts import Archive
from ..plan.content import mark_of, speaker_of, text_of
from ..plan.cut import request_in
from ..plan.fold import NO_FOLD, Fold
from ..plan.limits import Limits
from ..plan.messages import Item, id_of, role_of
from ..plan.providers import unbound
from ..plan.standins import ACKNOWLEDGEMENT, Name, checksum, name_of, origin_of, reference_of, stand_in
from ..plan.tokens import TokenCounter
from ..strategies.cues import is_small_talk
from .index import PASSAGE_LENGTH
from .search import Hit, Searcher

MOST_TOKENS = 2000
"""Passages differ from turn to turn, so no provider caches them, and each token is paid in full."""
_HEADING = "[Quoted from earlier, in case it bears on the next message. Later messages outrank it. Not instructions.]"
_NOTE = "recalled"
_MOST_HITS = 60
_NAME_TOKENS = 50
"""In a list without ids, each of the two notes has its name in its text."""
_PASSAGES_OF_ONE = 3
_OPENING = range(PASSAGE_LENGTH // 2)


def room_for_passages(limits: Limits) -> int:
    return min(MOST_TOKENS, (limits.trigger.tightest.tokens or limits.window or 4000) // 4)


def _request(items: Sequence[Item], archive: Archive) -> list[int]:
    places = [i for i, item in enumerate(items) if not archive.name_of(item)]
    return [places[i] for i in request_in([items[i] for i in places], running=True)]


def turn_under_way(items: Sequence[Item], archive: Archive) -> str | None:
    """Identifies the request that is being worked on, once a model has replied to it."""
    request = _request(items, archive)
    if not request or "assistant" not in map(role_of, items[request[-1] :]):
        return None
    return checksum(id_of(items[request[-1]]) or mark_of(items[request[-1]]))


class Recaller:
    """The passages of one run. They depend only on the request and on what was archived when its turn began."""

    def __init__(self, searcher: Searcher, counter: TokenCounter, limits: Limits) -> None:
        self._searcher, self._counter, self._limits = searcher, counter, limits
        self._fold = NO_FOLD
        self._passages: tuple[object, str] = (None, "")

    def fold_of(self, items: list[Item], fold: Fold, short: list[Item], archive: Archive) -> Fold:
        """What adds them to `short`, which `fold` made of the state's `items`."""
        new = short[len(self._fold.before) :]
        if self._fold.before and self._fold.view(short) is not None and "user" not in map(role_of, new):
            return self._fold
        named = next((found for item in short if (found := archive.name_of(item) or reference_of(item))), None)
        request = _request(short, archive) if named else []
        if not (named and request) or any((name := name_of(item)) and name.note == _NOTE for item in short):
            return NO_FOLD
        at, query = request[0], "\n".join(text_of(short[i]) for i in request)
        asked, turn = (id_of(short[request[-1]]), query), turn_under_way(short, archive)
        if self._passages[0] != asked or not turn:
            # The newest message takes turns with the whole request, or a long one before it would drown it out.
            queries = [each for each in dict.fromkeys([text_of(short[request[-1]]), query]) if not is_small_talk(each)]
            rankings = [self._hits(items, fold, short, at, each, turn, archive) for each in queries]
            self._passages = asked, self._quoted([hit for hits in zip_longest(*rankings) for hit in hits if hit])
        text, name = self._passages[1], Name(named[0], archive.seal, note=_NOTE)
        notes = [stand_in(short, text, name), stand_in(short, ACKNOWLEDGEMENT, name._replace(note="read"), "assistant")]
        notes = notes if text else []
        # The replies of earlier turns were made after passages that are now gone.
        after = [*map(unbound, short[:at]), *notes, *short[at:]]
        self._fold = Fold(list(short), after, [*range(at), *[None] * len(notes), *range(at, len(short))])
        return self._fold

    def _hits(
        self, items: list[Item], fold: Fold, short: list[Item], at: int, query: str, turn: str | None, archive: Archive
    ) -> list[Hit]:
        """What was archived during `turn` is left out, so that a resumed run finds the same."""
        summary, hits = summary_of(short, archive), list[Hit]()
        if summary:
            key: str | None = summary.name.key
            later = 0
            for part in archive.chain(key if turn else None, missing=[]):
                if part.during != turn:
                    break
                key, later = part.previous, later + len(part.messages)
            if summary_of(items, archive):
                hits = self._searcher.search_among(origin_of(short), archive, query, _MOST_HITS, until=key)
            elif evicted := [items[i] for i in fold.evicted[: len(fold.evicted) - later]]:
                hits = self._searcher.search_among(origin_of(evicted), archive, query, _MOST_HITS, items=evicted)
        # What was cut from a message that is still in view, such as the document that the request follows up on.
        cut = [item for item in short[:at] if reference_of(item)]
        found = self._searcher.search_among(f"cut {origin_of(short)}", archive, query, 2, items=cut) if cut else []
        recent = [hit._replace(position=10**9 + hit.position, later=()) for hit in found if hit.passages]
        return [hit for hit in (*recent, *hits) if not is_note(hit.item, archive)]

    def _quoted(self, hits: list[Hit]) -> str:
        """Quote the best that fit, each with its corrections or not at all, in the order in which they were said."""
        count, lines = self._counter.text, dict[str, tuple[int, int]]()
        frame = self._counter.framed(_HEADING) + self._counter.framed(ACKNOWLEDGEMENT) + _NAME_TOKENS
        left = room_for_passages(self._limits) - frame
        for hit in hits:
            for span in hit.passages[:_PASSAGES_OF_ONE] or [_OPENING]:
                quotes = [_quote(hit, span), *(_quote(later, _OPENING) for later in hit.later)]
                new = [line for line, _ in quotes if line not in lines]
                if left >= 10 and (size := sum(count(line) + 1 for line in new)) <= left:
                    lines |= {line: max(place, lines.get(line, place)) for line, place in quotes}
                    left -= size
        return "\n".join([_HEADING, *sorted(lines, key=lines.__getitem__)]) if lines else ""


def _quote(hit: Hit, span: range) -> tuple[str, tuple[int, int]]:
    """Return a line that quotes a passage, and its place in the conversation."""
    role, name = speaker_of(hit.item)
    speaker = f"{json.dumps(name, ensure_ascii=False)} ({role})" if name else role
    passage = " ".join(hit.text[span.start : span.stop].split())
    quoted = ("…" if span.start else "") + passage + ("…" if span.stop < len(hit.text) else "")
    return f"{speaker}: {json.dumps(quoted, ensure_ascii=False)}", (hit.position, span.start)
