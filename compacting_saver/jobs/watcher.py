"""Watches loads and saves go by, and says when there is work. This is the hot path: it does no I/O.

Work comes back as a chore, which the saver runs at once for a sync caller and on a worker for an async one.
"""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.constants import START

from ..core.messages import is_message
from ..core.providers import is_overflow, stated_window
from ..storage.internals import DEEPAGENTS_EVENT, ERROR, PREVIOUS, ROOT, TranscriptWrite, channel_being_loaded
from ..storage.records import served
from ..storage.rest import ends_run, is_per_call, stops_run
from ..storage.slots import Slot, find_slot, list_in, message_channels
from .compactor import Compactor
from .reports import IN_RUN, Reporter
from .settings import Settings
from .signs import is_resend, may_be_untidy
from .subgraphs import is_parents_copy, note_roots_origin
from .task import Task
from .threads import Conversation, Occasion

P = ParamSpec("P")
Chore: TypeAlias = Callable[[Task], object]

_TRIGGER = Occasion()


def _harmless(
    look: Callable[Concatenate["Watcher", Conversation, P], Chore | None],
) -> Callable[Concatenate["Watcher", Conversation, P], Chore | None]:
    """What was saved is safe by now, and nothing that we find in it may fail the turn."""

    def looking(watcher: "Watcher", conversation: Conversation, /, *args: P.args, **kwargs: P.kwargs) -> Chore | None:
        try:
            return look(watcher, conversation, *args, **kwargs)
        except Exception as error:
            watcher.reporter.warn_of_measuring(conversation, error)
            return None

    return looking


