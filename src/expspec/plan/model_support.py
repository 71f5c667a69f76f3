"""Former home of names that are now in `models.support` and `plan.arguments`."""

from expspec.models.support import is_known, needs_torchvision
from expspec.plan.arguments import attention_kernel

__all__ = ["attention_kernel", "is_known", "needs_torchvision"]
