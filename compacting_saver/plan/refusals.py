"""Tells a chat model's refusal of a request for its size from every other error."""

import re
import traceback
from typing import Literal, NamedTuple

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

# Providers keep inventing wordings, but each speaks of tokens, or of the prompt's length, and says that it is too much.
_TOKENS = re.compile(
    r"token|context[ _](length|window|size|limit)|context ?overflow|(prompt|input|sequence)[ _](length|size)"
    r"|(prompt|input|messages|conversation|history|context)( \w+){0,2} (too (long|large|big)|exceed|does not fit)"
    r"|length of (the|your) (messages|prompt|input|conversation)"
)
_TOO_MUCH = re.compile(
    r"too[ _](long|large|big|many|much)|exceed|overflow|(longer|larger|greater|more) than|maximum|limit\b|must be <"
    r"|\bfits?\b|reduce|shorten|oversize"
)
_ONLY_A_MODEL_SAYS = re.compile(r"context[ _](length|window|size|limit)|prompt is too long|prompt length")
_PASSING = re.compile(
    r"\b(429|50[234]|529)\b(?![,.]?\d| tokens)|rate.?limit|throttl|quota|credit|billing|time.?out|timed out"
    r"|took too long|deadline|overloaded|connection|unavailable|retries"
    r"|api.?key|authenticat|permission|per (minute|day)|daily|monthly|spend|budget|usage limit"
)
_ANOTHER_FAULT = re.compile(
    r"policy|filter|safety|moderat|schema|unsupported|not support|not found|signature|param\w* "
)
_ANOTHER_FIELD = re.compile(r"string_above_max_length|(output|completion) tokens(?!.*(input|prompt|context))|dimension")
_WINDOW = re.compile(
    r"(?:(?:context|prompt) (?:length|size|window)(?: is| of)?|limit(?: of| is|:)|tokens allowed|must be <="
    r"|\d >|tokens >) ?\(?(\d[\d,]{2,12})(?![\d,]| \+)"
)
_FOR_THE_REPLY = re.compile(
    r"(\d{1,9}) (?:tokens )?(?:(?:in|for) the (?:completion|output)|output tokens|`max_new_tokens`)"
    r"|\+ (\d{1,9}) >|max_(?:completion_)?tokens'?(?: is too large:|[ :=(]) ?(\d{1,9})"
)


class Refusal(NamedTuple):
    kind: Literal["size", "request"]
    """"request": the provider found fault with the request, and did not say that it is too large."""
    room: int | None = None
    """The tokens that the error says a request may have."""
    in_bytes: bool = False


def refusal_in(error: BaseException) -> Refusal | None:
    """The refusal of a request for its size, where no callback has said whose error it is. None for any other."""
    chain = causes_of(error)
    callers = [frame.f_locals.get("self") for each in chain for frame, _ in traceback.walk_tb(each.__traceback__)]
    refusal = refusal_by_words(error)
    if not (refusal and refusal.kind == "size") or any(isinstance(each, BaseTool | Embeddings) for each in callers):
        return None
    if any(isinstance(caller, BaseChatModel) for caller in callers) or _is_typed(chain):
        return refusal
    # A node may call a provider's SDK itself.
    urls = " ".join(str(getattr(vars(each).get("request"), "url", "")) for each in chain)
    is_from_an_api = _status(chain) in (400, 413) and "embed" not in urls
    return refusal if is_from_an_api and _ONLY_A_MODEL_SAYS.search(_said(chain)) else None


def refusal_by_words(error: BaseException) -> Refusal | None:
    """What a model's error says of the request. None if it has another cause."""
    chain = causes_of(error)
    said, status = _said(chain), _status(chain)
    if _is_typed(chain):
        return Refusal("size", _room(said))
    if status == 413 or re.search(r"(request|entity|payload)[ _]too[ _]large|code:? 413\b", said):
        return Refusal("size", _room(said), in_bytes="token" not in said)
    if status not in (None, 400, 422, 500) or _ANOTHER_FIELD.search(said):
        return None
    if _PASSING.search(said) and not (_ONLY_A_MODEL_SAYS.search(said) and _room(said)):
        return None
    if any(_TOKENS.search(text := _words_of(each)) and _TOO_MUCH.search(text) for each in chain):
        return Refusal("size", _room(said))
    return Refusal("request") if status in (400, 422) and not _ANOTHER_FAULT.search(said) else None


def causes_of(error: BaseException | None) -> list[BaseException]:
    """An error, and those that it was raised from."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def _is_typed(chain: list[BaseException]) -> bool:
    """LangChain's class or LiteLLM's, which is known by name since it need not be installed."""
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    return not names.isdisjoint({"ContextOverflowError", "ContextWindowExceededError"})


def _words_of(error: BaseException) -> str:
    """The `openai` package leaves a body that is not in OpenAI's own shape, such as xAI's, out of the text."""
    return f"{str(error)[:2000]} {str(getattr(error, 'body', None) or '')[:2000]}".lower()


def _said(chain: list[BaseException]) -> str:
    return " ".join(f"{type(each).__name__.lower()} {_words_of(each)}" for each in chain)


def _status(chain: list[BaseException]) -> int | None:
    holders = [holder for each in chain for holder in (each, getattr(each, "response", None))]
    codes = (getattr(holder, name, None) for holder in holders for name in ("status_code", "code"))
    return next((code for code in codes if isinstance(code, int)), None)


def _room(said: str) -> int | None:
    window, reply = _WINDOW.search(said), _FOR_THE_REPLY.search(said)
    if not window:
        return None
    room = int(window[1].replace(",", "")) - (int(next(filter(None, reply.groups()))) if reply else 0)
    return room if room > 0 else None
