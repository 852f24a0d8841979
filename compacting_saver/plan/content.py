"""What a message says, whichever provider's blocks it says it in."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import xxhash

from .messages import (
    CALLS,
    Item,
    blocks_of,
    calls_of,
    content_of,
    field,
    fields_of,
    is_from_harness,
    parse_arguments,
    role_of,
    to_json,
    unwrapped,
)

_MEDIA = ("image", "audio", "video", "file", "document", "media")
_REASONING = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content", "function_call_signature"})
_SCREENSHOT = "computer_call_output"
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/=_-])[A-Za-z0-9+/=_-]{512,}")
OPENS_DATA = re.compile(r"""\s*+[\[{][\[{\s]*+["']""")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})++|\\[nrt"/\\]')
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")


def is_screenshot(item: Item) -> bool:
    """The result of a computer-use call, whose content is an image even where it is a string."""
    kinds = [block.get("type") for block in blocks_of(item)]
    return _SCREENSHOT in kinds or (field(item, "additional_kwargs") or {}).get("type") == _SCREENSHOT


def _pieces(content: Any, named: bool = False) -> Iterator[tuple[Literal["text", "media", "unsaid"], str]]:
    for block in map(unwrapped, content if isinstance(content, list) else [content]):
        kind = str(block.get("type", "")) if isinstance(block, dict) else ""
        source = block.get("source") if isinstance(block, dict) else None
        if not isinstance(block, dict):
            yield "text", str(block)
        elif kind in _REASONING:
            thoughts = (block.get(key) for key in ("thinking", "reasoning", "summary", "reasoning_content"))
            yield "unsaid", _BASE64.sub("", "".join(map(to_json, filter(None, thoughts))))
        elif isinstance(block.get("text"), str):
            yield "text", block["text"]
        elif kind in ("tool_result", "custom_tool_call_output"):
            yield from _pieces(block.get("content") or block.get("output") or "", named)
        elif isinstance(source, dict) and source.get("type") in ("text", "content"):
            yield from _pieces(source.get("data") or source.get("content") or "", named)
        elif media := next((name for name in _MEDIA if name in kind.split("_") or name in block), None):
            yield "media", f"[{media}: {name}]" if named and (name := _file_name(block)) else f"[{media}]"
        elif kind == _SCREENSHOT:
            yield "media", "[image]"
        elif kind not in CALLS:
            spelled = to_json(block)
            text = _BASE64.sub("…", spelled)
            yield "text", text
            # Such as a search result that only the provider can decrypt: about a word for six characters of base64.
            yield "unsaid", " word" * ((len(spelled) - len(text)) // 6)


def _file_name(block: dict[str, Any]) -> str | None:
    places = [block, *(value for value in block.values() if isinstance(value, dict))]
    return next((str(place[key]) for key in ("filename", "title", "name") for place in places if place.get(key)), None)


def text_of(item: Item, named: bool = False) -> str:
    """Return what a message says, without reasoning and tool calls. Media is given by its kind, as in `[file]`.

    `named` adds the names of files. Without it the text must never change, since users' stores hold hashes of it.
    """
    content = content_of(item)
    if isinstance(content, str):
        return "[image]" if _is_image_url(item, content) else content
    return "\n".join(text for kind, text in _pieces(content, named) if kind != "unsaid")


def _is_image_url(item: Item, content: str) -> bool:
    return content.startswith("data:image/") and is_screenshot(item)


def plain_text_of(item: Item) -> str | None:
    """The text of a message that has nothing else, as most have. None for any other."""
    fields = fields_of(item)
    has_more = fields.get("tool_calls") or fields.get("invalid_tool_calls") or fields.get("additional_kwargs")
    return text if type(text := fields.get("content")) is str and not has_more else None


def full_text_of(item: Item) -> str:
    """What a message says, followed by its tool calls."""
    text, calls = text_of(item, named=True), calls_of(item)
    if not calls:
        return text
    return "\n".join(filter(None, [text, *(f"{name}({to_json(args)})" for name, args in calls)]))


def readable(text: str) -> str:
    """Return `text` as a person would see it: with JSON's escapes undone, and without a terminal's colour codes."""
    if "\\" in text and OPENS_DATA.match(text):
        text = _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), text).encode(errors="replace").decode()
    return _COLOUR.sub("", text)


def speaker_of(item: Item) -> tuple[str, str]:
    """Return the role and name of whoever wrote a message. One that middleware added has the role "harness"."""
    role, name = role_of(item), str(field(item, "name") or "")
    is_harness = role == "user" and is_from_harness(item)
    return ("harness", name or str(field(item, "additional_kwargs")["lc_source"])) if is_harness else (role, name)


def unsaid(item: Item) -> tuple[str, int]:
    """What takes room in a request beyond `full_text_of`: text such as reasoning, and a number of media blocks."""
    content, extras = content_of(item), field(item, "additional_kwargs") or {}
    text = "".join(to_json(extras[key]) for key in ("reasoning_content", "refusal") if extras.get(key))
    if extras.get("function_call") and not calls_of(item):
        text += to_json(extras["function_call"])
    if isinstance(content, str):
        return text, int(_is_image_url(item, content))
    pieces = list(_pieces(content))
    text += "".join(piece for kind, piece in pieces if kind == "unsaid")
    return text, sum(kind == "media" for kind, _ in pieces)


def mark_of(item: Item) -> int:
    """A hash of who said what, the same in every process. Ids and metadata, which clients drop, play no part."""
    role = role_of(item)
    name = field(item, "name") if role == "user" else None
    calls = [(tool, parse_arguments(args)) for tool, args in calls_of(item)]
    said = f"{role}\0{name or ''}\0{text_of(item)}\0{to_json(calls) if calls else ''}"
    return xxhash.xxh3_64_intdigest(said.encode(errors="replace")) >> 1
