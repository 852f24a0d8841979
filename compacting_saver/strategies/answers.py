"""Judges what a summarizer answers, before it replaces anything."""

import re
from typing import Any

from langchain_core.messages import BaseMessage

from ..plan.messages import blocks_of

_STOP_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_UNFINISHED = re.compile(
    "length|max_|incomplete|exceeded|limit|filter|safety|refusal|recitation|block|prohibited|guardrail|spii|error"
    "|failed|cancel|abort|malformed|pause"
)
_THINKING = "think|thinking|thought|reasoning"
_OPENS_THINKING = re.compile(rf"<({_THINKING})>", re.IGNORECASE)
_CLOSES_THINKING = re.compile(rf"</(?:{_THINKING})>", re.IGNORECASE)
_DECLINES = re.compile(
    r"(?:(?:i['’]?m |i am )?sorry|i apologi[sz]e|unfortunately)?\W{0,3}(?:but )?i(?:['’]m| am)? "
    r"(?:can['’]?t|cannot|won['’]t|unable)|(?:很?抱歉|对不起)?\W?我(?:无法|不能)",
    re.IGNORECASE,
)
_MARKUP = re.compile(r"</?[|a-z][^<>]{0,200}>|^(?:```|#+ ).{0,40}$|^.{0,40}:\W{0,4}$", re.IGNORECASE | re.MULTILINE)
"""Tags, code fences, and headings. A long line is never taken for a heading."""
_LONGEST_REFUSAL = 600


class NoSummary(Exception):
    """The summarizer or a strategy gave no summary. Its text is ours, and never quotes a message."""


def summary_in(answer: Any) -> str:
    """The notes alone. No answer is wrong for being short."""
    if isinstance(answer, BaseMessage):
        _check_ending(answer)
        answer = answer.text
    if not isinstance(answer, str):
        raise NoSummary(f"the summarizer must return text, not {type(answer).__name__}")
    text = _after_thinking(answer.strip())
    if not any(map(str.isalnum, _MARKUP.sub("", text))):
        raise NoSummary("the summarizer answered with no text")
    if len(text) <= _LONGEST_REFUSAL and _DECLINES.match(text):
        raise NoSummary("the summarizer declined")
    return text


def check_not_echo(answer: str, prompt: str) -> None:
    """Raise `NoSummary` if `answer` repeats the record that the model was sent, or is mostly sentences of `prompt`."""
    instructions = " ".join(re.findall(r"\w+", prompt.lower()))
    sentences = [re.findall(r"\w+", each) for each in re.split(r"[.\n]", _MARKUP.sub("", answer).lower())]
    echoed = sum(len(words) for words in sentences if len(words) > 3 and " ".join(words) in instructions)
    is_record = answer.startswith(("<conversation>", "<message role=")) and "<message role=" in answer
    if prompt and (is_record or echoed > 0.7 * sum(map(len, sentences))):
        raise NoSummary("the summarizer repeated its prompt")


def _check_ending(answer: BaseMessage) -> None:
    for key in _STOP_KEYS:
        if found := _UNFINISHED.search(str(answer.response_metadata.get(key, "")).lower()):
            raise NoSummary(f"the summarizer's answer was cut off or filtered ({key} says {found[0].rstrip('_')!r})")
    if answer.additional_kwargs.get("refusal") or any("refusal" in block for block in blocks_of(answer)):
        raise NoSummary("the summarizer declined")
    if getattr(answer, "tool_calls", None):
        raise NoSummary("the summarizer called a tool")


def _after_thinking(text: str) -> str:
    """Some templates open the tag themselves, so that the answer only closes it. Notes may also quote a whole pair."""
    while closing := _CLOSES_THINKING.search(text):
        opening = _OPENS_THINKING.search(text, 0, closing.start())
        if opening and opening.start() > 0:
            break
        text = text[closing.end() :].strip()
    if _OPENS_THINKING.match(text):
        raise NoSummary("the summarizer never stopped thinking")
    return text
