"""One view of the shapes in which graphs hold messages: objects, dicts and (role, content) pairs."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

type Item = Any
"""A message in whatever shape its graph holds it."""

type Role = Literal["system", "user", "assistant", "tool"]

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
CALLS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call"})
_JSON = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True)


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


def ids_of(items: Iterable[Item]) -> list[str | None]:
    return [str(found) if (found := fields_of(item).get("id")) else None for item in items]


def content_of(item: Item) -> Any:
    if fields := fields_of(item):
        return fields.get("content") or ""
    return item[1] if isinstance(item, tuple | list) and len(item) == 2 else item or ""


def blocks_of(item: Item) -> list[dict[str, Any]]:
    content = content_of(item)
    return [unwrapped(block) for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def unwrapped(block: Any) -> Any:
    """LangChain's standard content wraps the blocks that it has no type for."""
    is_wrapped = isinstance(block, dict) and block.get("type") == "non_standard"
    return block["value"] if is_wrapped and isinstance(block.get("value"), dict) else block


def stated_role(item: Item) -> str:
    if fields := fields_of(item):
        return str(fields.get("role") or fields.get("type"))
    return str(item[0]) if isinstance(item, tuple | list) and item else "user"


def role_of(item: Item) -> Role:
    if (role := _ROLE_OF_CLASS.get(type(item))) and (role != "user" or type(item.content) is str):
        return role
    stated = stated_role(item)
    role = _ROLES.get(stated) or _ROLES.get(stated.lower().removesuffix("messagechunk"), "assistant")
    # Anthropic's own format carries tool results in a user message.
    if role == "user" and any(block.get("type") == "tool_result" for block in blocks_of(item)):
        return "tool"
    return role


def is_from_harness(item: Item) -> bool:
    """LangChain's mark for a message that no person typed, such as a summary or a notice that a task has finished."""
    return "lc_source" in (field(item, "additional_kwargs") or ())


def calls_of(item: Item) -> list[tuple[str, Any]]:
    """The name and arguments of each tool call, valid or not."""
    fields = fields_of(item)
    calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    calls = calls or [block for block in blocks_of(item) if block.get("type") in CALLS]
    flat = [call.get("function", call) for call in calls]
    return [(call.get("name") or "", call.get("args", call.get("arguments", call.get("input")))) for call in flat]


def calls_with_ids(item: Item) -> list[tuple[Any, tuple[str, Any]]]:
    ids = [call.get("id") for call in field(item, "tool_calls") or ()]
    return [*zip_longest(ids, calls_of(item))]


def to_json(value: Any) -> str:
    return value if isinstance(value, str) else _JSON.encode(value)


def is_same(a: Item, b: Item) -> bool:
    """Stricter than `==`, to which 1 is True and the order of keys is nothing."""
    return a is b or _spelled_out(a) == _spelled_out(b)


def are_same(a: Sequence[Item], b: Sequence[Item]) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b, strict=True))


def begins_with(items: Sequence[Item], start: Sequence[Item]) -> bool:
    """With those very objects, as a list does that has only been added to."""
    return len(items) >= len(start) and all(map(operator.is_, start, items, strict=False))


def are_identical(a: Sequence[Item], b: Sequence[Item]) -> bool:
    return len(a) == len(b) and begins_with(a, b)


def lost_any(before: Sequence[Item], after: Sequence[Item]) -> bool:
    """Whether any of those very objects is gone."""
    return not {*map(id, before)} <= {*map(id, after)}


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
        "additional_kwargs": field(item, "additional_kwargs") or {},
    }
    match role_of(item):
        case "system":
            return SystemMessage(**common)
        case "user":
            return HumanMessage(**common)
        case "tool":
            common["status"] = "error" if field(item, "status") == "error" else "success"
            return ToolMessage(tool_call_id=field(item, "tool_call_id") or "", **common)
    calls = [{"name": name, "args": parse_arguments(args), "id": key} for key, (name, args) in calls_with_ids(item)]
    return AIMessage(tool_calls=calls, **common)


def parse_json(text: str) -> Any:
    """The object or array that `text` spells, or None."""
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except ValueError, RecursionError:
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
            waiting = [(key, tool) for key, (tool, _) in calls_with_ids(item)]
        found.append((role, name))
    return found
