"""The code that runs inside the job. `prepare` and `node` do not import torch; the rest does."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from expspec.runtime.callback import ExpspecCallback

__all__ = ["ExpspecCallback"]


def __getattr__(name: str) -> Any:
    if name == "ExpspecCallback":
        from expspec.runtime.callback import ExpspecCallback

        return ExpspecCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
