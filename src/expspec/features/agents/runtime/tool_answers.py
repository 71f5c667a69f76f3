"""Answering held-out rows with tool calls, in the loop that training uses, so that rewards can score the tool use."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from transformers import GenerationConfig

from expspec.features.evaluation.runtime.generation import images_of, own_batches
from expspec.runtime.compat.grpo import sample_with_tools
from expspec.runtime.compat.helpers import with_images
from expspec.runtime.compat.types import GrpoTrainer
from expspec.sources.rows import Row


class Start(NamedTuple):
    """What a held-out answer starts from. `environment` is the instance whose methods are the tools, if any."""

    prompt: list[Any]
    tools: list[Any]
    environment: Any = None


def tool_answers(
    trainer: GrpoTrainer,
    start: Callable[[int, Row], Start],
    config: GenerationConfig,
    questions: Any,
    kinds: Sequence[Any],
    size: int,
) -> Iterator[tuple[dict[int, list[int]], dict[str, list[Any]]]]:
    """For each of this rank's batches, the tokens by row number, and the keywords that rewards get for them.

    Score a batch before taking the next, which resets its environments.
    """
    for numbers, counted in own_batches(trainer, kinds, size):
        if not counted:
            continue
        rows = [questions[number] for number in numbers]
        starts = [start(slot, row) for slot, row in enumerate(rows)]
        prompts = [
            with_images(each.prompt, images_of(row)) if images_of(row) else each.prompt
            for each, row in zip(starts, rows, strict=True)
        ]
        with trainer.accelerator.autocast():
            ids, completions = sample_with_tools(trainer, prompts, [each.tools for each in starts], config)
        keywords = {"prompts": prompts, "completions": completions}
        if starts[0].environment is not None:
            keywords["environments"] = [each.environment for each in starts]
        yield dict(zip(numbers, ids, strict=True)), keywords
