"""One view of the shapes in which graphs hold messages: objects, dicts and (role, content) pairs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

Item: TypeAlias = Any
"""A message in whatever shape its graph holds it."""

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}
_NO_FIELDS: Mapping[str, Any] = {}
_MEDIA = ("image", "audio", "video", "file", "document", "media")
_REASONING = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content", "function_call_signature"})
_CALLS = frozenset({"tool_use", "tool_call", "function_call"})
_JSON = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True)
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{512,}")


def is_message(item: Item) -> bool:
    if isinstance(item, BaseMessage):
        return True
    if isinstance(item, dict):
        named = isinstance(item.get("role"), str) or str(item.get("type")).lower() in _ROLES
        return named and ("content" in item or "tool_calls" in item)
    return isinstance(item, tuple | list) and len(item) == 2 and str(item[0]).lower() in _ROLES


def is_message_list(value: object) -> bool:
    """A bare string counts as a human message, as in LangChain, but strings alone are no conversation."""
    return isinstance(value, list) and any(map(is_message, value))


def fields_of(item: Item) -> Mapping[str, Any]:
    """Read straight from the object, since pydantic is slow to miss an attribute. Pairs and strings have none."""
    return item if isinstance(item, dict) else getattr(item, "__dict__", _NO_FIELDS)


def field(item: Item, name: str) -> Any:
    return fields_of(item).get(name)


def id_of(item: Item) -> str | None:
    found = fields_of(item).get("id")
    return str(found) if found else None


def content_of(item: Item) -> Any:
    if fields := fields_of(item):
        return fields.get("content") or ""
    return item[1] if isinstance(item, tuple | list) else item or ""


def blocks_of(item: Item) -> list[dict[str, Any]]:
    content = content_of(item)
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _stated_role(item: Item) -> str:
    if fields := fields_of(item):
        return str(fields.get("role") or fields.get("type"))
    return str(item[0]) if isinstance(item, tuple | list) else "user"


def role_of(item: Item) -> Role:
    stated = _stated_role(item)
    role = _ROLES.get(stated) or _ROLES.get(stated.lower().removesuffix("messagechunk"), "assistant")
    # Anthropic's own format carries tool results in a user message.
    if role == "user" and any(block.get("type") == "tool_result" for block in blocks_of(item)):
        return "tool"
    return role


def calls_of(item: Item) -> list[tuple[str, Any]]:
    """The name and arguments of each tool call, valid or not."""
    fields = fields_of(item)
    calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    calls = calls or [block for block in blocks_of(item) if block.get("type") in _CALLS]
    flat = [call.get("function", call) for call in calls]
    return [(call.get("name") or "", call.get("args", call.get("arguments", call.get("input")))) for call in flat]


def _pieces(content: Any) -> Iterator[tuple[Literal["text", "media", "reasoning"], str]]:
    for block in content if isinstance(content, list) else [content]:
        kind = str(block.get("type", "")) if isinstance(block, dict) else ""
        if not isinstance(block, dict):
            yield "text", str(block)
        elif kind in _REASONING:
            yield "reasoning", str(block.get("thinking") or block.get("reasoning") or "")
        elif isinstance(block.get("text"), str):
            yield "text", block["text"]
        elif kind == "tool_result":
            yield from _pieces(block.get("content") or "")
        elif isinstance(source := block.get("source"), dict) and source.get("type") == "text":
            yield "text", str(source.get("data", ""))
        elif media := next((name for name in _MEDIA if name in kind.split("_") or name in block), None):
            yield "media", f"[{media}]"
        elif kind not in _CALLS:
            yield "text", _BASE64.sub("…", to_json(block))


def to_json(value: Any) -> str:
    return value if isinstance(value, str) else _JSON.encode(value)


def text_of(item: Item) -> str:
    """What a message says. Media is named and never spelled out; reasoning and tool calls are left out."""
    content = content_of(item)
    if isinstance(content, str):
        return content
    return "\n".join(text for kind, text in _pieces(content) if kind != "reasoning")


def full_text_of(item: Item) -> str:
    """What a message says, followed by its tool calls."""
    text, calls = text_of(item), calls_of(item)
    return "\n".join([text] * bool(text) + [f"{name}({to_json(args)})" for name, args in calls]) if calls else text


def unspoken(item: Item) -> tuple[str, int]:
    """What takes room in a request beyond `full_text_of`: reasoning text, and a number of media blocks."""
    if isinstance(content := content_of(item), str):
        return "", 0
    pieces = list(_pieces(content))
    return "".join(text for kind, text in pieces if kind == "reasoning"), sum(kind == "media" for kind, _ in pieces)


def as_message(item: Item) -> BaseMessage:
    """A message object for any item. Unlike LangChain's converter, it takes odd roles and broken tool arguments."""
    if isinstance(item, BaseMessage):
        return item
    if not (isinstance(item, str) or is_message(item)):
        raise TypeError(f"the list holds a {type(item).__name__} that is not a message")
    content = content_of(item)
    common: dict[str, Any] = {
        "content": content if isinstance(content, str | list) else to_json(content),
        "id": id_of(item),
        "name": field(item, "name"),
    }
    match role_of(item):
        case "system":
            return SystemMessage(**common)
        case "user":
            return HumanMessage(**common)
        case "tool":
            return ToolMessage(tool_call_id=field(item, "tool_call_id") or "", **common)
    ids = [call.get("id") for call in field(item, "tool_calls") or ()]
    calls = [
        {"name": name, "args": parse_arguments(args), "id": ids[i] if i < len(ids) else None}
        for i, (name, args) in enumerate(calls_of(item))
    ]
    return AIMessage(tool_calls=calls, **common)


