"""Plays a recorded thread through a real graph and saver in memory, and scores each prompt.

Under the trigger the saver changes nothing, so each prompt is the last one and what came since. Such calls are scored
without the graph, which gets their messages in one write. Only the calls around a compaction are played, since a
played call takes time for every message of its prompt.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langsmith import tracing_context

from .. import CompactingSaver, Compaction
from ..plan.limits import BOUND
from ..plan.messages import Item, as_message, field, role_of
from .scores import Bill, InView, Prices, Reuse, size_of

_CONFIG: RunnableConfig = {"configurable": {"thread_id": "replay"}, "recursion_limit": 10**9}


class Recording:
    """A thread's original messages, and what all its replays need to know of them."""

    def __init__(self, items: Sequence[Item], is_guess: bool = False) -> None:
        messages = [*map(as_message, items)]
        self.messages, self.reuse, self.is_guess = messages, Reuse(messages), is_guess
        self.replies = [i for i, message in enumerate(messages) if role_of(message) == "assistant"]
        self.tokens_before = [0, *itertools.accumulate(map(size_of, messages))]
        self.usage = {i: usage for i in self.replies if (usage := field(messages[i], "usage_metadata"))}
        # Only the first request is sure to have been neither compacted nor trimmed.
        beyond_the_list = (usage.get("input_tokens", 0) - self.tokens_before[i] for i, usage in self.usage.items())
        self.system_tokens: int = max(0, next(beyond_the_list, 0))

    def turns(self) -> list[range]:
        """Each begins with what the caller sent, and goes on for as long as the model and its tools spoke."""
        is_input = [role_of(message) in ("user", "system") for message in self.messages]
        starts = [i for i in range(1, len(is_input)) if is_input[i] and not is_input[i - 1]]
        return [range(*ends) for ends in itertools.pairwise([0, *starts, len(is_input)])]


class _State(TypedDict):
    messages: Annotated[list[BaseMessage], operator.add]


class Player(BaseChatModel):
    """A chat model whose answers come from a function."""

    play: Callable[[list[BaseMessage]], BaseMessage]

    @property
    def _llm_type(self) -> str:
        return "replay"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.play(messages))])


class _Billing(BaseCallbackHandler):
    """Puts a summarizer's calls on a bill."""

    def __init__(self, bill: Bill) -> None:
        self._bill = bill

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **_: Any) -> None:
        self._bill.start()
        self._bill.extend(messages[0])

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self._bill.answer(response.generations[0][0].text)


class Replay:
    """One thread at one trigger, or with no compaction. `run` fills in the scores."""

    def __init__(self, recording: Recording, trigger: int | None, prices: Prices, model: BaseChatModel | None) -> None:
        self.bill, self.summaries_bill = Bill(prices, recording.system_tokens), Bill(prices)
        self.in_view = InView(recording.reuse)
        self.compactions: list[Compaction] = []
        self._recording, self._trigger = recording, trigger or math.inf
        self._limit_in_run = self._trigger if model else BOUND * self._trigger
        """A model begins its summary at the trigger. `Digest` waits until the list is at its bound, or the run ends."""
        self._messages = list(recording.messages)
        """Each reply that has been scored is a copy with this replay's usage, since the saver reads that."""
        self._prompt: list[BaseMessage] = []
        self._calls = 0
        """How many calls have been scored. `_prompt` is the last one's."""
        self._prompted = self._written = self._turn_end = 0
        """How many of the messages had been said by then, are in the graph, and will be when this turn ends."""
        self._is_settled = True
        """False after a compaction, until a prompt that the saver has left as it was shows that it is done."""
        self._player = Player(play=self._play)
        self._saver = CompactingSaver(
            InMemorySaver(),
            trigger=("tokens", trigger) if trigger else None,
            summarizer=model and model.with_config(callbacks=[_Billing(self.summaries_bill)]),
            on_compaction=self._note,
        )

    def run(self) -> None:
        builder = StateGraph(_State).add_node("model", self._model).add_node("tools", self._tools)
        builder.add_conditional_edges("model", lambda _: "tools" if self._written < self._turn_end else END)
        builder.add_conditional_edges("tools", lambda _: "model" if self._written < self._turn_end else END)
        graph = builder.add_edge(START, "tools").compile(self._saver)
        with tracing_context(enabled=False):  # or a key in the environment would send the threads to LangSmith
            for turn in self._recording.turns():
                self._turn_end = turn.stop
                if self._skip_calls() < turn.stop:
                    first_reply = next(i for i in turn if role_of(self._messages[i]) == "assistant")
                    graph.invoke(self._write_up_to(first_reply), _CONFIG, durability="exit")

    def _note(self, compaction: Compaction) -> None:
        self.compactions.append(compaction)
        self._is_settled = False

    def _tools(self, state: _State) -> _State:
        return self._write_up_to(self._skip_calls())

    def _model(self, state: _State) -> _State:
        reply = self._player.invoke(state["messages"])
        self._saver.flush()  # so that a summary takes as long as one call, and the scores are the same each time
        return {"messages": [reply]}

    def _skip_calls(self) -> int:
        """Score this turn's calls, up to the last one before the saver acts. Returns its place, or the turn's end."""
        while (place := self._next_reply()) < self._turn_end:
            following = self._next_reply(1)
            limit = self._limit_in_run if following < self._turn_end else self._trigger
            if self._uncompacted_prompt(following) >= limit or not self._is_settled:
                return place
            self._score(self._messages[self._prompted : place])
        return self._turn_end

    def _next_reply(self, later: int = 0) -> int:
        """The place of the first reply that has not been scored, or of a later one. Past the last, the thread's end."""
        replies, number = self._recording.replies, self._calls + later
        return replies[number] if number < len(replies) else len(self._messages)

    def _uncompacted_prompt(self, place: int) -> int:
        """The tokens of the prompt for the reply at `place`, if the saver changes nothing until then."""
        tokens_before = self._recording.tokens_before
        return self.bill.tokens + tokens_before[place] - tokens_before[self._prompted]

    def _play(self, prompt: list[BaseMessage]) -> BaseMessage:
        place = self._next_reply()
        unchanged = self._uncompacted_prompt(place)
        if prompt[: len(self._prompt)] != self._prompt:
            self._prompt = []
            self.bill.start()
            self.in_view.start()
        self._score(prompt[len(self._prompt) :])
        self._is_settled = self.bill.tokens == unchanged
        return self._write_up_to(place + 1)["messages"][0]

    def _score(self, added: list[BaseMessage]) -> None:
        """Score the next call, whose prompt is the one so far and `added`."""
        place = self._prompted = self._next_reply()
        reply = self._recording.messages[place]
        self._prompt += added
        self._calls += 1
        for score in (self.bill, self.in_view):
            score.extend(added)
            score.answer(reply)
        usage = {"input_tokens": self.bill.tokens, "output_tokens": 0, "total_tokens": self.bill.tokens}
        self._messages[place] = reply.model_copy(update={"usage_metadata": usage})

    def _write_up_to(self, end: int) -> _State:
        start, self._written = self._written, end
        return {"messages": self._messages[start:end]}
