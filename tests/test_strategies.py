"""Where the list is cut, what each strategy leaves, pins, and huge messages."""

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langgraph.graph import MessagesState

from benchmarks.validity import problems
from compacting_saver import ClearToolResults, CompactingSaver, Digest, Summarize, Trim

from .support import (
    CONFIG,
    PREFIX,
    SMALL,
    AppendState,
    Model,
    agent,
    answer,
    assert_short_and_valid,
    call,
    chat,
    compacted,
    filler,
    ids,
    is_ours,
    loaded,
    lookup_tool,
    result,
    summarizer,
    talk,
    tokens,
    tool_user,
    transcript,
    user,
    without_notes,
)

SYSTEM = SystemMessage("Be brief.", id="s")


def reply(n):
    return AIMessage(f"reply {n}", id=f"a{n}")


def tool_turn(n, words=300, name="lookup"):
    return [user(n), call(n, name), result(n, f"<{n}> {filler(words)}"), reply(n)]


@pytest.mark.parametrize("invalid", [False, True])
@pytest.mark.parametrize("keep", [1, 2, 3, 4])
def test_a_call_and_its_results_stay_together_or_go_together(keep, invalid):
    broken = AIMessage("", invalid_tool_calls=[{"name": "lookup", "args": "{", "id": "c1", "error": None}], id="call1")
    messages = [*transcript([0]), user(1), broken if invalid else call(1), result(1), reply(1), user(2)]
    short, saver = compacted(messages, trigger=("messages", 7), keep=("messages", keep))
    assert without_notes(short)[1:] == messages[-(keep if keep < 3 else 4) :]
    assert problems(short) == []
    assert saver.history(CONFIG) == messages


@pytest.mark.parametrize("strategy", [Digest(), Trim()])
def test_the_system_message_stays_first_and_none_is_added(strategy):
    messages = [SYSTEM, *transcript(2), user(2)]
    short, saver = compacted(messages, trigger=("messages", 6), keep=("messages", 1), strategy=strategy)
    assert [short[0], short[1].type, *without_notes(short)[2:]] == [SYSTEM, "human", user(2)]
    assert saver.history(CONFIG) == messages


def test_trim_starts_on_a_human_message():
    short, _ = compacted(transcript(4), trigger=("messages", 8), keep=("messages", 3), strategy=Trim())
    assert without_notes(short)[1:] == transcript([3])
    assert short[0].text == "[Earlier messages were removed to save space.]"
    messages = [user(0), call(1), result(1), call(2), result(2)]
    messages[1:1] = [call(0), result(0)]
    short, saver = compacted(messages, trigger=("messages", 7), keep=("messages", 2), strategy=Trim())
    assert [m for m in short if not is_ours(m)] == [user(0), call(2), result(2)]
    assert saver.history(CONFIG) == messages


def test_a_request_that_is_over_the_trigger_reaches_the_model_word_for_word(memory):
    saver, model, huge = CompactingSaver(memory.connect(), trigger=("tokens", 500)), tool_user(3), user(9, filler(900))
    graph = agent(saver, model, middleware=[saver.middleware()])
    talk(memory, graph, 2)
    memory.call(graph, "invoke", {"messages": [huge]}, CONFIG)
    assert all(huge in request for request in model.requests[-4:])
    assert tokens(loaded(memory, graph)) < 500
    assert huge in memory.call(saver, "history", CONFIG)


@pytest.mark.parametrize(
    ("strategy", "cleared"),
    [
        (ClearToolResults(), [0, 1, 2]),
        (ClearToolResults(min_tokens=200), [0, 2]),
        (ClearToolResults(tools=["web"]), [2]),
    ],
)
def test_clearing_tool_results(strategy, cleared):
    messages = [*tool_turn(0), *tool_turn(1, 100), *tool_turn(2, name="web"), *tool_turn(3, 100)]
    short, saver = compacted(messages, trigger=("tokens", 800), keep=("messages", 4), strategy=strategy)
    assert ids(short) == ids(messages)
    assert [n for n in range(4) if short[4 * n + 2].text.startswith("[Tool result cleared")] == cleared
    assert problems(short) == []
    assert saver.history(CONFIG) == messages


