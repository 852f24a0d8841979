"""What users call inside a graph: `history`, the node that compacts the state itself, and the recall tool."""

from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.config import get_stream_writer

from . import operations
from .adapter.channels import list_channel, overwriting
from .adapter.loop import live_channels, savers_of, thread_of_task
from .adapter.names import DEEPAGENTS_EVENT, PREVIOUS, ROOT
from .checkpointer import Checkpointer
from .plan.messages import Item, are_identical
from .plan.standins import name_of, reference_of
from .recall import tool
from .reports import as_event
from .run.engine import Engine, Scope
from .run.run import Run, run_in
from .run.shorten import CompactionRequest, saved_at_once, shortened
from .run.tasks import task_in
from .run.view import View


def history(
    config: RunnableConfig, limit: int | None = None, before: str | None = None, *, skip_missing: bool = False
) -> list[Item]:
    """`saver.history`, for a node or a tool that does not have the saver. Pass the config that it was given."""
    scope = _scope_in_run(None, config, "history(config)", is_async=False)
    return operations.history(scope, limit, before, skip_missing)


async def ahistory(
    config: RunnableConfig, limit: int | None = None, before: str | None = None, *, skip_missing: bool = False
) -> list[Item]:
    scope = _scope_in_run(None, config, "ahistory(config)", is_async=True)
    return await scope.engine.off_loop(partial(operations.history, scope, limit, before, skip_missing))


def scope_of_task(engine: Engine, config: RunnableConfig, is_async: bool) -> Scope:
    """The scope of the graph that a node or a tool runs in, or of the root graph if `config` names another thread."""
    scope, run = Scope(engine, config, is_async), config["configurable"].get(engine.key)
    own_thread = run.scope.thread.id if isinstance(run, Run) else thread_of_task(config)
    if own_thread not in (None, scope.thread.id):
        return scope.within("")
    scope.is_in_task, run = True, run_in(engine, config, any_namespace=True)
    return scope.within(run.scope.namespace if run else scope.namespace.rpartition("|")[0])


def _scope_in_run(own: Engine | None, config: RunnableConfig, what: str, is_async: bool) -> Scope:
    return scope_of_task(_engine_of_run(config, own, what), config, is_async)


def _engine_of_run(config: RunnableConfig, own: Engine | None, what: str) -> Engine:
    """The run's own copy of `own`, which has the graph's allowlist; or, without `own`, the run's outermost."""
    if config.get("configurable", {}).get("thread_id") is None:
        raise ValueError(f"{what} needs a thread; compile its graph with the saver, and give it a thread_id")
    engines = [saver._engine for saver in savers_of(config) if isinstance(saver, Checkpointer)]
    if own is None:
        engines.sort(key=lambda engine: engine.settings.channel != "messages")
    for engine in engines:
        if own is None or engine.shared is own.shared:
            return engine
    if own and not live_channels(config):  # called from outside any run
        return own
    cure = "compile the graph with that very saver, or use compacting_saver.recall_tool(), which finds the run's own"
    if own is None:
        raise ValueError(f"{what} needs a run whose checkpointer is a CompactingSaver")
    raise ValueError(f"{what} belongs to a CompactingSaver that is not this run's checkpointer; {cure}")


def compaction_node(engine: Engine) -> Runnable[Any, Any]:
    def compact(_: Any, config: RunnableConfig) -> Any:
        return compact_state(engine, config)

    async def acompact(_: Any, config: RunnableConfig) -> Any:
        return await acompact_state(engine, config)

    return RunnableLambda(compact, acompact, name="compact")


def compact_state(engine: Engine, config: RunnableConfig) -> Any:
    """The update that shortens the running graph's list, or None."""
    return _update(_scope_in_run(engine, config, "this step", is_async=False))


async def acompact_state(engine: Engine, config: RunnableConfig) -> Any:
    scope = _scope_in_run(engine, config, "this step", is_async=True)
    return await engine.off_loop(partial(_update, scope), may_wait=True)


def _update(scope: Scope) -> Any:
    channels, run = live_channels(scope.config), run_in(scope.engine, scope.config, any_namespace=True)
    name = list_channel(channels, scope.settings.channel)
    if name is None or name == PREVIOUS:
        message = "Thread %r is not compacted by this node: the graph has no channel %r. Pass channel=."
        scope.reporter.warn_once("channel", message, scope.thread.id, scope.settings.channel)
        return None
    scope.state.has_node = True
    if scope.settings.full_state:  # a state that must keep the originals has no place for a summary
        return None
    items = run.short_list_for_state() if run else _shortened(scope)
    if items and (task := task_in(scope.engine, scope.config)):
        task.keep_stand_ins(items)
    value = overwriting(channels[name], items) if items else None
    if value is None or name == ROOT:
        return value
    return {name: value, DEEPAGENTS_EVENT: None} if DEEPAGENTS_EVENT in channels else {name: value}


def _shortened(scope: Scope) -> list[Item] | None:
    """The short list of a run that could not be joined. None if the state has it already."""
    items = scope.callers_list()
    with scope.reporting_faults():
        loaded = scope.state.loaded.summary
        view = View.empty(scope).following(items).with_earlier_summaries(loaded and loaded.item)
        view = shortened(view, CompactionRequest(running=True), may_go_on=scope.settings.background)
        if (reports := saved_at_once(view)) is not None and not are_identical(view.short, items):
            for report in reports:
                get_stream_writer()(as_event(report))
            return view.short
    return None


def recall_tool() -> BaseTool:
    """A tool with which an agent searches its own thread. It finds the saver of whichever run calls it."""
    return make_recall_tool(None)


def make_recall_tool(own: Engine | None) -> BaseTool:
    def recall(query: str, config: RunnableConfig, page: int = 1) -> str:
        return _recalled(_scope_in_run(own, config, "the recall tool", is_async=False), query, page)

    async def arecall(query: str, config: RunnableConfig, page: int = 1) -> str:
        scope = _scope_in_run(own, config, "the recall tool", is_async=True)
        return await scope.engine.off_loop(partial(_recalled, scope, query, page))

    return StructuredTool.from_function(recall, arecall, name=tool.NAME, description=tool.DESCRIPTION)


def _recalled(scope: Scope, query: str, page: int) -> str:
    """From the run's own list, which the store may not have yet. A subagent with nothing archived gets the thread's."""
    items = scope.callers_list() if scope.is_in_task else []
    run = run_in(scope.engine, scope.config, any_namespace=True)
    view = run.view if run else None
    is_compacted = any(name_of(item) or reference_of(item) for item in items) or bool(view and view.fold.before)
    if not items or (scope.namespace and not is_compacted):
        head = scope.within("").head()
        items = head.items if head and head.is_exact else items
    searcher, counter = scope.engine.shared.searcher, scope.settings.policy.counter
    shown = view.short if view else items
    return tool.Answer(query, page, counter.text, scope.limits).of(items, shown, scope.archive(), searcher)
