"""What the model calls of a graph's tasks show: which nodes call a model, its window, and whose error an error is."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from ..adapter.calls import ModelCall, key_of, window_of
from ..adapter.loop import Loop
from ..adapter.tasks import Node
from ..archive.records import Handover
from ..plan.content import text_of, unsaid
from ..plan.goal import Overflow
from ..plan.limits import BOUND, Limits, Size, Trigger
from ..plan.messages import Item, are_identical, content_of, id_of, ids_of, leading_systems, role_of, to_json
from ..plan.refusals import causes_of, refusal_by_words
from ..plan.tokens import TokenCounter, estimate

_DEEP_AGENTS_SHARE = 0.7
"""deepagents summarizes by itself at 85% of the window, by a count that runs up to a quarter over ours."""
_SAMPLES = 8
_MOST_OF_THE_LIST = 0.7
_SOME_OF_THE_LIST = 0.3
_FEWEST_TOKENS = 256
"""A smaller trigger may be in the units of the user's own counter, which cannot be compared with an estimate."""


@dataclass
class Habits:
    """What one node has been seen to do."""

    calls_model: bool = False
    """It has sent the list to a model, or written an assistant's message."""
    model_key: object = None
    """Of the model that it last sent the list to."""
    window: int | None = None
    """As that model states it."""
    overhead: int = 0
    """The system prompt and the tools beside the list, where the replies do not report their usage."""
    inside: Sequence[Habits] = ()
    """Those of the model's nodes in a subgraph to which it passes the list."""
    shortest_prompt: int | None = None
    """The characters of its shortest system prompt. Only what that has grown by counts as a list of its own."""


class Models:
    """What one saver has learned. It is kept by node and by model, since several graphs may share the saver."""

    def __init__(self) -> None:
        self._habits: weakref.WeakKeyDictionary[Any, Habits] = weakref.WeakKeyDictionary()
        self._refused: LRUCache[object, tuple[int, object]] = LRUCache(256)
        """By model, the window that a refusal has shown. The model is held too, as its `id` may be the key."""
        self._lock = threading.Lock()

    def habits_of(self, spec: Any) -> Habits:
        """`spec` is the graph's description of a node, which lives as long as the graph."""
        return self._habits.get(spec) or self._habits.setdefault(spec, Habits())

    def refused_at(self, model_key: object) -> int | None:
        with self._lock:
            return self._refused.get(model_key, (None,))[0]

    def refused(self, call: ModelCall, window: int) -> None:
        with self._lock:
            self._refused[key_of(call.model)] = window, call.model


class GraphModels:
    """What is known of the nodes and the models of the graph that one run belongs to."""

    def __init__(self, models: Models, loop: Loop, handover: Handover) -> None:
        self._models, self._loop, self._handover = models, loop, handover
        self._habits = {name: models.habits_of(spec) for name, spec in loop.node_specs.items()}

    def habits_of(self, node: Node) -> Habits:
        return self._habits.get(node.name) or Habits()

    def seen(self) -> list[Habits]:
        """The habits of the nodes that have sent the list to a model, here or in a subgraph."""
        return [each for habits in self._habits.values() for each in (habits, *habits.inside) if each.model_key]

    def within(self, limits: Limits, is_window_stated: bool) -> Limits:
        """`limits` for the smallest window among the graph's models, and the largest overhead."""
        seen = self.seen()
        windows = [self._models.refused_at(habits.model_key) for habits in seen]
        windows += [] if is_window_stated else [habits.window for habits in seen]
        window = min(filter(None, [limits.window, *windows]), default=None)
        if window and self._loop.is_deep_agent:
            window = int(_DEEP_AGENTS_SHARE * window)
        return limits.within(window, max((habits.overhead for habits in seen), default=0))

    def _model_nodes(self) -> set[str]:
        return {*self._handover.model_nodes, *(name for name, habits in self._habits.items() if habits.calls_model)}

    def is_called_now(self) -> bool:
        """Whether a node of this step is known to call a model."""
        names = self._model_nodes()
        return any(node.is_langchains_model or node.name in names for _, node in self._loop.nodes())

    def may_be_called_now(self) -> bool:
        """Whether one may call a model. While no node is known to, any may, except a hook or a subgraph."""
        passes_on = any(node.is_known_to_pass_on for _, node in self._loop.nodes())
        return self.is_called_now() or not (self._model_nodes() or passes_on)

    def node_on_trial(self) -> str | None:
        """The node of this step, if any, that was refused in the last two runs. A shorter list may be what it needs."""
        name = self._handover.refused_node
        return name if self._handover.refusals >= 2 and any(n.name == name for _, n in self._loop.nodes()) else None

    def have_succeeded(self, nodes: Iterable[Node]) -> None:
        if self._handover.refusals and any(node.name == self._handover.refused_node for node in nodes):
            self._handover = Handover(self._handover.model_nodes)

    def handover(self, refused_node: str) -> Handover | None:
        """What the next run has to know, if anything. `refused_node` has been refused without a reason."""
        earlier = self._handover.refusals if self._handover.refused_node == refused_node else 0
        handover = Handover(sorted(self._model_nodes()), refused_node, earlier + 1 if refused_node else 0)
        return handover if any(handover) or any(self._handover) else None


