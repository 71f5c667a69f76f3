"""Comparing what changed in vLLM's weights with what changed in the policy's. No token is generated for this."""

import torch

from expspec.record.events import WeightSync
from expspec.runtime.sampler.worker import WHOLE, Checksums, part_of

Engines = list[list[Checksums]]


class SyncWatch:
    """Keeps each sampled tensor as it was when vLLM's copy of its part last changed.

    So updates that are each too small to change a 16-bit weight add up, until they do.
    """

    def __init__(self) -> None:
        self._synced: dict[str, torch.Tensor] = {}
        self._engines: Engines = []

    def see(self, step: int, sample: dict[str, torch.Tensor], engines: Engines) -> WeightSync | None:
        """Compare the weights of a rollout with those of the rollouts before it. The first has nothing before it."""
        before, self._engines = self._engines, engines
        changed, missed = 0, dict[str, int]()
        for name, values in sample.items():
            part = part_of(name) if part_of(name) in engines[0][0] else WHOLE
            count = _differing(self._synced.setdefault(name, values), values)
            changed += count
            if all(_has_changed(part, old, new) for old, new in zip(before, engines, strict=False)):
                self._synced[name] = values
            elif count:
                missed[part] = missed.get(part, 0) + count
        if not before:
            return None
        is_whole = missed and not any(_has_changed(WHOLE, old, new) for old, new in zip(before, engines, strict=True))
        return WeightSync(step=step, changed=changed, missed={WHOLE: sum(missed.values())} if is_whole else missed)


def _has_changed(part: str, before: list[Checksums], now: list[Checksums]) -> bool:
    """Whether any of an engine's workers has new weights. A small update may lie in only one worker's shard."""
    return any(old.get(part) != new.get(part) for old, new in zip(before, now, strict=True))


def _differing(before: torch.Tensor, now: torch.Tensor) -> int:
    return int(((before != now) & now.isfinite()).sum())