def parse_json(text: str) -> Any:
    """The object or array that `text` spells, or None."""
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None


def parse_arguments(args: Any) -> dict[str, Any]:
    parsed = parse_json(args) if isinstance(args, str) else args
    return parsed if isinstance(parsed, dict) else {"arguments": args}


def changed(item: Item, **fields: Any) -> Item:
    """A copy in the same shape. Pairs and strings can only change their content."""
    if isinstance(item, BaseMessage):
        return item.model_copy(update=fields)
    if isinstance(item, dict):
        return {**item, **fields}
    return fields["content"] if isinstance(item, str) else type(item)((item[0], fields["content"]))


def human_like(items: Sequence[Item], text: str) -> Item:
    """A new human message, shaped like the human messages among `items`."""
    model = next((item for item in items if is_message(item) and role_of(item) == "user"), None)
    role = "user" if model is None else _stated_role(model)
    model = model or next(filter(is_message, items))
    if isinstance(model, dict):
        return {"role" if "role" in model else "type": role, "content": text}
    return HumanMessage(text) if isinstance(model, BaseMessage) else type(model)((role, text))


def leading_systems(items: Sequence[Item]) -> int:
    return next((i for i, item in enumerate(items) if role_of(item) != "system"), len(items))


def speakers(items: Sequence[Item]) -> list[tuple[Role, str]]:
    """Each message's role, and for a tool result the tool's name. Logs reuse call ids, so position decides."""
    found: list[tuple[Role, str]] = []
    waiting: list[tuple[Any, str]] = []
    for item in items:
        role, name = role_of(item), ""
        if role == "tool":
            answered = next((call for call in waiting if call[0] == field(item, "tool_call_id")), None)
            answered = answered or next(iter(waiting), None)
            name = field(item, "name") or (answered[1] if answered else "")
            waiting = [call for call in waiting if call is not answered]
        else:
            ids = [call.get("id") for call in field(item, "tool_calls") or ()]
            waiting = [(ids[i] if i < len(ids) else None, call[0]) for i, call in enumerate(calls_of(item))]
        found.append((role, name))
    return found
