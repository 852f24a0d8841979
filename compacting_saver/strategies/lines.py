"""The lines that a digest is made of: what a message said, or a tool call and how it went. Written, and read back."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from langchain_core.messages import BaseMessage

from ..plan.content import text_of
from ..plan.messages import blocks_of, calls_of, parse_arguments, parse_json, role_of, to_json
from ..plan.words import identifiers, sentences, without_secrets
from .cues import RELATIVE_DATE

HEADING = "[Incomplete excerpts. The recall tool, if you have it, reads the rest.]"
BESIDE = "\n\nFrom the earlier messages, word for word and incomplete:\n"
"""Introduces the lines that go beside a model's summary."""
CALL, PLAN, EARLIER = "called", "plan", "earlier summary"
LONGEST_PIECE = 400
_GAP, _IDS, _FAILED = " … ", "; ids: ", " -> failed: "
_READ_OF_EACH_END = 10_000
_SHORT = 120
_SAID = re.compile(r"((?:[^:()]{1,40} \()?(user|assistant|system)\)?): (.+)")
_CALLED = re.compile(rf"(called .+?)(?: \((\d+) times\))?(?:{_IDS}((?:\S+, )*\S+))?")
_LEAD = re.compile(r"(?:\[(?=[^\]\n]{0,40}\d[-/:. ])([^\]\n]{4,48})\] ?)?(?:(\w[\w.'-]{0,20}(?: \w{1,20})?): )?")
_COMMAND_KEYS = ("command", "cmd", "script", "patch", "input")
_DATE_KEYS = ("timestamp", "created_at", "sent_at", "date", "time")
_ERROR_LINE = re.compile(
    r"\W{0,3}(?:[\w.]{0,60}(?:error|exception)\b(?![./_-]\w)|fatal\b|failed\b|failure\b|cannot |could not |unable to )"
    r"|.{0,120}(?:\bsyntax error|: error\b|command not found|no such file|permission denied"
    r"|exit (?:code|status):? [1-9])",
    re.IGNORECASE,
)
_FAILED_RUN = re.compile(
    r"^\W{0,40}(?:.{0,60}\b[1-9]\d{0,5} failed\b|.{0,30}exit (?:code|status):? [1-9]).{0,80}", re.I | re.M
)


@dataclass(eq=False)
class Line:
    kind: str
    """A role, `CALL`, `PLAN` or `EARLIER`."""
    label: str
    """What is written whichever pieces are: the speaker, or the call and how it went."""
    pieces: list[str] = field(default_factory=list)
    """Sentences, identifiers from a result, or the steps of a plan. None holds a line break."""
    gaps: frozenset[int] = frozenset()
    """The pieces before which something is left out already."""
    times: int = 1
    since: str = ""
    """The last date before a message that has none of its own."""

    @property
    def has_failed(self) -> bool:
        return self.kind == CALL and _FAILED in self.label

    def written(self, chosen: Sequence[int]) -> str:
        pieces = [self.pieces[i] for i in chosen]
        if self.kind == CALL:
            times = f" ({self.times} times)" if self.times > 1 else ""
            return self.label + times + (_IDS + ", ".join(pieces) if pieces else "")
        if self.kind in (PLAN, EARLIER):
            return f"{self.label} {_GAP.join(pieces)}"
        text = pieces[0]
        for before, i in pairwise(chosen):
            text += (" " if i == before + 1 and i not in self.gaps else _GAP) + self.pieces[i]
        if self.since and RELATIVE_DATE.search(text):
            speaker, _, name = self.label.partition(":")
            return f"{speaker}: [after {self.since}]{name} {text}"
        return f"{self.label} {text}"