class Watcher:
    def __init__(self, settings: Settings, reporter: Reporter, compactor: Compactor) -> None:
        self.settings, self.compactor, self.reporter = settings, compactor, reporter
        self._rewritable = (settings.channel, PREVIOUS, ROOT, DEEPAGENTS_EVENT)
        self._has_met_delta = False

    def loaded(
        self, conversation: Conversation, config: RunnableConfig, stored: CheckpointTuple | None
    ) -> CheckpointTuple | None:
        """The checkpoint as the graph should see it."""
        name, meter = self.settings.channel, conversation.meter
        note_roots_origin(conversation, config, name)
        conversation.stored_versions = dict(stored.checkpoint["channel_versions"]) if stored else {}
        saved, record = served(stored) if stored else (None, None)
        slot = saved and find_slot(saved.checkpoint, name)
        if not slot or slot.is_delta:
            conversation.channel = channel_being_loaded(name) or conversation.channel
            self._has_met_delta |= isinstance(conversation.channel, DeltaChannel)
        if saved is None:
            conversation.head = ""
            meter.start_from([], False)
            return None
        if slot and record:
            meter.compacted(slot.items or [], record["overhead"])
        conversation.follows_writes = not slot or slot.is_delta or slot.items is None
        if record or saved.checkpoint["id"] != conversation.head:
            meter.size = None
        elif slot and slot.items is not None:
            meter.reloaded(slot.items)
        conversation.head = saved.checkpoint["id"]
        conversation.last_saved, conversation.has_overflowed = max(conversation.last_saved, conversation.head), False
        return saved

    def versions_to_store(
        self, conversation: Conversation, checkpoint: Checkpoint, new: ChannelVersions
    ) -> ChannelVersions:
        """A version that a record minted has no blob, yet LangGraph takes it for stored. In doubt, store it."""
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        for channel in self._rewritable:
            unknown = channel in values and channel not in new and channel in versions
            if unknown and conversation.stored_versions.get(channel) != versions[channel]:
                new = new if isinstance(values[channel], TranscriptWrite) else {**new, channel: versions[channel]}
        return new

    @_harmless
    def saved(
        self, conversation: Conversation, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> Chore | None:
        conversation.stored_versions = checkpoint["channel_versions"].copy()
        begins = not conversation.is_running
        conversation.run, conversation.is_running = conversation.run + begins, True
        slot, at_rest = find_slot(checkpoint, self.settings.channel), ends_run(checkpoint, metadata)
        is_input = metadata.get("source") == "input"
        if slot and is_input:
            sent = list_in(checkpoint["channel_values"].get(START), self.settings.channel)
            conversation.is_resent = is_resend(sent, slot, conversation)
        if slot and (not is_input or slot.channel in (checkpoint.get("updated_channels") or ())):
            only_grew = self._follow(conversation, checkpoint, slot)
            if begins and not is_input and (only_grew or conversation.resends < 2):
                conversation.is_resent = False  # no input to go by, as on a resume or under `durability="exit"`
        if begins and not conversation.is_resent and (is_input or not conversation.in_doubt):
            conversation.resends = 0
        # Only now, since it tells `wrote` that the meter is up to date.
        conversation.head = conversation.last_saved = checkpoint["id"]
        if slot is None:
            if at_rest:
                self._warn_of_channel(conversation, checkpoint, metadata)
            return None
        if occasion := conversation.stops.pop(checkpoint["id"], None):
            return self._stopped(conversation, occasion)
        if not at_rest:
            return None if is_input else self._under_way(conversation)
        if conversation.namespace:
            return self._subgraph_ended(conversation, config, slot)
        conversation.thread.end_run()
        return self._rest(conversation, _TRIGGER)

    def cares_for(self, writes: Sequence[tuple[str, Any]]) -> bool:
        return self._has_met_delta or stops_run(writes)

    @_harmless
    def wrote(
        self, conversation: Conversation, config: RunnableConfig, writes: Sequence[tuple[str, Any]]
    ) -> Chore | None:
        if isinstance(conversation.channel, DeltaChannel):
            for value in [value for channel, value in writes if channel == self.settings.channel]:
                self._add(conversation, value if isinstance(value, list) else [value])
        if not stops_run(writes):
            return None
        error = dict(writes).get(ERROR)
        occasion = Occasion("overflow", stated_window(error)) if error and is_overflow(error) else _TRIGGER
        checkpoint_id = config["configurable"]["checkpoint_id"]
        if occasion is not _TRIGGER or checkpoint_id not in conversation.stops:
            conversation.stops[checkpoint_id] = occasion
        if "" < conversation.last_saved < checkpoint_id:
            return None  # the writes have overtaken their checkpoint, so `saved` takes it from here
        return (
            self._stopped(conversation, claimed) if (claimed := conversation.stops.pop(checkpoint_id, None)) else None
        )

    def _counts_tokens(self, conversation: Conversation) -> bool:
        return self.settings.trigger.lowered(conversation.edge.ceiling).counts_tokens

    def _load(self, conversation: Conversation) -> float:
        size = conversation.meter.size
        return self.settings.trigger.lowered(conversation.edge.ceiling).load(size) if size else 0.0

    def _follow(self, conversation: Conversation, checkpoint: Checkpoint, slot: Slot) -> bool:
        """Bring the meter up to date. True if no message that was there before has been replaced."""
        conversation.follows_writes = slot.is_delta or slot.items is None
        if not conversation.follows_writes and slot.items is not None:
            fresh = conversation.meter.follow(slot.items, self._counts_tokens(conversation))
            conversation.in_doubt |= may_be_untidy(conversation, fresh)
            return len(fresh) < len(slot.items)
        if isinstance(write := checkpoint["channel_values"].get(slot.channel), TranscriptWrite):
            self._add(conversation, [entry.value for entry in write.entries])
        elif slot.items is not None or conversation.channel is None:
            conversation.in_doubt = True  # a snapshot may hold messages that no write showed
        return False

    def _add(self, conversation: Conversation, written: list[Any]) -> None:
        plain = all(is_message(item) and not isinstance(item, RemoveMessage) for item in written)
        added = plain and conversation.meter.add(written, self._counts_tokens(conversation))
        conversation.in_doubt |= not added or may_be_untidy(conversation, written)

    def _under_way(self, conversation: Conversation) -> Chore | None:
        if conversation.meter.size is None:
            return None
        load = self._load(conversation)
        conversation.first_load = load if conversation.first_load is None else min(load, conversation.first_load)
        if load < 1 or conversation.has_companion or conversation.is_resent:
            return None
        if load >= max(1.5, conversation.first_load + 1):
            message = (
                "Thread %r has outgrown the trigger within a run or loop, where a checkpointer cannot compact; %s."
            )
            self.reporter.warn_once("outgrown", message, conversation.thread.id, IN_RUN)
        if conversation.started_early or conversation.namespace or not self.settings.summarizer:
            return None
        conversation.started_early = True
        return self.compactor.start_early

    def _stopped(self, conversation: Conversation, occasion: Occasion) -> Chore | None:
        if occasion.reason == "overflow":
            # Parallel tasks may all fail of one list, and only the first failure is news.
            occasion, conversation.has_overflowed = _TRIGGER if conversation.has_overflowed else occasion, True
        if not conversation.namespace:
            return self._rest(conversation, occasion)
        return _note_overflow if occasion.reason == "overflow" else None

    def _subgraph_ended(self, conversation: Conversation, config: RunnableConfig, slot: Slot) -> Chore | None:
        """Only a lasting subgraph with a list of its own is compacted. A copy takes its parent's folds when loaded."""
        name = self.settings.channel
        if is_per_call(conversation.namespace) or (
            slot.items is not None and is_parents_copy(slot.items, config, name)
        ):
            conversation.first_load = None
            return None
        chore = self._rest(conversation, _TRIGGER)
        if chore is None or slot.items is not None:
            return chore
        return lambda task: (head := task.head()) and not is_parents_copy(head.items, config, name) and chore(task)

    def _rest(self, conversation: Conversation, occasion: Occasion) -> Chore | None:
        overflowed = occasion.reason == "overflow"
        conversation.first_load, conversation.started_early, conversation.is_running = None, False, False
        load = self._load(conversation)
        if load < 1:
            conversation.load_when_due = None
            if not (overflowed or conversation.in_doubt or conversation.meter.size is None):
                return None
        elif conversation.is_resent and not (overflowed or conversation.in_doubt):
            self.reporter.warn_of_resending(conversation)
            return None
        outrun = self._is_outrun(conversation, load)
        return lambda task: self.compactor.at_rest(task, occasion, outrun)

    def _is_outrun(self, conversation: Conversation, load: float) -> bool:
        """The list has grown by a whole trigger since a summary fell due, or has all but filled the window."""
        if load < 1 or not self.settings.background:
            return False
        conversation.load_when_due = conversation.load_when_due or load
        size, window = conversation.meter.size, self.settings.policy.window
        return load >= conversation.load_when_due + 1 or bool(size and window and size.tokens >= 0.9 * window)

    def _warn_of_channel(
        self, conversation: Conversation, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        name = self.settings.channel
        if not is_per_call(conversation.namespace) and (others := message_channels(checkpoint, metadata)):
            message = "Thread %r is not compacted: it has no message list in channel %r. Pass channel= one of: %s."
            self.reporter.warn_once("channel", message, conversation.thread.id, name, ", ".join(map(repr, others)))
        elif isinstance(value := checkpoint["channel_values"].get(name), list | tuple) and value:
            message = "Thread %r is not compacted: channel %r is not a list of messages, dicts or (role, text) pairs."
            self.reporter.warn_once("shape", message, conversation.thread.id, name)


def _note_overflow(task: Task) -> None:
    """The error goes on to the root, whose own list may be far shorter than the one that failed."""
    head = task.head()
    task.thread.overflowed_at = task.meter.measure(head.items).tokens if head else 0
