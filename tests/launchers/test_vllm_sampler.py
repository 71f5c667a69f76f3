"""vLLM as the sampler. The trainer and TRL's synchronization are real, and a copy of the model stands in for vLLM."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from expspec.plan.rules import vllm as rules
from expspec.plan.vllm import missed_update
from expspec.runtime import prepare
from expspec.runtime.sampler.engines import Served
from expspec.runtime.sampler.sync import SyncWatch
from expspec.runtime.sampler.worker import WHOLE, WorkerExtension, part_of
from support.engines import QLORA, require, slow
from support.runs import killed_at, same_weights, train
from support.samplers import NEVER_MERGES, NEVER_SYNCS, STAND_IN, assert_in_sync, assert_stopped_as_stale, never_sends

RULE = "sampler-gets-updates"
LORA = {"lora": {"rank": 8, "alpha": 32}}
TWO_RANKS = {"target.devices_per_node": 2}


@pytest.fixture
def sampled(project, monkeypatch):
    monkeypatch.setattr(rules, "_obstacle", lambda spec: None)
    monkeypatch.setattr(prepare, "check_packages", lambda *_: [])

    def run(changes=None, fault="", name="spec", **keywords):
        usual = {"target.vllm": {}, "train.learning_rate": 1e-6, "train.steps": 3, "train.schedule": "constant"}
        spec = project.spec("grpo", usual | (changes or {}), name=f"{name}.yaml")
        return train(spec, before=STAND_IN + fault, **keywords)

    return run


def without(run, *kinds):
    lines = run.record.path.read_text().splitlines(keepends=True)
    run.record.path.write_text("".join(line for line in lines if json.loads(line)["event"] not in kinds))
    return run


def seeds(run, rank=0):
    return [seed for found in re.findall(rf"seeds {rank} (\[.*?\])", run.log) for seed in json.loads(found)]


def test_a_sampler_that_gets_every_update_passes_only_with_evidence(sampled):
    run = sampled({"trl.vllm_enable_sleep_mode": True})
    assert assert_in_sync(run, 2).json["logprob_gap"]["steps"] == 3
    observed = run.record.last("begin")["observed"]
    assert (observed["target.vllm.mode"], observed["target.vllm.memory_share"]) == ("colocate", 0.3)

    assert without(run, "sync").verify().rules("unverified") == {RULE}
    as_before = without(run, "sampler").verified()
    assert "weight_sync" not in as_before.json and RULE not in as_before.text
    run.record.path.write_text(run.record.path.read_text().replace("sampling_logp_difference", "other"))
    assert run.verify().rules("unverified") == {"sampler-matches-trainer"}


def test_a_sampler_that_gets_no_update_is_stopped_at_a_low_rate_until_it_does(sampled):
    changes = {"train.steps": 4}
    stale = sampled(changes, NEVER_SYNCS)
    assert_stopped_as_stale(stale)
    assert without(stale, "stop").verify().findings("fail", RULE)
    [warning] = sampled(changes, resume=True).verified().findings("warn", RULE)
    assert "step 2" in warning["message"] and "Later updates arrived" in warning["message"]


@pytest.mark.parametrize(
    ("changes", "fault", "part"), [(LORA, NEVER_MERGES, "the model"), ({}, never_sends("layers.1."), "layer 1")]
)
def test_weights_that_are_sent_without_their_update_are_stale(sampled, changes, fault, part):
    assert_stopped_as_stale(sampled(changes, fault), part)


def test_updates_that_bf16_rounds_away_are_no_fault(sampled):
    result = sampled(LORA | {"train.learning_rate": 1e-11}).verify()
    assert result.json["updates"]["effective"] == 3 and result.json["weight_sync"]["arrived"] == 0
    assert "bfloat16" in result.findings("pass", RULE)[0]["message"]


@pytest.mark.slow
def test_a_step_without_an_update_is_no_fault(sampled):
    run = sampled(LORA | {"train.warmup_steps": 1})
    assert [bool(event["changed"]) for event in run.record.events("sync")] == [False, True]
    assert run.verified().findings("pass", RULE)


@pytest.mark.parametrize(
    "changes",
    [
        slow({"lora": {"rank": 8, "alpha": 32, "dora": True}}),
        slow({"lora": QLORA["lora"] | {"alpha": 32}, "train.precision": "bf16-mixed"}),
        *(slow(TWO_RANKS | {"target.strategy": name} | lora) for name in ("fsdp2", "zero3") for lora in ({}, LORA)),
    ],
)
def test_each_way_to_hold_the_weights_tells_a_stale_sampler_from_a_healthy_one(sampled, changes):
    for package in ("deepspeed", "bitsandbytes"):
        require(package)
    changes = changes | {"train.learning_rate": 1e-4}
    assert_in_sync(sampled(changes, name="healthy"), 2)
    assert_stopped_as_stale(sampled(changes, NEVER_SYNCS))


def test_without_the_check_the_gap_still_stops_a_sampler_that_is_far_behind(sampled):
    changes = {"target.vllm.check_sync": False, "train.learning_rate": 0.02, "train.steps": 12}
    result = sampled(changes, NEVER_SYNCS).verify()
    [finding] = result.findings("fail")
    assert finding["rule"] == "sampler-matches-trainer" and finding["observed"] > 0.2
    assert result.json["updates"]["effective"] == result.json["updates"]["steps"] < 12

    resumed = sampled(changes | {"target.vllm.max_logprob_gap": 50}, NEVER_SYNCS, resume=True)
    assert resumed.verified().json["updates"]["steps"] == 12
    resumed.spec.write_text(resumed.spec.read_text().replace("max_logprob_gap: 50", "max_logprob_gap: 0.2"))
    assert resumed.verify().rules("fail") == {"sampler-matches-trainer"}


def test_a_sampler_with_another_model_never_trains(sampled):
    result = sampled(env={"LOADED": "org/model"}).verify()
    assert "vLLM loaded" in result.findings("fail", "setting-took-effect")[0]["message"]
    assert result.json["updates"]["steps"] == 0


def test_the_seed_decides_the_draws_and_neither_a_resume_nor_the_check_changes_them(sampled):
    changes = {"lora": {"dropout": 0.5}, "train.save_every": 1, "train.steps": 2}
    whole = sampled(changes | {"target.vllm.check_sync": False}, name="whole")
    sampled(changes, killed_at(2))
    resumed = sampled(changes, resume=True)
    assert same_weights(whole.folder / "model", resumed.folder / "model") and seeds(resumed) == seeds(whole)[16:]
    other = sampled({"seed": 1, "train.steps": 1}, name="other")
    assert len({*seeds(whole), *seeds(other)}) == 48


@pytest.mark.parametrize("tensor_parallel", [slow(1), 2])
def test_ranks_share_their_seeds_only_within_a_tensor_parallel_group(sampled, tensor_parallel):
    run = sampled(TWO_RANKS | {"target.vllm.tensor_parallel": tensor_parallel, "train.steps": 2})
    assert_in_sync(run, 1)
    assert len({*seeds(run, 0), *seeds(run, 1)}) == 32
    assert (seeds(run, 0) == seeds(run, 1)) == (tensor_parallel == 2)


def test_a_server_is_read_and_reseeded_through_its_workers():
    class Worker(WorkerExtension):
        model = torch.nn.Linear(4, 4)

        def get_model(self):
            return self.model

    def post(url, json):
        results = [getattr(Worker(), json["method"])(*json["args"])]
        return SimpleNamespace(raise_for_status=lambda: None, json=lambda: {"results": results})

    info = {
        "model_config": {"model": "base", "dtype": "torch.bfloat16", "seed": 7},
        "parallel_config": {"tensor_parallel_size": 1, "worker_extension_cls": "WorkerExtension"},
        "cache_config": {"gpu_memory_utilization": 0.9},
    }
    client = SimpleNamespace(get_server_info=lambda: info, session=SimpleNamespace(post=post), base_url="")
    trainer = SimpleNamespace(args=SimpleNamespace(seed=7), accelerator=SimpleNamespace(is_main_process=True))
    trainer.vllm_generation = SimpleNamespace(vllm_client=client)
    server = Served(trainer)
    before = server.checksums()
    assert server.checksums() == before and server.settings.dtype == "bfloat16"
    Worker.model.bias.data[0] += 1
    assert server.checksums() != before

    def first_draw(resume_from):
        torch.manual_seed(7)
        server.seed(resume_from)
        return float(torch.rand(()))

    assert first_draw(0) == float(torch.rand((), generator=torch.Generator().manual_seed(7)))
    assert len({first_draw(step) for step in (0, 2, 2, 4)}) == 3


def watched(*rollouts):
    """The verdict on each rollout but the first. One is a count of changed weights, and each worker's checksum."""
    watch, verdicts = SyncWatch(), []
    for step, (changed, engines) in enumerate(rollouts):
        sample = {"weight": (torch.arange(100) < changed).float()}
        sync = watch.see(step, sample, [[{WHOLE: worker} for worker in engine] for engine in engines])
        verdicts += [bool(missed_update(sync))] if sync else []
    return verdicts


