"""Reading a recipe as a flat set of keys, and tracking where each one goes in the spec."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.rules import Rule
from expspec.core.secrets import named_secrets, redact_text
from expspec.core.text import display_path
from expspec.spec import trl_keys
from expspec.spec.tree import MAX_FILES, Budget, Node, read_tree

IMPORTABLE = Rule(
    "recipe-importable",
    reason="A recipe becomes a spec only if its method, model, data, learning rate and global batch size can be kept.",
    fix="Correct the recipe.",
)

# Sections in which some projects group the trainer's own arguments.
_GROUPS = ("sft", "grpo", "training", "training_args", "trainer")
_LORA_GROUPS = ("lora", "peft", "peft_config")
_LORA_KEYS = {"enabled": "use_peft", "use_rslora": "use_rslora", "use_dora": "use_dora", "bias": "bias"}
RENAMED = {
    "torch_dtype": "dtype",
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "preprocessing_num_workers": "dataset_num_proc",
    "dataset_id_or_path": "dataset_name",
    "train_dataset": "dataset_name",
    "train_split": "dataset_train_split",
    "dataset_config_name": "dataset_config",
    "rewards": "reward_funcs",
}


@dataclass
class Key:
    """One key of a recipe. `to` is the spec field that it maps to; for a dropped key, `reason` says why."""

    written: str
    node: Node
    to: str | None = None
    reason: str | None = None
    affects_training: bool = False

    @property
    def value(self) -> Any:
        return trl_keys.as_trl_reads(self.node.plain())

    @property
    def position(self) -> dict[str, Any]:
        """The key's position, as keywords of a finding. The source line is hidden, since it may have a credential."""
        return (self.node.key or self.node.place).details() | {"snippet": None}

    def violation(self, message: str, fix: str = IMPORTABLE.fix) -> RuleViolation:
        return RuleViolation(IMPORTABLE.fail(message, fix=fix, **self.position))


@dataclass
class Recipe:
    """A recipe's keys. `pending` has those not yet converted or dropped, by their current TRL names."""

    path: Path
    keys: list[Key] = field(default_factory=list)
    pending: dict[str, Key] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)

    def add(self, name: str, written: str, node: Node) -> None:
        """Add a key, which overrides an earlier one of the same name."""
        key = Key(redact_text(written), node)
        self.keys.append(key)
        if name in self.pending:
            self.drop(name, f"`{key.written}` in {display_path(node.place.document.path)} overrides it.")
        self.pending[name] = key
        if any(named_secrets(node.plain(), written)) or key.written != written:
            self.drop(
                name,
                "It contains a credential. Pass that to the job as an environment variable.",
                affects_training=True,
            )

    def peek(self, name: str, default: Any = None) -> Any:
        value = self.pending[name].value if name in self.pending else None
        return default if value is None else value

    def take(self, name: str, to: str, default: Any = None) -> Any:
        """Mark a key as mapped to the field `to`, and return its value."""
        value = self.peek(name, default)
        if name in self.pending:
            self.pending.pop(name).to = to
        return value

    def text(self, name: str, to: str) -> str | None:
        """Take a key's value as written, so that a revision made of digits stays text."""
        key = self.pending.get(name)
        if key is not None and isinstance(key.node.value, dict | list):
            raise key.violation(f"`{key.written}` must be text.")
        self.take(name, to)
        return str(key.node.value) if key and key.node.value else None

    def number(self, name: str, to: str, default: Any, kind: str = "int", least: float = 1) -> Any:
        key = self.pending.get(name)
        self.take(name, to)
        if key is None or key.node.value is None:
            return default
        try:
            number = trl_keys.typed({"types": [kind]}, key.node.plain())
        except ValueError as expected:
            raise key.violation(f"`{key.written}` must be {expected}.") from None
        if number < least:
            raise key.violation(f"`{key.written}` must be at least {least}.")
        return number

    def flag(self, name: str, to: str, default: bool = False) -> bool:
        return bool(self.number(name, to, default, "bool", least=0))

    def drop(self, name: str, reason: str, *, affects_training: bool = False) -> None:
        if name in self.pending:
            key = self.pending.pop(name)
            key.reason, key.affects_training = reason, affects_training

    def keys_starting_with(self, *prefixes: str) -> list[str]:
        return [name for name in self.pending if name.startswith(prefixes)]

    def locate(self, written: str) -> Path:
        """Resolve a recipe's path, against the working directory or a folder above the recipe."""
        path = Path(os.path.expanduser(written))
        found = (start / path for start in (Path.cwd(), *self.path.absolute().parents) if os.path.exists(start / path))
        return next(found, Path.cwd() / path)


def read_recipe(path: Path, method: str | None) -> Recipe:
    recipe, nodes = Recipe(path), _inherited(path, Budget())
    if method is None and {"sft", "grpo"} <= nodes.keys():
        raise Key("grpo", nodes["grpo"]).violation(
            "The recipe has both an `sft` and a `grpo` section.", "Pass `--method`."
        )
    for name, node in nodes.items():
        if name in ("sft", "grpo") and method not in (None, name):
            recipe.add(name, name, node)
            recipe.drop(name, f"The method is {method}.")
        elif isinstance(node.value, dict) and name in (*_GROUPS, *_LORA_GROUPS, "dataset_mixture"):
            recipe.groups.add(name)
            for inner, child in node.value.items():
                recipe.add(_flat_name(name, inner), f"{name}.{inner}", child)
        else:
            recipe.add(RENAMED.get(name, name), name, node)
    recipe.drop("extends", "The parent's keys are merged in.")
    return recipe


def read_accelerate(path: Path) -> Recipe:
    """Read an accelerate config. Its sections are flattened, since their keys have distinct names."""
    config = Recipe(path)
    for name, node in _mapping(path, Budget()).items():
        if isinstance(node.value, dict):
            for inner, child in node.value.items():
                config.add(inner, f"{name}.{inner}", child)
        else:
            config.add(name, name, node)
    return config


def _flat_name(group: str, name: str) -> str:
    if group in _LORA_GROUPS:
        return _LORA_KEYS.get(name) or f"lora_{name.removeprefix('lora_')}"
    if group == "dataset_mixture":
        return "mixture_seed" if name == "seed" else name
    return RENAMED.get(name, name)


def _mapping(path: Path, budget: Budget) -> dict[str, Node]:
    tree = read_tree(path, budget=budget)
    if not isinstance(tree.value, dict):
        raise RuleViolation(IMPORTABLE.fail("The file is not a mapping of keys to values.", file=display_path(path)))
    return tree.value


def _inherited(path: Path, budget: Budget) -> dict[str, Node]:
    own = _mapping(path, budget)
    link = own.get("extends")
    if link is None or link.value is None:
        return own
    if not isinstance(link.value, str) or budget.files >= MAX_FILES:
        raise Key("extends", link).violation("`extends` must name one file, and the chain must end.")
    parent = path.parent / link.value
    if not os.path.isfile(parent):
        message = f"The recipe extends {link.value}, which is missing, so some of its settings are unknown."
        raise ExpspecError(
            message, fix=f"Put it at {display_path(parent)}.", file=display_path(path), line=link.place.line + 1
        )
    return _merged(_inherited(parent, budget), own)


def _merged(parent: dict[str, Node], child: dict[str, Node]) -> dict[str, Node]:
    merged = {name: node for name, node in parent.items() if name not in child}
    for name, node in child.items():
        above = parent[name].value if name in parent else None
        if isinstance(above, dict) and isinstance(node.value, dict):
            node = replace(node, value=_merged(above, node.value))
        merged[name] = node
    return merged
