"""The spec that a smoke test runs: the user's own, cut down to two small steps, and moved to the CPU."""

import os
from typing import Any, TypeVar

from expspec.plan.batch import Batch, replicas
from expspec.plan.engine import steps_with_bitsandbytes
from expspec.plan.requirements import installed
from expspec.plan.smoke import STEPS
from expspec.spec.base import Section
from expspec.spec.evaluation import Eval
from expspec.spec.expect import Expect
from expspec.spec.grpo import Grpo
from expspec.spec.health_rules import HEALTH_RULES
from expspec.spec.model import Spec
from expspec.spec.site import seconds_of
from expspec.spec.target import Target

S = TypeVar("S", bound=Section)

COMPLETION_TOKENS = 4
COMPLETIONS = 8
TURNS = 3
TIME_LIMIT = "01:00:00"
_PUBLISHING_KEYS = ("push_to_hub", "hub_", "log_completions_hub_repo", "report_to", "trackio_")
_DISTRIBUTED_KEYS = ("vllm_", "ddp_", "ds3_", "save_on_each_node")
_GPU_KEYS = (
    *("tf32", "bf16_full_eval", "fp16_full_eval", "torch_compile", "use_liger_kernel", "liger_kernel_config"),
    *("activation_offloading", "cache_implementation", "use_transformers_", "transformers_continuous_"),
)
_NO_TRACKERS = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled"}


def smoke_spec(spec: Spec, batch: Batch, *, on_target: bool) -> tuple[Spec, Batch]:
    """The spec and the batch of a smoke test. `batch` is the real job's. Models, data and code keep their fields."""
    small = spec if on_target else on_cpu(spec)
    small_batch = _batch(small, batch, on_target)
    train: dict[str, Any] = {"steps": STEPS, "epochs": None, "batch_size": small_batch.size, "save_every": None}
    train |= {"warmup_steps": 0, "warmup_ratio": 0.0}
    trl = _without(small.trl, _PUBLISHING_KEYS)
    if spec.train.schedule == "warmup_stable_decay":  # its phases are counted in steps of the real run
        train["schedule"], trl = "constant", _without(trl, ("lr_scheduler_kwargs",))
    if trl.get("eval_strategy", "no") != "no":
        size = trl.get("num_generations_eval") or (spec.grpo.group_size if spec.grpo else small_batch.micro)
        trl = _without(trl, ("eval_delay",)) | {"eval_strategy": "steps", "eval_steps": STEPS}
        trl["per_device_eval_batch_size"] = size
    expect = Expect(
        accept=dict.fromkeys(HEALTH_RULES, "The weights are random."),
        max_step_seconds=spec.expect.max_step_seconds if small.target.device == spec.target.device else None,
    )
    return _with(
        small,
        train=_with(small.train, **train),
        grpo=spec.grpo and _grpo(spec.grpo, small_batch),
        eval=spec.eval and _eval(spec.eval),
        target=_target(small.target, small_batch),
        logging=_with(spec.logging, report_to=()),
        expect=expect,
        serve=None,
        trl=trl,
    ), small_batch


def on_cpu(spec: Spec) -> Spec:
    """The spec for one CPU rank of this machine. It keeps what it can of a target that is this machine already."""
    old = spec.target
    is_here, had_gpus = old.launcher == "local", old.device != "cpu"
    kept: dict[str, Any] = {
        "setup": old.setup if is_here else (),
        "env": {name: value for name, value in old.env.items() if is_here or not _is_path_elsewhere(value)},
        "secrets": [name for name in old.secrets if os.environ.get(name)],
        "offline": old.offline and is_here,
    }
    if old.chooses_attention and not old.attention.startswith("flash"):
        kept["attention"] = old.attention
    train, lora, trl = spec.train, spec.lora, _without(spec.trl, _DISTRIBUTED_KEYS)
    if had_gpus:
        train = _with(train, precision="fp32")  # most CPUs emulate 16 bits, many times slower
        trl = _without(trl, _GPU_KEYS)
        if steps_with_bitsandbytes(spec):
            train, trl = _with(train, optimizer="adamw_torch"), _without(trl, ("optim_args",))
        if trl.get("model_init_kwargs"):
            trl["model_init_kwargs"] = _without(trl["model_init_kwargs"], ("use_kernels", "kernel_config"))
        if lora and lora.quantize and not installed(["bitsandbytes"])["bitsandbytes"]:
            lora = _with(lora, quantize=None, double_quantize=False)
    stack = spec.stack if is_here and not had_gpus else {}
    return _with(spec, target=Target(device="cpu", **kept), train=train, lora=lora, trl=trl, stack=stack)


def _batch(spec: Spec, real: Batch, on_target: bool) -> Batch:
    """A small batch that is nowhere larger than the real one. Groups keep their size, on which rewards may rely."""
    ranks = replicas(spec)
    if spec.grpo is None:
        micro = 1 if spec.sft and spec.sft.packing else min(real.micro, 2)
        accumulation = min(real.accumulation, 2) if on_target or real.micro == 1 else 1
        return Batch(ranks * micro * accumulation, ranks, micro, accumulation)
    micro = max(size for size in range(1, 9) if real.micro % size == 0)
    most = spec.grpo.prompts_per_rollout or 1
    fewest = min(most, 2 if on_target or spec.grpo.group_size < COMPLETIONS else 1)
    sizes = (prompts * spec.grpo.group_size for prompts in range(fewest, most + 1))
    size = next(size for size in sizes if size % (ranks * micro) == 0)
    return Batch(size, ranks, micro, size // (ranks * micro), size)


def _grpo(grpo: Grpo, batch: Batch) -> Grpo:
    tokens, overlong, environment = min(grpo.max_completion_tokens, COMPLETION_TOKENS), grpo.overlong, grpo.environment
    return _with(
        grpo,
        prompts_per_rollout=batch.size // grpo.group_size,
        max_completion_tokens=tokens,
        iterations=1,
        mask_truncated=False,  # random weights hardly ever end a completion
        overlong=overlong and _with(overlong, buffer_tokens=min(overlong.buffer_tokens, tokens)),
        environment=environment and _with(environment, max_steps=min(environment.max_steps, TURNS)),
    )


def _eval(settings: Eval) -> Eval:
    samples = min(settings.samples or max(settings.pass_at, default=1), 2)
    return _with(
        settings,
        every=1 if settings.selects else None,
        early_stopping=settings.early_stopping and _with(settings.early_stopping, patience=STEPS),
        max_completion_tokens=min(settings.max_completion_tokens or COMPLETION_TOKENS, COMPLETION_TOKENS),
        samples=samples,
        pass_at=tuple(sorted({min(k, samples) for k in settings.pass_at})),
        batch_size=None,
    )


def _target(target: Target, batch: Batch) -> Target:
    """The same resources, for at most an hour, which a scheduler can fit in sooner."""
    slurm = target.slurm
    if slurm and slurm.time and seconds_of(slurm.time) > seconds_of(TIME_LIMIT):
        slurm = _with(slurm, time=TIME_LIMIT, save_seconds=None)
    return _with(target, micro_batch_size=batch.micro, slurm=slurm, env=target.env | _NO_TRACKERS)


def _is_path_elsewhere(value: str) -> bool:
    """Whether a variable names a place that only the cluster has, such as a cache on its scratch disk."""
    return value.startswith("/") and os.pathsep not in value and not os.path.exists(value)


def _without(arguments: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if not key.startswith(prefixes)}


def _with(section: S, **changes: Any) -> S:
    return section.model_copy(update=changes)
