"""What nodes and routers do with the list: they send it on, change it in place, count it and read its ends."""

import threading

import pytest
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, convert_to_openai_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt

from benchmarks.validity import alternates, problems
from compacting_saver import CompactingSaver, ahistory, history

from .support import (
    BY_ID,
    CONFIG,
    PREFIX,
    SMALL,
    AppendState,
    Model,
    agent,
    answer,
    call,
    chat,
    filler,
    gist,
    ids,
    is_ours,
    loaded,
    result,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
)

LONG = {**CONFIG, "recursion_limit": 9999}
TWENTY = {"trigger": ("messages", 20)}


def talks_then_sends(saver, payload, worker, **options):
    """Adds 200 messages in one run, and then sends `payload(messages)` to `worker`."""

    def say(state):
        return {"messages": transcript([int(state["messages"][-1].id.rpartition("h")[2]) + 1])}

    def route(state):
        return "say" if len(state["messages"]) < 200 else Send("worker", payload(state["messages"]))

    builder = StateGraph(MessagesState).add_node(say).add_node("worker", worker, **options).add_edge(START, "say")
    return builder.add_conditional_edges("say", route).compile(saver)


PAYLOADS = {
    "under another key": lambda messages: {"history": messages},
    "nested": lambda messages: {"job": {"history": messages}},
    "by itself": lambda messages: messages,
    "filtered": lambda messages: {"history": [m for m in messages if m.type == "ai" or m is messages[0]]},
    "behind an instruction": lambda messages: {"history": [HumanMessage("Review this."), *messages]},
    "behind a prompt": lambda messages: {"history": [SystemMessage("Review this."), *messages]},
}


@pytest.mark.parametrize("payload", PAYLOADS.values(), ids=PAYLOADS)
@pytest.mark.parametrize("pauses", [False, True])
def test_a_list_that_a_router_sends_is_short(memory, payload, pauses):
    def worker(given):
        while isinstance(given, dict):
            (given,) = given.values()
        seen.append(given)
        return interrupt("?") and None if pauses else None

    saver, seen = CompactingSaver(memory.connect(), **TWENTY), []
    memory.call(talks_then_sends(saver, payload, worker), "invoke", {"messages": transcript(1)}, LONG)
    memory.call(talks_then_sends(saver, payload, worker), "invoke", Command(resume=True), LONG)
    assert len(seen) == 1 + pauses
    for given in seen:
        assert (len(given) <= 26, given[-1].id, any(map(is_ours, given))) == (True, "re-h99", True)
        assert ("Review this." in given[0].text) == ("Review" in str(payload(transcript(1))))
    assert memory.call(saver, "history", CONFIG) == transcript(100)


@pytest.mark.parametrize(
    "payload",
    [lambda _: [("alice",), ("bob",)], lambda _: [[], 7, None], lambda messages: {"batch": messages[:10]}],
    ids=["tuples", "odd", "a batch of old messages"],
)
def test_any_other_payload_arrives_as_it_was_sent(memory, payload):
    seen = []
    graph = talks_then_sends(CompactingSaver(memory.connect(), **TWENTY), payload, seen.append)
    memory.call(graph, "invoke", {"messages": transcript(1)}, LONG)
    assert seen == [payload(transcript(100))]


def test_a_node_that_opts_out_is_sent_the_whole_list_also_after_a_pause(memory):
    def worker(given):
        seen.append(len(given))
        interrupt("?")

    saver, seen = CompactingSaver(memory.connect(), **TWENTY), []
    graph = talks_then_sends(saver, lambda messages: messages, worker, metadata={"compaction": False})
    for given in ({"messages": transcript(1)}, Command(resume=True)):
        memory.call(graph, "invoke", given, LONG)
    assert seen == [200, 200]


