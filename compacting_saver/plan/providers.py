"""What providers tie together: blocks that answer one another, and replies bound to the history before them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from .content import is_screenshot, text_of
from .messages import CALLS, Item, blocks_of, changed, content_of, field, parse_json, role_of, to_json, unwrapped

_SET_ASIDE = "compacting_saver"
"""The key of `response_metadata` that holds what `unbound` took out. No provider is sent metadata."""
_REFERS_BY = ("tool_use_id", "tool_call_id", "call_id", "approval_request_id", "tool_id")
_TEXT_KEYS = {"text": "text", "tool_result": "content", "custom_tool_call_output": "output"}
_ARGUMENTS = ("args", "arguments", "input")
_THINKING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_THINKING_IN_KWARGS = ("reasoning_details", "reasoning_content")
"""Where OpenRouter's package keeps it, in `additional_kwargs`."""
_CITES_BY = ("citations", "annotations")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use", "server_tool_call")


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


def has_open_server_call(items: Sequence[Item]) -> bool:
    """Whether the provider has yet to finish a tool of its own, such as code that waits for one of the graph's."""
    blocks = [block for item in items for block in blocks_of(item)]
    answered = {block.get("tool_use_id") or block.get("tool_call_id") for block in blocks}
    return any(block.get("type") in _SERVER_CALLS and block.get("id") not in answered for block in blocks)


def _is_from_claude(item: Item) -> bool:
    """Go by the model's name, since other models answer through Anthropic's package, and Claude through others."""
    metadata = field(item, "response_metadata") or {}
    if name := metadata.get("model_name") or metadata.get("model_id") or metadata.get("model"):
        return "claude" in str(name).lower()
    if provider := metadata.get("model_provider"):
        return "anthropic" in provider
    return any(
        block.get("type") in ("thinking", "redacted_thinking") or "citations" in block for block in blocks_of(item)
    )


def claude_thinking(item: Item) -> list[Any]:
    """What Claude signs together with everything before it. Other models' thinking looks alike, and must stay."""
    extras = field(item, "additional_kwargs") or {}
    thinking = [*filter(_is_thinking, blocks_of(item))]
    thinking += [extras[key] for key in _THINKING_IN_KWARGS if extras.get(key)]
    return thinking if thinking and _is_from_claude(item) else []


def _citations(item: Item) -> list[list[Any]]:
    """`[index, key, citations]` of each block in which Claude cites more than the pages that this same reply found."""
    content = content_of(item)
    blocks = enumerate(content) if isinstance(content, list) and _is_from_claude(item) else ()
    cited = [(i, key, block[key]) for i, block in blocks for key in _CITES_BY if text_key(block) and block.get(key)]
    found = to_json(_tied_blocks(item)) if cited else ""
    return [[*entry] for entry in cited if not all(each.get("url") and each["url"] in found for each in entry[2])]


def can_unbind(item: Item) -> bool:
    """Bare dicts may go to a provider's SDK as they are, so they cannot take a metadata key."""
    takes_metadata = field(item, "response_metadata") is not None or bool(field(item, "id"))
    return takes_metadata or not (claude_thinking(item) or _citations(item))


def unbound(item: Item) -> Item:
    """A reply without its ties to a history that has changed since it was made.

    An OpenAI response id or a stored Gemini interaction would bring the old history back from the server. Claude
    rejects thinking whose prefix has changed, and its citations name their sources by their places in the old list.
    """
    if role_of(item) != "assistant" or not can_unbind(item):
        return item
    metadata, extras = field(item, "response_metadata") or {}, field(item, "additional_kwargs") or {}
    if links := {key: metadata[key] for key in ("id", "stored") if _links_to_server(key, metadata.get(key))}:
        item = _set_aside(changed(item, response_metadata=_without(metadata, *links)), metadata=links)
    if claude_thinking(item):
        content = content_of(item)
        if blocks := [[i, b] for i, b in enumerate(content) if _is_thinking(b)]:
            item = changed(item, content=[block for block in content if not _is_thinking(block)])
        if kwargs := {key: extras[key] for key in _THINKING_IN_KWARGS if key in extras}:
            item = changed(item, additional_kwargs=_without(extras, *kwargs))
        item = _set_aside(item, blocks=blocks, kwargs=kwargs, text=_text_hash(item))
    if citations := _citations(item):
        content = list(content_of(item))
        for i, key, _ in citations:
            content[i] = _without(content[i], key)
        item = _set_aside(changed(item, content=content), citations=citations, text=_text_hash(item))
    return item


def with_container(item: Item, container: Any) -> Item:
    """A reply that names `container` if it names none of its own."""
    if role_of(item) != "assistant" or container_in([item]):
        return item
    metadata = {**(field(item, "response_metadata") or {}), "container": container}
    return _set_aside(changed(item, response_metadata=metadata), lent=["container"])


def container_in(items: Sequence[Item]) -> Any:
    """The container that `reuse_last_container` finds in a list: that of the newest reply which names one."""
    return next(filter(None, ((field(item, "response_metadata") or {}).get("container") for item in items[::-1])), None)


def rebound(item: Item) -> Item:
    """Undo `unbound` and `with_container`. Thinking and citations do not go back into a rewritten message."""
    metadata = field(item, "response_metadata")
    if not metadata or _SET_ASIDE not in metadata:
        return item
    aside, content = metadata[_SET_ASIDE], field(item, "content")
    is_unchanged = aside.get("text") == _text_hash(item)
    if is_unchanged and isinstance(content, list):
        content = list(content)
        for i, key, citations in aside.get("citations", ()):
            if i < len(content) and text_key(content[i]):
                content[i] = {**content[i], key: citations}
        for i, block in aside.get("blocks", ()):
            content.insert(i, block)
    if is_unchanged and aside.get("kwargs"):
        item = changed(item, additional_kwargs={**(field(item, "additional_kwargs") or {}), **aside["kwargs"]})
    metadata = _without(metadata, _SET_ASIDE, *aside.get("lent", ()))
    return changed(item, content=content, response_metadata={**metadata, **aside.get("metadata", {})})


def _set_aside(item: Item, **entries: Any) -> Item:
    metadata = field(item, "response_metadata") or {}
    return changed(item, response_metadata={**metadata, _SET_ASIDE: {**metadata.get(_SET_ASIDE, {}), **entries}})


def _without(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _is_thinking(block: Any) -> bool:
    return isinstance(block, dict) and unwrapped(block).get("type") in _THINKING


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
        fields["additional_kwargs"] = _without(extras, "tool_calls", "function_call")
    if not tied:
        return changed(item, content=text, **fields)
    blocks = [_with_short_arguments(block, argument_length) for block in tied]
    # OpenAI and DeepSeek take no call without the reasoning that led to it.
    reasoning = [] if claude_thinking(item) else [*filter(_is_thinking, content_of(item))]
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
