"""The names of the files and folders in a run folder."""

RECORD = "record.jsonl"
BUNDLE = "bundle"
MODEL = "model"
LINEAGE = "lineage.json"
PROBED = "probed"
"""An empty folder that a probe makes when it is complete. Other nodes wait for it, as for a run's model."""
STOP_REQUEST = "stop-requested"
STACKS = "stacks"
UPLOAD = "upload.json"
REFUSAL = "refusal.json"
ALREADY_FINISHED = 10
"""The exit code with which the job's preparation tells a launcher to go straight to the verdict."""


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"
