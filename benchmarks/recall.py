"""What an agent still knows, on recorded threads. The scoring functions come from the file that `--score` names."""

import math
import re
import runpy
import statistics
from collections import Counter

from langchain_core.messages import convert_to_messages
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from compacting_saver import CompactingSaver
from compacting_saver.plan.content import full_text_of
from compacting_saver.plan.tokens import TokenCounter

from .race import CONFIG
from .workloads import recorded_threads

_size = TokenCounter().message


def _graph(saver, prompts):
    builder = StateGraph(MessagesState).add_node("model", lambda state: prompts.append(state["messages"]))
    return builder.add_edge(START, "model").compile(saver)


def rolled(messages, tokens):
    """Replay through `Digest`. Yields each turn, what came before it, the list that it loads, and the saver."""
    saver = CompactingSaver(InMemorySaver(), trigger=("tokens", tokens))
    graph = _graph(saver, [])
    starts = [i for i, message in enumerate(messages) if message["role"] == "user" or i == 0]
    for start, end in zip([*starts, len(messages)], [*starts[1:], len(messages), None], strict=True):
        yield messages[start:end], messages[:start], graph.get_state(CONFIG).values.get("messages", []), saver
        if end:
            graph.invoke({"messages": messages[start:end]}, CONFIG, durability="exit")


def _last_messages(earlier, tokens):
    """The yardstick: as many of the last messages as fit in the same number of tokens."""
    kept = []
    for message in reversed(earlier):
        if (tokens := tokens - _size(message)) < 0:
            break
        kept.insert(0, message)
    return convert_to_messages(kept)


def _text(messages):
    return "\n".join(map(full_text_of, messages))


def plain_bm25(messages):
    """The yardstick for search: lower-case words, k1 = 1.5 and b = 0.75."""
    documents = [Counter(re.findall(r"\w+", full_text_of(message).lower())) for message in messages]
    lengths, holding = [document.total() for document in documents], Counter(w for d in documents for w in d)
    usual = statistics.mean(lengths)

    def search(query):
        words = {
            w: math.log(1 + (len(documents) - holding[w] + 0.5) / (holding[w] + 0.5))
            for w in re.findall(r"\w+", query.lower())
        }
        scores = [
            sum(rarity * d[w] / (d[w] + 1.5 * (0.25 + 0.75 * length / usual)) for w, rarity in words.items() if w in d)
            for d, length in zip(documents, lengths, strict=True)
        ]
        return [messages[i]["id"] for i in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:10]]

    return search


def _answers(score, threads):
    sums, recalls = Counter(), []
    for thread in threads:
        *_, (_, earlier, final, saver) = rolled(thread["messages"], 4000)
        kept, asked = score["answers_kept"](thread, _text(final))
        last = score["answers_kept"](thread, _text(_last_messages(earlier, sum(map(_size, final)))))[0]
        sums.update(kept=kept, asked=asked, last=last)
        bm25, prompts = plain_bm25(thread["messages"]), []
        recalling = _graph(CompactingSaver(saver.inner, trigger=("tokens", 4000), auto_recall=True), prompts)
        end = recalling.get_state(CONFIG).config
        for question in (question for question in thread["questions"] if question["evidence"]):
            ours = [message.id for message in saver.search(end, question["question"])]
            recalls.append([score["evidence_recall"](question, ids) for ids in (ours, bm25(question["question"]))])
            alone = {**thread, "questions": [question]}
            if score["answers_kept"](alone, "")[1]:
                recalling.invoke({"messages": [("user", question["question"])]}, end, durability="exit")
                sums["recalled"] += score["answers_kept"](alone, _text(prompts[-1][:-1]))[0]
    asked, last = sums["asked"], 100 * sums["last"] / sums["asked"]
    yield f"answers in the prompt at 4,000 tokens, % of {asked}: Digest", 100 * sums["kept"] / asked, last
    yield "the same with auto_recall", 100 * sums["recalled"] / asked, last
    ours, theirs = (100 * statistics.mean(column) for column in zip(*recalls, strict=True))
    yield f"evidence in search's top 10, % over {len(recalls)} questions, beside plain BM25", ours, theirs


def _identifiers(score, threads):
    ours = theirs = needed = 0
    for thread in threads:
        for turn, earlier, loaded, _ in rolled([m for m in thread["messages"] if m["role"] != "system"], 1000):
            names = score["identifiers_needed"](earlier, turn)
            needed += len(names)
            ours += sum(name in _text(loaded) for name in names)
            theirs += sum(name in _text(_last_messages(earlier, sum(map(_size, loaded)))) for name in names)
    if needed:
        label = f"identifiers in view with Digest at 1,000 tokens, % of {needed}"
        yield label, 100 * ours / needed, 100 * theirs / needed


def recall(folder, score_file):
    score = runpy.run_path(str(score_file))
    for name, threads in recorded_threads(folder):
        measure = _answers if any(thread.get("questions") for thread in threads) else _identifiers
        for label, ours, theirs in measure(score, threads):
            yield {"data": name, "measure": label, "ours": ours, "yardstick": theirs}
