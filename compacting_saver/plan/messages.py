"""One view of the shapes in which graphs hold messages: objects, dicts and (role, content) pairs."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import xxhash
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
_ROLE_OF_CLASS: dict[type, Role] = {
    SystemMessage: "system",
    HumanMessage: "user",
    AIMessage: "assistant",
    ToolMessage: "tool",
}
_NO_FIELDS: Mapping[str, Any] = {}
_MEDIA = ("image", "audio", "video", "file", "document", "media")
_REASONING = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content", "function_call_signature"})
CALLS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call"})
_SCREENSHOT = "computer_call_output"
_JSON = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True)
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/=_-])[A-Za-z0-9+/=_-]{512,}")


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


def field_of_each(items: Iterable[Item], name: str) -> list[Any]:
    """As `field`, without two calls for each message, for the lists that are gone through at every turn."""
    return [(item if isinstance(item, dict) else getattr(item, "__dict__", _NO_FIELDS)).get(name) for item in items]


def ids_of(items: Iterable[Item]) -> list[str | None]:
    return [str(identity) if identity else None for identity in field_of_each(items, "id")]


def content_of(item: Item) -> Any:
    if fields := fields_of(item):
        return fields.get("content") or ""
    return item[1] if isinstance(item, tuple | list) else item or ""


def blocks_of(item: Item) -> list[dict[str, Any]]:
    content = content_of(item)
    return [unwrapped(block) for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def unwrapped(block: Any) -> Any:
    """LangChain's standard content wraps the blocks that it has no type for."""
    is_wrapped = isinstance(block, dict) and block.get("type") == "non_standard"
    return block["value"] if is_wrapped and isinstance(block.get("value"), dict) else block


def is_screenshot(item: Item) -> bool:
    """The result of a computer-use call, whose content is an image even where it is a string."""
    kinds = [block.get("type") for block in blocks_of(item)]
    return _SCREENSHOT in kinds or (field(item, "additional_kwargs") or {}).get("type") == _SCREENSHOT


def _stated_role(item: Item) -> str:
    if fields := fields_of(item):
        return str(fields.get("role") or fields.get("type"))
    return str(item[0]) if isinstance(item, tuple | list) else "user"


def role_of(item: Item) -> Role:
    if (role := _ROLE_OF_CLASS.get(type(item))) and (role != "user" or type(item.content) is str):
        return role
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
    calls = calls or [block for block in blocks_of(item) if block.get("type") in CALLS]
    flat = [call.get("function", call) for call in calls]
    return [(call.get("name") or "", call.get("args", call.get("arguments", call.get("input")))) for call in flat]


def _pieces(content: Any) -> Iterator[tuple[Literal["text", "media", "unsaid"], str]]:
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
            yield from _pieces(block.get("content") or block.get("output") or "")
        elif isinstance(source, dict) and source.get("type") in ("text", "content"):
            yield from _pieces(source.get("data") or source.get("content") or "")
        elif media := next((name for name in _MEDIA if name in kind.split("_") or name in block), None):
            yield "media", f"[{media}]"
        elif kind == _SCREENSHOT:
            yield "media", "[image]"
        elif kind not in CALLS:
            spelled = to_json(block)
            text = _BASE64.sub("…", spelled)
            yield "text", text
            # Such as a search result that only the provider can decrypt: about a word for six characters of base64.
            yield "unsaid", " word" * ((len(spelled) - len(text)) // 6)


def to_json(value: Any) -> str:
    return value if isinstance(value, str) else _JSON.encode(value)


def text_of(item: Item) -> str:
    """What a message says. Media is named and never spelled out; reasoning and tool calls are left out."""
    content = content_of(item)
    if isinstance(content, str):
        return "[image]" if _is_image_url(item, content) else content
    return "\n".join(text for kind, text in _pieces(content) if kind != "unsaid")


def _is_image_url(item: Item, content: str) -> bool:
    return content.startswith("data:image/") and is_screenshot(item)


def plain_text_of(item: Item) -> str | None:
    """The text of a message that has nothing else, as most have. None for any other."""
    fields = fields_of(item)
    has_more = fields.get("tool_calls") or fields.get("invalid_tool_calls") or fields.get("additional_kwargs")
    return text if type(text := fields.get("content")) is str and not has_more else None


def full_text_of(item: Item) -> str:
    """What a message says, followed by its tool calls."""
    text, calls = text_of(item), calls_of(item)
    if not calls:
        return text
    return "\n".join(filter(None, [text, *(f"{name}({to_json(args)})" for name, args in calls)]))


def unsaid(item: Item) -> tuple[str, int]:
    """What takes room in a request beyond `full_text_of`: text such as reasoning, and a number of media blocks."""
    content, extras = content_of(item), field(item, "additional_kwargs")
    text = (
        "".join(to_json(extras[key]) for key in ("reasoning_content", "refusal") if extras.get(key)) if extras else ""
    )
    if extras and extras.get("function_call") and not calls_of(item):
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


def is_same(a: Item, b: Item) -> bool:
    """Stricter than `==`, to which 1 is True and the order of keys is nothing."""
    return a is b or _spelled_out(a) == _spelled_out(b)


def are_same(a: Sequence[Item], b: Sequence[Item]) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b))


def _spelled_out(item: Item) -> str:
    if isinstance(item, BaseMessage):
        return repr((type(item), vars(item), item.model_extra))
    return repr(list(item) if isinstance(item, tuple) else item)


def has_unique_ids(items: Sequence[Item]) -> bool:
    return len({*map(id_of, items)} - {None}) == len(items)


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


def message_like(items: Sequence[Item], role: Literal["user", "assistant"], text: str) -> Item:
    """A new message, shaped like those of its role among `items`."""
    sample = next((item for item in items if is_message(item) and role_of(item) == role), None)
    stated = role if sample is None else _stated_role(sample)
    sample = sample or next(filter(is_message, items))
    if isinstance(sample, dict):
        return {"role" if "role" in sample else "type": stated, "content": text}
    if isinstance(sample, BaseMessage):
        return HumanMessage(text) if role == "user" else AIMessage(text)
    return type(sample)((stated, text))


def leading_systems(items: Sequence[Item]) -> int:
    count = 0
    while count < len(items) and role_of(items[count]) == "system":
        count += 1
    return count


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
