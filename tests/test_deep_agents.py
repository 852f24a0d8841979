"""Deep agents, with nothing changed but their checkpointer."""

import re
import time

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.backends.utils import create_file_data
from deepagents.middleware import SkillsMiddleware
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.validity import problems
from compacting_saver import ClearToolResults, CompactingSaver, Digest

from .support import CONFIG, Model, call, compacted, filler, gist, ids, is_ours, lookup_tool, result, tokens, user

RULES = {"billing": "Refund in euros only.", "style": "Sign as Ada."}
TOOLS = {"billing": "refund", "style": "sign"}


@tool
def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


@tool
def sign(order: str) -> str:
    """Sign a letter."""
    return f"signed {order}"


def path_of(skill):
    return f"/skills/{skill}/SKILL.md"


def skill_files():
    front = "---\nname: {0}\ndescription: About {0}.\nmetadata:\n  include_tools: {1}\n---\n"
    return {path_of(name): create_file_data(front.format(name, TOOLS[name]) + rule) for name, rule in RULES.items()}


class ModelWithTools(Model):
    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[*map(convert_to_openai_tool, tools)])


class Team:
    """A deep agent whose model follows a script, and also writes the summaries that deepagents asks for."""

    def __init__(self, window, words=300):
        self.script, self.prompts, self.summarized, self._words = iter(()), [], [], words
        self.model = ModelWithTools(respond=self._respond, profile={"max_input_tokens": window})

    def _respond(self, messages):
        if "Context Extraction" in messages[-1].text:
            self.summarized.append(messages)
            return AIMessage("deepagents' own summary")
        self.prompts.append(messages)
        name, args = next(self.script, (None, None))
        number = len(self.prompts)
        calls = [{"name": name, "args": args, "id": f"c{number}"}] if name else []
        return AIMessage("" if name else "Done.", tool_calls=calls, id=f"a{number}")

    def agent(self, saver):
        backend = StateBackend()
        researcher = Model(respond=lambda messages: f"FACT{messages[-1].text.split()[-1]} is what I found.")
        return create_deep_agent(
            self.model,
            [lookup_tool(self._words)],
            backend=backend,
            middleware=[
                TodoListMiddleware(),
                SkillsMiddleware(backend=backend, sources=["/skills/"], tools=[refund, sign]),
            ],
            subagents=[
                {"name": "researcher", "description": "Finds out.", "system_prompt": "Go.", "model": researcher}
            ],
            checkpointer=saver,
        )

    def work(self, graph, request, script, **given):
        """Returns the prompts of this turn."""
        self.script, start = iter(script), len(self.prompts)
        self.result = graph.invoke({"messages": [request], **given}, CONFIG)
        return self.prompts[start:]


def lookups(count):
    return [("lookup", {"key": str(n)}) for n in range(count)]


def errand(n):
    """Ten steps, which use every part of a deep agent."""
    return [
        ("write_todos", {"todos": [{"content": f"Order {n}", "status": "in_progress"}]}),
        ("task", {"subagent_type": "researcher", "description": f"Look into order {n}"}),
        *lookups(4),
        ("write_file", {"file_path": f"/orders/{n}.txt", "content": f"order {n}"}),
        ("read_file", {"file_path": "/orders/0.txt"}),
        ("refund", {"order": str(n)}),
        ("sign", {"order": str(n)}),
    ]


def notes(messages):
    return " ".join(["Notes.", *dict.fromkeys(re.findall(r"FACT\d+", "".join(m.text for m in messages)))])


def text_of(prompt):
    return "\n".join(message.text for message in prompt)


def long_thread(window, wrap):
    """Turns that deepagents summarizes on the bare saver, and then three of 70 steps, each in a new process."""
    team, inner = Team(window=20_000), InMemorySaver()
    team.work(team.agent(inner), user(0), lookups(3), files=skill_files())
    for n in range(1, 4):
        team.work(team.agent(inner), user(n, filler(4000)), [])
    assert team.summarized
    team.summarized.clear()
    team.model.profile, turns = {"max_input_tokens": window}, []
    for n in range(3):
        script = [("read_file", {"file_path": path_of("billing")})] * (n == 0)
        script += [step for k in range(7 * n, 7 * n + 7) for step in errand(k)]
        saver = wrap(inner)
        turns.append(team.work(team.agent(saver), user(10 + n), script, pinned_skills=["style"] * (n == 0)))
    return team, saver, turns


@pytest.fixture(scope="module")
def bare():
    """The last state on the bare saver, with a window so large that deepagents need not summarize again."""
    return long_thread(1_000_000, lambda inner: inner)[0].result


@pytest.mark.parametrize("full_state", [False, True])
def test_hundreds_of_steps_end_as_on_the_bare_saver(bare, full_state):
    writer = Model(respond=notes)
    team, saver, turns = long_thread(
        20_000, lambda inner: CompactingSaver(inner, summarizer=writer, full_state=full_state)
    )
    history = saver.history(CONFIG)
    assert gist(history) == gist(bare["messages"])
    assert not full_state or gist(team.result["messages"]) == gist(history)
    assert sum(message.text.startswith(("refunded", "signed")) for message in history) == 42
    assert team.result["todos"] == bare["todos"]
    assert all(team.result["files"][f"/orders/{n}.txt"]["content"] == f"order {n}" for n in range(21))

    assert (len(team.summarized), len(writer.requests) > 3) == (0, True)
    for n, prompts in enumerate(turns):
        assert all(user(10 + n).id in ids(prompt) and not problems(prompt) for prompt in prompts)
    prompts = [prompt for turn in turns for prompt in turn][1:]
    assert all(text_of(prompt).count(rule) == 1 for prompt in prompts for rule in RULES.values())
    assert max(map(tokens, prompts)) < 13_000
    assert all(f"FACT{n} " in text_of(prompts[-1]).replace("\n", " ") for n in range(21))


