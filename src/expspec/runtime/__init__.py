"""What runs inside the job. Only this package imports torch and TRL, and `prepare` manages without them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from expspec.runtime.callback import ExpspecCallback

__all__ = ["ExpspecCallback"]


def __getattr__(name: str) -> Any:
    if name == "ExpspecCallback":
        from expspec.runtime.callback import ExpspecCallback

        return ExpspecCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
