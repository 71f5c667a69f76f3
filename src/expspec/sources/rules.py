"""The rules about sources. They are applied by `validate`, and again when the job starts."""

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule

PINNED = Rule(
    "source-pinned",
    reason="The content behind a branch, tag, short hash or plain path can change. A full commit or SHA-256 fixes it.",
    fix="Run `expspec pin` on the spec.",
)
AVAILABLE = Rule(
    "source-available",
    reason="The job must be able to read every pinned file, or it fails after waiting in the queue.",
    fix="Correct the location. For a source that only the cluster has, pass `--offline`.",
)
PIN_HOLDS = Rule(
    "pin-holds",
    reason="The content differs from the pinned hash or commit, so the run would not be the experiment that the spec "
    "describes.",
    fix="Restore the pinned content or, if the change is intended, run `expspec pin --update` on the spec.",
)
CODE_PINNED = Rule(
    "code-reads-pinned-files",
    reason="Local modules and files that the experiment's code uses affect the run. Without a pin they can change "
    "while the digest stays the same.",
    fix="List it in the function's `files` or in `code.paths`, run `expspec pin`, and open it relative to `__file__`.",
)
DATA_READS = Rule(
    "data-readable",
    reason="Every row must parse. Skipping a row would silently change the experiment.",
    fix="Correct the row, then run `expspec pin --update` on the spec.",
)
ROWS_SHAPED = Rule(
    "rows-shaped",
    reason="A dataset's slice, `filter`, `map` and `template` must work on every row, and give the same rows at each "
    "launch. `validate` runs none of your code, so the job applies `filter` and `map` when it starts.",
    fix="Correct the function or the template, or filter such rows out.",
)
MODEL_WHOLE = Rule(
    "model-complete",
    reason="A model folder needs its config, its tokenizer and weights in safetensors, which can be audited safely.",
    fix="Point `model` at a folder written by `save_pretrained`, with the tokenizer saved beside the weights.",
)
FUNCTION_EXISTS = Rule(
    "function-exists",
    reason="A wrong function name would fail only after the wait in the queue. The file is parsed for this check, "
    "never imported.",
    fix="Name a function or class at the top level of the file.",
)


class SourceUnavailable(RuleViolation):
    """The source is not available on this machine. In offline mode, its checks are deferred until the job starts."""