def test_what_subagents_found_is_in_the_digest():
    team = Team(window=128_000)
    graph = team.agent(CompactingSaver(InMemorySaver(), trigger=("tokens", 12_000)))
    tasks = [("task", {"subagent_type": "researcher", "description": f"Look into\norder {n}"}) for n in range(3)]
    last = team.work(graph, user(0), [*tasks, *lookups(60)])[-1]
    assert re.findall(r"FACT\d", text_of(filter(is_ours, last))) == ["FACT0", "FACT1", "FACT2"]


@pytest.mark.parametrize("settings", [{}, {"context_window": 128_000}, {"trigger": ("tokens", 100_000)}], ids=str)
def test_deepagents_does_not_summarize_too_while_our_summary_takes_five_steps(settings):
    team = Team(window=128_000, words=4000)

    def slowly(messages):
        """Ends after five more steps, or once the run has stopped to wait for it."""
        start = seen = len(team.prompts)
        while (time.sleep(0.4) or len(team.prompts)) > seen and len(team.prompts) < start + 5:
            seen = len(team.prompts)
        return "Notes."

    writer = Model(respond=slowly, profile={"max_input_tokens": 1_000_000})
    team.work(team.agent(CompactingSaver(InMemorySaver(), summarizer=writer, **settings)), user(0), lookups(50))
    assert team.summarized == []
    assert 100_000 < sum(map(tokens, writer.requests)) < 50 * 4100


@pytest.mark.parametrize("full_state", [False, True])
@pytest.mark.parametrize("earlier_turns", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"context_window": 60_000}], ids=str)
def test_a_paste_that_is_larger_than_the_window_is_saved_to_a_file(settings, earlier_turns, full_state):
    team, saver = Team(window=60_000), CompactingSaver(InMemorySaver(), full_state=full_state, **settings)
    graph, lines = team.agent(saver), [f"line {n}: {filler(20)}" for n in range(4000)]
    paste = "\n".join([*lines[:2000], "the needle", *lines[2000:]])
    for n in range(earlier_turns):
        team.work(graph, user(n), lookups(1))
    search = ("grep", {"pattern": "needle", "path": "/", "output_mode": "content"})
    prompts = team.work(graph, user(9, paste), [search, *lookups(2)])
    assert "the needle" in prompts[1][-1].text
    assert [file["content"] for file in team.result["files"].values()] == [paste]
    prompts += team.work(graph, user(10), [search])
    assert max(map(tokens, prompts)) < 10_000
    assert paste in [message.text for message in saver.history(CONFIG)]


def read(n, skill, words=10, status="success", **args):
    answer = result(n, filler(words)).model_copy(update={"status": status})
    return [call(n, "read_file", file_path=path_of(skill), **args), answer]


def pinned(n, skill):
    extras = {"lc_source": "pinned_skill", "skill": {"path": path_of(skill)}}
    return [HumanMessage(RULES[skill], id=f"result{n}", additional_kwargs=extras)]


@pytest.mark.parametrize("strategy", [Digest(), ClearToolResults()], ids=["digest", "cleared"])
@pytest.mark.parametrize(
    ("reads", "staying"),
    [
        pytest.param([read(1, "style"), read(2, "billing"), read(3, "style")], [2, 3], id="read again"),
        pytest.param([read(1, "style"), pinned(2, "style")], [2], id="pinned later"),
        pytest.param([pinned(1, "style"), pinned(2, "billing"), read(3, "style")], [2, 3], id="read later"),
        pytest.param([read(1, "style"), read(2, "style", offset=100)], [1, 2], id="two pages"),
        pytest.param([read(1, "style"), read(2, "style", status="error")], [1], id="a read that failed"),
        pytest.param([read(n, f"skill{n}", 400) for n in range(1, 5)], [3, 4], id="a third of the trigger"),
        pytest.param([read(1, "style"), read(2, "billing", 1200)], [1], id="one that is too long"),
    ],
)
def test_the_newest_copy_of_each_skill_stays_within_its_share(reads, staying, strategy):
    skills = [message for each in reads for message in each]
    work = [message for n in range(10, 22) for message in (call(n), result(n, filler(300)))]
    short, saver = compacted([user(0), *skills, *work], trigger=("tokens", 3000), strategy=strategy)
    assert (tokens(short) < 3000, problems(short)) == (True, [])
    whole = [message.id for message in short if message in skills and message.type != "ai"]
    assert set(whole) >= {f"result{n}" for n in staying}
    assert isinstance(strategy, ClearToolResults) or whole == [f"result{n}" for n in staying]
    assert saver.history(CONFIG) == [user(0), *skills, *work]
