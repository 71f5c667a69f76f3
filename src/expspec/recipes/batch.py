"""How many sequences the recipe's TRL trained on in one update, and on how many devices."""

import math
from dataclasses import dataclass

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, pluralize
from expspec.recipes.recipe import IMPORTABLE
from expspec.recipes.translation import Translation

_MOST_DEVICES = 4096
_NEWER_THAN_0_14 = ("reward_weights", "loss_type", "log_completions", "num_iterations", "scale_rewards", "vllm_mode")


@dataclass(frozen=True)
class Arithmetic:
    """`micro` is in sequences. `generation` (sequences) and `passes` (of each device) both size GRPO's rollout."""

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
        """TRL's own conditions: a rollout is whole groups, and whole passes of all devices."""
        rollout = self.rollout(replicas)
        return rollout % self.group == 0 and rollout % (self.micro * replicas) == 0


def translate_batch(work: Translation, given: int | None) -> int:
    """Set the batch for `given` data-parallel devices or, without that, for the fewest that work. Returns them."""
    may_count_prompts = _may_count_prompts(work)
    sizes = _arithmetic(work)
    working = [replicas for replicas in range(1, _MOST_DEVICES + 1) if sizes.works_on(replicas)]
    if not working or (given and not sizes.works_on(given)):
        raise _indivisible(work, sizes, given or 1, working)
    replicas = given or working[0]
    batch = sizes.batch(replicas)
    work.set("train.batch_size", batch)
    work.set("target.micro_batch_size", sizes.micro)
    if given is None:
        noun = "CPU rank" if work.on_cpu else "GPU"
        message = (
            f"Assumed {pluralize(replicas, noun)}, the fewest on which the recipe's arithmetic works: {replicas} × "
            f"{sizes.micro} per device × {sizes.accumulation} accumulated = {batch} sequences per update."
        )
        work.assume("train.batch_size", message, "On more, its batch was larger: pass `--gpus` or `--accelerate`.")
    if work.method == "grpo":
        _rollout(work, sizes, replicas)
    if may_count_prompts and sizes.micro * replicas % sizes.group:
        message = (
            "TRL 0.14 counted `per_device_train_batch_size` in prompts, not completions, and this recipe may be that "
            f"old. It would then have trained on {batch * sizes.group} sequences per update, not {batch}."
        )
        work.assume("train.batch_size", message, "If so, pass `--trl-version 0.14`.")
    return replicas


def _arithmetic(work: Translation) -> Arithmetic:
    recipe = work.recipe
    counts_prompts = work.method == "grpo" and work.before(0, 15)
    micro = recipe.number("per_device_train_batch_size", "target.micro_batch_size", 1 if counts_prompts else 8)
    accumulation = recipe.number("gradient_accumulation_steps", "train.batch_size", 8 if counts_prompts else 1)
    if work.method == "sft":
        return Arithmetic(micro, accumulation)
    group = recipe.number("num_generations", "grpo.group_size", 8)
    generation = recipe.number("generation_batch_size", "grpo.prompts_per_rollout", None)
    passes = recipe.number("steps_per_generation", "grpo.prompts_per_rollout", None)
    return Arithmetic(micro * group if counts_prompts else micro, accumulation, group, generation, passes)


def _rollout(work: Translation, sizes: Arithmetic, replicas: int) -> None:
    batch, rollout = sizes.batch(replicas), sizes.rollout(replicas)
    whole = math.lcm(batch, rollout)
    work.set("grpo.group_size", sizes.group)
    work.set("grpo.prompts_per_rollout", whole // sizes.group)
    if whole != rollout:
        message = (
            f"The recipe samples {rollout} completions at a time, which is no whole number of updates of {batch}. "
            f"The spec samples {whole}, and keeps the batch."
        )
        work.assume("grpo.prompts_per_rollout", message)


def _may_count_prompts(work: Translation) -> bool:
    """Whether nothing rules out TRL 0.14, for a GRPO recipe whose release is not known."""
    written = {key.written.rpartition(".")[2] for key in work.recipe.keys}
    is_old = "max_prompt_length" in written and written.isdisjoint(_NEWER_THAN_0_14)
    return work.method == "grpo" and is_old and not work.before(0, 15)


def _indivisible(work: Translation, sizes: Arithmetic, replicas: int, working: list[int]) -> RuleViolation:
    message = (
        f"On {pluralize(replicas, 'device')} the recipe samples {sizes.rollout(replicas)} completions at a time, "
        "which is "
        f"not whole groups of {sizes.group} and whole passes of {sizes.micro * replicas}. TRL refuses that too."
    )
    fix = "Correct `generation_batch_size`."
    if working:
        nearest = min(working, key=lambda other: abs(other - replicas))
        fix = f"Pass `--gpus {nearest}`. A GPU that only ran vLLM does not count."
    return RuleViolation(IMPORTABLE.fail(message, fix=fix, file=display_path(work.recipe.path)))