def lines_of(summary: str, messages: Sequence[BaseMessage], replies: bool = True) -> list[Line]:
    """The lines of the previous summary, and then those of the messages: with the assistant's words, if `replies`."""
    prose, _, ours = ("", "", summary) if summary.startswith(HEADING) else summary.partition(BESIDE)
    written = ours.split("\n")
    said = [found[3] for found in map(_SAID.fullmatch, written) if found]
    texts = [_ends(text_of(message)) if replies or message.type != "ai" else "" for message in messages]
    said += [text for text, message in zip(texts, messages, strict=True) if message.type != "tool"]
    # A word and a colon that open several messages are a speaker's name.
    names = {name for name, n in Counter(_lead(text)[2] for text in said).items() if name and n > 1}
    pieces = [piece for line in prose.splitlines() for piece in _pieces(line, whole=True)]
    earlier = [Line(EARLIER, f"{EARLIER}:", pieces)] if pieces else []
    return [*earlier, *filter(None, (_read(line, names) for line in written)), *_lines(messages, texts, names)]


def _read(text: str, names: set[str]) -> Line | None:
    if said := _SAID.fullmatch(text):
        return _said(said[2], said[1], said[3], names)
    if called := _CALLED.fullmatch(text):
        return Line(CALL, called[1], called[3].split(", ") if called[3] else [], times=int(called[2] or 1))
    kind, _, rest = text.partition(": ")
    return Line(kind, f"{kind}:", rest.split(_GAP)) if kind in (PLAN, EARLIER) else None


def _lines(messages: Sequence[BaseMessage], texts: list[str], names: set[str]) -> Iterator[Line]:
    since = ""
    for i, (message, text) in enumerate(zip(messages, texts, strict=True)):
        if (role := role_of(message)) == "tool":
            continue
        speaker = f"{_plain(message.name)} ({role})" if message.name else role
        dates = [message.additional_kwargs.get(key) for key in _DATE_KEYS]
        if not _lead(text)[1] and (date := next(filter(None, dates), None)):
            text = f"[{_one_line(str(date))[:25]}] {text}"
        line, date = _said(role, speaker, text, names), _lead(text)[1]
        line.since, since = "" if date else since, date or since
        if line.pieces:
            yield line
        if calls := calls_of(message):
            results = _results(message, len(calls), messages[i + 1 : i + 1 + len(calls)])
            yield from (_call(name, parse_arguments(args), r) for (name, args), r in zip(calls, results, strict=True))


def _lead(text: str) -> re.Match[str]:
    found = _LEAD.match(text)
    assert found, "all of the pattern is optional"
    return found


def _said(role: str, speaker: str, text: str, names: set[str]) -> Line:
    lead = _lead(text)
    date, name = f" [{_one_line(lead[1])}]" if lead[1] else "", f" {lead[2]}:" if lead[2] in names else ""
    start = lead.end() if name or not lead[2] else lead.start(2)
    pieces: list[str] = []
    gaps = set()
    for passage in _GAP.join(text[start:].split("```")[::2]).split(_GAP):  # without fenced code
        gaps.add(len(pieces))
        pieces += _pieces(passage)
    return Line(role, f"{speaker}:{date}{name}", pieces, frozenset(gaps))


