"""Ctrl-C, held until it is safe."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a Ctrl-C when the block ends. A second one kills the process, which the stores survive.

    LangGraph's deserializer turns a `KeyboardInterrupt` into an ordinary error, which would pass for a damaged thread.
    """
    pressed = False

    def hold(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)
