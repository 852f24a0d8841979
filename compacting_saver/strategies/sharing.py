"""A summary that shares the agent's cache: the agent's last request is sent again, with an instruction at its end.

The provider has just read all of that request, and bills it at a fraction the second time.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from ..adapter.calls import ModelCall
from ..plan.content import mark_of, text_of
from ..plan.messages import Item, calls_of, role_of
from ..plan.standins import name_of

_BINDS_THE_ANSWER = re.compile("format|schema|mime|tool_config|conversation")
"""Options that give the answer a shape, or that would add our instruction to a conversation on the server."""
_CACHE_SECONDS = 270
"""Providers keep a prompt for five minutes at least."""
_FREE_CHOICES = (None, "auto", "none", {"type": "auto"})


@dataclass(frozen=True)
class SharedRequest:
    options: dict[str, Any]
    """Such as the tools, which are part of what the provider has cached."""
    messages: list[BaseMessage]
    shown: list[Item]
    """The messages of the short list that it holds."""

    @classmethod
    def of(cls, call: ModelCall, given: Sequence[Item], short: Sequence[Item]) -> SharedRequest | None:
        """None unless the provider may still have the request, and it left the model free to answer in text.

        `given` is the list from which the request was made, and `short` that list as it is now.
        """
        if call.options is None or time.monotonic() - call.began > _CACHE_SECONDS:
            return None
        options = {key: value for key, value in call.options.items() if value is not None}
        if options.get("tool_choice") not in _FREE_CHOICES or any(map(_BINDS_THE_ANSWER.search, options)):
            return None
        listed, messages = {*map(mark_of, short)}, list(call.messages)
        if call.reply and not calls_of(call.reply) and mark_of(call.reply) in listed:
            messages.append(call.reply)  # so that roles alternate
        # A message that is no longer in the list may have been redacted since.
        spoken = [message for message in messages if role_of(message) != "system"]
        if not {mark_of(item) for item in (*given, *spoken) if not name_of(item)} <= listed:
            return None
        sent = {*map(mark_of, messages)}
        return cls(options, messages, [item for item in short if mark_of(item) in sent and not name_of(item)])

    def holds(self, summary: str, messages: Sequence[BaseMessage]) -> bool:
        """Whether the request has all that the summarizer must read: the previous summary, and these originals."""
        has_summary = not summary or any(summary in text_of(message) for message in self.messages)
        return has_summary and {*map(mark_of, messages)} <= {*map(mark_of, self.messages)}
