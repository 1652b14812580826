"""Sparse tensor and matrix factorisation for recommendation."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that a command pays only for what it needs.
_EXPORTS = {
    "InputError": "errors",
    "Model": "api.model",
    "NoticeWarning": "errors",
    "Source": "api.sources",
    "SparseTensor": "tensor",
    "Stopped": "errors",
    "complete": "api.complete",
    "convert": "api.converting",
    "couple": "api.couple",
    "cp": "api.cp",
    "federate": "api.federate",
    "generate": "api.generating",
    "implicit": "api.implicit",
    "info": "api.describing",
    "load": "api.model",
    "mttkrp": "api.mttkrp",
    "read": "api.data",
    "select": "api.selecting",
    "tt": "api.tt",
    "tucker": "api.tucker",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
