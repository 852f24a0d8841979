"""What an agent still knows, on recorded threads. The scoring functions come from the file that `--score` names."""

import runpy
import statistics

from langchain_core.messages import convert_to_messages
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from compacting_saver import CompactingSaver
from compacting_saver.plan.messages import full_text_of
from compacting_saver.plan.tokens import TokenCounter

from .race import CONFIG
from .workloads import recorded_threads

_size = TokenCounter().message


def _rolled(messages, tokens):
    """Replay a thread through `Digest`. Yields each turn, what came before it, and the list that it loads."""
    saver = CompactingSaver(InMemorySaver(), trigger=("tokens", tokens))
    graph = StateGraph(MessagesState).add_node("model", lambda state: None).add_edge(START, "model").compile(saver)
    starts = [i for i, message in enumerate(messages) if message["role"] == "user" or i == 0]
    for start, end in zip([*starts, len(messages)], [*starts[1:], len(messages), None], strict=True):
        yield messages[start:end], messages[:start], graph.get_state(CONFIG).values.get("messages", []), saver
        if end:
            graph.invoke({"messages": messages[start:end]}, CONFIG, durability="exit")


def _last_messages(earlier, tokens):
    """The yardstick: as many of the last messages as fit in the same number of tokens."""
    kept = []
    for message in reversed(convert_to_messages(earlier)):
        if (tokens := tokens - _size(message)) < 0:
            break
        kept.insert(0, message)
    return kept


def _text(messages):
    return "\n".join(map(full_text_of, messages))


def _answers(score, threads):
    ours = theirs = asked = 0
    recalls = []
    for thread in threads:
        *_, (_, earlier, final, saver) = _rolled(thread["messages"], 4000)
        kept, questions = score["answers_kept"](thread, _text(final))
        ours, asked = ours + kept, asked + questions
        theirs += score["answers_kept"](thread, _text(_last_messages(earlier, sum(map(_size, final)))))[0]
        for question in (question for question in thread["questions"] if question["evidence"]):
            found = [message.id for message in saver.search(CONFIG, question["question"])]
            recalls.append(score["evidence_recall"](question, found))
    yield f"answers kept by Digest at 4,000 tokens, of {asked}", ours, theirs
    yield f"evidence in search's top 10, % over {len(recalls)} questions", 100 * statistics.mean(recalls), None


def _identifiers(score, threads):
    ours = theirs = needed = 0
    for thread in threads:
        for turn, earlier, loaded, _ in _rolled([m for m in thread["messages"] if m["role"] != "system"], 1000):
            names = score["identifiers_needed"](earlier, turn)
            needed += len(names)
            ours += sum(name in _text(loaded) for name in names)
            theirs += sum(name in _text(_last_messages(earlier, sum(map(_size, loaded)))) for name in names)
    if needed:
        yield (
            f"identifiers in view with Digest at 1,000 tokens, % of {needed}",
            100 * ours / needed,
            100 * theirs / needed,
        )


def recall(folder, score_file):
    score = runpy.run_path(str(score_file))
    for name, threads in recorded_threads(folder):
        measure = _answers if any(thread.get("questions") for thread in threads) else _identifiers
        for label, ours, theirs in measure(score, threads):
            yield {"data": name, "measure": label, "ours": ours, "the last messages": theirs}