@pytest.mark.parametrize("how", ["opts out", "history", "ahistory"])
def test_a_node_that_counts_the_list(open_store, how):
    def stop_at_30(messages):
        return Command(goto=END) if len(messages) > 30 else Command(goto="say", update={"messages": [AIMessage("a")]})

    async def asynchronous(state, config: RunnableConfig):
        return stop_at_30(await ahistory(config))

    nodes = {
        "opts out": lambda state: stop_at_30(state["messages"]),
        "history": lambda state, config: stop_at_30(history(config)),
        "ahistory": asynchronous,
    }
    store = open_store("sqlite-async")
    builder = StateGraph(MessagesState).add_node("say", nodes[how], metadata={"compaction": how != "opts out"})
    saver = CompactingSaver(store.connect(), **SMALL)
    out = store.call(builder.add_edge(START, "say").compile(saver), "invoke", {"messages": [user(0)]}, LONG)
    assert len(out["messages"]) == 31
    assert store.call(saver, "compactions", CONFIG)


def test_history_needs_a_run_with_our_saver():
    with pytest.raises(ValueError, match="checkpointer is a CompactingSaver"):
        chat(InMemorySaver(), before=lambda state, config: history(config)).invoke({"messages": [user(0)]}, CONFIG)


@pytest.mark.parametrize("is_free", [False, True])
def test_a_node_reads_the_history_of_the_thread_that_it_names(is_free):
    def peek(state, config):
        config = {**config, "configurable": {**config["configurable"], "thread_id": "alice"}}
        seen.append((history if is_free else saver.history)(config))

    saver, seen = CompactingSaver(InMemorySaver(), **SMALL), []
    for n in range(6):
        chat(saver).invoke({"messages": [user(n)]}, {"configurable": {"thread_id": "alice"}})
    chat(saver, before=peek).invoke({"messages": [user("bob")]}, CONFIG)
    assert seen == [transcript(6)]


@pytest.mark.parametrize("state", [MessagesState, AppendState])
@pytest.mark.parametrize("change", ["append", "insert", "pop"])
def test_a_node_that_changes_its_list_in_place(memory, state, change):
    def build(saver):
        def say(s):
            n = next(steps)
            if change == "pop":
                s["messages"].pop()
            else:
                s["messages"].insert(len(s["messages"]) - (change == "insert"), user(f"x{n}"))
            return Command(update={"messages": transcript([n])}, goto="say" if n < 20 else END)

        steps = iter(range(1, 99))
        return StateGraph(state).add_node(say).add_edge(START, "say").compile(saver)

    saver, given = CompactingSaver(memory.connect(), **SMALL), {"messages": transcript(1)}
    expected = build(InMemorySaver()).invoke(given, LONG)["messages"]
    assert memory.call(build(saver), "invoke", given, LONG, durability="sync")["messages"] == expected
    assert memory.call(saver, "history", CONFIG) == expected


@pytest.mark.parametrize("state", BY_ID)
@pytest.mark.parametrize("hands_back", [False, True])
def test_a_node_removes_an_archived_message(store, state, hands_back):
    def forget(s):
        return {"messages": [*s["messages"] * hands_back, RemoveMessage("h1"), RemoveMessage("re-h1")]}

    saver, model = CompactingSaver(store.connect(), **SMALL), Model()
    talk(store, chat(saver, state=state), 10)
    builder = StateGraph(state).add_node(forget).add_node("model", lambda s: {"messages": model.invoke(s["messages"])})
    builder.add_edge(START, "forget").add_conditional_edges("forget", lambda s: "model")
    talk(store, builder.compile(saver), [10])
    assert store.call(saver, "history", CONFIG) == transcript([0, *range(2, 11)])
    assert ("question <1>" in model.read, len(model.requests[0]) <= 10) == (False, True)


def test_to_remove_an_id_that_never_was_fails_as_on_the_bare_saver(memory):
    saver = CompactingSaver(memory.connect(), **SMALL)
    talk(memory, chat(saver), 10)
    with pytest.raises(ValueError, match="doesn't exist"):
        talk(memory, chat(saver, before=lambda s: {"messages": [RemoveMessage("nobody")]}), [10])


