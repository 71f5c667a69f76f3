"""The target: how many ranks really run, and under which engine."""

import os
from collections.abc import Mapping
from typing import Any

from expspec.runtime.engine import engine_of
from expspec.runtime.job import Feature


class Ranks(Feature):
    def observe(self, trainer: Any) -> Mapping[str, Any]:
        world = trainer.accelerator.num_processes
        per_node = min(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
        return {
            "target.nodes": world // per_node,
            "target.devices_per_node": per_node,
            "target.strategy": engine_of(trainer).name,
            "target.micro_batch_size": trainer.args.per_device_train_batch_size,
            "target.sequence_parallel": trainer.get_sp_size(),
        }
