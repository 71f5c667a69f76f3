"""The packages that a job imports: which it needs, and at which versions a bundle asks for them."""

import functools
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from expspec.core.secrets import redact_text
from expspec.models.support import needs_torchvision
from expspec.plan.engine import BITSANDBYTES, engine_requirements
from expspec.plan.linear_attention import FLA, FLA_VERSION, needs_kernels
from expspec.plan.methods import method_of
from expspec.plan.stack import KERNELS, NEWEST, SUPPORTED, VLLM_ACCEPTS, WITH_VLLM, torchvision_for, undeclared_by
from expspec.sources.imports import STACK_MODULES, Need
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec

Versions = dict[str, str | None]
"""Packages by name, each with its exact version, or None where any will do."""

_MATH_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "get_cosine_scaled_reward")
# Modules that every job has, through the training stack.
_WITH_THE_STACK = STACK_MODULES | {"PIL", "pandas", "safetensors", "tokenizers", "tqdm", "regex", "psutil", "sympy"}


@dataclass(frozen=True)
class Requirements:
    """`for_code` are the packages that the pinned code needs; `urls` has those that are not from an index."""

    versions: Versions
    for_code: list[str] = field(default_factory=list)
    urls: dict[str, str] = field(default_factory=dict)


def needed(spec: Spec, inputs: Inputs) -> Versions:
    """What expspec, TRL and transformers import for this spec, at the tested versions."""
    packages: Versions = {
        **NEWEST,
        "pillow": None,
        **dict.fromkeys(spec.logging.report_to),
        **engine_requirements(spec),
    }
    if spec.target.vllm:
        packages |= WITH_VLLM
    if any(reward.builtin in _MATH_REWARDS for reward in method_of(spec).rewards):
        packages["math-verify"] = None
    if spec.trl.get("use_liger_kernel"):
        packages["liger-kernel"] = None
    if (spec.trl.get("model_init_kwargs") or {}).get("use_kernels"):
        packages["kernels"] = KERNELS
    if needs_kernels(spec, inputs):
        packages[FLA] = FLA_VERSION
    for name, model in inputs.models.items():
        quantization = model.config.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("quant_method") == "bitsandbytes":
            packages["bitsandbytes"] = BITSANDBYTES
        if name == "model" and needs_torchvision(model.config):
            packages["torchvision"] = torchvision_for(spec.stack.get("torch") or packages["torch"] or "")
        if name == "model" and model.config.get("model_type") == "smolvlm":
            packages["num2words"] = None
    return packages | {canonical_name(name): version for name, version in spec.stack.items()}


def for_bundle(spec: Spec, inputs: Inputs, earlier: Requirements | None = None) -> Requirements:
    """Everything that the job imports, at the versions installed here, unless `spec.stack` pins others.

    The installed training stack is used only if it is supported. `earlier` are the requirements of a bundle that is
    being compared, whose versions then replace this machine's.
    """
    tested = _where_unsure(spec, inputs) | needed(spec, inputs)
    asked = {canonical_name(name): version for name, version in spec.stack.items()}
    if earlier is not None:
        return Requirements(dict(sorted((tested | earlier.versions | asked).items())), earlier.for_code, earlier.urls)
    code = _code_packages(inputs)
    versions = {name: _release(package.version) for name, (package, _) in code.items()} | tested
    here = installed([*versions, *_used_if_installed(inputs)])
    if _is_supported(spec, here):
        versions |= {name: _release(version) for name, version in here.items() if version}
    versions |= asked
    versions |= {name: None for name in undeclared_by(versions["trl"]) if name not in versions}
    if "torchvision" in versions and "torchvision" not in asked:
        versions["torchvision"] = torchvision_for(versions["torch"] or "")
    required = sorted(name for name, (_, need) in code.items() if need > Need.OPTIONAL)
    urls = {name: url for name, (package, _) in code.items() if name not in asked and (url := _url(package))}
    return Requirements(dict(sorted(versions.items())), required, urls)


