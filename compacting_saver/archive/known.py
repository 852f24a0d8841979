"""Summaries that are already paid for, and the choice of the one that still fits a list.

A summary often misses the list that it was written for. The run has moved on, a subgraph wrote it of a copy, a client
sent the originals again, or a message was edited. So each is kept as a `KnownFold`, which says what its writer was
shown. Messages are known by their marks here: who said what, whatever their ids and metadata.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..plan.content import text_of
from ..plan.fold import Fold
from ..plan.messages import Item
from ..plan.standins import Name, with_prefix, without_name
from ..reports import Compaction
from .history import Summary, marks_of, shared_part, shown_to_writer, summary_of, unfolding
from .parts import Archive, ArchiveError, Part


@dataclass(eq=False)
class ToSave:
    """What has to be stored before a fold may be used. A graph and its subgraph share it, so only one stores it."""

    parts: list[Part] = field(default_factory=list)
    report: Compaction | None = None
    is_saved: bool = False


class Shortening(NamedTuple):
    """One compaction of one list, ready to be applied."""

    fold: Fold
    to_save: ToSave


class Wording(NamedTuple):
    """One text of a summary. A draft and the summary that replaces it have the same key."""

    key: str = ""
    text: str = ""

    @classmethod
    def of(cls, summary: Summary | None) -> Wording:
        return cls(summary.name.key, without_name(text_of(summary.item))) if summary else cls()


@dataclass(frozen=True, eq=False)
class KnownFold:
    """A writer read `previous` and `span`, saw `shown` too, and wrote `summary`."""

    previous: Wording
    summary: Wording
    span: Counter[int]
    shown: Counter[int]
    name: Name
    """Says whether the summary is a draft, and which limit it carries."""
    ready: Shortening | None = None
    """As it was carried out for one list. Where that still fits, nothing has to be archived again."""


def best_fit(known: Iterable[KnownFold], previous: Wording, marks: Counter[int]) -> list[KnownFold]:
    """The folds that lead furthest from the summary `previous`, each going on from the one before.

    `marks` are of the messages after that summary. A fold fits only if all that its writer was shown is among them.
    """
    following = defaultdict[Wording, list[KnownFold]](list)
    for each in known:
        following[each.previous].insert(0, each)  # so that the newest wins a tie
    chain, left = list[KnownFold](), marks.copy()
    while fitting := [each for each in following.pop(previous, ()) if _is_among(each.span + each.shown, left)]:
        best = max(fitting, key=lambda each: (each.span.total(), not each.name.draft))
        chain.append(best)
        left.subtract(best.span)
        previous = best.summary
    return chain


def _is_among(wanted: Counter[int], marks: Counter[int]) -> bool:
    """As `wanted <= marks`, which would visit all of `marks` for each fold."""
    return all(marks[mark] >= count for mark, count in wanted.items())


def known_in_archive(short: list[Item], archive: Archive, prefix: str, like: Sequence[Item] = ()) -> list[KnownFold]:
    """The folds that led to a short list's summary: all, or those since the summary of `like`, an earlier list."""
    summary = summary_of(short, archive)
    with contextlib.suppress(ArchiveError):  # what is lost has to be paid for again
        earlier = Wording.of(summary_of(like, archive) if shared_part(short, like, archive) else None)
        if summary and summary.name.key != earlier.key:
            newest, *older = _folds_since(earlier, summary, short, archive, prefix)
            if len(short) > 1:  # a summary by itself does not say which messages stayed
                newest = replace(newest, ready=Shortening(unfolding(short, archive, like), ToSave(is_saved=True)))
            return [*older, newest]
    return []


def _folds_since(
    earlier: Wording, summary: Summary, short: list[Item], archive: Archive, prefix: str
) -> list[KnownFold]:
    """Newest first. A part that has the text of the summary before it is where one fold ends and another begins."""
    folds: list[KnownFold] = []
    wording, name, span, later = Wording.of(summary), summary.name, Counter[int](), list(short)
    shown: Counter[int] | None = None
    for part in archive.chain(summary.name.key):
        shown = shown_to_writer(part, later, archive) if shown is None else shown
        span.update(marks_of(part.messages, archive))
        later += part.messages if part.shown is None else ()
        if (part.previous or "") == earlier.key:
            return [*folds, KnownFold(earlier, wording, span, shown, name)]
        if part.previous and part.before:
            previous = Wording(part.previous, with_prefix(prefix, part.before))
            folds.append(KnownFold(previous, wording, span, shown, name))
            wording, name, span, shown = previous, name._replace(draft=False), Counter(), None
    return folds
