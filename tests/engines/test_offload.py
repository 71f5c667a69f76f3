"""CPU offload: what is refused, what it saves, and real training on CPU ranks."""

import pytest

from support.engines import DEAD, QLORA, assert_same_training, observed, slow, spec_under
from support.models import QWEN3_8B, planned
from support.runs import killed_at, same_weights, train

SFT = {"train.steps": 3, "train.save_every": 2, "train.max_grad_norm": 0.5, "target.micro_batch_size": 2}
OFFLOADS = [("fsdp2", "all"), ("zero2", "optimizer"), ("zero3", "optimizer"), ("zero3", "all")]


def target(strategy, offload):
    return {"target.strategy": strategy, "target.cpu_offload": offload}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (target("ddp", "optimizer"), "DDP cannot"),
        (target("fsdp2", "optimizer"), "without the weights"),
        (target("zero2", "all"), "keeps the weights"),
        (target("zero3", "all") | {"train.optimizer": "adamw_8bit"}, "bitsandbytes"),
        (target("zero2", "optimizer") | {"train.precision": "bf16"}, "its own Adam"),
    ],
)
def test_what_cannot_be_offloaded(project, changes, words):
    (finding,) = project.validate("sft", changes).findings("fail", "offload-supported")
    assert words in finding["message"]


@pytest.mark.parametrize(("strategy", "offload"), OFFLOADS)
def test_full_training_of_8b_fits_one_gpu_with_the_same_digest(project, strategy, offload):
    result = planned(project, QWEN3_8B, target(strategy, offload))
    assert (result.code, result.findings("warn")) == (0, [])
    parts = result.findings(rule="memory-fits")[0]["observed"]["parts"]
    assert parts.keys() & {"weights", "gradients", "optimizer"} == ({"weights"} if offload == "optimizer" else set())
    assert result.json["digest"] == planned(project, QWEN3_8B, {"target.device": "B300"}).json["digest"]


@pytest.fixture(scope="module")
def reference(shared_project):
    return train(spec_under(shared_project, "ddp", "sft", SFT))


@pytest.mark.parametrize(("strategy", "offload"), [*OFFLOADS[:2], *(slow(*case) for case in OFFLOADS[2:])])
def test_an_offloaded_run_makes_the_updates_that_ddp_makes(project, reference, strategy, offload):
    run = train(spec_under(project, strategy, "sft", SFT | target(strategy, offload)))
    assert run.verified().json["updates"] == {"steps": 3, "applied": 3, "effective": 3}
    assert (observed(run)["target.cpu_offload"], observed(reference)["target.cpu_offload"]) == (offload, "none")
    assert_same_training(run, reference)


def test_an_engine_that_does_not_offload_is_caught(project):
    ignore = "import accelerate\nplugin = accelerate.FullyShardedDataParallelPlugin\nown = plugin.set_cpu_offload\n"
    ignore += "plugin.set_cpu_offload = lambda self: (setattr(self, 'cpu_offload', False), own(self))"
    run = train(spec_under(project, "fsdp2", "sft", target("fsdp2", "all"), ranks=1), before=ignore)
    assert [finding["field"] for finding in run.verify().findings("fail", "setting-took-effect")] == [
        "target.cpu_offload"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "offload"), [*OFFLOADS[:2], OFFLOADS[3]])
def test_a_resume_may_turn_offload_on(project, reference, strategy, offload):
    killed = train(spec_under(project, strategy, "sft", SFT), before=killed_at(3))
    run = train(spec_under(project, strategy, "sft", SFT | target(strategy, offload)), killed.folder, resume=True)
    assert [segment["resumed_from"] for segment in run.verified().json["segments"]] == [0, 2]
    assert_same_training(run, reference)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
@pytest.mark.parametrize("more", [{"grpo.kl_beta": 0.04}, QLORA], ids=["reference model", "qlora"])
def test_offloaded_grpo_resumes_exactly(project, strategy, more):
    changes = {
        "train.steps": 2,
        "train.save_every": 1,
        "train.precision": "bf16-mixed",
        "grpo.max_completion_tokens": 3,
    }
    spec = spec_under(project, strategy, "grpo", changes | more | target(strategy, "all"))
    whole = train(spec)
    assert whole.verified().json["updates"]["effective"] == 2
    train(spec, project / "broken", before=killed_at(2))
    assert same_weights(train(spec, project / "broken", resume=True).folder / "model", whole.folder / "model")


@pytest.mark.slow
def test_a_dead_offloaded_run_is_stopped(project):
    run = train(spec_under(project, "zero2", "grpo", DEAD | target("zero2", "optimizer"), ranks=1))
    assert run.verify().json["updates"] == {"steps": 2, "applied": 2, "effective": 0}