class Calls:
    """The model calls of one task."""

    def __init__(self, habits: Habits, namespace: str, lists: list[list[Item]]) -> None:
        """`lists` will hold what each of our savers has given the task, since one may be wrapped in another."""
        self._habits, self._namespace, self._lists = habits, namespace, lists
        self.given: list[Item] = []
        """The list that this saver gave the task."""
        self.failed: list[ModelCall] = []
        """The calls that failed, even if the node caught their errors."""
        self.has_failed_last = False

    def note(self, call: ModelCall, counter: TokenCounter) -> bool:
        """Learn from a call that has ended. Returns whether its request held the list."""
        self.has_failed_last = call.error is not None
        if call.error:
            self.failed.append(call)
        if not (self.given and share_sent(self.given, call.messages) >= _MOST_OF_THE_LIST):
            return False
        if not call.error:
            self.failed = []  # the list was not why
        # In a graph that the task calls, some other node may see the list before the model does.
        habits = self._habits
        habits.calls_model = habits.calls_model or call.namespace == self._namespace
        habits.model_key, habits.window = key_of(call.model), window_of(call.model)
        has_usage = getattr(call.reply, "usage_metadata", None)
        habits.overhead = self._overhead(call) if counter.local and not has_usage else 0
        return True

    def _overhead(self, call: ModelCall) -> int:
        prompt = call.messages[: leading_systems(call.messages) - leading_systems(self.given)]
        tools = (call.options or {}).get("tools")
        return sum(estimate(text_of(message)) for message in prompt) + (estimate(to_json(tools)) if tools else 0)

    def is_over_bound(self, call: ModelCall, trigger: Trigger) -> bool:
        """Whether what a request holds beside the lists that we keep short is over the bound by itself."""
        lead, habits = leading_systems(call.messages), self._habits
        prompt = _characters(call.messages[:lead])
        habits.shortest_prompt = min(prompt, prompt if habits.shortest_prompt is None else habits.shortest_prompt)
        ours = [m for each in self._lists if share_sent(each, call.messages) >= _MOST_OF_THE_LIST for m in each]
        others, growth = call.messages[lead:], prompt - habits.shortest_prompt
        if not growth and are_identical(others, ours[leading_systems(ours) :]):
            return False
        ours = [m for m in ours if role_of(m) != "system"]
        size = Size(len(others) - len(ours), growth + _characters(others) - _characters(ours))
        if trigger.load(size) > BOUND:  # even at a token for each character, so now count
            count = TokenCounter().message
            tokens = growth // 4 + sum(map(count, others)) - sum(map(count, ours))
            size = Size(size.messages, tokens if trigger.tightest.tokens >= _FEWEST_TOKENS else 0)
        return trigger.load(size) > BOUND

    def failed_with(self, error: BaseException) -> ModelCall | None:
        """The call that raised this error, or one of its causes."""
        causes = causes_of(error)
        return next((call for call in reversed(self.failed) if call.error in causes), None)

    def overflow(self, call: ModelCall, tokens: int) -> Overflow | None:
        """What it means that a call was refused while the list had these `tokens`. None if the list is not why."""
        had_list = share_sent(self.given, call.messages) >= _SOME_OF_THE_LIST
        refusal = refusal_by_words(call.error) if call.error and had_list else None
        if refusal is None:
            return None
        # Without media, a request that has too many bytes has too many tokens too.
        is_about_tokens = refusal.kind == "size" and not (refusal.in_bytes and any(unsaid(m)[1] for m in call.messages))
        # A list that was the smaller part of the request says nothing of how long a list may be.
        is_most = 2 * _characters(self.given) >= _characters(call.messages[leading_systems(call.messages) :])
        return Overflow(tokens, refusal.room, refusal.kind == "size", is_about_tokens and is_most)


def share_sent(items: Sequence[Item], request: Sequence[Item]) -> float:
    """How much of a list a request holds, as messages or written into a prompt, by a sample of its messages."""
    if items and are_identical(request[-len(items) :], items):
        return 1.0
    sample = [*items[:: max(1, len(items) // _SAMPLES)], *items[-1:]]
    ids = {*ids_of(request)} - {None}
    missing = [item for item in sample if id_of(item) not in ids and not any(item is sent for sent in request)]
    text = "\n".join(map(text_of, request)) if missing else ""
    openings = (text_of(item).strip().partition("\n")[0][:60] for item in missing)
    found = len(sample) - len(missing) + sum(bool(opening) and opening in text for opening in openings)
    return found / max(1, len(sample))


def _characters(items: Sequence[Item]) -> int:
    return sum(len(text) if type(text := content_of(item)) is str else len(text_of(item)) for item in items)
