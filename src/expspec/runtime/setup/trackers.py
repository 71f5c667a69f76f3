"""Continuing a tracker's run when a job resumes. trackio needs no help, since it continues any run of the same name."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path

from expspec.core.jsonio import dumps, write_atomic

TRACKER_RUNS = "trackers.json"


def continue_runs(run_dir: Path, trackers: Collection[str]) -> None:
    """Point the trackers at the runs of the earlier launch. An id in the job's environment takes precedence."""
    earlier = _read(run_dir)
    if "wandb" in trackers and "wandb" in earlier:
        os.environ.setdefault("WANDB_RUN_ID", earlier["wandb"])
        os.environ.setdefault("WANDB_RESUME", "allow")
    if "mlflow" in trackers and "mlflow" in earlier and _mlflow_has(earlier["mlflow"]):
        os.environ.setdefault("MLFLOW_RUN_ID", earlier["mlflow"])
        # MLflow rejects a parameter whose value has changed, as the steps of an extended run have.
        os.environ["MLFLOW_MAX_LOG_PARAMS"] = "0"


def note_runs(run_dir: Path, trackers: Collection[str]) -> None:
    """Store the ids of the trackers' runs, once their callbacks have started them."""
    ids = {}
    if "wandb" in trackers and (run := sys.modules["wandb"].run) and not run.disabled:
        ids["wandb"] = run.id
    if "mlflow" in trackers and (run := sys.modules["mlflow"].active_run()):
        ids["mlflow"] = run.info.run_id
    if ids:
        write_atomic(run_dir / TRACKER_RUNS, dumps(_read(run_dir) | ids, indent=2) + "\n")


def _read(run_dir: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        stored = json.loads((run_dir / TRACKER_RUNS).read_bytes())
        return {name: value for name, value in stored.items() if isinstance(value, str) and value.isprintable()}
    return {}


def _mlflow_has(run_id: str) -> bool:
    """Whether MLflow can continue a run. It raises for one that is deleted, or in another store or experiment."""
    mlflow = importlib.import_module("mlflow")
    try:
        client = mlflow.MlflowClient()
        info = client.get_run(run_id).info
        experiment = client.get_experiment(info.experiment_id).name
    except mlflow.exceptions.MlflowException:
        return False
    return bool(info.lifecycle_stage == "active" and os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment) == experiment)
