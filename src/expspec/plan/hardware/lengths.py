"""Sequence lengths: counted in tokens where the rows can be tokenized, and otherwise estimated from their bytes."""

from dataclasses import replace

from expspec.models.layout import Tower
from expspec.plan.methods import method_of
from expspec.plan.rendering.measuring import longest_tokens
from expspec.sources.data import DataFacts
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec

# English runs at about 4 bytes a token, code and Chinese at about 3.
FEW_BYTES_PER_TOKEN = 3
MANY_BYTES_PER_TOKEN = 5
TEMPLATE_TOKENS = 32
ASSUMED_IMAGE_TOKENS = 1024

_IMAGE_COLUMNS = ("image", "images", "video", "videos")


def longest_input(spec: Spec, inputs: Inputs) -> tuple[int | None, bool]:
    """The tokens of the longest model input, and whether they were counted. If not, it is a low estimate."""
    if (counted := longest_tokens(spec, inputs)) is not None:
        return counted, True
    text = _longest_text(spec, inputs)
    return None if text is None else text // MANY_BYTES_PER_TOKEN, False


def without_tokenizer(inputs: Inputs) -> Inputs:
    """Inputs for which every length is estimated from bytes."""
    return replace(inputs, paths={name: path for name, path in inputs.paths.items() if name != "model"})


def _longest_text(spec: Spec, inputs: Inputs) -> int | None:
    """The bytes of the longest model input, with the system prompt. None if some data is not available."""
    if (facts := _training_data(spec, inputs)) is None:
        return None
    return max(map(method_of(spec).longest_input, facts)) + _system_bytes(spec)


def has_images(spec: Spec, inputs: Inputs) -> bool | None:
    """Whether training sees images. None if the data is not available, or an environment may add images."""
    facts = _training_data(spec, inputs)
    if any(f.image_parts or any(f.columns[column] for column in _IMAGE_COLUMNS) for f in facts or ()):
        return True
    return None if facts is None or method_of(spec).environment else False


def image_tokens(spec: Spec, inputs: Inputs, tower: Tower | None) -> int:
    """The image tokens in a sequence, assuming one image per turn."""
    if tower is None or has_images(spec, inputs) is False:
        return 0
    pixels = spec.vision.max_pixels if spec.vision else None
    each = pixels // tower.pixels_per_token if pixels and tower.pixels_per_token else ASSUMED_IMAGE_TOKENS
    return each * (1 + _earlier_turns(spec))


def planned_tokens(spec: Spec, inputs: Inputs, images: int) -> tuple[int, int]:
    """The prompt and completion lengths for the memory estimate. Without generation, the row counts as the prompt."""
    method = method_of(spec)
    text, completion = _longest_text(spec, inputs), method.max_completion_tokens
    if not method.packs_rows and (counted := longest_tokens(spec, inputs)):
        return min(counted, method.max_input_tokens or counted), completion
    if method.max_input_tokens:
        return method.max_input_tokens, completion
    if text is None:
        tokens = method.assumed_input_tokens + _system_bytes(spec) // FEW_BYTES_PER_TOKEN
    else:
        tokens = text // FEW_BYTES_PER_TOKEN + TEMPLATE_TOKENS
    return tokens + images + _earlier_turns(spec) * (completion + TEMPLATE_TOKENS), completion


def _earlier_turns(spec: Spec) -> int:
    """The maximum number of earlier turns in a prompt. With tools, all turns together are one completion."""
    environment = method_of(spec).environment
    if environment is None or environment.protocol == "tools":
        return 0
    earlier = environment.max_steps - 1
    return earlier if environment.history is None else min(earlier, environment.history)


def _training_data(spec: Spec, inputs: Inputs) -> list[DataFacts] | None:
    facts = [facts for name, facts in inputs.data.items() if name.startswith("data.train")]
    return facts if len(facts) == len(spec.data.train) else None


def _system_bytes(spec: Spec) -> int:
    return (spec.prompt.bytes or 0) if spec.prompt else 0
