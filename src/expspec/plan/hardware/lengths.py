"""How long the sequences get. Planning loads no tokenizer, so text is measured in bytes."""

from expspec.sources.inputs import Inputs, is_held_out
from expspec.spec.model import Spec

# English runs at about 4 bytes a token, code and Chinese at about 3.
FEW_BYTES_PER_TOKEN = 3
MANY_BYTES_PER_TOKEN = 5
TEMPLATE_TOKENS = 32
ASSUMED_PROMPT_TOKENS = 512
ASSUMED_ROW_TOKENS = 2048
ASSUMED_IMAGE_TOKENS = 1024

_IMAGE_COLUMNS = ("image", "images", "video", "videos")


def longest_text(spec: Spec, inputs: Inputs) -> int | None:
    """The bytes of the longest prompt (GRPO) or row (SFT), with the system prompt. None if some data is not here."""
    facts = [facts for name, facts in inputs.data.items() if not is_held_out(name)]
    if len(facts) < len(spec.data.train):
        return None
    return max(getattr(f, "longest_prompt" if spec.grpo else "longest_row", 0) for f in facts) + _system_bytes(spec)


def has_images(spec: Spec, inputs: Inputs) -> bool | None:
    """None where the data is not here, or where something other than the data may bring them."""
    facts = [facts for name, facts in inputs.data.items() if not is_held_out(name)]
    if any(getattr(f, "image_parts", False) or any(f.columns[column] for column in _IMAGE_COLUMNS) for f in facts):
        return True
    other_functions = any(not name.startswith("grpo.rewards") for name in inputs.functions)
    return None if len(facts) < len(spec.data.train) or other_functions else False


def planned_tokens(spec: Spec, inputs: Inputs, image_tokens: int) -> tuple[int, int]:
    """The prompt's and the completion's tokens to plan memory for. An SFT row counts as all prompt."""
    if spec.sft and spec.sft.max_tokens:
        return spec.sft.max_tokens, 0
    text = longest_text(spec, inputs)
    if text is None:
        tokens = ASSUMED_PROMPT_TOKENS if spec.grpo else ASSUMED_ROW_TOKENS
        tokens += _system_bytes(spec) // FEW_BYTES_PER_TOKEN
    else:
        tokens = text // FEW_BYTES_PER_TOKEN + TEMPLATE_TOKENS
    return tokens + image_tokens, spec.grpo.max_completion_tokens if spec.grpo else 0


def _system_bytes(spec: Spec) -> int:
    return (spec.prompt.bytes or 0) if spec.prompt else 0