def test_results_are_paired_with_calls_by_position_where_ids_repeat():
    messages = [user(0)]
    for n, name in enumerate(["web", "lookup", "web"]):
        same_id = {"name": name, "args": {}, "id": "c"}
        messages += [
            AIMessage("", tool_calls=[same_id], id=f"a{n}"),
            ToolMessage(filler(300), tool_call_id="c", id=f"t{n}"),
        ]
    short, _ = compacted([*messages, reply(9)], trigger=("tokens", 900), strategy=ClearToolResults(tools="web"))
    assert [m.id for m in short if "cleared" in m.text] == ["t0", "t2"]


def test_results_are_cleared_once(store):
    saver = CompactingSaver(
        store.connect(), trigger=("tokens", 1500), keep=("messages", 1), strategy=ClearToolResults()
    )
    graph, messages = chat(saver), [m for n in range(5) for m in tool_turn(n)]
    messages[2].artifact = {"rows": [1, 2]}
    store.call(graph, "update_state", CONFIG, {"messages": messages}, as_node="model")
    cleared = loaded(store, graph)
    talk(store, graph, [5, 6])
    assert loaded(store, graph)[:20] == cleared
    assert len(store.call(saver, "compactions", CONFIG)) == 1
    assert store.call(saver, "history", CONFIG) == [*messages, *transcript([5, 6])]


def test_an_edited_placeholder_is_an_edit():
    short, saver = compacted([*tool_turn(0), *transcript([1])], trigger=("tokens", 300), strategy=ClearToolResults())
    chat(saver).update_state(CONFIG, {"messages": [result(0, "redacted")]})
    assert "cleared" in short[2].text
    assert saver.history(CONFIG)[2] == result(0, "redacted")


def test_a_chain_stops_at_the_first_strategy_that_fits(memory):
    writer = summarizer()
    saver = CompactingSaver(
        memory.connect(), writer, trigger=("tokens", 1000), strategy=[ClearToolResults(), Summarize(), Trim()]
    )
    graph, messages = chat(saver), []
    for n in range(30):
        messages += tool_turn(n)
        memory.call(graph, "update_state", CONFIG, {"messages": tool_turn(n)}, as_node="model")
        assert tokens(loaded(memory, graph)) < 1000
    used = [compaction.strategy for compaction in memory.call(saver, "compactions", CONFIG)]
    assert (used[0], set(used)) == ("ClearToolResults", {"ClearToolResults", "Summarize"})
    assert writer.read.count("<0> word") == 1  # the original, not its placeholder
    assert memory.call(saver, "history", CONFIG) == messages


@pytest.mark.warns("must return a summary")
def test_a_users_own_strategies():
    def passes(span):
        return None

    def headlines(span):
        return " ".join([span.summary, *(message.id for message in span.messages)])

    short, saver = compacted(transcript(4), strategy=[passes, headlines], **SMALL)
    assert short[0].text == f"{PREFIX}\n\nh0 re-h0 h1 re-h1"
    assert saver.compactions(CONFIG)[0].strategy == "headlines"
    short, saver = compacted(transcript(4), strategy=lambda span: 7, **SMALL)
    assert len(short) == 6
    assert "must return a summary" in saver.compactions(CONFIG)[0].error


@pytest.mark.parametrize("with_ids", [True, False])
def test_pinned_messages_stay_word_for_word_and_history_has_each_once_in_place(store, with_ids):
    state = MessagesState if with_ids else AppendState
    saver = CompactingSaver(
        store.connect(), trigger=("messages", 14), keep=("messages", 2), pin=lambda m: "PIN" in m.text
    )
    graph, messages = chat(saver, state=state), []
    for n in range(20):
        turn = [user(n, "PIN this" if n in (0, 7) else None), call(n), result(n, "PIN" if n == 3 else "ok"), reply(n)]
        turn = turn if with_ids else [m.model_copy(update={"id": None}) for m in turn]
        messages += turn
        store.call(graph, "update_state", CONFIG, {"messages": turn}, as_node="model")
        assert_short_and_valid(loaded(store, graph), 14)
    assert without_notes(loaded(store, graph))[1:5] == [messages[i] for i in (0, 13, 14, 28)]
    assert store.call(saver, "history", CONFIG) == messages
    assert store.call(saver, "history", CONFIG, limit=30) == messages[-30:]


def test_a_pinned_message_can_still_be_edited_and_removed():
    _, saver = compacted(transcript(6), pin=lambda m: m.id in ("h1", "h2"), trigger=("messages", 12))
    chat(saver).update_state(CONFIG, {"messages": [RemoveMessage("h1"), user(2, "edited")]})
    expected = transcript(6)
    expected[4] = user(2, "edited")
    assert saver.history(CONFIG) == [message for message in expected if message.id != "h1"]


