"""Sampling under FSDP2, with and without room for the whole model."""

import re

import pytest

from support.engines import slow, spec_under
from support.runs import same_weights, train

COUNT_GATHERS = """
import transformers
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
gather, generate, calls = groups.foreach_all_gather, transformers.GenerationMixin.generate, []
groups.foreach_all_gather = lambda *arguments: (calls.append(1), gather(*arguments))[1]
def counted(*arguments, **keywords):
    calls.clear()
    output = generate(*arguments, **keywords)
    os.write(1, f"gathers={len(calls)}.".encode())
    return output
transformers.GenerationMixin.generate = counted
"""
ONE_RANK_IS_FULL = """
from expspec.runtime.setup import sampling
if os.environ['RANK'] == '1': sampling.free_memory = lambda device: 1000
"""


@pytest.mark.parametrize("more", [{}, slow({"lora": {}, "train.precision": "bf16-mixed"})], ids=["full", "lora"])
def test_each_layer_is_gathered_once_and_the_weights_are_the_same(project, more):
    spec = spec_under(project, "fsdp2", "grpo", {"train.steps": 2, "grpo.max_completion_tokens": 6} | more)
    whole = train(spec, project / "whole", before=COUNT_GATHERS)
    sharded = train(spec, project / "sharded", before=COUNT_GATHERS + ONE_RANK_IS_FULL)
    few, many = ([int(count) for count in re.findall(r"gathers=(\d+)", run.log)] for run in (whole, sharded))
    assert max(few) <= 3 and min(many) >= 2 * 6  # two layers, and the embeddings with the head
    assert same_weights(whole.folder / "model", sharded.folder / "model")
    warnings = [run.verified().findings("warn", "sampling-stays-unsharded") for run in (whole, sharded)]
    assert list(map(len, warnings)) == [0, 1]
