"""`saver.recall_tool()`: the agent searches its own thread, and reads messages back a page at a time."""

import json

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from .core.messages import Item, calls_of, field, full_text_of, role_of
from .core.standins import REFERENCE, name_of, reference_of
from .core.tokens import clip
from .core.words import folded
from .jobs.engine import Engine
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
_MOST_HITS_PER_PAGE = 8
_MOST_HITS = 200
_HEADING_TOKENS = 40


def recall_tool(engine: Engine) -> BaseTool:
    def recall(query: str, config: RunnableConfig, page: int = 1) -> str:
        return engine.do(_Recall(engine, config, query, page).answer, engine.conversation_of_task(config), config)

    async def arecall(query: str, config: RunnableConfig, page: int = 1) -> str:
        return await engine.ado(
            _Recall(engine, config, query, page).answer, engine.conversation_of_task(config), config
        )

    return StructuredTool.from_function(recall, arecall, name=NAME, description=DESCRIPTION)


class _Recall:
    def __init__(self, engine: Engine, config: RunnableConfig, query: str, page: int) -> None:
        self._engine, self._config, self._query, self._page = engine, config, query.strip(), max(1, page)
        self._count = engine.settings.policy.counter.text

    def answer(self, task: Task) -> str:
        limit = task.trigger.tightest.tokens or task.settings.policy.window or 4 * MOST_TOKENS
        tokens, archive = max(150, min(MOST_TOKENS, limit // 4)), task.archive()
        ref = REFERENCE.search(self._query)
        if ref and archive.has(ref["key"]) and (found := archive.read(ref["key"]).messages[int(ref["index"]) :]):
            text = self._read(Hit(ref[0], found[0]), tokens)
        else:
            hits = self._engine.searcher.search(self._searched(task), archive, self._query, _MOST_HITS, by_handle=True)
            is_named = len(hits) == 1 and folded(hits[0].handle) == folded(self._query)
            text = self._read(hits[0], tokens) if is_named else self._listed(hits, tokens)
        return clip(text, tokens, self._count)

    def _searched(self, task: Task) -> list[Item]:
        """The run's own list, which the store may not have yet. A subagent with nothing archived gets the thread's."""
        name = task.settings.channel
        items = live_list(self._config, name)
        if items and (not task.conversation.namespace or any(name_of(item) or reference_of(item) for item in items)):
            return items
        head = load_head(task.store, address(task.thread.id), name, task.thread.conversation("").channel)
        return head.items if head else items

    def _listed(self, hits: list[Hit], tokens: int) -> str:
        shown = max(2, min(_MOST_HITS_PER_PAGE, tokens // 100))
        hits = [hit for hit in hits if not _is_recall(hit.item)][(self._page - 1) * shown :][:shown]
        if not hits:
            return "Nothing in this conversation matches."
        each = (tokens - _HEADING_TOKENS) // len(hits)
        lines = [f"{_label(hit)}: {self._snippet(hit, each - self._count(_label(hit)) - 4)}" for hit in hits]
        return "\n".join(["Quoted from earlier, best first. Pass an id as the query to read all of one.", *lines])

    def _snippet(self, hit: Hit, tokens: int) -> str:
        """The text around the query's rarest word, as one quoted line."""
        text = full_text_of(hit.item)
        lower = text.lower()
        rarest = min((term for term in query_terms(self._query) if term in lower), key=lower.count, default="")
        start = 0 if self._count(text) <= tokens else max(0, lower.find(rarest) - max(0, tokens) // 2)
        end = self._end(text, start, tokens)
        return json.dumps("…" * (start > 0) + text[start:end] + "…" * (end < len(text)), ensure_ascii=False)

    def _read(self, hit: Hit, tokens: int) -> str:
        text, start, room = full_text_of(hit.item), 0, tokens - self._count(_label(hit)) - _HEADING_TOKENS
        for _ in range(self._page - 1):
            if (start := self._end(text, start, room)) >= len(text):
                return f"That message has fewer than {self._page} pages."
        end = self._end(text, start, room)
        more = f"more on page {self._page + 1}" if end < len(text) else "the last"
        return f"Quoted from earlier: {_label(hit)}, page {self._page} ({more}):\n{text[start:end]}"

    def _end(self, text: str, start: int, tokens: int) -> int:
        """Where `tokens` tokens from `start` end."""
        tokens = max(1, tokens)
        length = min(tokens * 6, len(text) - start)
        while length > 1 and (size := self._count(text[start : start + length])) > tokens:
            length = int(length * tokens / size * 0.97)
        return start + max(1, length)


def _is_recall(item: Item) -> bool:
    """Earlier searches match their own queries best of all."""
    return field(item, "name") == NAME or any(name == NAME for name, _ in calls_of(item))


def _label(hit: Hit) -> str:
    return f"[{role_of(hit.item)}, id {hit.handle}]"
