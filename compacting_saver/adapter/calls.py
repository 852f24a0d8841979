"""Watches the chat models that a task calls, through LangChain's callbacks."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

_GENERATING = ("generate", "agenerate", "stream", "astream")
_SERVER_FIELDS = ("openai_api_base", "anthropic_api_url", "base_url", "azure_endpoint", "deployment_name")


@dataclass(eq=False)
class ModelCall:
    """One request, as the model got it, and what came of it."""

    messages: list[BaseMessage]
    model: BaseChatModel | None
    options: dict[str, Any] | None
    """What was bound to the model or passed with the request, such as the tools. None if that could not be seen."""
    namespace: str
    """Of the task that made the call, which may be inside a graph that has no checkpointer."""
    began: float = field(default_factory=time.monotonic)
    reply: BaseMessage | None = None
    error: BaseException | None = None


def name_of_model(model: BaseChatModel | None) -> str | None:
    """The provider's name for a model."""
    names = (getattr(model, name, None) for name in ("model_name", "model", "model_id"))
    return next((name for name in names if name and isinstance(name, str)), None)


def key_of(model: BaseChatModel | None) -> object:
    """Equal for two objects that call the same model. Two servers may offer one name with different windows."""
    if name := name_of_model(model):
        return type(model), name, str([vars(model).get(each) for each in _SERVER_FIELDS])
    return id(model)


def window_of(model: BaseChatModel | None) -> int | None:
    """The tokens that a request may have, if the model says."""
    profile = getattr(model, "profile", None)
    stated = profile.get("max_input_tokens") if isinstance(profile, Mapping) else None
    # Ollama cuts a longer prompt to `num_ctx` without a word, whatever the model could take.
    window = getattr(model, "num_ctx", None) or stated
    return window if isinstance(window, int) else None


class CallWatcher(BaseCallbackHandler):
    """Tells `on_call` of each call once it has ended, except the side calls that LangChain marks with `lc_source`."""

    run_inline = True  # so that the model is still on the stack
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, owner: str, on_call: Callable[[ModelCall], None]) -> None:
        self.owner, self._on_call = owner, on_call
        self._under_way: dict[UUID, ModelCall] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, metadata: Any = None, **_: Any
    ) -> None:
        metadata = metadata or {}
        if "lc_source" not in metadata:
            model, options = _calling_model()
            self._under_way[run_id] = ModelCall(
                messages[0], model, options, metadata.get("langgraph_checkpoint_ns", "")
            )

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if call := self._under_way.pop(run_id, None):
            call.reply = next((getattr(g, "message", None) for each in response.generations for g in each), None)
            self._on_call(call)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if call := self._under_way.pop(run_id, None):
            call.error = error
            self._on_call(call)


def _calling_model() -> tuple[BaseChatModel | None, dict[str, Any] | None]:
    """A callback is not given the model, nor its options in a form that it takes back, so look up the stack."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if frame.f_code.co_name in _GENERATING and isinstance(model := frame.f_locals.get("self"), BaseChatModel):
            options = frame.f_locals.get("kwargs")
            return model, dict(options) if isinstance(options, dict) else None
        frame = frame.f_back
    return None, None
