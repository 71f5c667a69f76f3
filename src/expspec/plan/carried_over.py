"""The rules by which the job checks what it takes over unseen: the base's generation config, and a checkpoint."""

from expspec.core.rules import Rule

SAMPLING_AS_SPECIFIED = Rule(
    "sampling-follows-spec",
    reason="transformers fills every sampling setting that is left unset from the base's generation_config.json, so "
    "completions would not come from the policy that the spec describes and the loss assumes.",
    fix="Set each of those keys in `trl.generation_kwargs`: to the base's value to use it, or to null to do without.",
)
RESUME_EXACT = Rule(
    "resume-loads-checkpoint",
    reason="The trainer only warns, or says nothing, when it cannot load a part of a checkpoint, and goes on from "
    "other weights or with a new optimizer.",
    fix="Resume with the packages that saved the checkpoint. If it is damaged, move it away to resume from the one "
    "before it.",
)
