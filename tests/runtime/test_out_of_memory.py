"""Running out of memory: the advice, and resuming with a smaller micro-batch."""

import json

import pytest

from support.engines import assert_same_training, slow, spec_under
from support.project import pairs
from support.runs import at_step, killed_at, train

CUDA_SAYS = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.18 GiB of which 1.06 GiB is free."
)
RAISE = f"raise torch.OutOfMemoryError({CUDA_SAYS!r})"
STEPS = {"train.steps": 4, "train.save_every": 2, "target.micro_batch_size": 4}
SMALLER = {"target.micro_batch_size": 2}


def stop_of(run):
    return run.record.events("stop")[0]["finding"]


@pytest.mark.parametrize(
    ("method", "strategy", "ranks"),
    [("sft", "ddp", 1), ("grpo", "ddp", 1), slow("sft", "fsdp2", 2), slow("sft", "zero3", 2), slow("grpo", "zero2", 2)],
)
def test_a_resume_with_a_smaller_micro_batch_has_the_same_rows_and_verifies(project, method, strategy, ranks):
    spec = spec_under(project, strategy, method, STEPS, ranks=ranks)
    whole = train(spec, project / "whole")
    failed = train(spec, before=at_step(3, f"import torch; {RAISE}"))
    assert stop_of(failed)["message"].startswith("A GPU ran out of memory while training: Tried to allocate 2.00 GiB.")
    assert "spec.yaml --resume --set target.micro_batch_size=2`" in stop_of(failed)["fix"]

    run = train(spec_under(project, strategy, method, STEPS | SMALLER, ranks=ranks), failed.folder, resume=True)
    result = run.verified()
    assert [segment["resumed_from"] for segment in result.json["segments"]] == [0, 2]
    assert "size of 2 instead of 4" in result.findings("warn", "resume-is-faithful")[0]["message"]
    assert_same_training(run, whole, rel=1e-3)

    path = run.folder / "record.jsonl"
    events = [json.loads(line) for line in path.read_text().splitlines()]
    first = next(event for event in events if event["event"] == "step" and event["step"] == 3)
    first |= {"data": f"{1:016x}", "tokens": first["tokens"] + 1}
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert "data-order-kept" in run.verify().rules("fail")


@pytest.mark.slow
def test_an_epochs_last_batch_is_filled_with_fewer_repeated_rows(project):
    project.rows("pairs.jsonl", pairs(19))
    failed = train(spec_under(project, "ddp", "sft", STEPS), before=at_step(3, f"import torch; {RAISE}"))
    run = train(spec_under(project, "ddp", "sft", STEPS | SMALLER), failed.folder, resume=True)
    run.verified()
    events = map(json.loads, (run.folder / "record.jsonl").read_text().splitlines())
    first, again = (event["tokens"] for event in events if event["event"] == "step" and event["step"] == 3)
    assert again < first


@pytest.mark.parametrize(
    ("both", "before", "change", "words"),
    [
        ({}, killed_at(3), SMALLER, "accepted after an out-of-memory error"),
        ({}, at_step(3, "import torch; torch.empty(2**55)"), {"target.micro_batch_size": 8}, "same world size"),
        slow({"trl.dataloader_drop_last": True}, at_step(3, "bytearray(2**60)"), SMALLER, "dataloader_drop_last"),
    ],
    ids=["no such error", "larger", "other rows"],
)
def test_other_changes_are_still_refused(project, capsys, both, before, change, words):
    failed = train(project.spec("sft", STEPS | both), before=before)
    assert failed.codes == [-9] or stop_of(failed)["message"].startswith("The node ran out of memory while training")
    assert train(project.spec("sft", STEPS | both | change), failed.folder, resume=True).codes == [1]
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "function", "when", "advice"),
    [
        ("grpo", "GenerationMixin.generate", "while generating", "whatever the micro-batch size"),
        ("sft", "PreTrainedModel.from_pretrained", "before training began", "`target.cpu_offload`"),
    ],
)
def test_a_smaller_micro_batch_is_not_advised_where_it_cannot_help(project, method, function, when, advice):
    before = f"import torch, transformers\ndef generate(*_, **__): {RAISE}\ntransformers.{function} = generate"
    finding = stop_of(train(project.spec(method), before=before))
    assert when in finding["message"] and advice in finding["fix"] and "micro_batch_size" not in finding["fix"]
