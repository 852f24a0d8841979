"""The messages that stand in for archived ones, and how each names its place in the archive.

A summary stands in for a span. Its name is its id, which survives clients that drop metadata; in a list without ids
it is the last line of its text. A placeholder stands in for one message. It keeps that message's id, so that edits
and resent transcripts still find it, and ends in a reference that is only good for this very message and text.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from .messages import Item, changed, content_of, field, human_like, id_of, role_of

ID_PREFIX = "compacted-"
_NAME = (
    r"(?P<key>[0-9a-f]{8}-\d{1,9}-[0-9a-f]{16})-(?P<seal>[0-9a-f]{4})(?P<draft>-draft)?(?:-max(?P<ceiling>\d{1,9}))?"
)
_NAME_IN_ID = re.compile(ID_PREFIX + _NAME)
_NAME_IN_TEXT = re.compile(rf"\n\[archive {_NAME}\]\Z")
REFERENCE = re.compile(r"(?P<key>[0-9a-f]{16})\.(?P<index>\d{1,6})")
_REFERENCE_IN_TEXT = re.compile(rf" \[ref {REFERENCE.pattern}\.(?P<check>[0-9a-f]{{6}})\]\Z")
_LONGEST_SUFFIX = 100


def checksum(*texts: object, length: int = 8) -> str:
    return hashlib.sha256("\0".join(map(str, texts)).encode(errors="replace")).hexdigest()[:length]


class Name(NamedTuple):
    key: str
    """The newest archive part of the span: `<origin>-<depth>-<hash>`."""
    seal: str = ""
    """Ties the name to its thread. Copied or pasted into another, a summary is an ordinary message."""
    draft: bool = False
    """A digest stands in for a summary that is still owed."""
    ceiling: int = 0
    """A token limit learned from a context overflow."""

    @property
    def origin(self) -> str:
        return self.key.split("-")[0]

    @property
    def depth(self) -> int:
        return int(self.key.split("-")[1])

    def __str__(self) -> str:
        return f"{self.key}-{self.seal}" + "-draft" * self.draft + (f"-max{self.ceiling}" if self.ceiling else "")


def origin_of(item: Item) -> str:
    """Identifies a conversation by its first message, whether that is still in the list or summarized."""
    name = name_of(item)
    return name.origin if name else checksum(id_of(item))


def name_of(item: Item) -> Name | None:
    """The name that a summary carries; None for any other message."""
    if identity := id_of(item):
        found = _NAME_IN_ID.fullmatch(identity)
    else:
        found = None if isinstance(item, BaseMessage) else _suffix(_NAME_IN_TEXT, item)
    if not found:
        return None
    return Name(found["key"], found["seal"], bool(found["draft"]), int(found["ceiling"] or 0))


def takes_id(items: Sequence[Item]) -> bool:
    return any(id_of(item) or isinstance(item, BaseMessage) for item in items if role_of(item) == "user")


def summary_message(items: Sequence[Item], text: str, name: Name) -> Item:
    """A human-role stand-in in the shape of `items`."""
    message = human_like(items, text)
    if isinstance(message, BaseMessage):
        # LangChain's mark for a summary, which chat UIs and deepagents look for.
        return changed(message, id=f"{ID_PREFIX}{name}", additional_kwargs={"lc_source": "summarization"})
    if isinstance(message, dict) and takes_id(items):
        return changed(message, id=f"{ID_PREFIX}{name}")
    return changed(message, content=f"{text}\n[archive {name}]")


def without_name(text: str) -> str:
    return _NAME_IN_TEXT.sub("", text)


def placeholder(item: Item, text: str, key: str, index: int) -> Item:
    fields = {"artifact": None} if field(item, "artifact") is not None else {}
    return changed(item, content=f"{text} [ref {key}.{index}.{_check(item, text, key, index)}]", **fields)


def reference_of(item: Item) -> tuple[str, int] | None:
    """Where a placeholder's original is. None for any other message, and for a placeholder that was edited."""
    found = _suffix(_REFERENCE_IN_TEXT, item)
    if found and found["check"] == _check(item, found.string[: found.start()], found["key"], found["index"]):
        return found["key"], int(found["index"])
    return None


def _check(item: Item, text: str, key: str, index: int | str) -> str:
    # A reducer may give a message its id later on, so a tool result is known by its call.
    return checksum(field(item, "tool_call_id") or id_of(item), text, key, index, length=6)


def _suffix(pattern: re.Pattern[str], item: Item) -> re.Match[str] | None:
    text = content_of(item)
    if not (isinstance(text, str) and text.endswith("]")):
        return None
    return pattern.search(text, max(0, len(text) - _LONGEST_SUFFIX))