@pytest.mark.parametrize("method", ["_shown", "_written_value"])
def test_a_bug_in_a_tasks_reads_or_writes_fails_no_turn(memory, monkeypatch, warned, method):
    monkeypatch.setattr(f"compacting_saver.run.tasks.Task.{method}", lambda *_: 1 / 0)
    saver = CompactingSaver(memory.connect(), **SMALL)
    talk(memory, chat(saver), 10)
    assert memory.call(saver, "history", CONFIG) == transcript(10)
    assert {"bug in compacting_saver" in warning for warning in warned()} == {True}
    assert "Traceback" in warned.format(warned.logged[0])


def test_a_bug_of_ours_is_not_blamed_on_the_summarizer(memory, monkeypatch, warned):
    monkeypatch.setattr("compacting_saver.strategies.summarize.essentials", lambda *_: 1 / 0)
    saver = CompactingSaver(memory.connect(), summarizer(), **SMALL)
    talk(memory, chat(saver), 4)
    assert ["bug in compacting_saver" in warning for warning in warned()] == [True]
    assert [(c.strategy, c.error) for c in memory.call(saver, "compactions", CONFIG)] == [("Digest", None)]


@pytest.mark.parametrize("settings", [{}, {"auto_recall": True}], ids=str)
def test_a_guard_that_blocks_addresses_is_not_shown_one_that_a_tool_returned(memory, settings):
    @tool
    def lookup(key: str) -> str:
        """Look a key up."""
        return "question for ingrid@example.com"

    saver, model = CompactingSaver(memory.connect(), trigger=("messages", 12), **settings), tool_user(1)
    graph = agent(saver, model, [lookup], middleware=[PIIMiddleware("email", strategy="block")])
    talk(memory, graph, 10)
    assert (model.requests[-1][0].type, "ingrid@example.com" in model.requests[-1][0].text) == ("human", True)
    with pytest.raises(Exception, match="email"):
        memory.call(graph, "invoke", {"messages": [user(10, "I am bob@example.com")]}, CONFIG)


@pytest.mark.parametrize("user_name", [None, "alice"])
def test_workers_reports_are_not_the_request(memory, user_name):
    def work(state):
        seen.append(state["messages"])
        report = HumanMessage(f"{len(seen)} {filler(400)}", name=["researcher", "coder"][len(seen) % 3 == 0])
        return Command(update={"messages": [report]}, goto="work" if len(seen) < 60 else END)

    saver, seen = CompactingSaver(memory.connect(), trigger=("tokens", 3000)), []
    request = HumanMessage("Write the report.", name=user_name, id="request")
    graph = StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile(saver)
    out = memory.call(graph, "invoke", {"messages": [request]}, LONG)["messages"]
    assert all(given[0] == request and tokens(given) <= 3750 for given in seen)
    assert tokens(loaded(memory, graph)) < 3000
    assert memory.call(saver, "history", CONFIG) == out


def test_a_notice_from_the_harness_is_not_the_request(memory):
    def work(state):
        seen.append(state["messages"])
        notice = HumanMessage(f"Task {len(seen)} finished.", additional_kwargs={"lc_source": "async_subagent"})
        steps = [call(len(seen)), result(len(seen)), notice]
        return Command(update={"messages": steps}, goto="work" if len(seen) < 20 else END)

    saver, seen = CompactingSaver(memory.connect(), trigger=("messages", 12)), []
    talk(memory, chat(saver), 3)
    talk(memory, StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile(saver), [3], LONG)
    assert all(user(3) in given and len(given) <= 15 for given in seen)


