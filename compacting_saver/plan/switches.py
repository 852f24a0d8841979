"""Messages that turn something on for the rest of a thread: a tool, a skill, a setting or an instruction.

Providers and deepagents look for these in the list at every request, so a summary cannot take their place. The newest
copy of each stays. Those that differ keep their order, so that a later one still overrides an earlier one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .content import text_of
from .limits import Size
from .messages import Item, as_message, blocks_of, content_of, field, role_of, to_json

SHARE = 1 / 3
"""Of the room that the trigger leaves beside the system prompt and the tools."""
MOST_NOTICES, NOTICE_SHARE = 8, 1 / 10
"""For system messages that hold only text. Many graphs add one at every turn, such as the passages that they found."""
_CLAUDE = ("tool_reference", "tool_addition", "tool_removal", "container_upload")
_OPENAI = ("tool_search_output", "additional_tools", "configuration_update", "reasoning_deadline")


def staying(items: Sequence[Item], groups: Sequence[range], sizes: Sequence[int], room: Size) -> set[int]:
    """The newest messages that turn something on, as far as their share of `room` allows. In `room`, 0 is no limit."""
    kept: set[int] = set()
    seen: set[str] = set()

    def fits(indexes: set[int], share: float) -> bool:
        is_few = not room.messages or len(kept | indexes) <= SHARE * room.messages
        return is_few and (not room.tokens or sum(sizes[i] for i in indexes) <= share * room.tokens)

    for group in reversed(groups):
        switches = set(_switches(items[group.start : group.stop]))
        if switches - seen and fits(kept.union(group), SHARE):
            kept.update(group)
        seen |= switches
    notices: dict[str, int] = {}
    for i in (i for i in reversed(range(len(items))) if is_notice(items[i])):
        notices.setdefault(text_of(items[i]), i)
        if len(notices) > MOST_NOTICES or not fits({*notices.values()}, NOTICE_SHARE):
            notices.popitem()
            break  # an earlier one must not outlast the one that may have withdrawn it
    return kept.union(notices.values())


def is_notice(item: Item) -> bool:
    """Whether this is a system message that changes no tool."""
    return role_of(item) == "system" and not any(_in_content(content_of(item)))


def _switches(group: Sequence[Item]) -> Iterator[str]:
    """A key for each thing that these messages turn on or off. A long skill is read in pages, and each has its own."""
    if any(block.get("type") == "compaction" for item in group for block in blocks_of(item)):
        return  # the provider reads nothing before such a block, so to keep it would hide the summary
    calls = getattr(as_message(group[0]), "tool_calls", ())
    reads = {call["id"]: call["args"] for call in calls if call["name"] == "read_file"}
    for item in group:
        yield from _in_content(content_of(item))
        extras, read = field(item, "additional_kwargs") or {}, reads.get(field(item, "tool_call_id"), {})
        if extras.get("lc_source") == "pinned_skill":
            yield f"{(extras.get('skill') or {}).get('path') or text_of(item)}:0"
        elif str(read.get("file_path")).endswith("SKILL.md") and field(item, "status") != "error":
            yield f"{read['file_path']}:{read.get('offset') or 0}"


def _in_content(value: Any) -> Iterator[str]:
    fields = value if isinstance(value, dict) else {}
    # This is how LangChain's standard content spells OpenAI's `tool_search_output`.
    is_search = fields.get("type") == "server_tool_result" and (fields.get("extras") or {}).get("name") == "tool_search"
    if is_search or fields.get("type") in (*_CLAUDE, *_OPENAI):
        yield to_json({key: inner for key, inner in value.items() if key not in ("id", "call_id", "tool_call_id")})
    elif isinstance(value, dict | list):
        for inner in fields.values() or value:
            yield from _in_content(inner)
