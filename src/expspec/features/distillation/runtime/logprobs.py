"""Log-probabilities of a rollout's tokens, and the teacher's term in the advantage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from expspec.runtime.compat.grpo import token_logprobs
from expspec.runtime.compat.helpers import select_rows
from expspec.runtime.compat.types import GrpoTrainer

_TOKENS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_IMAGES = ["pixel_values", "pixel_attention_mask", "image_grid_thw", "spatial_shapes", "image_sizes"]
_IMAGES += ["image_position_ids", "num_images", "num_tiles"]

Rollout = Mapping[str, Any]


def rounding(dtype: torch.dtype) -> tuple[float, float]:
    """The mean and the largest absolute gap in a row that rounding alone can cause between two copies of a model.

    In fp32 the order of summation, which depends on the batch, matters more than the rounding of any one number.
    """
    unit = max(torch.finfo(dtype).eps, 2e-5)
    return 8 * unit, 64 * unit


def token_gaps(teacher: torch.Tensor, student: torch.Tensor, mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """log p(teacher) − log p(student) for each unmasked token; 0 throughout a row that differs only by rounding.

    As an advantage, it is the policy gradient of KL(student ‖ teacher) at that token.
    """
    gaps = torch.where(mask.bool(), teacher.float() - student.float(), 0.0)
    most_mean, most = rounding(dtype)
    sizes = gaps.abs()
    noise = (sizes.sum(dim=1) <= most_mean * mask.sum(dim=1)) & (sizes.amax(dim=1) <= most)
    return gaps.masked_fill(noise.unsqueeze(1), 0.0)


def as_sampled(model: Any, suppressed: Sequence[int]) -> Callable[..., Any]:
    """The model's fused forward pass, with probabilities normalised over the tokens that the sampler can draw.

    A teacher's term is mostly negative. Normalised over all tokens, it would drive the student's probability into one
    that is never drawn, and so never judged, such as a vision-language model's image token.
    """

    def forward(**inputs: Any) -> Any:
        ids = inputs["input_ids"]
        outputs = model(**inputs, score_ids=ids.new_tensor(suppressed).expand(*ids.shape, -1))
        lost = outputs.score_log_probs.float().exp().sum(dim=-1).masked_fill(inputs["labels"][:, 1:] == -100, 0.0)
        outputs.log_probs = outputs.log_probs - torch.log1p(-lost.clamp(max=1 - 1e-6))
        return outputs

    return forward


def log_probabilities(trainer: GrpoTrainer, model: Any, rollout: Rollout) -> torch.Tensor:
    """Through the trainer's own scoring, so that every model gets the same inputs and temperature."""
    ids = torch.cat([rollout["prompt_ids"], rollout["completion_ids"]], dim=1)
    mask = torch.cat([rollout["prompt_mask"], rollout["completion_mask"]], dim=1)
    inputs = {key: rollout[key] for key in (*_TOKEN_TYPES, *_IMAGES) if key in rollout}
    length, size = rollout["completion_ids"].size(1), trainer.args.per_device_train_batch_size
    with torch.no_grad():
        return token_logprobs(trainer, model, ids, mask, length, batch_size=size, **inputs).float()


def some_rows(rollout: Rollout, rows: Sequence[int]) -> dict[str, Any]:
    """The model inputs of these rows alone, with their own images."""
    pictured = "num_images" in rollout and any(rollout["num_images"][row] for row in rows)
    keys = (*_TOKENS, *_TOKEN_TYPES, *(_IMAGES if pictured else ()))
    inputs = {key: rollout[key] for key in keys if key in rollout}
    laid_out_by_row = pictured and inputs["pixel_values"].ndim == 5 and "pixel_attention_mask" in inputs
    return select_rows(inputs, rows, split_images=pictured and not laid_out_by_row)
