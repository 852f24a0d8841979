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
    r"\W{0,3}(?:(?:i['’]?m|i am) (?:\w+ )?(?:sorry|afraid)|sorry|i apologi[sz]e|(?:my )?apologies"
    r"|unfortunately(?=,? i\b)|as an ai\b"
    r"|i(?:['’]m| am) (?:unable|not able)|i (?:can['’]?t|cannot|can not|won['’]?t|will not|must decline)"
    r"|i (?:do not|don['’]t) (?:see|have) (?:a|any|the) (?:conversation|messages)|please (?:provide|share|paste)"
    r"|lo siento|no puedo|désolé|je suis désolé|je ne peux pas|es tut mir leid|entschuldigung|ich kann .{0,40}nicht"
    r"|desculpe|não posso|mi dispiace|извините|к сожалению, я|я не могу|(?:很|非常)?抱歉|对不起|我无法|我不能"
    r"|申し訳|すみません|죄송)",
    re.IGNORECASE,
)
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
    if not any(map(str.isalnum, text)):
        raise NoSummary("the summarizer answered with no text")
    if len(text) <= _LONGEST_REFUSAL and _DECLINES.match(text):
        raise NoSummary("the summarizer declined")
    return text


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
