"""The settings that the plan passes straight to TRL, read back from the live trainer, optimizer and sampler."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from expspec.core.jsonio import canonical, dumps, to_jsonable
from expspec.plan.requirements import installed
from expspec.plan.stack import same_version
from expspec.runtime.compat.releases import remaining_differences
from expspec.runtime.compat.trainer import use_current_intervals
from expspec.runtime.compat.types import Control, GrpoTrainer, SftTrainer, Trainer
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.trackers import continue_runs, note_runs


class OptimizerSettings(Feature[Trainer]):
    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        args, groups = trainer.args, trainer.optimizer.param_groups
        schedule = args.lr_scheduler_type.value
        if (schedule, self.spec.train.schedule) == ("constant_with_warmup", "constant"):
            schedule = "constant"
        save_steps = trainer.state.save_steps if args.save_strategy == "steps" else None
        return {
            "method": type(trainer).__name__.removesuffix("Trainer").lower(),
            "seed": args.seed,
            "train.learning_rate": max(float(group.get("initial_lr", group["lr"])) for group in groups),
            "train.weight_decay": max(group.get("weight_decay", 0.0) for group in groups),
            "train.steps": trainer.state.max_steps if args.max_steps > 0 else None,
            "train.epochs": args.num_train_epochs if args.max_steps < 0 else None,
            "train.batch_size": trainer.get_total_train_batch_size(args),
            "train.schedule": schedule,
            "train.warmup_steps": args.warmup_steps if args.warmup_steps >= 1 else 0,
            "train.warmup_ratio": args.warmup_steps if args.warmup_steps < 1 else 0.0,
            "train.optimizer": args.optim.value,
            "train.max_grad_norm": args.max_grad_norm,
            "train.save_every": "epoch" if self.job.checkpoints.each_epoch else save_steps,
        }

    def attach(self, trainer: Trainer) -> None:
        use_current_intervals(trainer)


class SftSettings(Feature[SftTrainer]):
    def applies(self) -> bool:
        return self.spec.sft is not None

    def observe(self, trainer: SftTrainer) -> Mapping[str, Any]:
        args = trainer.args
        loss_on = "completion" if trainer.completion_only_loss else "assistant" if args.assistant_only_loss else "all"
        return {
            "sft.max_tokens": args.max_length,
            "sft.loss_on": "auto" if args.completion_only_loss is None else loss_on,
            "sft.loss_type": args.loss_type,
            "sft.packing": args.packing,
        }


class GrpoSettings(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def attach(self, trainer: GrpoTrainer) -> None:
        self.job.writer.report(*remaining_differences(trainer))

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        sampler = trainer.vllm_generation if trainer.use_vllm else trainer.generation_config
        return {
            "grpo.group_size": trainer.num_generations,
            "grpo.prompts_per_rollout": trainer.args.generation_batch_size // trainer.num_generations,
            "grpo.max_completion_tokens": sampler.max_completion_length if trainer.use_vllm else sampler.max_new_tokens,
            "grpo.temperature": sampler.temperature,
            "grpo.top_p": sampler.top_p,
            "grpo.top_k": sampler.top_k,
            "grpo.kl_beta": trainer.beta,
            "grpo.loss_type": trainer.loss_type,
            "grpo.clip_low": trainer.epsilon_low,
            "grpo.clip_high": trainer.epsilon_high,
            "grpo.iterations": trainer.num_iterations,
            "grpo.scale_rewards": trainer.scale_rewards,
            "grpo.mask_truncated": trainer.mask_truncated_completions,
        }


class Passthrough(Feature[Trainer]):
    """The `trl` and `stack` sections."""

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        observed = {f"trl.{key}": _as_asked(value, getattr(trainer.args, key)) for key, value in self.spec.trl.items()}
        for key, value in self.spec.trl.items():
            is_left_open = value in (None, "auto") and to_jsonable(getattr(trainer.args, key)) != value
            if is_left_open or key == "push_to_hub" or key.startswith("hub_"):  # those are for `expspec push`
                observed[f"trl.{key}"] = Declared(value)
        for package, found in installed(self.spec.stack).items():
            wanted = self.spec.stack[package]
            observed[f"stack.{package}"] = wanted if found and same_version(wanted, found) else found
        return observed


class Trackers(Feature[Trainer]):
    """transformers' own callbacks do the logging. Addresses and credentials come only from the job's environment."""

    def configure(self, build: Build) -> None:
        logging, run_dir = self.spec.logging, self.job.run_dir
        for name, value in {"WANDB_PROJECT": logging.project, "WANDB_ENTITY": logging.entity}.items():
            if value is not None:
                os.environ[name] = value
        os.environ.setdefault("WANDB_DIR", str(run_dir))
        os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(run_dir / "tensorboard"))
        if "trackio" in logging.report_to and logging.project:
            build.arguments["project"] = logging.project
        if "mlflow" in logging.report_to:
            if logging.project:
                os.environ["MLFLOW_EXPERIMENT_NAME"] = logging.project
            os.environ.setdefault("MLFLOW_TRACKING_URI", f"sqlite:///{run_dir / 'mlflow.db'}")
            os.environ.setdefault("MLFLOW_TAGS", dumps({"expspec.digest": self.job.plan.contract.digest}))
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if self.job.writer.is_main:
            continue_runs(run_dir, logging.report_to)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        live = _trackers(trainer)
        if self.job.writer.is_main:
            note_runs(self.job.run_dir, live)
        return {"logging.report_to": [name for name in self.spec.logging.report_to if name in live]}


def log_to_trackers(trainer: Trainer, control: Control, metrics: Mapping[str, float]) -> None:
    """Send metrics to the trackers alone. `Trainer.log` would also flush the step's metrics, and skip its own log."""
    for tracker in _trackers(trainer).values():
        tracker.on_log(trainer.args, trainer.state, control, model=trainer.model, logs=dict(metrics))


def _trackers(trainer: Trainer) -> dict[str, Any]:
    """The live callback of each tracker, by its name in `logging.report_to`."""
    live = {type(callback).__name__.lower(): callback for callback in trainer.callback_handler.callbacks}
    return {name: live[f"{name}callback"] for name in trainer.args.report_to if f"{name}callback" in live}


def _as_asked(asked: Any, live: Any) -> Any:
    """The live value, or `asked` if they differ only in what config classes fill in, such as `null` and `auto`."""
    if dataclasses.is_dataclass(live) and not isinstance(live, type):
        live = dataclasses.asdict(live)
    live = getattr(live, "value", live)
    if isinstance(asked, dict) and isinstance(live, dict):
        return {key: _as_asked(value, live.get(key)) for key, value in asked.items()}
    numbers = all(isinstance(value, int | float) and not isinstance(value, bool) for value in (asked, live))
    resolved = asked in (None, "auto") or (
        live is not None and not numbers and type(to_jsonable(live)) is not type(asked)
    )
    return asked if resolved or canonical(asked) == canonical(live) else to_jsonable(live)
