"""Checks for settings that TRL would ignore, or reject only after the job has started."""

import math
import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.models.adapters import backtracks, lora_targets
from expspec.plan.allocation import checkpoint_minutes
from expspec.plan.context import ValidationContext, check
from expspec.plan.stack import NEWEST, SUPPORTED
from expspec.spec.train import Train

SETTINGS_AGREE = Rule(
    "settings-agree",
    reason="Some settings require or exclude another. The trainer would report this only after the wait in the queue, "
    "or not at all.",
    fix="Add or remove the setting that the message names.",
)
STACK_SUPPORTED = Rule(
    "stack-supported",
    reason="The recorder reads the trainer's internals, and `trl:` keys are checked against one release's classes.",
    fix="Use a supported version, or remove the entry to get the newest.",
)

_SCHEDULE_OPTIONS = {
    "cosine": ("num_cycles",),
    "cosine_with_min_lr": ("num_cycles", "min_lr", "min_lr_rate"),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
    "warmup_stable_decay": (
        *("num_decay_steps", "num_stable_steps", "warmup_type", "decay_type", "min_lr_ratio", "num_cycles"),
    ),
}
_FLOORS = ("min_lr", "min_lr_rate", "min_lr_ratio", "lr_end")
_SCHEDULE_NEEDS = {"cosine_with_min_lr": ("min_lr", "min_lr_rate"), "warmup_stable_decay": ("num_decay_steps",)}


@check
def schedule_has_its_options(context: ValidationContext) -> Iterator[Finding]:
    train, options = context.spec.train, context.spec.trl.get("lr_scheduler_kwargs") or {}
    field, known = "trl.lr_scheduler_kwargs", _SCHEDULE_OPTIONS.get(train.schedule, ())
    if unknown := sorted(options.keys() - set(known)):
        message = f"The schedule `{train.schedule}` has no option {join_words(unknown)}."
        yield SETTINGS_AGREE.fail(message, fix=f"Its options: {join_words(known, 'and') or 'none'}.", field=field)
    elif wrong := [k for k, v in options.items() if not k.endswith("_type") and not isinstance(v, int | float)]:
        yield SETTINGS_AGREE.fail(f"`{wrong[0]}` must be a number.", fix="Write it without quotes.", field=field)
    elif (needs := _SCHEDULE_NEEDS.get(train.schedule)) and sum(name in options for name in needs) != 1:
        message = f"The schedule `{train.schedule}` needs {join_words(needs)}."
        yield SETTINGS_AGREE.fail(message, fix=f"Set exactly one under `{field}`.", field="train.schedule")
    elif floor := next((name for name in _FLOORS if not 0 <= options.get(name, 0) <= _upper_limit(name, train)), None):
        message = f"`{floor}` is {options[floor]:g}, so the rate would leave the range from 0 to `train.learning_rate`."
        yield SETTINGS_AGREE.fail(
            message, fix=f"Set it between 0 and {_upper_limit(floor, train):g}.", field=f"{field}.{floor}"
        )
    elif options.get("power", 1) < 0:
        message = "With a `power` below 0, the rate would rise above `train.learning_rate`."
        yield SETTINGS_AGREE.fail(message, fix="Set it to 0 or more.", field=f"{field}.power")
    elif train.schedule == "polynomial" and train.learning_rate <= options.get("lr_end", 1e-7):
        message = "The schedule `polynomial` needs a learning rate above its `lr_end`, which is 1e-7 by default."
        yield SETTINGS_AGREE.fail(message, fix=f"Lower `lr_end` under `{field}`.", field="train.schedule")


def _upper_limit(option: str, train: Train) -> float:
    return train.learning_rate if option == "min_lr" else math.inf if option == "lr_end" else 1.0


@check
def upload_can_happen(context: ValidationContext) -> Iterator[Finding]:
    trl = context.spec.trl
    if not trl.get("push_to_hub"):
        return
    if context.spec.target.offline:
        fix = "Remove it, and run `expspec push RUN_DIR` afterwards on a machine with internet."
        yield SETTINGS_AGREE.fail("An `offline` job cannot upload its model.", fix=fix, field="trl.push_to_hub")
    if trl.get("hub_always_push") or trl.get("hub_strategy", "end") != "end":
        key = "hub_always_push" if trl.get("hub_always_push") else "hub_strategy"
        message = f"`{key}` has no effect: only the final model is uploaded, after a passing verdict."
        yield SETTINGS_AGREE.warn(message, fix="Remove it.", field=f"trl.{key}")


@check
def settings_agree(context: ValidationContext) -> Iterator[Finding]:
    spec, trl = context.spec, context.spec.trl
    if spec.sft and spec.sft.packing and spec.sft.max_tokens is None:
        yield SETTINGS_AGREE.fail("Packing needs `max_tokens`, the length to pack to.", field="sft.packing")
    if spec.train.keep_checkpoints and not (spec.train.save_every or checkpoint_minutes(spec)):
        yield SETTINGS_AGREE.warn(
            "`keep_checkpoints` does nothing without `save_every`.", field="train.keep_checkpoints"
        )
    if spec.grpo and trl.get("sync_ref_model") and (spec.lora or not spec.grpo.kl_beta):
        yield SETTINGS_AGREE.fail("`sync_ref_model` needs `kl_beta` above 0, and no LoRA.", field="trl.sync_ref_model")
    if trl.get("eval_strategy", "no") != "no" and spec.data.eval is None and spec.data.holdout is None:
        yield SETTINGS_AGREE.fail("`eval_strategy` needs `data.eval`.", field="trl.eval_strategy")
    if trl.get("save_only_model") and (spec.train.save_every or checkpoint_minutes(spec)):
        yield SETTINGS_AGREE.warn("With `save_only_model` the run cannot be resumed.", field="trl.save_only_model")
    if spec.lora and spec.lora.double_quantize and not spec.lora.quantize:
        yield SETTINGS_AGREE.fail("`double_quantize` needs `quantize: nf4`.", field="lora.double_quantize")
    if spec.lora and isinstance(pattern := lora_targets(spec.lora), str):
        try:
            re.compile(pattern)
        except re.error as error:
            message = f"`lora.targets` is not a valid regular expression: {error}."
            yield SETTINGS_AGREE.fail(message, fix="Correct it, or list module names.", field="lora.targets")
        if backtracks(pattern):
            message = "`lora.targets` backtracks so much that PEFT would not finish matching it."
            fix = "Do not repeat a group that itself repeats, as in `(.*)*`. Or list module names."
            yield SETTINGS_AGREE.fail(message, fix=fix, field="lora.targets")


@check
def stack_supported(context: ValidationContext) -> Iterator[Finding]:
    for package, version in context.spec.stack.items():
        from packaging.specifiers import SpecifierSet
        from packaging.version import VERSION_PATTERN

        field = f"stack.{package}"
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package) or not re.fullmatch(VERSION_PATTERN, version, re.X | re.I):
            message = f"`{package}: {version}` is not a package with one exact version."
            yield STACK_SUPPORTED.fail(message, fix="Write it like `trl: 1.20.0`.", field=field)
        elif package in SUPPORTED and not SpecifierSet(SUPPORTED[package]).contains(version):
            message = f"This expspec runs on {package}{SUPPORTED[package]}, not on {version}."
            yield STACK_SUPPORTED.fail(message, field=field, expected=NEWEST[package], observed=version)
