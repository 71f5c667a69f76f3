"""Scoring saved weights on one device, with the trainer that the contract describes. `expspec eval` starts this.

    python -m expspec.features.evaluation.runtime.standalone RESULT_FILE SPEC_OR_RUN STEP [WEIGHTS]

The result is an evaluation of each held-out set, or the findings that prevented them. Without WEIGHTS, the starting
model is scored.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from expspec.bundle.storage import sources_root
from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding
from expspec.core.jsonio import dumps
from expspec.core.secrets import redact_error
from expspec.core.text import display_path
from expspec.features.evaluation.rules import held_out_disjoint, held_out_scorable
from expspec.features.evaluation.runtime.feature import HeldOut
from expspec.features.evaluation.scores import Evaluation
from expspec.features.evaluation.settings import EVALUATED, SCORABLE, Scoring
from expspec.plan.bundled_files import Carried
from expspec.plan.context import ValidationContext
from expspec.plan.plan import contract_at, make_plan, read_plan
from expspec.record.names import BUNDLE
from expspec.record.reader import Record, Segment
from expspec.runtime.assembly import build_trainer
from expspec.runtime.job import Feature, Job
from expspec.runtime.job_inputs import describe_inputs, resolve_for_job
from expspec.runtime.provenance import start_event
from expspec.runtime.recorder import Recorder
from expspec.runtime.writer import RankWriter
from expspec.spec.grpo import Grpo, Reward
from expspec.spec.loader import Contract
from expspec.spec.target import Target
from expspec.spec.train import Logging
from expspec.spec.trl_keys import EXECUTION_KEYS

_NEEDED_TO_SCORE = (
    *("group_size", "prompts_per_rollout", "max_completion_tokens", "rewards"),
    *("environment", "shaping", "tools", "max_tool_rounds"),
)
"""The other `grpo` fields affect only training. They get their defaults, so that no teacher or reference is loaded."""


def score(source: Path, step: int, weights: Path | None, scratch: Path) -> list[Evaluation]:
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    original = contract_at(source)
    if source.is_dir():
        original = replace(original, root=sources_root(original))
    is_adapter = weights is not None and (weights / "adapter_config.json").is_file()
    job = _job(_on_one_device(original, with_lora=is_adapter or weights is None), source, scratch)
    if weights and not is_adapter:
        job.inputs.paths["model"] = str(weights)
    features: list[Feature[Any]] = []
    trainer = build_trainer(job, features)
    job.recorder = Recorder(trainer, job.writer, job.spec.expect)
    trainer.state.global_step = step
    for feature in features:
        feature.attach(trainer)
    if weights and is_adapter:
        _load_adapter(trainer.model, weights)
    evaluator = next(feature.evaluator for feature in features if isinstance(feature, HeldOut))
    assert evaluator is not None, "the rules have found the rows scorable"
    sets = Scoring.of(original).every_set
    return [replace(evaluator.evaluate(step, own.dataset), setup=own.setup, source="eval") for own in sets]


def main(arguments: list[str]) -> int:
    result, source, step, *weights = arguments
    try:
        folder = Path(weights[0]).resolve() if weights else None
        evaluations = score(Path(source), int(step), folder, Path(result).parent)
        content: dict[str, Any] = {"evaluations": [evaluation.to_json() for evaluation in evaluations]}
    except ExpspecError as error:
        content = {"findings": [finding.to_json() for finding in error.findings]}
    except Exception as error:
        message = f"Scoring ended with {redact_error(error)}"
        content = {"findings": [EVALUATED.fail(message, fix="Fix this error, and run `expspec eval` again.").to_json()]}
    Path(result).write_text(dumps(content))
    return 0


def _on_one_device(contract: Contract, with_lora: bool) -> Contract:
    """The contract with the same model, rows and scorer, but without sharding, vLLM, trackers and other models."""
    spec = contract.spec
    if Scoring.of(contract).kind == "reward" and spec.grpo and not spec.grpo.rewards:
        raise ExpspecError("The contract has no reward to score with.", fix="Give `--spec` a spec with `eval.scorer`.")
    on_gpu = spec.target.device != "cpu" and torch.cuda.is_available()
    kept = ("device", "gpu", "attention") if on_gpu else ()
    target: dict[str, Any] = {name: getattr(spec.target, name) for name in (*kept, "cudnn_attention")}
    target.setdefault("device", "cpu")
    unused = {"eval_strategy", "eval_on_start", "sync_ref_model", *EXECUTION_KEYS}
    changes: dict[str, Any] = {
        "target": Target.model_construct(**target, micro_batch_size=spec.target.micro_batch_size),
        "logging": Logging(),
        "lora": spec.lora if with_lora else None,
        "trl": {key: value for key, value in spec.trl.items() if key not in unused},
    }
    if spec.grpo:
        grpo = Grpo.model_construct(**{name: getattr(spec.grpo, name) for name in _NEEDED_TO_SCORE})
        if not grpo.rewards and grpo.environment is None:  # TRL builds no trainer without one; it is never called
            grpo = grpo.model_copy(update={"rewards": (Reward.model_construct(builtin="think_format_reward"),)})
        changes["grpo"] = grpo
    return replace(contract, spec=spec.model_copy(update=changes))


def _job(contract: Contract, source: Path, scratch: Path) -> Job:
    """A job for scoring. Every pin is checked as at a launch, and a run's prompt and code come from its own bundle."""
    bundle = (source / BUNDLE if (source / BUNDLE).is_dir() else source).resolve()
    carried = read_plan(bundle).carried if source.is_dir() else Carried()
    context = ValidationContext(contract, resolve_for_job(contract, bundle, carried))
    results = [*context.inputs.findings, *held_out_disjoint(context), *held_out_scorable(context)]
    findings = [result for result in results if isinstance(result, Finding)]
    if faults := [replace(f, status="fail") for f in findings if f.status == "fail" or f.rule == SCORABLE.id]:
        raise RuleViolation(*contract.located(faults))
    inputs = describe_inputs(contract, context.inputs, bundle, bundle)
    record = Record(scratch, [Segment(start_event())], [])
    return Job(scratch, make_plan(context, Carried()), inputs, record, 0, RankWriter(scratch, is_main=False))


def _load_adapter(model: Any, folder: Path) -> None:
    """Load an adapter, and fail if it does not fit.

    PEFT would only warn, and the base model would be scored instead.
    """
    saved = json.loads((folder / "adapter_config.json").read_bytes())
    live = getattr(model, "peft_config", {}).get("default")
    fits = live is not None and all(saved.get(key) == getattr(live, key) for key in ("r", "lora_alpha", "use_rslora"))
    if fits:
        loaded = model.load_adapter(str(folder), "default")
        fits = not loaded.missing_keys and not loaded.unexpected_keys
    if not fits:
        fix = "Give the spec that the adapter was trained with, or one with the same `lora` section."
        raise ExpspecError(f"The adapter in {display_path(folder)} is not the one that `lora` describes.", fix=fix)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
