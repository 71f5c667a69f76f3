"""`expspec audit`: whether a run trained, checked without a spec."""

from expspec.verify.audit.run import audit

__all__ = ["audit"]