def within(window, respond):
    def limited(messages):
        if tokens(messages) > window:
            raise ContextOverflowError("too long")
        return respond(messages)

    return Model(respond=limited)


@pytest.mark.parametrize("in_run", [False, True])
def test_a_huge_tool_result_leaves_a_preview_and_cannot_wedge_the_thread(store, in_run):
    saver, model = CompactingSaver(store.connect(), trigger=("tokens", 2000)), within(4000, tool_user(1).respond)
    graph = agent(saver, model, [lookup_tool(100_000)], middleware=[saver.middleware()] * in_run)
    talk(store, graph, 1)
    preview = model.requests[-1][-1].text
    assert preview.startswith("<h0/1> word")
    assert "Cut to save space. The whole message, 500,006 characters, is in the archive." in preview
    assert problems(model.requests[-1]) == []
    assert store.call(saver, "history", CONFIG)[2].text == f"<h0/1> {filler(100_000)}"


@pytest.mark.parametrize(
    "tail",
    [
        [user(9), AIMessage(filler(5000), id="long")],
        [user(9), call(9, text=filler(5000)), result(9)],
        [user(9, filler(5000)), reply(9)],
        [
            user(9),
            AIMessage("", tool_calls=[c for n in range(6) for c in call(n).tool_calls], id="many"),
            *(result(n, filler(600)) for n in range(6)),
        ],
    ],
    ids=["reply", "arguments", "request", "parallel results"],
)
def test_no_kind_of_huge_message_keeps_the_list_over_the_trigger(tail):
    short, saver = compacted([*transcript(2), *tail], trigger=("tokens", 2000))
    assert tokens(short) < 2000
    assert problems(short) == []
    assert saver.history(CONFIG) == [*transcript(2), *tail]


@pytest.mark.parametrize(
    "error", [ContextOverflowError("no"), ValueError("prompt is too long: 9 tokens > 1500 maximum")]
)
@pytest.mark.parametrize("background", [False, True])
def test_a_thread_that_is_too_long_for_its_model_fails_once(store, durability, error, background):
    def respond(messages):
        if tokens(messages) > 1500:
            raise error
        return answer(messages)

    old = [HumanMessage(f"{n} {filler(100)}", id=f"old{n}") for n in range(100)]
    store.call(chat(store.connect()), "update_state", CONFIG, {"messages": old}, as_node="model")
    saver = CompactingSaver(store.connect(), summarizer(), background=background)
    graph = chat(saver, Model(respond=respond))
    with pytest.raises(type(error)):
        talk(store, graph, 1, durability=durability)
    talk(store, graph, range(1, 6), durability=durability)
    store.call(saver, "flush")
    assert store.call(saver, "compactions", CONFIG)[0].reason == "overflow"
    assert store.call(saver, "history", CONFIG) == [*old, user(0), *transcript(range(1, 6))]


@pytest.mark.parametrize("trigger", [..., ("messages", 500)])
def test_an_overflow_teaches_the_window_even_across_restarts(memory, trigger):
    inner, failures = memory.connect(), 0
    for n in range(80):
        graph = chat(CompactingSaver(inner, trigger=trigger), within(1000, answer))
        try:
            memory.call(graph, "invoke", {"messages": [user(n, filler(50))]}, CONFIG)
        except ContextOverflowError:
            failures += 1
    assert failures == 1


def test_a_request_that_the_model_cannot_take_is_cut_after_it_fails(memory):
    saver = CompactingSaver(memory.connect(), trigger=None)
    graph = chat(saver, within(1000, answer))
    with pytest.raises(ContextOverflowError):
        memory.call(graph, "invoke", {"messages": [user(0, filler(20_000))]}, CONFIG)
    talk(memory, graph, [1])
    assert memory.call(saver, "history", CONFIG) == [user(0, filler(20_000)), *transcript([1])]


@pytest.mark.parametrize("said", ["ThrottlingException: Too many tokens, please wait", "Request timed out"])
def test_another_failure_is_not_taken_for_an_overflow(memory, said):
    def respond(messages):
        raise RuntimeError(said)

    saver = CompactingSaver(memory.connect())
    talk(memory, chat(saver), 30)
    with pytest.raises(RuntimeError, match=said):
        talk(memory, chat(saver, Model(respond=respond)), [30])
    assert memory.call(saver, "compactions", CONFIG) == []