@pytest.mark.parametrize("prompt", [[], [SystemMessage("Be brief.", id="s")]], ids=["bare", "after a prompt"])
def test_the_request_that_began_the_thread_stays_first_while_it_is_worked_on(store, prompt):
    model, saver = tool_user(20), CompactingSaver(store.connect(), summarizer(), trigger=("messages", 12))
    graph, bare = agent(saver, model), agent(InMemorySaver(), tool_user(20))
    for each in (graph, bare):
        store.call(each, "invoke", {"messages": [*prompt, user(0)]}, LONG)
        talk(store, each, [1], LONG)
    for request in model.requests[:21]:
        assert request[len(prompt)] == user(0)
        assert user(0).text in [m for m in request if m.type == "human"][-1].text
    assert all(alternates(request) and not problems(request) for request in model.requests)
    assert user(0) not in model.requests[-1]
    assert gist(store.call(saver, "history", CONFIG)) == gist(loaded(store, bare))


def test_a_note_that_quotes_the_request_goes_when_the_request_is_edited(memory):
    def work(state):
        seen.append(state["messages"])
        edit = [user(0, "Never mind.")] * (len(seen) == 10)
        steps = [*edit, call(len(seen)), result(len(seen))]
        return Command(update={"messages": steps}, goto="work" if len(seen) < 12 else END)

    saver, seen = CompactingSaver(memory.connect(), **SMALL), []
    graph = StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile(saver)
    memory.call(graph, "invoke", {"messages": [user(0, "My card is 4111.")]}, LONG)
    assert [str(given).count("4111") for given in seen[9:]] == [2, 0, 0]


@pytest.mark.parametrize("full_state", [False, True])
def test_no_recalled_passage_is_handed_up(memory, full_state):
    def work(state):
        seen.append(state["messages"])
        update = {"messages": [*state["messages"], call(len(seen)), result(len(seen))]}
        return Command(graph=Command.PARENT, update=update, goto="sub" if len(seen) < 9 else [])

    saver, seen = CompactingSaver(memory.connect(), **SMALL, auto_recall=True, full_state=full_state), []
    talk(memory, chat(saver), 10)
    sub = StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile()
    graph = StateGraph(MessagesState).add_node("sub", sub).add_edge(START, "sub").compile(saver)
    out = memory.call(graph, "invoke", {"messages": [user(10, "What was question <2>?")]}, LONG)
    assert all("Quoted from earlier" in str(given) for given in seen)
    assert "Quoted from earlier" not in str([out, loaded(memory, graph)])
    assert len(memory.call(saver, "history", CONFIG)) == 39


def test_saves_that_lag_by_any_number_of_folds_store_the_short_list():
    class Slow(InMemorySaver):
        def put(self, config, checkpoint, metadata, new_versions):
            assert config["configurable"]["checkpoint_ns"] or has_ended.wait(60)
            return super().put(config, checkpoint, metadata, new_versions)

    def say(state):
        n = next(steps)
        if n == 200:
            has_ended.set()
        return Command(update={"messages": transcript([n])}, goto="say" if n < 200 else END)

    has_ended, steps, saver = threading.Event(), iter(range(1, 999)), CompactingSaver(Slow(), **SMALL)
    graph = StateGraph(MessagesState).add_node(say).add_edge(START, "say").compile(saver)
    graph.invoke({"messages": transcript(1)}, LONG)
    assert len(saver.compactions(CONFIG)) > 50
    assert max(len(saved.checkpoint["channel_values"].get("messages", ())) for saved in saver.list(CONFIG)) <= 12


def test_reading_a_sqlite_store_sets_it_up_once(open_store):
    inner, statements = open_store("sqlite-sync").connect(), []
    inner.is_setup = False
    inner.conn.set_trace_callback(statements.append)
    for _ in range(3):
        chat(CompactingSaver(inner)).get_state(CONFIG)
    assert sum("journal_mode" in statement for statement in statements) == 1


