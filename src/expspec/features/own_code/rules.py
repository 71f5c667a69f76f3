"""Validation of `trainer` and `callbacks`, as far as their source shows without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check
from expspec.sources.python import definition_of
from expspec.spec import trl_keys
from expspec.spec.pins import Function
from expspec.spec.suggestions import field_for

RIGHT_KIND = Rule(
    "own-class-fits",
    reason="The job builds the user's trainer, config and callbacks as it would build TRL's, so each must be a "
    "subclass that accepts the usual arguments.",
    fix="Derive the class from the one that the message names.",
)

SET_BY_THE_SPEC = {
    "model": "model",
    "args": "trainer.config",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "processing_class": "chat_template",
    "peft_config": "lora",
    "quantization_config": "lora.quantize",
    "callbacks": "callbacks",
    "optimizers": "train.optimizer",
    "reward_funcs": "grpo.rewards",
    "reward_processing_classes": "grpo.rewards",
    "tools": "grpo.tools",
    "environment_factory": "grpo.environment",
}
"""The trainer's arguments that come from a field of the spec."""

_UNRELATED = {"Trainer", "Seq2SeqTrainer", "SFTTrainer", "GRPOTrainer", "DPOTrainer", "TrainerCallback"}
_UNRELATED |= {"TrainingArguments", "SFTConfig", "GRPOConfig"}
"""Classes of which none derives from another that a spec can need."""


@check
def trainer_fits(context: ValidationContext) -> Iterator[Finding]:
    trainer, method = context.spec.trainer, context.method
    if trainer is None:
        return
    yield from _derives(context, "trainer", trainer, method.trainer_class)
    for section, names in {"args": trainer.args, "functions": trainer.functions}.items():
        for name in names:
            if ours := SET_BY_THE_SPEC.get(name):
                message = f"The trainer's `{name}` is set by the spec."
                yield RIGHT_KIND.fail(message, fix=f"Use `{ours}`.", field=f"trainer.{section}.{name}")
    for name in sorted(trainer.args.keys() & trainer.functions.keys()):
        yield RIGHT_KIND.fail(f"The trainer would get `{name}` twice.", fix="Remove one.", field=f"trainer.args.{name}")
    if trainer.config is None:
        return
    yield from _derives(context, "trainer.config", trainer.config, method.config_class)
    for name in trainer.config.args:
        if name in trl_keys.table()[method.name] or name in trl_keys.RESERVED:
            fix = trl_keys.RESERVED.get(name) or f"Use `{field_for(name, method.name) or f'trl.{name}'}`."
            message = f"`{name}` is a field of {method.config_class} itself."
            yield RIGHT_KIND.fail(message, fix=fix, field=f"trainer.config.args.{name}")


@check
def callbacks_fit(context: ValidationContext) -> Iterator[Finding]:
    for index, callback in enumerate(context.spec.callbacks):
        yield from _derives(context, f"callbacks.{index}", callback, "TrainerCallback", may_be_function=True)


def not_a_subclass(name: str, wanted: str, instead: str, field: str) -> Finding:
    """The error for a class of the wrong kind. `instead` says what it is."""
    package = "transformers" if wanted == "TrainerCallback" else "trl"
    message = f"`{name}` must be a subclass of {package}.{wanted}, and {instead}."
    return RIGHT_KIND.fail(message, fix=f"Define it as `class {name}({wanted})`.", field=f"{field}.function")


def _derives(
    context: ValidationContext, field: str, section: Function, wanted: str, *, may_be_function: bool = False
) -> Iterator[Finding]:
    """Fail if the source shows that the class does not derive from `wanted`."""
    if (facts := context.inputs.functions.get(field)) is None:
        return
    node, name = definition_of(facts.file, section.symbol), section.symbol
    roots = _root_classes(facts.file, name, set())
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.decorator_list and not may_be_function:
        yield not_a_subclass(name, wanted, "is a function", field)
    elif wanted in roots:
        yield RIGHT_KIND.ok(f"`{name}` is a {wanted}.", field=field)
    elif roots <= _UNRELATED:
        yield not_a_subclass(name, wanted, f"derives from {min(roots)}" if roots else "has no base class", field)
    else:
        yield RIGHT_KIND.deferred(f"The job checks that `{name}` is a {wanted}.", field=field)


def _root_classes(file: Path, name: str, seen: set[str]) -> set[str]:
    """The names of the classes outside the file that a class derives from. `?` is one that the source does not show."""
    node = None if name in seen else definition_of(file, name)
    if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in ("trl", "transformers"):
        return {alias.name for alias in node.names if (alias.asname or alias.name) == name}
    if not isinstance(node, ast.ClassDef):
        return set() if name == "object" else {"?"}
    roots: set[str] = set()
    for base in node.bases:
        if isinstance(base, ast.Name):
            roots |= _root_classes(file, base.id, seen | {name})
        elif isinstance(base, ast.Attribute) and ast.unparse(base.value) in ("trl", "transformers"):
            roots.add(base.attr)
        else:
            roots.add("?")
    return roots
