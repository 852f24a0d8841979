"""Every example in the README and in docs/ runs. A page's blocks share one namespace, and model names give fakes."""

import re
import shlex
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from benchmarks import postgres
from compacting_saver.cli.main import main

from .support import Model, chat, transcript

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def fake_models(monkeypatch):
    for module in ("langchain.chat_models", "langchain.agents.factory"):
        monkeypatch.setattr(f"{module}.init_chat_model", lambda name: Model(profile={"max_input_tokens": 128_000}))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run_and_print_what_the_page_shows(page, request, monkeypatch, capsys):
    if "DATABASE_URL" in page.read_text(encoding="utf-8"):
        schema = postgres.schema(request.getfixturevalue("postgres_url"))
        monkeypatch.setenv("DATABASE_URL", schema.__enter__())
        request.addfinalizer(lambda: schema.__exit__(None, None, None))
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    printed = capsys.readouterr().out
    assert [shown for shown in blocks(page, "text") if shown not in printed] == []
    if "app" in namespace:
        with TestClient(namespace["app"]) as client:
            assert client.post("/7", json="Hello").text == "re: Hello"


def test_the_command_line_examples_run(open_store, monkeypatch):
    store, config = open_store("sqlite-sync"), {"configurable": {"thread_id": "support-42"}}
    chat(store.connect()).update_state(config, {"messages": transcript(200)}, as_node="model")
    monkeypatch.chdir(Path(store.location).parent)
    commands = re.findall(r"^\$ compacting-saver (.*)", "".join(blocks(ROOT / "docs/cli.md", "console")), re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0] * 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
