"""What a thread's prompts cost, and how much they show of what the replies reuse. The benchmarks use these too.

Both scores follow one prompt. `start` empties it and `extend` adds to it, so a prompt that only grows is read once.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..plan.content import mark_of, text_of
from ..plan.messages import Item, calls_of, parse_arguments, role_of
from ..plan.tokens import TokenCounter
from ..plan.words import identifiers

size_of = TokenCounter().message
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")  # Chinese and Japanese have no spaces, so each character is a word
_QUOTED = re.compile(r'```(.+?)```|`([^`\n]+)`|"([^"\n]+)"|[“「]([^“”「」\n]+)[”」]', re.DOTALL)
_ESCAPE = re.compile(r"\\[nrt]")


class Prices(NamedTuple):
    """For one token. By default in units of the provider's list price for input."""

    cached: float = 0.1
    new: float = 1.25
    output: float = 5


class Bill:
    """A provider's bill. Its cache holds every prefix of whole messages that was ever sent, and nothing expires."""

    def __init__(self, prices: Prices, system_tokens: int = 0) -> None:
        self._prices, self._system_tokens = prices, system_tokens
        self._cache: set[int] = set()
        self.total, self.tokens_sent, self.largest_prompt = 0.0, 0, 0
        self.start()

    def start(self) -> None:
        self.tokens, self._prefix = self._system_tokens, 0
        self._unsent = {self._prefix: self._system_tokens}

    def extend(self, messages: Iterable[Item]) -> None:
        for message in messages:
            size = size_of(message)
            self._prefix = hash((self._prefix, mark_of(message), size))
            self._unsent[self._prefix] = size
            self.tokens += size

    def answer(self, reply: Item) -> None:
        """Pay for the prompt as it stands, and for its reply."""
        new = sum(size for prefix, size in self._unsent.items() if prefix not in self._cache)
        self._cache.update(self._unsent)
        self._unsent = {}
        prices = self._prices
        self.total += prices.cached * (self.tokens - new) + prices.new * new + prices.output * size_of(reply)
        self.tokens_sent += self.tokens
        self.largest_prompt = max(self.largest_prompt, self.tokens)


class Reuse:
    """What each reply of a transcript repeats from earlier messages: identifiers, and lines that it quotes.

    A line is known by its runs of three words, so that it is found in a numbered listing, or indented otherwise.
    """

    def __init__(self, transcript: Sequence[Item]) -> None:
        repeated = {id(message): _repeatable(message) for message in transcript if role_of(message) == "assistant"}
        self._wanted = {term for things in repeated.values() for thing in things for term in thing}
        self._terms: dict[int, set[str]] = {}
        self.needs: dict[int, list[frozenset[str]]] = {}
        """By the `id()` of a reply. Each thing that it needs is a set of terms."""
        said: set[str] = set()
        for message in transcript:
            self.needs[id(message)] = [thing for thing in repeated.get(id(message), ()) if thing <= said]
            said |= self.terms_in(message)

    def terms_in(self, message: Item) -> set[str]:
        if (mark := mark_of(message)) not in self._terms:
            text = "\n".join(_texts([text_of(message), _arguments(message)]))
            self._terms[mark] = self._wanted.intersection([*identifiers(text), *_runs_of_words(text)])
        return self._terms[mark]


class InView:
    """Counts the things that a transcript's replies reuse, and those of them that the reply's prompt showed."""

    def __init__(self, reuse: Reuse) -> None:
        self._reuse, self.reused, self.shown = reuse, 0, 0
        self.start()

    def start(self) -> None:
        self._terms: set[str] = set()

    def extend(self, messages: Iterable[Item]) -> None:
        self._terms.update(*map(self._reuse.terms_in, messages))

    def answer(self, reply: Item) -> None:
        """`reply` is the transcript's own object."""
        needs = self._reuse.needs[id(reply)]
        self.reused += len(needs)
        self.shown += sum(thing <= self._terms for thing in needs)


def _repeatable(reply: Item) -> set[frozenset[str]]:
    """Its identifiers, and each line of its calls' arguments and of what it puts in quotes or backticks."""
    text, arguments = text_of(reply), [*_texts(_arguments(reply))]
    quotes = [*arguments, *_texts(_QUOTED.findall(text))]
    lines = {frozenset(_runs_of_words(line)) for quote in quotes for line in quote.splitlines()}
    names = {frozenset([name]) for each in (*_texts(text), *arguments) for name in identifiers(each)}
    return (lines | names) - {frozenset()}


def _arguments(message: Item) -> list[dict[str, Any]]:
    return [parse_arguments(arguments) for _, arguments in calls_of(message)]


def _texts(value: Any) -> Iterator[str]:
    """The values in nested lists and dicts. A line break counts as one also where it is escaped, as in JSON."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    else:
        yield _ESCAPE.sub("\n", str(value))


def _runs_of_words(text: str) -> Iterator[str]:
    words = _WORD.findall(text)
    return map(" ".join, zip(words, words[1:], words[2:], strict=False))
