"""A long chat through a real graph, with a scripted model: no key, no network."""

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from .. import CompactingSaver
from .commands import config_of
from .terminal import indented

TRIGGER = 800
OPENING = [
    ("Hi! My name is Ingrid and I'm planning a month of hiking in Norway.", "Lovely. What should I know first?"),
    ("I hurt my left knee in 2019, so steep descents are hard.", "Then we will favour gentle routes."),
    ("Never suggest a hut that doesn't take dogs.", "Understood."),
    ("My train leaves on Tuesday. The booking code is VY7Q42K.", "Noted."),
    ("Correction: my train leaves on Thursday.", "Thanks, I have changed that."),
]
REQUEST = "Plan {} km for day {}."
ANSWER = (
    "Day {} is a steady walk with a few streams to cross. There is water along the way, and time to dry your boots."
)


def demo() -> int:
    script = [*OPENING, *((REQUEST.format(8 + day % 7, day), ANSWER.format(day)) for day in range(1, 56))]
    replies = iter(reply for _, reply in script)
    saver = CompactingSaver(InMemorySaver(), trigger=("tokens", TRIGGER))
    builder = StateGraph(MessagesState).add_node("model", lambda state: {"messages": [AIMessage(next(replies))]})
    graph = builder.add_edge(START, "model").compile(checkpointer=saver)
    config = config_of("demo")

    print(f"A chat of {len(script)} turns on CompactingSaver(InMemorySaver(), trigger=('tokens', {TRIGGER})).\n")
    print("turn  tokens that the next turn loads")
    for turn, (question, _) in enumerate(script, 1):
        graph.invoke({"messages": [HumanMessage(question)]}, config)
        status = saver.status(config)
        assert status, "the thread has a list from its first turn on"
        if turn % 2 == 0:
            print(f"{turn:>4}  {'#' * (status.tokens * 50 // TRIGGER)} {status.tokens}")

    assert status
    print(f"\nAfter {len(saver.compactions(config))} compactions, the list of {status.messages} messages opens with:\n")
    print(indented(status.summary or ""))

    history = saver.history(config)
    is_whole = [message.text for message in history] == [text for turn in script for text in turn]
    print(f"\nsaver.history() has {len(history)} messages, {'each as it was said' if is_whole else 'some WRONG'}:\n")
    lines = [f"{message.type}: {message.text}" for message in history]
    print(indented("\n".join([*lines[:2], "...", lines[-1]])))
    return 0 if is_whole else 1
