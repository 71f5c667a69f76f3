"""Working out a recipe's global batch size and world size."""

import math
from dataclasses import dataclass

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, pluralize
from expspec.recipes.recipe import IMPORTABLE
from expspec.recipes.translation import Translation

_MAX_DEVICES = 4096
_NEWER_THAN_0_14 = ("reward_weights", "loss_type", "log_completions", "num_iterations", "scale_rewards", "vllm_mode")


@dataclass(frozen=True)
class BatchSizes:
    """A recipe's batch settings, in sequences.

    `generation` is `generation_batch_size` and `passes` is `steps_per_generation`. Either sets GRPO's rollout size.
    """

    micro: int
    accumulation: int
    group: int = 1
    generation: int | None = None
    passes: int | None = None

    def batch(self, replicas: int) -> int:
        return self.micro * self.accumulation * replicas

    def rollout(self, replicas: int) -> int:
        return self.generation or self.micro * (self.passes or self.accumulation) * replicas

    def works_on(self, replicas: int) -> bool:
        """Whether TRL accepts this many ranks: a rollout must divide into whole groups and whole micro-batches."""
        rollout = self.rollout(replicas)
        return rollout % self.group == 0 and rollout % (self.micro * replicas) == 0


def translate_batch(draft: Translation, given: int | None) -> int:
    """Set the batch sizes for `given` data-parallel ranks, or else the fewest that work. Returns that number."""
    may_count_prompts = _may_count_prompts(draft)
    sizes = _batch_sizes(draft)
    working = [replicas for replicas in range(1, _MAX_DEVICES + 1) if sizes.works_on(replicas)]
    if not working or (given and not sizes.works_on(given)):
        raise _indivisible(draft, sizes, given or 1, working)
    replicas = given or working[0]
    batch = sizes.batch(replicas)
    draft.set("train.batch_size", batch)
    draft.set("target.micro_batch_size", sizes.micro)
    if given is None:
        noun = "CPU rank" if draft.on_cpu else "GPU"
        message = (
            f"Assumed {pluralize(replicas, noun)}, the fewest that the recipe's batch sizes allow: {replicas} × "
            f"{sizes.micro} per device × {sizes.accumulation} gradient accumulation = a global batch size of {batch}."
        )
        draft.assume(
            "train.batch_size", message, "With more, the global batch size was larger: pass `--gpus` or `--accelerate`."
        )
    if draft.method == "grpo":
        _rollout(draft, sizes, replicas)
    if may_count_prompts and sizes.micro * replicas % sizes.group:
        message = (
            "TRL 0.14 counted `per_device_train_batch_size` in prompts, not completions, and this recipe may be that "
            f"old. It would then have trained on {batch * sizes.group} sequences per update, not {batch}."
        )
        draft.assume("train.batch_size", message, "If so, pass `--trl-version 0.14`.")
    return replicas


def _batch_sizes(draft: Translation) -> BatchSizes:
    recipe = draft.recipe
    counts_prompts = draft.method == "grpo" and draft.before(0, 15)
    micro = recipe.number("per_device_train_batch_size", "target.micro_batch_size", 1 if counts_prompts else 8)
    accumulation = recipe.number("gradient_accumulation_steps", "train.batch_size", 8 if counts_prompts else 1)
    if draft.method == "sft":
        return BatchSizes(micro, accumulation)
    group = recipe.number("num_generations", "grpo.group_size", 8)
    generation = recipe.number("generation_batch_size", "grpo.prompts_per_rollout", None)
    passes = recipe.number("steps_per_generation", "grpo.prompts_per_rollout", None)
    return BatchSizes(micro * group if counts_prompts else micro, accumulation, group, generation, passes)


def _rollout(draft: Translation, sizes: BatchSizes, replicas: int) -> None:
    batch, rollout = sizes.batch(replicas), sizes.rollout(replicas)
    common_multiple = math.lcm(batch, rollout)
    draft.set("grpo.group_size", sizes.group)
    draft.set("grpo.prompts_per_rollout", common_multiple // sizes.group)
    if common_multiple != rollout:
        message = (
            f"The recipe samples {rollout} completions at a time, which is not a multiple of the global batch size, "
            f"{batch}. The spec samples {common_multiple}, and keeps the global batch size."
        )
        draft.assume("grpo.prompts_per_rollout", message)


def _may_count_prompts(draft: Translation) -> bool:
    """Whether a GRPO recipe of unknown release could be for TRL 0.14, which counted batches in prompts."""
    written = {key.written.rpartition(".")[2] for key in draft.recipe.keys}
    is_old = "max_prompt_length" in written and written.isdisjoint(_NEWER_THAN_0_14)
    return draft.method == "grpo" and is_old and not draft.before(0, 15)


def _indivisible(draft: Translation, sizes: BatchSizes, replicas: int, working: list[int]) -> RuleViolation:
    message = (
        f"On {pluralize(replicas, 'device')} the recipe samples {sizes.rollout(replicas)} completions at a time, "
        f"which must be a multiple of both the group size, {sizes.group}, and the micro-batch size times the "
        f"devices, {sizes.micro * replicas}. TRL rejects that too."
    )
    fix = "Correct `generation_batch_size`."
    if working:
        nearest = min(working, key=lambda other: abs(other - replicas))
        fix = f"Pass `--gpus {nearest}`. A GPU that only ran vLLM does not count."
    return RuleViolation(IMPORTABLE.fail(message, fix=fix, file=display_path(draft.recipe.path)))
