"""What providers tie to the history that came before, and how they say that a request is too long."""

import re
from collections.abc import Sequence
from typing import Any

from langchain_core.exceptions import ContextOverflowError

from .messages import Item, blocks_of, changed, content_of, field, role_of, text_of
from .standins import checksum

_SET_ASIDE = "compacting_saver"
"""The key of `response_metadata` that holds what `unbind` took out. No provider is sent metadata."""

_OVERFLOW = re.compile(
    r"context[ _]?(length|window|size|limit)\W*(is\s+)?exceeded|maximum context length|(prompt|input) is too long"
    r"|exceeds? (the|its|this) .{0,30}(context|number of tokens)|too many input tokens",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:maximum context length is|configured limit of|tokens >|(?:tokens allowed|context size) \()\s*([\d,]{3,})"
)


def _causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def is_overflow(error: object) -> bool:
    """Not every integration raises `ContextOverflowError`, so the providers' own wording counts too."""
    return isinstance(error, BaseException) and any(
        isinstance(cause, ContextOverflowError)
        or (getattr(cause, "status_code", None) != 429 and _OVERFLOW.search(str(cause)[:2000]))
        for cause in _causes(error)
    )


def stated_window(error: BaseException) -> int | None:
    found = _WINDOW.search(" ".join(map(str, _causes(error))))
    return int(found[1].replace(",", "")) if found else None


def claude_thinking(item: Item) -> list[dict[str, Any]]:
    """The blocks that Claude signs together with everything before them. Gemini's look alike, and must stay."""
    metadata = field(item, "response_metadata") or {}
    source = f"{metadata.get('model_provider', '')} {metadata.get('model_name', '')}".lower()
    kinds = {"thinking", "redacted_thinking"}
    if "anthropic" in source or "claude" in source:
        kinds |= {"reasoning", "reasoning_content"}
    elif metadata.get("model_provider"):
        return []
    return [block for block in blocks_of(item) if block.get("type") in kinds]


def can_unbind(item: Item) -> bool:
    """Bare dicts may go to a provider's SDK as they are, so they cannot take a metadata key."""
    return not claude_thinking(item) or field(item, "response_metadata") is not None or bool(field(item, "id"))


def unbind(items: Sequence[Item], turn_start: int) -> list[Item]:
    """Cut the kept replies loose from a history that has just changed.

    An OpenAI response id or a stored Gemini interaction would bring the old history back from the server, and Claude
    rejects thinking whose prefix has changed. The turn under way, from `turn_start` on, must keep its thinking.
    """
    return [
        _unbound(item, i < turn_start) if role_of(item) == "assistant" and can_unbind(item) else item
        for i, item in enumerate(items)
    ]


def _unbound(item: Item, turn_is_over: bool) -> Item:
    metadata = dict(field(item, "response_metadata") or {})
    links = [key for key in ("id", "stored") if _links_to_server(key, metadata.get(key))]
    thinking = claude_thinking(item) if turn_is_over else []
    if not (links or thinking):
        return item
    aside = dict(metadata.get(_SET_ASIDE, {}))
    content = content_of(item)
    if links:
        aside["metadata"] = {key: metadata.pop(key) for key in links}
    if thinking:
        aside["blocks"] = [[i, block] for i, block in enumerate(content) if block in thinking]
        aside["text"] = checksum(text_of(item))
        content = [block for block in content if block not in thinking]
    return changed(item, content=content, response_metadata={**metadata, _SET_ASIDE: aside})


def _links_to_server(key: str, value: Any) -> bool:
    return value is True if key == "stored" else str(value).startswith("resp_")


def rebind(item: Item) -> Item:
    """Undo `unbind`. Thinking does not go back into a message that was rewritten since."""
    metadata = field(item, "response_metadata")
    if not metadata or _SET_ASIDE not in metadata:
        return item
    metadata = dict(metadata)
    aside = metadata.pop(_SET_ASIDE)
    content = content_of(item) if field(item, "content") != [] else []
    if isinstance(content, list) and aside.get("text") == checksum(text_of(item)):
        content = list(content)
        for i, block in aside["blocks"]:
            content.insert(i, block)
    return changed(item, content=content, response_metadata={**metadata, **aside.get("metadata", {})})
