"""Reconciles a list with copies of it: a caller's transcript, or a subgraph's.

Reducers merge by id, so when a copy from before a compaction is handed back, its folded messages land after the tail.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.cut import turn_start
from ..core.messages import Item, changed, full_text_of, id_of, leading_systems, role_of
from ..core.providers import unbind
from ..core.standins import ID_PREFIX, Name, origin_of
from .archive import Archive, Part
from .folds import Sections, extend_chain, has_unique_ids
from .history import backwards, original, summaries, unfolded


class Tidied(NamedTuple):
    items: list[Item]
    resent: bool = False
    """The whole transcript had come back."""


def tidy(items: Sequence[Item], archive: Archive, spare_lone: bool = False) -> Tidied:
    """The list with at most one summary, right after the system prompt, and without the messages that it covers.

    With `spare_lone`, a single human or system message that came back stays: the caller wants the model to see it.
    """
    items = list(items)
    names = summaries(items, archive)
    if not names:
        return Tidied(items)
    lead, by_id = leading_systems(items), has_unique_ids(items)
    own = [i for i, name in names.items() if i == lead or (by_id and name.origin == origin_of(items[lead]))]
    main = max(own, key=lambda i: (names[i].depth, not names[i].draft), default=None)
    others = {name.key for i, name in names.items() if i != main}
    returned: dict[str | None, Item] = {}
    top = archive.read(names[main].key) if main is not None and by_id else None
    if top and top.by_id:
        returned = _returned(top, {*map(id_of, items)}, others, archive)
    # Any summary that is not an ancestor of the main one belongs to another conversation or branch.
    if strangers := [i for i, name in names.items() if i != main and name.key in others]:
        for i in reversed(strangers):
            items[i:] = unfolded(items[i:], archive)
        if not by_id:
            return Tidied(items)
        return tidy([*{id_of(item): item for item in items}.values()], archive, spare_lone)
    assert main is not None
    if spare_lone and len(returned) == 1 and role_of(*returned.values()) in ("user", "system"):
        returned = {}
    summary = _revised(items[main], names[main], items[main + 1 :], returned, archive)
    rest = [item for i, item in enumerate(items[lead:], lead) if i not in names and id_of(item) not in returned]
    resent = bool(top and top.first in returned and main == lead and len(returned) > 1)
    return Tidied([*items[:lead], summary, *rest], resent)


def _returned(top: Part, ids: set[str | None], others: set[str], archive: Archive) -> dict[str | None, Item]:
    """The archived messages that have one of `ids`. Ancestors of `top` are taken out of `others` on the way."""
    found: dict[str | None, Item] = {}
    for part in archive.chain(top.key):
        others.discard(part.key)
        here = {id_of(item): item for item in [*part.messages, *part.revised] if id_of(item) in ids}
        found = here | found
        ancestors_left = any(Name(key).origin == Name(top.key).origin for key in others)
        if part.messages and not (here or ancestors_left or top.first in ids):
            break
    return found


def _revised(summary: Item, name: Name, later: list[Item], returned: dict[str | None, Item], archive: Archive) -> Item:
    """A message that came back with other words is an edit, and its new version joins the archive."""
    edits = [
        item
        for item in later
        if id_of(item) in returned
        and full_text_of(original(item, archive)) != full_text_of(original(returned[id_of(item)], archive))
    ]
    if not edits:
        return summary
    holes = [[i, identity] for i, (_, identity) in enumerate(archive.read(name.key).holes)]
    key = extend_chain(archive, name.origin, Part("", [], name.key, holes, edits))
    return changed(summary, id=f"{ID_PREFIX}{name._replace(key=key, seal=archive.seal)}")


def laid_out(items: Sequence[Item], archive: Archive) -> list[Item]:
    """A tidy list with all its originals back in order, for a caller that keeps resending them.

    The summary stays in front, so that nothing is summarized again once the caller stops.
    """
    sections = Sections.of(items, archive)
    everything = unfolded([*sections.summary, *sections.body], archive)
    return [*sections.system, *sections.summary, *(original(item, archive) for item in everything)]


def rebased(copy: Sequence[Item], parent: Sequence[Item], archive: Archive) -> list[Item] | None:
    """A subgraph's list with its parent's folds applied. None if it is more than a copy of the parent's."""
    theirs, ours = Sections.of(parent, archive), Sections.of(copy, archive)
    if not (theirs.name and ours.body and has_unique_ids(copy)) or (ours.name and ours.name.depth >= theirs.name.depth):
        return list(copy)
    if origin_of([*ours.summary, *ours.body][0]) != theirs.name.origin:
        return list(copy)
    since = [*map(id_of, backwards([*theirs.summary, *theirs.body], archive, ours.name and ours.name.key))][::-1]
    folded = {*since} - {*map(id_of, theirs.body)}
    ids = [*map(id_of, ours.body)]
    shared = next((i for i, (a, b) in enumerate(zip(ids, since, strict=False)) if a != b), min(len(ids), len(since)))
    if not shared or folded.intersection(ids[shared:]):
        return None
    short = [*ours.system, *theirs.summary, *(item for item in ours.body if id_of(item) not in folded)]
    return unbind(short, turn_start(short))
