"""The messages that we put in a list, and how each names its place in the archive.

A summary stands in for a span. Its name is its id, which survives clients that drop metadata; in a list without ids
it is the last line of its text. A note, such as the acknowledgement of a summary, stands for nothing, and is named in
the same way. A placeholder stands in for one message. It keeps that message's id, so that edits and resent transcripts
still find it, and ends in a reference that is only good for this very message and text.
"""

import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from .content import mark_of, text_of
from .messages import (
    Item,
    changed,
    content_of,
    field,
    id_of,
    ids_of,
    is_message,
    leading_systems,
    role_of,
    stated_role,
    unwrapped,
)
from .providers import shortened, text_key

ID_PREFIX = "compacted-"
_CHAIN_KEY = r"[0-9a-f]{8}-\d{1,9}-[0-9a-f]{16}"
_LONE_KEY = r"[0-9a-f]{16}"
"""Of a part that holds the originals of placeholders, and is in no chain."""
REFERENCE = re.compile(rf"(?P<key>{_LONE_KEY})\.(?P<index>\d{{1,6}})")
_NAME = (
    rf"(?P<key>{_CHAIN_KEY}|{_LONE_KEY})-(?P<seal>[0-9a-f]{{4}})(?P<draft>-draft)?"
    r"(?:-max(?P<ceiling>\d{1,9})(?:of(?P<window>\d{1,9}))?)?(?:-note(?P<note>\w{1,16}))?"
)
_NAME_IN_ID = re.compile(ID_PREFIX + _NAME)
_NAME_IN_TEXT = re.compile(rf"\n\[archive {_NAME}\]\Z")
_REFERENCE_IN_TEXT = re.compile(rf" \[ref {REFERENCE.pattern}\.(?P<check>[0-9a-f]{{6}})\]\Z")
_KEY_IN_BYTES = re.compile(rf"({_CHAIN_KEY})|\[ref ({_LONE_KEY})\.|{ID_PREFIX}({_LONE_KEY})-".encode())
_LONGEST_SUFFIX = 120

ACKNOWLEDGEMENT = "Understood."
GO_ON = "Go on with the request above."
_LONGEST_QUOTE = 600


def checksum(*texts: object, length: int = 8) -> str:
    return hashlib.sha256("\0".join(map(str, texts)).encode(errors="replace")).hexdigest()[:length]


class Name(NamedTuple):
    key: str
    """The newest archive part of the span: `<origin>-<depth>-<hash>`."""
    seal: str = ""
    """Ties the name to its thread. Copied or pasted into another, a stand-in is an ordinary message."""
    draft: bool = False
    """A digest stands in for a summary that is still owed."""
    ceiling: int = 0
    """A limit in tokens, learned from a request that the model refused for its size."""
    window: int = 0
    """The window that was stated when the ceiling was learned."""
    note: str = ""
    """Tells the notes of one list apart. A summary has none."""

    @property
    def origin(self) -> str:
        return self.key.split("-")[0]

    @property
    def depth(self) -> int:
        return int(self.key.split("-")[1])

    def __str__(self) -> str:
        draft = "-draft" if self.draft else ""
        ceiling = f"-max{self.ceiling}of{self.window}" if self.ceiling else ""
        return f"{self.key}-{self.seal}{draft}{ceiling}{f'-note{self.note}' if self.note else ''}"


def name_of(item: Item) -> Name | None:
    """The name that a summary or a note carries; None for any other message."""
    if identity := id_of(item):
        return _name_in_id(identity) if identity.startswith(ID_PREFIX) else None
    return None if isinstance(item, BaseMessage) else _name(_suffix(_NAME_IN_TEXT, content_of(item)))


@functools.lru_cache(maxsize=128)
def _name_in_id(identity: str) -> Name | None:
    return _name(_NAME_IN_ID.fullmatch(identity))


def _name(found: re.Match[str] | None) -> Name | None:
    if not found or not (found["note"] or "-" in found["key"]):
        return None
    limits = int(found["ceiling"] or 0), int(found["window"] or 0)
    return Name(found["key"], found["seal"], bool(found["draft"]), *limits, found["note"] or "")


def origin_of(items: Sequence[Item]) -> str:
    """Identifies a conversation by its first message, whether that is still in the list or summarized."""
    lead = leading_systems(items)
    if lead == len(items):
        return ""
    name = name_of(items[place_of_summary(items)])
    return name.origin if name and not name.note else checksum(id_of(items[lead]) or mark_of(items[lead]))


def place_of_summary(items: Sequence[Item]) -> int:
    """Where a list has its summary, if it has one: after the system prompt, or after the request that stays first."""
    lead = leading_systems(items)
    return lead + 1 if lead + 1 < len(items) and follows_request(items[lead + 1], items[lead]) else lead


def follows_request(item: Item, before: Item) -> bool:
    """Whether `item` is a summary after the thread's first request. Only such a one is in the assistant's voice."""
    name = name_of(item)
    return bool(name and not name.note and role_of(item) == "assistant" and role_of(before) == "user")


