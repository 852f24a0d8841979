"""The lines of a digest: how they are made from messages, written, and read back from the previous digest.

Each line quotes one message, or one call with its result. Text never spans lines, and a tool's text is in quotes, so
nobody's words can pass for another's. `…` stands wherever something is left out.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage

from ..plan.content import OPENS_DATA, readable, speaker_of, text_of
from ..plan.messages import blocks_of, calls_of, parse_arguments, role_of, to_json
from ..plan.words import BREAK, identifiers, opening, sentences, weighted_terms, without_secrets
from .cues import Cue, is_fact, is_prose, is_rule, is_trouble

HEADING = "[Incomplete excerpts. The recall tool, if you have it, reads the rest.]"
BESIDE = "From the earlier messages, word for word and incomplete:"
"""Introduces the lines that go beside a model's summary."""
CALL, PLAN, EARLIER, GAP = "called", "plan", "earlier summary", "…"
SHORT_REPLY = 60
_READ_OF_EACH_END = 10_000
_SAID = re.compile(r"((?:[^:()]{1,40} \()?(user|assistant|system|harness|plan|earlier summary)\)?): (.+)")
_CALLED = re.compile(
    r'(called .+?)(?: -> (failed: )?(?:("(?:[^"\\]|\\["\\bfnrt]|\\u[0-9a-f]{4})*+")|…|no result))?'
    r"(?: \((\d{1,9}) times\))?(?:; ids: ((?:\S+, )*\S+))?"
)
_LEAD = re.compile(r"(\[(?=[^\]]{0,40}\d[-/:. ])[^\]]{4,48}\] )?(\w[\w.'-]{0,20}(?: \w{1,20})?: )?")
_DATE_KEYS = ("timestamp", "created_at", "sent_at", "date", "time")


@dataclass(eq=False)
class Line:
    kind: str
    """A role, `CALL`, `PLAN`, `EARLIER` or `GAP`."""
    label: str = ""
    """The speaker, or the call with its arguments."""
    text: str = ""
    """What was said, or the call's result."""
    ids: list[str] = field(default_factory=list)
    """Identifiers from a call, which can be kept without the text around them."""
    failed: bool = False
    """The result's own status says so."""
    times: int = 1
    lead: str = ""
    """A date and a name at the start of a message, as chat logs have them. They stay with any part of it."""
    has_calls: bool = False
    place: int = 0
    """Its index among all the lines."""

    @cached_property
    def pieces(self) -> list[str]:
        return [*sentences(self.text, 100 if self.kind == CALL else 400)]

    @cached_property
    def terms(self) -> list[dict[str, float]]:
        """Of each piece."""
        return [*map(weighted_terms, self.pieces)]

    @property
    def indexes(self) -> range:
        return range(len(self.pieces))

    @cached_property
    def tool(self) -> str:
        return self.label.partition("(")[0]

    @cached_property
    def is_troubled(self) -> bool:
        return self.failed or is_trouble(self.text)

    @cached_property
    def statements(self) -> dict[int, str]:
        """The pieces that are no questions, by index. The first has the line's `lead` in front."""
        texts = {i: piece.strip(f" {GAP}{BREAK}") for i, piece in enumerate(self.pieces)}
        return {i: text if i else self.lead + text for i, text in texts.items() if not text.endswith(("?", "？"))}

    def matching(self, cue: Cue) -> list[int]:
        """The indexes of the statements that have `cue`."""
        return [i for i, text in self.statements.items() if cue(text)]

    @cached_property
    def rules(self) -> list[int]:
        return self.matching(is_rule)

    @cached_property
    def facts(self) -> list[int]:
        return self.matching(is_fact)

    def written(self, chosen: Collection[int | str]) -> str:
        """Write the line with these of its pieces, given by index, and of its identifiers."""
        text, end = "", 0
        for i in [*sorted(i for i in chosen if isinstance(i, int)), len(self.pieces)]:
            piece = "".join(self.pieces[i : i + 1])
            if i > end:
                text, piece = f"{text.rstrip(f' {BREAK}{GAP}')} {GAP} ", piece.lstrip(f" {BREAK}{GAP}")
            text, end = text + piece, i + 1
        text = text.strip()
        if self.kind != CALL:
            return f"{self.label}: {self.lead}{text}"
        result = ("failed: " if self.failed else "") + (GAP if text == GAP else json.dumps(text, ensure_ascii=False))
        times = f" ({self.times} times)" if self.times > 1 else ""
        ids = ", ".join(word for word in self.ids if word in chosen and word not in text)
        return f"{self.label} -> {result}{times}{ids and f'; ids: {ids}'}"


