"""Token counts: an offline estimate, and adapters for the counters that users bring."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from .content import full_text_of, plain_text_of, text_of, unsaid
from .messages import Item, as_message

MESSAGE_TOKENS = 4
"""The role and delimiters around each message."""
MEDIA_TOKENS = 800
"""About what providers charge for one image."""

# UTF-8 bytes are sorted into classes, a character by its first byte. At most 16, so that each fits in half a byte.
_CLASS_BYTES = {
    "a": range(ord("a"), ord("z") + 1),
    "A": range(ord("A"), ord("Z") + 1),
    "0": range(ord("0"), ord("9") + 1),
    " ": b" \t",
    "n": b"\r\n",
    "l": range(0xC2, 0xCE),  # accented Latin
    "c": range(0xD0, 0xD4),  # Cyrillic
    "r": (0xCE, 0xCF, *range(0xD4, 0xE1)),  # Greek, Hebrew, Arabic, Indic, Thai
    "s": (0xE2, 0xEF),  # symbols, full-width forms
    "h": range(0xE3, 0xEF),  # kana, Han, Hangul
    "e": range(0xF0, 0xF8),  # emoji
    ".": range(256),  # all the rest
}
_CLASS_OF_BYTE = bytes(next(n for n, of in enumerate(_CLASS_BYTES.values()) if byte in of) for byte in range(256))
_CONTINUATIONS = bytes(range(0x80, 0xC0))
# Hundredths of a token for each class and for each change of class, fitted by least squares to `o200k_base`.
_WEIGHTS = {
    **{"a": 13, "A": 24, "0": 30, ".": 29, "n": 79, "n ": 24},
    **{" a": 47, " A": 74, " 0": 152, " .": 93, ".a": 50, ".0": 28},
    **{"aA": 50, "a.": 8, "0.": 81, "a0": 147, "A0": 85, "0A": 323},
    **{"l": 134, "c": 7, " c": 144, "r": 40, "s": 139, "h": 72, "e": 134},
}
_NAMES = "".join(_CLASS_BYTES).ljust(16)
_PAIR_WEIGHTS = [_WEIGHTS.get(this, 0) + _WEIGHTS.get(last + this, 0) for last in _NAMES for this in _NAMES]
"""A character's weight, by a byte that has its class in the lower half and the class before it in the upper."""
_LOW_BYTE, _CARRY = bytes(weight % 256 for weight in _PAIR_WEIGHTS), bytes(weight // 256 for weight in _PAIR_WEIGHTS)
_UNKNOWN_SCRIPT = re.compile(
    "[^\x00-\u024f\u0300-\u06ff\u0900-\u09ff\u0a80-\u0aff\u0b80-\u0d7f\u0e00-\u0e7f\u1e00-\u1eff\u2000-\u2bff"
    "\u3000-\u30ff\u4e00-\u9fff\uac00-\ud7af\ufe00-\uffef\U0001f000-\U0001faff]+"
)
"""Counted at a token for each byte, which no tokenizer exceeds."""
_SAMPLES, _SAMPLE_LENGTH = 64, 1024


def estimate(text: str) -> int:
    """About the `o200k_base` count of `text`, without a vocabulary. Long texts are sampled."""
    if len(text) > 2 * _SAMPLES * _SAMPLE_LENGTH:
        step = len(text) // _SAMPLES
        sample = "".join(text[i * step : i * step + _SAMPLE_LENGTH] for i in range(_SAMPLES))
        return estimate(sample) * len(text) // len(sample)
    classes = (b" " + text.encode(errors="replace")).translate(_CLASS_OF_BYTE, _CONTINUATIONS)
    # As one number, all the classes are moved into the upper half of the next byte at once.
    number = int.from_bytes(classes)
    pairs = (number >> 4 | number).to_bytes(len(classes))
    total = (sum(pairs.translate(_LOW_BYTE)) + 256 * pairs.translate(_CARRY).count(1)) / 100
    if not text.isascii():
        total += len("".join(_UNKNOWN_SCRIPT.findall(text)).encode(errors="replace"))
    return round(total)


@dataclass(frozen=True)
class TokenCounter:
    text: Callable[[str], int] = estimate
    whole: Callable[[Item], int] | None = None
    """Counts a message as it is. Without it, a message is its text plus fixed amounts."""
    local: bool = True
    """False where counting may go over the network, as any counter that a user brings may."""

    def framed(self, text: str) -> int:
        """The count of a message that says `text`."""
        return self.message(HumanMessage(text, id=None))

    def message(self, item: Item) -> int:
        if self.whole:
            return self.whole(item)
        if (text := plain_text_of(item)) is not None:
            return MESSAGE_TOKENS + self.text(text)
        hidden, media = unsaid(item)
        return MESSAGE_TOKENS + self.text(hidden + full_text_of(item)) + media * MEDIA_TOKENS


def token_counter_from(given: Any) -> TokenCounter:
    if given is None:
        return TokenCounter()
    if isinstance(given, str):
        given = _encoding(given)
    if hasattr(given, "encode_ordinary"):  # which reads special tokens as text
        return TokenCounter(lambda text: len(given.encode_ordinary(text)))
    if hasattr(given, "get_num_tokens_from_messages"):
        # Counting endpoints refuse a tool result without its call, so they get every message as human text.
        return TokenCounter(lambda text: given.get_num_tokens_from_messages([HumanMessage(text or ".")]), local=False)
    if callable(given):
        counter = _ListCounter(given)
        return TokenCounter(counter.text, counter.message, local=False)
    raise TypeError(
        f"token_counter={given!r} cannot count; pass a function of messages, a chat model, "
        "or a tiktoken encoding or model name"
    )


class _ListCounter:
    """Counts with a user's function of a list. It may ask a provider, so each message goes in a list that is valid."""

    def __init__(self, count: Callable[[list[BaseMessage]], int]) -> None:
        self._count = count

    @functools.cached_property
    def _opening(self) -> int:
        return self._count([HumanMessage(".", id=None)])

    @functools.cached_property
    def _empty_result(self) -> int:
        return self._count(_answered(ToolMessage(".", tool_call_id="c", id=None)))

    def text(self, text: str) -> int:
        return max(0, self._count([HumanMessage(text if text.strip() else ".", id=None)]) - self._opening)

    def message(self, item: Item) -> int:
        message, dot = as_message(item), HumanMessage(".", id=None)
        if message.type == "system":
            return self._count([message, dot]) - self._opening
        if isinstance(message, ToolMessage):  # its frame was counted with its call
            return max(0, self._count(_answered(message)) - self._empty_result)
        if not isinstance(message, AIMessage):
            return self._count([message])
        if not isinstance(message.content, str):  # its blocks may be tied to other messages
            text = unsaid(message)[0] + text_of(message)
            message = AIMessage(text.strip(), tool_calls=message.tool_calls, id=message.id)
        results = [ToolMessage(".", tool_call_id=call["id"] or "c", id=None) for call in message.tool_calls]
        if results:
            return self._count([dot, message, *results]) - self._opening
        return max(0, self._count([dot, message, dot]) - 2 * self._opening)


def _answered(result: ToolMessage) -> list[BaseMessage]:
    call = AIMessage("", tool_calls=[{"name": "tool", "args": {}, "id": "c"}], id=None)
    return [HumanMessage(".", id=None), call, result.model_copy(update={"tool_call_id": "c"})]


def _encoding(name: str) -> Any:
    import tiktoken

    key = name.strip().lower().removeprefix("openai:")
    try:
        known = key if key in tiktoken.list_encoding_names() else tiktoken.encoding_name_for_model(key)
    except KeyError:
        raise ValueError(
            f"token_counter={name!r} is no encoding or model that tiktoken knows; try 'o200k_base'"
        ) from None
    try:
        return tiktoken.get_encoding(known)
    except OSError as error:
        raise ValueError(
            f"token_counter={name!r} needs a vocabulary that tiktoken could not download; point TIKTOKEN_CACHE_DIR "
            "at a copy, or leave token_counter out for the offline estimate"
        ) from error


def clip(text: str, tokens: int, count: Callable[[str], int], gap: str = " […] ") -> str:
    """`text` within `tokens`. The middle goes, since both the opening and the latest news matter."""
    clipped, length = text, len(text)
    while length and (size := count(clipped)) > tokens:
        length = min(length - 1, int(length * max(tokens, 0) / size * 0.95))
        head = length * 2 // 3
        clipped = text[:head] + gap + text[len(text) - (length - head) :]
    return clipped
