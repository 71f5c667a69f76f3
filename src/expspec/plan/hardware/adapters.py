"""Former home of `models.adapters`."""

from expspec.models.adapters import adapter_of

__all__ = ["adapter_of"]
