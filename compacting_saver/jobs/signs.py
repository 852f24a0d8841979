"""Cheap signs that a list needs a closer look. None of them reads the store."""

from collections.abc import Sequence

from langchain_core.messages import RemoveMessage

from ..core.messages import Item, full_text_of, id_of, is_message_list, role_of
from ..core.standins import ID_PREFIX, name_of
from ..storage.slots import Slot
from .threads import Conversation


def may_be_untidy(conversation: Conversation, items: Sequence[Item]) -> bool:
    """`items` hold a summary that we have not met, or a message that ours has folded."""
    edge, ids = conversation.edge, [*map(id_of, items)]
    unknown = [i for i in ids if i and i.startswith(ID_PREFIX) and i != edge.summary_id]
    unnamed = None in ids[:3] and any(name and name.ceiling != edge.ceiling for name in map(name_of, items[:3]))
    return bool(unknown) or unnamed or not edge.ids.isdisjoint(ids)


def is_resend(sent: object, slot: Slot, conversation: Conversation) -> bool:
    """A run's input is the transcript so far, sent again."""
    if not (isinstance(sent, list) and len(sent) > 2 and is_message_list(sent)):
        return False
    if known := conversation.meter.ids if slot.items is None else {*map(id_of, slot.items)} - {None}:
        repeated = [item for item in sent if id_of(item) in known and not isinstance(item, RemoveMessage)]
        return sum(role_of(item) != "system" for item in repeated) > 1
    texts, latest = [*map(full_text_of, sent)], [*map(full_text_of, (slot.items or [])[-2:])]
    return len(latest) == 2 and any(texts[i : i + 2] == latest for i in range(len(texts) - 2))
