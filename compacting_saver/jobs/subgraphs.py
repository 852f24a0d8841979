"""A subgraph that shares its parent's list holds a copy, and would hand the folded messages back."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from ..core.messages import Item, id_of, is_message_list, leading_systems
from ..core.standins import name_of, origin_of
from ..storage.archive import ArchiveError
from ..storage.copies import rebased
from ..storage.internals import live_channels
from ..storage.records import applied, make_record, would_be_undone
from ..storage.slots import find_slot, read_list
from .task import Task
from .threads import Conversation


def live_list(config: RunnableConfig, name: str) -> list[Item]:
    """The list of the graph whose task has this config, as the task sees it."""
    channel = live_channels(config).get(name)
    items = channel.get() if channel is not None and channel.is_available() else None
    return items if items and is_message_list(items) else []


def note_roots_origin(conversation: Conversation, config: RunnableConfig, name: str) -> None:
    if conversation.namespace and "|" not in conversation.namespace and (front := _front(live_list(config, name))):
        conversation.thread.origin = origin_of(front)


def share_roots_desk(conversation: Conversation, items: list[Item]) -> None:
    """A subgraph that compacts its copy of the root's list takes over from the root while it runs."""
    thread = conversation.thread
    if conversation.namespace and (front := _front(items)) and origin_of(front) == thread.origin:
        root = thread.conversation("")
        conversation.desk, root.desk.is_shared, root.has_companion = root.desk, True, True


def parent_has_moved_on(conversation: Conversation, config: RunnableConfig, saved: CheckpointTuple, name: str) -> bool:
    if not conversation.namespace or conversation.has_diverged:
        return False
    slot = find_slot(saved.checkpoint, name)
    theirs = _front(live_list(config, name))
    return bool(slot and theirs and name_of(theirs) and id_of(theirs) != id_of(_front(slot.items or [])))


def _front(items: list[Item]) -> Item:
    lead = leading_systems(items)
    return items[lead] if lead < len(items) else None


def with_parents_folds(config: RunnableConfig, saved: CheckpointTuple, task: Task) -> CheckpointTuple:
    name = task.settings.channel
    slot = find_slot(saved.checkpoint, name)
    assert slot, "parent_has_moved_on found it"
    items = read_list(task.store, saved, slot, task.conversation.channel)
    try:
        short = rebased(items, live_list(config, name), task.archive())
    except ArchiveError:
        return saved
    task.conversation.has_diverged = short is None
    if short is None or id_of(_front(short)) == id_of(_front(items)):
        return saved
    record = make_record(task.store, saved, slot, name, items, short, task.meter.overhead)
    task.meter.compacted(short, task.meter.overhead)
    task.meter.size = None
    return saved if would_be_undone(saved, record) else applied(saved, record)


def is_parents_copy(items: list[Item], config: RunnableConfig, name: str) -> bool:
    """The subgraph's list begins with its parent's. Outside a run there is no telling, so assume that it does."""
    if not live_channels(config):
        return True
    theirs, ours = (each[leading_systems(each) :] for each in (live_list(config, name), items))
    return 0 < len(theirs) <= len(ours) and all(map(_is_same, theirs, ours))


def _is_same(a: Item, b: Item) -> bool:
    return id_of(a) == id_of(b) if id_of(a) else bool(a == b)
