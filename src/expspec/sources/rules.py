"""The rules about sources, which `validate` and the job's start both apply."""

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule

PINNED = Rule(
    "source-pinned",
    reason="A branch, a tag, a short hash or a bare path can come to mean other content; a full commit or hash cannot.",
    fix="Run `expspec pin` on the spec.",
)
AVAILABLE = Rule(
    "source-available",
    reason="Every pinned file must be within reach of the job, or the job ends after its wait in the queue.",
    fix="Correct the location. For a source that only the cluster has, pass `--offline`.",
)
PIN_HOLDS = Rule(
    "pin-holds",
    reason="The content differs from what the contract pinned, so the run would not be the experiment it describes.",
    fix="Restore the pinned content or, if the change is meant, run `expspec pin --update` on the spec.",
)
CODE_PINNED = Rule(
    "code-reads-pinned-files",
    reason="A local module or file that the experiment's code uses shapes the run. Without a pin it can change, and "
    "the digest stays the same.",
    fix="List it in the function's `files` or in `code.paths`, run `expspec pin`, and open it relative to `__file__`.",
)
DATA_READS = Rule(
    "data-readable",
    reason="Every row must parse. A skipped row would change the experiment without a trace.",
    fix="Correct the row, then run `expspec pin --update` on the spec.",
)
MODEL_WHOLE = Rule(
    "model-complete",
    reason="A model folder needs its config, its tokenizer and weights in safetensors, which can be audited safely.",
    fix="Point `model` at a folder written by `save_pretrained`, with the tokenizer saved beside the weights.",
)
FUNCTION_EXISTS = Rule(
    "function-exists",
    reason="A function is found by reading its file, never by importing it, so a wrong name costs no time in a queue.",
    fix="Name a function or class at the top level of the file.",
)


class SourceUnavailable(RuleViolation):
    """The source is not on this machine. Offline, that defers its checks to the job's start."""