def split_summary(summary: str) -> tuple[str, str]:
    """Split a summary into a model's prose and our lines."""
    prose, _, ours = summary.partition(HEADING if summary.startswith(HEADING) else BESIDE)
    return prose.strip(), ours.strip()


def lines_of(summary: str, messages: Sequence[BaseMessage], redact: Callable[[str], str] = str) -> list[Line]:
    """Return the previous summary's lines, then the messages'. `redact` changes what people and arguments say.

    Of plans, and of lines that are known to be the same, the last stays. A short reply is never the same as another,
    since it takes its meaning from what it follows.
    """
    prose, ours = split_summary(summary)
    lines = [Line(EARLIER, EARLIER, _one_line(prose))] if prose else []
    places: dict[object, int] = {}
    for line in [*(_read(row, redact) for row in ours.splitlines()), *_lines(messages, redact)]:
        may_repeat = (line.kind == CALL or len(line.text) > SHORT_REPLY) and GAP not in line.label + line.text
        key = PLAN if line.kind == PLAN else (line.label, line.lead, line.text, line.failed) if may_repeat else line
        if key in places:
            line.times += lines[places[key]].times
            lines[places[key]] = Line(GAP, place=places[key])
        places[key] = line.place = len(lines)
        lines.append(line)
    return lines


def _lines(messages: Sequence[BaseMessage], redact: Callable[[str], str]) -> Iterator[Line]:
    for i, message in enumerate(messages):
        (role, name), calls = speaker_of(message), calls_of(message)
        if role != "tool" and (text := _one_line(redact(_ends(text_of(message, named=True))))):
            date = next(filter(None, map(message.additional_kwargs.get, _DATE_KEYS)), None)
            text = f"[{_one_line(str(date))[:32]}] {text}" if date else text
            yield _said(role, f"{_plain(name)} ({role})" if name else role, text, bool(calls))
        results = _results(message, len(calls), messages[i + 1 : i + 1 + len(calls)])
        for (tool, arguments), result in zip(calls, results, strict=True):
            yield _call(tool, parse_arguments(arguments), result, redact)


def _read(written: str, redact: Callable[[str], str]) -> Line:
    if said := _SAID.fullmatch(written):
        return _said(said[2], said[1], redact(said[3]))
    if not (called := _CALLED.fullmatch(written)):
        return Line(GAP)
    label, failed, quoted, times, listed = called.groups()
    text = json.loads(quoted, strict=False) if quoted else GAP
    ids = dict.fromkeys([*(listed.split(", ") if listed else []), *_identifiers_in_result(text)])
    return Line(CALL, redact(label), redact(text), [w for w in ids if w not in label], bool(failed), int(times or 1))


def _said(role: str, speaker: str, text: str, has_calls: bool = False) -> Line:
    kind = EARLIER if speaker == "summarization (harness)" else role
    lead = found[0] if (found := _LEAD.match(text)) else ""
    return Line(kind, speaker, text[len(lead) :], lead=lead, has_calls=has_calls)


def _results(reply: BaseMessage, calls: int, following: Sequence[BaseMessage]) -> list[Any]:
    """Find each call's result, or None: by id where that tells them apart, and otherwise in order."""
    results: list[Any] = []
    for message in following:
        if role_of(message) != "tool":
            break
        results += [block for block in blocks_of(message) if block.get("type") == "tool_result"] or [message]
    by_id = {r.get("tool_use_id") if isinstance(r, dict) else getattr(r, "tool_call_id", None): r for r in results}
    ids = [call["id"] for call in getattr(reply, "tool_calls", ())]
    if len(set(ids)) == calls and by_id.keys() <= set(ids):
        return [by_id.get(identity) for identity in ids]
    return [*results, *[None] * calls][:calls]


