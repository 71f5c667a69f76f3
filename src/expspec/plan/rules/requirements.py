"""Whether the job's packages will have what the spec and the pinned code need."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.models.layout import text_config
from expspec.plan.context import ValidationContext, check
from expspec.plan.methods import method_of
from expspec.plan.requirements import canonical_name, missing_modules, needed
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import NEWEST, TRL_KEYS_SINCE, TRL_REWARDS_SINCE
from expspec.plan.trl_release import require_trl
from expspec.spec.trl_keys import is_newer_than_table

IMPORTS_AVAILABLE = Rule(
    "imports-available",
    reason="A bundle lists the packages that the pinned code imports by finding them installed where it is compiled. "
    "It never guesses a package from a module's name, since anyone could own that name on PyPI.",
    fix="Install its package here, or name it under `stack`, as in `stack: {math-verify: 0.8.0}`.",
)

_PACKAGE_NAMES = {"sklearn": "scikit-learn", "cv2": "opencv-python", "bs4": "beautifulsoup4", "dotenv": "python-dotenv"}


@check
def imports_available(context: ValidationContext) -> Iterator[Finding]:
    for module, (field, _) in missing_modules(context.inputs).items():
        package = _PACKAGE_NAMES.get(module, canonical_name(module))
        if not any(name.startswith(package) for name in needed(context.spec, context.inputs)):
            message = f"The code imports `{module}`, which is neither installed here nor among the pinned files."
            yield IMPORTS_AVAILABLE.warn(message, field=field)


@check
def trl_release_suffices(context: ValidationContext) -> Iterator[Finding]:
    spec, model = context.spec, context.inputs.models.get("model")
    if (version := spec.stack.get("trl")) and is_newer_than_table(version):
        yield untested_trl(version)
    for key in spec.trl:
        if key in TRL_KEYS_SINCE:
            yield from require_trl(spec, TRL_KEYS_SINCE[key], f"trl.{key}")
    for index, reward in enumerate(method_of(spec).rewards):
        if reward.builtin in TRL_REWARDS_SINCE:
            yield from require_trl(spec, TRL_REWARDS_SINCE[reward.builtin], f"grpo.rewards.{index}", reward.builtin)
    if spec.lora and spec.lora.quantize:
        yield from require_trl(spec, (1, 8), "lora.quantize")
    if spec.target.vllm and "trl" not in spec.stack:  # a pinned version is checked with vLLM's other requirements
        yield from require_trl(spec, (1, 20), "target.vllm")
    if spec.target.sequence_parallel > 1:
        yield from require_trl(spec, (1, 20), "target.sequence_parallel")
    if model and text_config(model.config).get("router_aux_loss_coef"):
        yield from require_trl(spec, (1, 7), "model", "The load-balancing loss of a mixture of experts")


def untested_trl(version: str) -> Finding:
    message = (
        f"TRL {version} is newer than {NEWEST['trl']}, the newest release that this expspec was tested with. The job "
        "checks that TRL's internals are as expected before it loads a model, but TRL's defaults may have changed."
    )
    return STACK_SUPPORTED.warn(message, fix=f"Upgrade expspec, or use TRL {NEWEST['trl']}.", observed=version)
