"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{needed_for} needs an extra: pip install 'compacting-saver[{extra}]'") from error