def test_a_sync_subgraph_in_an_async_node_pauses_and_another_process_resumes_it(open_store):
    store, sub = open_store("memory-async"), chat(None, before=lambda s: interrupt("?") and None)

    async def node(state):
        return sub.invoke(state)

    for n in range(8):
        for given in ({"messages": [user(n)]}, Command(resume=True)):
            saver = CompactingSaver(store.connect(), summarizer(), **SMALL)
            graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(saver)
            store.call(graph, "invoke", given, CONFIG)
    assert ids(store.call(saver, "history", CONFIG)) == ids(m for n in range(8) for m in (user(n), answer([user(n)])))


def test_a_node_in_a_subgraph_opts_out(memory):
    def judge(state):
        return Command(graph=Command.PARENT, goto=[] if len(state["messages"]) > 30 else "say")

    sub = StateGraph(MessagesState).add_node(judge, metadata={"compaction": False}).add_edge(START, "judge").compile()
    builder = StateGraph(MessagesState).add_node("say", lambda s: {"messages": [AIMessage("a")]}).add_node("sub", sub)
    graph = builder.add_edge(START, "say").add_edge("say", "sub").compile(CompactingSaver(memory.connect(), **SMALL))
    assert (
        len(memory.call(graph, "invoke", {"messages": [user(0)]}, CONFIG | {"recursion_limit": 100})["messages"]) == 31
    )


def test_no_old_report_is_taken_for_the_request_of_a_user_who_has_a_name(memory):
    def work(state):
        seen.append(state["messages"])
        report = HumanMessage(f"report {len(seen)}", name=["researcher", "coder"][len(seen) % 2])
        return Command(update={"messages": [report]}, goto="work" if len(seen) % 20 else END)

    saver, seen = CompactingSaver(memory.connect(), trigger=("messages", 10)), []
    graph = StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile(saver)
    for n in range(3):
        memory.call(graph, "invoke", {"messages": [HumanMessage(f"task {n}", name="ann")]}, LONG)
        assert next(m.text for m in seen[-1] if not is_ours(m)) == f"task {n}"


def as_dicts(state):
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *convert_to_openai_messages(state["messages"])]}


def scrubbed(state):
    return {"messages": Overwrite([type(m)(m.text.replace("Notes", "****")) for m in state["messages"]])}


def normalized(state):
    *older, last = state["messages"]
    return {"messages": Overwrite([*(type(m)(" ".join(m.text.lower().split())) for m in older), last])}


@pytest.mark.parametrize("rebuild", [as_dicts, scrubbed, normalized])
@pytest.mark.parametrize("settings", [{}, {"full_state": True}, {"auto_recall": True}], ids=str)
def test_a_node_that_rebuilds_the_list_without_ids_loses_nothing(memory, rebuild, settings):
    saver = CompactingSaver(memory.connect(), summarizer(), trigger=("messages", 10), **settings)
    model, bare = Model(respond=lambda _: "Understood."), memory.connect()
    talk(memory, chat(saver, model, before=rebuild), 20)
    assert max(map(len, model.requests)) <= 12
    theirs, config = chat(bare, model, before=rebuild), {"configurable": {"thread_id": "bare"}}
    talk(memory, theirs, 20, config)
    ours = memory.call(saver, "history", CONFIG)
    assert [m.text.lower() for m in ours] == [m.text.lower() for m in loaded(memory, theirs, config)]


def test_new_messages_that_open_like_stand_ins_are_not_taken_for_them(memory):
    def work(state):
        n = state["messages"][-1].id
        rows = "id,name\n" + "a,some words here\n" * (1500 if n == "h0" else 1)
        report = [HumanMessage(f"{PREFIX}\n{n}", name="worker", id=f"report{n}"), AIMessage("Understood.", id=f"u{n}")]
        return {"messages": [call(n), result(n, rows), *report]}

    saver = CompactingSaver(memory.connect(), trigger=[("tokens", 3000), ("messages", 16)])
    talk(memory, chat(saver, before=work), 8)
    talk(memory, bare := chat(InMemorySaver(), before=work), 8)
    assert memory.call(saver, "history", CONFIG) == loaded(memory, bare)
