"""What providers tie together: blocks that answer one another, and replies bound to the history before them."""

import hashlib
from collections.abc import Iterator
from typing import Any

from .content import is_screenshot, text_of
from .messages import CALLS, Item, blocks_of, changed, content_of, field, parse_json, role_of, to_json, unwrapped

_SET_ASIDE = "compacting_saver"
"""The key of `response_metadata` that holds what `unbound` took out. No provider is sent metadata."""
_REFERS_BY = ("tool_use_id", "tool_call_id", "call_id", "approval_request_id", "tool_id")
_TEXT_KEYS = {"text": "text", "tool_result": "content", "custom_tool_call_output": "output"}
_ARGUMENTS = ("args", "arguments", "input")


def ids_given(item: Item) -> Iterator[str]:
    """The ids by which a block of a later message may answer one of this message."""
    for block in blocks_of(item):
        yield from (block[key] for key in ("id", "call_id") if isinstance(block.get(key), str))


def ids_answered(item: Item) -> Iterator[str]:
    """Such as a server tool's result, an MCP approval, or a call made from code that Claude is still running."""
    for block in blocks_of(item):
        extras = block.get("extras") or {}
        own_call = "call_id" if str(block.get("type")).endswith("call") else None
        for holder in (block, extras, block.get("caller"), extras.get("caller")):
            if isinstance(holder, dict):
                yield from (holder[key] for key in _REFERS_BY if key != own_call and isinstance(holder.get(key), str))


def claude_thinking(item: Item) -> list[dict[str, Any]]:
    """The blocks that Claude signs together with everything before them. Gemini's look alike, and must stay."""
    blocks = blocks_of(item)
    if not blocks:
        return []
    metadata = field(item, "response_metadata") or {}
    source = " ".join(str(metadata.get(key)) for key in ("model_provider", "model_name", "model_id")).lower()
    kinds = {"thinking", "redacted_thinking"}
    if "anthropic" in source or "claude" in source:
        kinds |= {"reasoning", "reasoning_content"}
    elif metadata.get("model_provider"):
        return []
    return [block for block in blocks if block.get("type") in kinds]


def can_unbind(item: Item) -> bool:
    """Bare dicts may go to a provider's SDK as they are, so they cannot take a metadata key."""
    return not claude_thinking(item) or field(item, "response_metadata") is not None or bool(field(item, "id"))


def unbound(item: Item) -> Item:
    """A reply without its ties to a history that has changed since it was made.

    An OpenAI response id or a stored Gemini interaction would bring the old history back from the server, and Claude
    rejects thinking whose prefix has changed.
    """
    metadata, thinking = field(item, "response_metadata") or {}, claude_thinking(item)
    links = [key for key in ("id", "stored") if _links_to_server(key, metadata.get(key))]
    if not (links or thinking) or role_of(item) != "assistant" or not can_unbind(item):
        return item
    metadata, aside, content = dict(metadata), dict(metadata.get(_SET_ASIDE, {})), content_of(item)
    if links:
        aside["metadata"] = {key: metadata.pop(key) for key in links}
    if thinking:
        aside["blocks"] = [[i, block] for i, block in enumerate(content) if unwrapped(block) in thinking]
        aside["text"] = _text_hash(item)
        content = [block for block in content if unwrapped(block) not in thinking]
    return changed(item, content=content, response_metadata={**metadata, _SET_ASIDE: aside})


def rebound(item: Item) -> Item:
    """Undo `unbound`. Thinking does not go back into a message that was rewritten since."""
    metadata = field(item, "response_metadata")
    if not metadata or _SET_ASIDE not in metadata:
        return item
    metadata = dict(metadata)
    aside, content = metadata.pop(_SET_ASIDE), field(item, "content")
    if isinstance(content, list) and aside.get("text") == _text_hash(item):
        content = list(content)
        for i, block in aside["blocks"]:
            content.insert(i, block)
    return changed(item, content=content, response_metadata={**metadata, **aside.get("metadata", {})})


def _links_to_server(key: str, value: Any) -> bool:
    return value is True if key == "stored" else isinstance(value, str) and value.startswith("resp_")


def _text_hash(item: Item) -> str:
    return hashlib.sha256(text_of(item).encode(errors="replace")).hexdigest()[:8]


def text_key(block: Any) -> str | None:
    """The key under which a block holds text, if it is of a kind that can hold a placeholder's."""
    return key if isinstance(block, dict) and (key := _TEXT_KEYS.get(str(block.get("type")))) in block else None


def can_shorten(item: Item) -> bool:
    """A screenshot has no place for text, and nor has one message that carries several results."""
    return not is_screenshot(item) and (role_of(item) != "tool" or len(_tied_blocks(item)) <= 1)


def shortened(item: Item, text: str, argument_length: int | None) -> Item:
    """A copy that says `text`, in the shape from which the provider's package builds the same kind of item."""
    fields: dict[str, Any] = {"artifact": None} if field(item, "artifact") is not None else {}
    tied = _tied_blocks(item)
    if role_of(item) == "tool" and tied and (key := text_key(unwrapped(tied[0]))):
        return changed(item, content=[_with(tied[0], {key: text})], **fields)
    if calls := field(item, "tool_calls"):
        fields["tool_calls"] = [_with_short_arguments(call, argument_length) for call in calls]
    if calls and (extras := field(item, "additional_kwargs")):  # which may hold the calls again, as they were sent
        fields["additional_kwargs"] = {k: v for k, v in extras.items() if k not in ("tool_calls", "function_call")}
    if not tied:
        return changed(item, content=text, **fields)
    blocks = [_with_short_arguments(block, argument_length) for block in tied]
    # OpenAI takes no item without the reasoning that led to it.
    reasoning = [] if claude_thinking(item) else [b for b in blocks_of(item) if b.get("type") == "reasoning"]
    return changed(item, content=[{"type": "text", "text": text}, *reasoning, *blocks], **fields)


def _tied_blocks(item: Item) -> list[dict[str, Any]]:
    """The calls and results among a message's blocks, which other messages may depend on."""
    content = content_of(item)
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    endings = ("_use", "_call", "tool_result", "_output", "_request", "_response")
    return [block for block in blocks if str(unwrapped(block).get("type")).endswith(endings)]


def _with(block: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return {**block, **changes} if unwrapped(block) is block else {**block, "value": {**block["value"], **changes}}


def _with_short_arguments(call: dict[str, Any], length: int | None) -> dict[str, Any]:
    plain = unwrapped(call)
    if length is None or plain.get("type", "tool_call") not in (*CALLS, "function"):
        return call
    if "function" in plain:
        return _with(call, {"function": _with_short_arguments(plain["function"], length)})
    short = {key: _short(plain[key], length) for key in _ARGUMENTS if key in plain}
    if isinstance(plain.get("arguments"), str) and (parsed := parse_json(plain["arguments"])) is not None:
        short["arguments"] = to_json(_short(parsed, length))
    return _with(call, {**short, "partial_json": ""} if "partial_json" in plain else short)


def _short(value: Any, length: int, is_argument: bool = False) -> Any:
    if isinstance(value, dict) and not is_argument:
        return {key: _short(inner, max(40, length // len(value)), True) for key, inner in value.items()}
    text = to_json(value)
    return value if len(text) <= length else f"{text[:length]}… [cut from {len(text):,} characters]"