def test_small_updates_add_up_until_a_missing_one_is_certain():
    assert watched(*((count, ["a"]) for count in (0, 3, 6, 9))) == [False, False, True]
    assert watched((0, ["a"]), (3, ["a"]), (6, ["b"]), (9, ["b"])) == [False, False, False]


def test_an_update_must_reach_every_engine_but_only_one_of_its_shards():
    assert watched((0, ["ab", "ab"]), (50, ["ac", "ac"]), (100, ["dc", "ac"])) == [False, True]


@pytest.mark.parametrize(
    ("in_trainer", "in_vllm", "part"),
    [
        (
            "base_model.model.model.layers.3.self_attn.q_proj.weight",
            "model.layers.3.self_attn.qkv_proj.weight",
            "layer 3",
        ),
        (
            "model.language_model.layers.12.mlp.experts.down_proj",
            "language_model.model.layers.12.mlp.w2_weight",
            "layer 12",
        ),
        ("model.visual.blocks.3.attn.qkv.weight", "visual.blocks.3.attn.qkv.weight", "the vision tower"),
        ("model.visual.merger.mlp.0.weight", "visual.merger.linear_fc1.weight", WHOLE),
    ],
)
def test_a_tensor_is_in_the_same_part_under_both_its_names(in_trainer, in_vllm, part):
    assert part_of(in_trainer) == part_of(in_vllm) == part