def _pieces(text: str, whole: bool = False) -> Iterator[str]:
    """Sentences. A run-on one is cut between words, and the parts are put back together where all are kept."""
    for sentence in [_one_line(text)] if whole and len(text) <= LONGEST_PIECE else sentences(text):
        while len(sentence) > LONGEST_PIECE:
            end = max(sentence.rfind(" ", 0, LONGEST_PIECE), LONGEST_PIECE // 2)
            yield sentence[:end]
            sentence = sentence[end:].lstrip()
        if sentence:
            yield sentence


def _results(reply: BaseMessage, calls: int, following: Sequence[BaseMessage]) -> list[Any]:
    """Each call's result, or None: by id where that tells them apart, and otherwise in order."""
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


def _call(name: str, arguments: dict[str, Any], result: Any) -> Line:
    text = "" if result is None else text_of(result).strip()
    data = parse_json(text) if len(text) <= 10 * _READ_OF_EACH_END else None
    error = _error(result, _ends(text), data)
    if not error and (steps := _steps(arguments)):
        return Line(PLAN, f"{PLAN}:", steps)
    shown = ", ".join(f"{_plain(key)}={_argument(value)}" for key, value in [*arguments.items()][:12])
    label = f"{CALL} {_plain(name) or 'tool'}({shown})"
    found = _paths_in_commands(arguments)
    if error:
        label += _FAILED + _quoted(error, 2 * _SHORT)
    elif len(text) <= _SHORT and "\n" not in text:
        label += f" -> {'no result' if result is None else _quoted(text, _SHORT)}"
    else:
        found += _identifiers_in_result(text, is_json=data is not None or len(text) > 10 * _READ_OF_EACH_END)
    return Line(CALL, label, [word for word in dict.fromkeys(found) if word not in label][:40])


def _paths_in_commands(arguments: dict[str, Any]) -> list[str]:
    """A script or a patch is too long to show, but the files that it touches will come up again."""
    commands = " ".join(str(arguments[key])[:2000] for key in _COMMAND_KEYS if key in arguments)
    return [word for word in dict.fromkeys(identifiers(without_secrets(commands))) if "/" in word][:6]


def _identifiers_in_result(text: str, is_json: bool) -> list[str]:
    if is_json and text[0] in "[{":
        return identifiers(without_secrets(text[:_READ_OF_EACH_END]))
    # Of a file, a log or a page: only the paths and codes in its first lines, where a tool says what it found.
    found = identifiers(without_secrets(text[:300].rpartition(" ")[0] if len(text) > 300 else text))
    return [word for word in found if "/" in word or "@" in word or "." not in word]


def _error(result: Any, text: str, data: Any) -> str:
    is_flagged = result.get("is_error") if isinstance(result, dict) else getattr(result, "status", "") == "error"
    if isinstance(data, dict):
        said = data.get("error") or data.get("errors")
        is_flagged = is_flagged or False in (data.get("success"), data.get("ok")) or data.get("exit_code")
        if said or is_flagged or str(data.get("status")).lower() in ("error", "failed", "failure"):
            return to_json(said) if isinstance(said, str | dict | list) else text
        return ""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if "Traceback (most recent call last):" in lines:
        return next((line for line in reversed(lines) if _ERROR_LINE.match(line)), lines[-1])
    if is_flagged or (lines and data is None and _ERROR_LINE.match(lines[0])):
        return " ".join(lines[:3]) or "no message"
    ending = None if data else _FAILED_RUN.search("\n".join(lines[-5:]))
    return ending[0].strip("= ") if ending else ""


def _steps(arguments: dict[str, Any]) -> list[str]:
    """A plan is a list of steps that each have a status, as `write_todos` and its like take."""
    for key, steps in arguments.items():
        is_plan = key in ("todos", "plan", "steps", "tasks") and isinstance(steps, list)
        if is_plan and all(isinstance(step, dict) and "status" in step for step in steps):
            texts = [
                max((v for k, v in step.items() if k != "status" and isinstance(v, str)), key=len, default="")
                for step in steps
            ]
            texts = [step.get("content") or text for step, text in zip(steps, texts, strict=True)]
            return [_one_line(f"[{s['status']}] {text}")[: 2 * _SHORT] for s, text in zip(steps, texts, strict=True)]
    return []


def _argument(value: Any) -> str:
    """Whole if it is short. Of a longer one, such as a file's new text, only the identifiers in its structure."""
    text = to_json(value)
    if isinstance(value, dict | list) and len(text) > 40:
        return f"[{', '.join([*dict.fromkeys(identifiers(text[:_READ_OF_EACH_END]))][:8] or '…')}]"
    if "\n" in text.strip():
        first = text.strip().partition("\n")[0]
        return _quoted(f"{first} …", _SHORT) if identifiers(first[:_SHORT]) and "/" in first[:_SHORT] else "…"
    return text if re.fullmatch(r"[\w./@:+~-]{1,200}", text) or not isinstance(value, str) else _quoted(text, _SHORT)


def _quoted(text: str, length: int) -> str:
    """On one line and in quotes, so that a tool's text cannot pass for anyone's words."""
    return json.dumps(_one_line(text[:length]) + ("…" if len(text) > length else ""), ensure_ascii=False)


def _ends(text: str) -> str:
    is_long = len(text) > 2 * _READ_OF_EACH_END
    return f"{text[:_READ_OF_EACH_END]}{_GAP}{text[-_READ_OF_EACH_END:]}" if is_long else text


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _plain(name: Any) -> str:
    return re.sub(r"[^\w .-]+", "_", str(name))[:40]