def installed(packages: Iterable[str]) -> Versions:
    """Each package's version in this Python, or None."""
    from importlib import metadata

    versions: Versions = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def missing_modules(inputs: Inputs) -> dict[str, tuple[str, Need]]:
    """The modules that the pinned code imports and this Python cannot find, each with the field of a function."""
    missing: dict[str, tuple[str, Need]] = {}
    for name, facts in inputs.functions.items():
        for dotted, need in facts.found.external.items():
            module = dotted.partition(".")[0]
            is_surer = need > missing.get(module, ("", Need.OPTIONAL))[1]
            if is_surer and module not in _WITH_THE_STACK and not _can_find(module):
                missing[module] = (name, need)
    return missing


def canonical_name(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _can_find(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ValueError:  # it is imported already, and has no spec
        return True


def _where_unsure(spec: Spec, inputs: Inputs) -> Versions:
    """Packages that the job may need. It is not refused if they are missing."""
    model, packages = inputs.models.get("model"), Versions()
    if model is None and spec.vision:
        packages["torchvision"] = None
    if model and "tokenizer.json" not in model.files:
        for name in model.files:
            packages |= dict.fromkeys(["sentencepiece", "protobuf"] if name.endswith(".model") else [])
            packages |= dict.fromkeys(["tiktoken"] if "tiktoken" in name else [])
    return packages


def _used_if_installed(inputs: Inputs) -> list[str]:
    """Optional packages that transformers uses if installed: torchvision for images, fla for linear attention."""
    config = model.config if (model := inputs.models.get("model")) else {}
    packages = ["torchvision"] if config.get("vision_config") else []
    return packages + (["flash-linear-attention", "fla-core"] if "linear_num_key_heads" in json.dumps(config) else [])


def _is_supported(spec: Spec, here: Versions) -> bool:
    from packaging.specifiers import SpecifierSet

    ranges = [*SUPPORTED.items(), *(VLLM_ACCEPTS.items() if spec.target.vllm else ())]
    return all(SpecifierSet(accepted).contains(here.get(name) or "0") for name, accepted in ranges)


def _release(version: str) -> str:
    """The version without a local part such as `+cpu`, which is specific to one machine."""
    return version.partition("+")[0]


def _code_packages(inputs: Inputs) -> dict[str, tuple[Any, Need]]:
    """The installed packages that the pinned code imports, except those installed from a folder, which no index has."""
    from importlib import metadata

    packages: dict[str, tuple[Any, Need]] = {}
    for dotted, need in (item for facts in inputs.functions.values() for item in facts.found.external.items()):
        first, *rest = dotted.split(".")
        found = (
            []
            if first in STACK_MODULES
            else [metadata.distribution(n) for n in _providers(tuple(sys.path)).get(first, ())]
        )
        if len(found) > 1 and rest:  # a namespace such as `google`
            found = [d for d in found if any(file.parts[:2] == (first, rest[0]) for file in d.files or ())]
        for package in (package for package in found if "dir_info" not in _origin(package)):
            name = canonical_name(package.name)
            packages[name] = (package, max(need, packages.get(name, (None, need))[1]))
    return packages


@functools.lru_cache(maxsize=1)
def _providers(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """The packages that provide each top-level module. Reading every package's files is slow, so it is done once."""
    from importlib import metadata

    return {module: sorted(set(names)) for module, names in metadata.packages_distributions().items()}


def _origin(package: Any) -> dict[str, Any]:
    return dict(json.loads(package.read_text("direct_url.json") or "{}"))


def _url(package: Any) -> str | None:
    """Where pip installed it from, unless that was an index or a file on this machine."""
    origin = _origin(package)
    if vcs := origin.get("vcs_info"):
        folder = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
        return redact_text(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}")
    return redact_text(origin["url"]) if str(origin.get("url")).startswith("https:") else None