def go_on_with(request: Item | None) -> str:
    """The text of a human note after the request. It quotes it, since graphs take the last human message for it."""
    text = text_of(request) if request else ""
    return f"{GO_ON}\n\n{text[:_LONGEST_QUOTE]}{'…' * (len(text) > _LONGEST_QUOTE)}" if text else GO_ON


def with_prefix(prefix: str, summary: str) -> str:
    return f"{prefix}\n\n{summary}".strip()


def keys_in(data: bytes) -> set[str]:
    """Of the archive parts that any stand-in names, in serialized values of any kind."""
    return {b"".join(found).decode() for found in _KEY_IN_BYTES.findall(data)}


def takes_id(items: Sequence[Item]) -> bool:
    return any(id_of(item) or isinstance(item, BaseMessage) for item in items if role_of(item) == "user")


def stand_in(items: Sequence[Item], text: str, name: Name, role: Literal["user", "assistant"] = "user") -> Item:
    """A summary or a note, in the shape of `items`."""
    sample = next((item for item in items if is_message(item) and role_of(item) == role), None)
    stated = role if sample is None else stated_role(sample)
    sample = sample or next(filter(is_message, items))
    identity, named_text = f"{ID_PREFIX}{name}", f"{text}\n[archive {name}]"
    if isinstance(sample, BaseMessage):
        kind = HumanMessage if role == "user" else AIMessage
        # LangChain's mark for a summary, which chat UIs and deepagents look for.
        return kind(text, id=identity, additional_kwargs={"lc_source": "summarization"})
    if isinstance(sample, dict):
        said = {"content": text, "id": identity} if takes_id(items) else {"content": named_text}
        return {"role" if "role" in sample else "type": stated, **said}
    return type(sample)((stated, named_text))


def with_names_from(given: Sequence[Item], rebuilt: list[Item]) -> list[Item]:
    """A list that a node writes in the place of `given`, with our stand-ins back in it if the node has dropped the ids.

    A list that has one of our names is left alone. So is one with most of its ids, whose summary is another tool's.
    """
    ids = {*ids_of(rebuilt)}
    if any(map(name_of, rebuilt)) or 2 * len(ids.intersection(ids_of(given)) - {None}) >= len(rebuilt) - 1:
        return rebuilt
    lost = [i for i, identity in enumerate(ids_of(given)) if identity and identity not in ids]
    summaries_and_notes = {_opening(given, i): given[i] for i in lost if name_of(given[i])}
    placeholders = {mark_of(given[i]): given[i] for i in lost if reference_of(given[i])}
    if not (summaries_and_notes or placeholders):
        return rebuilt
    named = list(rebuilt)
    for i, copy in enumerate(rebuilt):
        if own := summaries_and_notes.pop(_opening(rebuilt, i), None) or placeholders.pop(mark_of(copy), None):
            named[i] = own if mark_of(own) == mark_of(copy) else changed(own, content=content_of(copy))
    return named


def _opening(items: Sequence[Item], i: int) -> tuple[str, ...]:
    """A message's role and first letters, which a scrubber leaves. "Understood." counts with what it follows."""
    is_acknowledgement = _first_letters(text_of(items[i])) == _first_letters(ACKNOWLEDGEMENT)
    start = max(0, i - 1) if is_acknowledgement else i
    return role_of(items[i]), *(_first_letters(text_of(item)) for item in items[start : i + 1])


def _first_letters(text: str) -> str:
    return re.sub(r"\W", "", text[:200].lower())[:20]


def without_name(text: str) -> str:
    return _NAME_IN_TEXT.sub("", text)


class Rewrite(NamedTuple):
    """What a placeholder says."""

    text: str
    argument_length: int | None = None
    """The characters that are left of each argument of its calls. None leaves them whole."""


def placeholder(item: Item, rewrite: Rewrite, key: str = "0" * 16, index: int = 0) -> Item:
    text = rewrite.text
    return shortened(item, f"{text} [ref {key}.{index}.{_check(item, text, key, index)}]", rewrite.argument_length)


def reference_of(item: Item) -> tuple[str, int] | None:
    """Where a placeholder's original is. None for any other message, and for a placeholder that was edited."""
    text = content_of(item)
    if isinstance(text, list):
        text = next((block[key] for block in map(unwrapped, text) if (key := text_key(block))), None)
    found = _suffix(_REFERENCE_IN_TEXT, text)
    if found and found["check"] == _check(item, found.string[: found.start()], found["key"], found["index"]):
        return found["key"], int(found["index"])
    return None


def _check(item: Item, text: str, key: str, index: int | str) -> str:
    # A reducer may give a message its id later on, so a tool result is known by its call.
    return checksum(field(item, "tool_call_id") or id_of(item), text, key, index, length=6)


def _suffix(pattern: re.Pattern[str], text: Any) -> re.Match[str] | None:
    if not (isinstance(text, str) and text.endswith("]")):
        return None
    return pattern.search(text, max(0, len(text) - _LONGEST_SUFFIX))
