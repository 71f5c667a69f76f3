"""Specs for each engine, and reading what their runs saved."""

import importlib.metadata

import pytest

SHARDED = ["fsdp2", "zero2", "zero3"]
STRATEGIES = ["ddp", *SHARDED]
QLORA = {"lora": {"quantize": "nf4", "double_quantize": True}}
DEAD = {"grpo.rewards": [{"function": "rewards.py:constant", "args": {"value": 0.35}}], "expect.patience": 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def require(package):
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")


def spec_under(project, strategy, method, changes=None, *, ranks=2, name=None):
    """A pinned spec for CPU ranks. Skips the test where the engine's package is absent."""
    changes = {"target.strategy": strategy, "target.devices_per_node": ranks} | (changes or {})
    if strategy.startswith("zero"):
        require("deepspeed")
    if changes.get("lora", {}).get("quantize") or changes.get("train.optimizer", "").endswith("bit"):
        require("bitsandbytes")
    return project.spec(method, changes, name=f"{name or strategy}.yaml")


def observed(run):
    return run.record.last("begin")["observed"]


def tensors(folder):
    from safetensors.torch import load_file

    found = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    assert found, f"{folder} holds no weights"
    return found


def assert_same_training(run, reference, *, rel=1e-4, weights=1e-4):
    """The same loss, gradient and rate at every step, and the same weights at the end."""
    assert len(run.record.steps) == len(reference.record.steps)
    for step, expected in zip(run.record.steps, reference.record.steps, strict=True):
        assert (step.tokens, step.learning_rate) == (expected.tokens, expected.learning_rate)
        assert (step.loss, step.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=rel, abs=1e-6)
    ours, theirs = tensors(run.folder / "model"), tensors(reference.folder / "model")
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert float((tensor - theirs[name]).abs().max()) <= weights, name