def _call(name: str, arguments: dict[str, Any], result: Any, redact: Callable[[str], str]) -> Line:
    text = GAP if result is None else readable(_ends(text_of(result, named=True).strip()))
    failed = bool(result.get("is_error") if isinstance(result, dict) else getattr(result, "status", "") == "error")
    shown = _arguments(arguments)
    if (edit := text.find(f"Executed instead: {name} with arguments", 0, 1000)) > 0:
        # LangChain's notice that a reviewer changed the call. The model's own arguments were never used.
        arguments, shown, text = {}, GAP, f"{GAP} {text[edit:]}"
    is_for_plans = "todos" in arguments or "todo" in name.lower() or "plan" in name.lower()
    if is_for_plans and not failed and (steps := _steps(arguments)):
        return Line(PLAN, PLAN, redact(steps))
    label = f"{CALL} {_plain(name) or 'tool'}({redact(shown)})"
    ids = dict.fromkeys([*_identifiers_in_arguments(arguments), *_identifiers_in_result(text)])
    quoted = _ends(without_secrets(_ends(text, 2000)), 1000 if is_prose(text) else 250)
    quoted = BREAK.join(" ".join(row.split()) for row in quoted.splitlines() if row.strip())
    return Line(CALL, label, quoted, [word for word in ids if word not in label][:40], failed)


def _arguments(arguments: dict[str, Any]) -> str:
    """Write a call's arguments. The long ones share about 160 characters."""
    values = [*arguments.items()][:12]
    length = max(50, 160 // max(1, sum(len(to_json(value)) > 50 for _, value in values)))
    shown = [f"{_plain(key)}={_argument(value, length if isinstance(value, str) else 50)}" for key, value in values]
    return ", ".join(shown if len(values) == len(arguments) else [*shown, GAP])


def _argument(value: Any, length: int) -> str:
    text = to_json(value)
    if re.fullmatch(r"[\w./@:+~-]{1,200}", text):
        return text
    start = BREAK.join((text if len(text) <= length else f"{opening(text, length).rstrip()} {GAP}").splitlines())
    return json.dumps(start, ensure_ascii=False) if isinstance(value, str) else start


def _identifiers_in_arguments(arguments: dict[str, Any]) -> Iterator[str]:
    """Yield the identifiers in lists and objects, and the paths in text, such as the files that a patch touches."""
    for key, value in arguments.items():
        found = dict.fromkeys(identifiers(without_secrets(f"{key}={readable(opening(to_json(value), 2000))}")))
        yield from [word for word in found if "/" in word or not isinstance(value, str)][:8]


def _identifiers_in_result(text: str) -> list[str]:
    if OPENS_DATA.match(text):
        return identifiers(without_secrets(opening(text, _READ_OF_EACH_END)))
    # Of a file, a log or a page: only the paths and codes in its first lines, where a tool says what it found.
    found = identifiers(without_secrets(opening(text, 300)))
    return [word for word in found if "." not in word or any(mark in word for mark in "/\\@")]


def _steps(arguments: dict[str, Any]) -> str:
    """Quote a plan: a list of steps that each have a status, as `write_todos` and its like take."""
    for key in ("todos", "plan", "steps", "tasks"):
        steps = arguments.get(key)
        if isinstance(steps, list) and all(isinstance(step, dict) and "status" in step for step in steps):
            texts = [step.get("content") or max(map(str, (step | {"status": ""}).values()), key=len) for step in steps]
            rows = [f"[{step['status']}] {text}" for step, text in zip(steps, texts, strict=True)]
            return _one_line(_ends("\n".join(rows))) or ("[]" if key == "todos" else "")
    return ""


def _ends(text: str, length: int = _READ_OF_EACH_END) -> str:
    """Keep about `length` characters of each end of `text`."""
    if len(text) <= 2 * length:
        return text
    return f"{opening(text, length).rstrip()} {GAP} {opening(text[-length - 1 :][::-1], length)[::-1].lstrip()}"


def _one_line(text: str) -> str:
    return BREAK.join(text.strip().splitlines())


def _plain(name: Any) -> str:
    return re.sub(r"[^\w .-]+", "_", str(name))[:40]
