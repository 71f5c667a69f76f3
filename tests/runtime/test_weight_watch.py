"""Nothing unseen shapes a run: the base's generation config, drifting frozen weights, or a partial resume."""

import json
import shutil

import pytest
import torch

from expspec.runtime.checksums import checksum
from support.cli import expspec
from support.engines import QLORA, slow, spec_under
from support.project import TEMPLATE, prompts
from support.runs import at_step, killed_at, same_weights, train

DRIFT = "next(p for n, p in self.engine.parameters().items() if 'base_layer' in n)"
DRIFT = at_step(
    2, f"(args.process_index == args.world_size - 1) and self.engine.shard({DRIFT}).data.view(-1)[:1].add_(1)"
)


def with_generation_config(project, name, **settings):
    path = shutil.copytree(project / "base", project / name) / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": 1, "pad_token_id": 0} | settings))
    return {"model.path": name}


def message_of(result, rule, status):
    [finding] = result.findings(status, rule=rule)
    return finding["message"]


def test_the_bases_generation_config_reaches_the_rollouts_only_through_the_spec(project):
    project.rows("dev.jsonl", prompts(24)[16:])
    common = {"train.steps": 1, "data.eval": {"path": "dev.jsonl"}}
    settings = {"suppress_tokens": list(range(32, 64)), "min_p": 0.1}
    own = common | with_generation_config(project, "own", do_sample=True, temperature=0.1, num_beams=2, **settings)
    plain, ignored, asked = (
        train(project.spec("grpo", changes, name=f"{name}.yaml"))
        for name, changes in {
            "plain": common,
            "own": own,
            "asked": own | {"trl.generation_kwargs": settings | {"num_beams": None}},
        }.items()
    )
    assert same_weights(plain.folder / "model", ignored.folder / "model")
    assert not same_weights(plain.folder / "model", asked.folder / "model")
    scores = [run.record.last("evaluation")["mean"] for run in (plain, ignored)]
    assert scores[0] == scores[1]
    assert not plain.verified().findings(rule="sampling-follows-spec")
    warned = [
        {key for f in run.verified().findings("warn", rule="sampling-follows-spec") for key in f["observed"]}
        for run in (ignored, asked)
    ]
    assert warned == [{"suppress_tokens", "min_p", "num_beams"}, set()]
    assert json.loads((ignored.folder / "model/generation_config.json").read_text())["min_p"] == 0.1


def test_a_generation_config_that_transformers_would_not_save_is_repaired(project):
    changes = with_generation_config(project, "own", length_penalty=2.0, early_stopping=True, temperature=0.5)
    run = train(project.spec("sft", changes | {"train.steps": 1}))
    assert run.verified().findings("warn") == []
    saved = json.loads((run.folder / "model/generation_config.json").read_text())
    assert (saved["do_sample"], saved["temperature"], saved.get("length_penalty")) == (True, 0.5, None)


def test_an_adapter_is_exported_with_its_stop_token(project):
    project.write("chat.jinja", TEMPLATE.replace("<|end|>", "<|unk|>"))
    run = train(project.spec("sft", {"chat_template": {"path": "chat.jinja"}, "lora": {}, "train.steps": 1}))
    assert "<|unk|>" in message_of(run.verified(), "export-stops-at-end-of-turn", "pass")
    assert json.loads((run.folder / "model/generation_config.json").read_text())["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("strategy", "ranks", "lora"),
    [("ddp", 1, {"lora": {}}), slow("ddp", 1, QLORA), slow("fsdp2", 2, {"lora": {}}), slow("zero3", 2, {"lora": {}})],
)
def test_frozen_weights_that_drift_are_found(project, strategy, ranks, lora):
    spec = spec_under(project, strategy, "sft", lora | {"train.steps": 5}, ranks=ranks)
    assert "had the same values at step 5" in message_of(train(spec).verified(), "frozen-weights-unchanged", "pass")
    run = train(spec, project / "drifts", before=DRIFT)
    assert run.log.count("frozen-weights-unchanged") == 1
    for result in (run.verified(), expspec("audit", run.folder, "--json")):
        assert message_of(result, "frozen-weights-unchanged", "warn").startswith(
            "1 of 20 frozen tensors had changed by step 4"
        )


def test_drift_stops_a_run_that_expects_none(project):
    spec = project.spec("sft", {"lora": {}, "train.steps": 8, "expect.fail_on": ["frozen-weights-unchanged"]})
    run = train(spec, before=DRIFT)
    assert len(run.record.steps) == 4 and message_of(run.verify(), "frozen-weights-unchanged", "fail")


def test_norm_weights_stay_in_pure_bf16_also_across_a_resume(project):
    spec = project.spec("sft", {"train.precision": "bf16", "train.learning_rate": 3e-4, "train.save_every": 2})
    train(spec, before=killed_at(3))
    run = train(spec, resume=True)
    for result in (run.verified(), expspec("audit", run.folder, "--json")):
        message = message_of(result, "trainable-tensors-move", "warn")
        assert "input_layernorm.weight" in message and "bf16 rounds" in message and "proj" not in message


def test_a_checkpoint_that_repeats_the_one_before_warns(project):
    run = train(project.spec("sft", {"train.save_every": 2, "train.keep_checkpoints": 2}))
    assert message_of(run.verified(), "checkpoints-differ", "pass")
    shutil.copy(run.folder / "checkpoint-2/model.safetensors", run.folder / "checkpoint-4")
    assert "checkpoint-2 and checkpoint-4" in message_of(run.verified(), "checkpoints-differ", "warn")


def skipping(method):
    return f"import transformers\ntransformers.Trainer.{method} = lambda *_, **__: None"


def test_a_resume_that_does_not_load_what_was_saved_is_stopped(project):
    spec = project.spec("sft", {"train.save_every": 2, "lora": {}})
    train(spec, before=killed_at(3))
    for method, cause in {"_load_from_checkpoint": "weights", "_load_optimizer_and_scheduler": "optimizer"}.items():
        run = train(spec, resume=True, before=skipping(method))
        assert cause in message_of(run.verify(), "resume-loads-checkpoint", "fail")
    assert "as they were saved" in message_of(train(spec, resume=True).verified(), "resume-loads-checkpoint", "pass")


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "lora"), [("fsdp2", True), ("zero2", False), ("zero3", True)])
def test_a_sharded_resume_is_checked(project, strategy, lora):
    spec = spec_under(project, strategy, "sft", {"train.save_every": 2} | ({"lora": {}} if lora else {}))
    train(spec, before=killed_at(3))
    result = train(spec, resume=True).verified()
    assert "as they were saved" in message_of(result, "resume-loads-checkpoint", "pass")
    assert result.findings("warn") == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_a_checksum_sees_every_element_and_errors_that_would_cancel(dtype):
    values = torch.arange(1, 20).to(dtype)[1:]  # neither aligned nor a whole number of words
    bits = values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[values.element_size()])
    sums = {checksum(values)}
    assert checksum(values.clone()) in sums and checksum(values[:0]) == 0
    for index in range(len(values)):
        bits[index] += 1
        bits[index - 8] -= 1
        sums.add(checksum(values))
        bits[index] -= 1
        bits[index - 8] += 1
    assert len(sums) == len(values) + 1
