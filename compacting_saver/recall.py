"""`saver.recall_tool()`: the agent searches its own thread, and reads messages back a page at a time."""

import json
import math
from functools import partial

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from .checkpointer import Checkpointer
from .core.messages import Item, calls_of, field, full_text_of, role_of
from .core.standins import REFERENCE, name_of, reference_of
from .core.tokens import clip
from .core.words import folded
from .jobs.subgraphs import live_list
from .jobs.task import Task
from .storage.heads import load_head
from .storage.index import query_terms
from .storage.search import Hit
from .storage.store import address

NAME = "recall"
DESCRIPTION = (
    "Search this conversation's full history, including messages that were summarized, cleared or cut. "
    "`query` is a few keywords, or a message's id or a placeholder's ref to read that message in full. "
    "`page` turns the pages of a long message or of the results."
)
MOST_TOKENS = 2000
_HITS_PER_PAGE = 8


def recall_tool(saver: Checkpointer) -> BaseTool:
    def recall(query: str, config: RunnableConfig, page: int = 1) -> str:
        conversation = saver._of_task(config)
        return saver._do(partial(_answer, saver, config, query, page), conversation, config)

    async def arecall(query: str, config: RunnableConfig, page: int = 1) -> str:
        conversation = saver._of_task(config)
        return await saver._ado(partial(_answer, saver, config, query, page), conversation, config)

    return StructuredTool.from_function(recall, arecall, name=NAME, description=DESCRIPTION)


def _answer(saver: Checkpointer, config: RunnableConfig, query: str, page: int, task: Task) -> str:
    archive, count = task.archive(), task.settings.policy.counter.text
    limit = task.trigger.tightest.tokens or task.settings.policy.window
    tokens = max(150, min(MOST_TOKENS, (limit or 4 * MOST_TOKENS) // 4))
    if (ref := REFERENCE.search(query)) and archive.has(ref["key"]):
        for item in archive.read(ref["key"]).messages[int(ref["index"]) :][:1]:
            return clip(_page_of(Hit(ref[0], item), page, tokens, task), tokens, count)
    hits = saver._searcher.search(
        _searched(saver, config, task), archive, query, _HITS_PER_PAGE * (abs(page) + 4), True
    )
    if len(hits) == 1 and folded(hits[0].handle) == folded(query.strip()):
        return clip(_page_of(hits[0], page, tokens, task), tokens, count)
    shown = max(2, min(_HITS_PER_PAGE, tokens // 100))
    hits = [hit for hit in hits if not _is_recall(hit.item)][max(0, page - 1) * shown :][:shown]
    if not hits:
        return "Nothing in this conversation matches."
    lines = [
        f"{_label(hit)}: {_snippet(hit, query, (tokens - 30) // len(hits) - count(_label(hit)) - 4, task)}"
        for hit in hits
    ]
    return clip(
        "\n".join(["Quoted from earlier, best first. Pass an id as the query to read all of one.", *lines]),
        tokens,
        count,
    )


def _searched(saver: Checkpointer, config: RunnableConfig, task: Task) -> list[Item]:
    """The run's own list, which the store may not have yet. A subagent with nothing archived gets the thread's."""
    items = live_list(config, task.settings.channel)
    if items and (not task.conversation.namespace or any(name_of(item) or reference_of(item) for item in items)):
        return items
    root = address(task.thread.id)
    head = load_head(task.store, root, task.settings.channel, task.thread.conversation("").channel)
    return head.items if head else items


def _is_recall(item: Item) -> bool:
    """Earlier searches match their own queries best of all."""
    return field(item, "name") == NAME or any(name == NAME for name, _ in calls_of(item))


def _label(hit: Hit) -> str:
    return f"[{role_of(hit.item)}, id {hit.handle}]"


def _snippet(hit: Hit, query: str, tokens: int, task: Task) -> str:
    """The text around the query's rarest word, on one line."""
    text = full_text_of(hit.item)
    lower = text.lower()
    rarest = min((term for term in query_terms(query) if term in lower), key=lower.count, default="")
    start = max(0, lower.find(rarest) - tokens)
    start = 0 if task.settings.policy.counter.text(text) <= tokens else start
    end = _page_end(text, start, tokens, task)
    return json.dumps("…" * (start > 0) + text[start:end] + "…" * (end < len(text)), ensure_ascii=False)


def _page_end(text: str, start: int, tokens: int, task: Task) -> int:
    length = max(1, tokens) * 6
    while length > 1 and (size := task.settings.policy.counter.text(text[start : start + length])) > max(1, tokens):
        length = math.floor(min(length, len(text) - start) * max(1, tokens) / size * 0.97)
    return start + max(1, length)


def _page_of(hit: Hit, page: int, tokens: int, task: Task) -> str:
    text, start = full_text_of(hit.item), 0
    room = tokens - task.settings.policy.counter.text(_label(hit)) - 40
    for _ in range(page - 1):
        if (start := _page_end(text, start, room, task)) >= len(text):
            return f"That message has fewer than {page} pages."
    end = _page_end(text, start, room, task)
    more = f"more on page {max(1, page) + 1}" if end < len(text) else "the last"
    return f"Quoted from earlier: {_label(hit)}, page {max(1, page)} ({more}):\n{text[start:end]}"
