"""The former home of `finite`."""

from expspec.verify.steps.statistics import finite

__all__ = ["finite"]
