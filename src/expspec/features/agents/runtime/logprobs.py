"""The log-probabilities of an episode's actions, each under exactly the prompt that it was sampled from.

TRL's loss treats an episode as one sequence of concatenated actions. The model never sees that sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object

from expspec.core.errors import RuleViolation
from expspec.features.agents.rules import SEEN_AS_TRAINED
from expspec.features.agents.runtime.encoding import Encoder, filler, length_multiple, synced
from expspec.features.agents.runtime.episode import Episode, Message, Turn, images_of
from expspec.runtime.compat.types import GrpoTrainer

KEPT_BYTES = 2**30

Scores = tuple[torch.Tensor, ...]
"""Log-probabilities and entropies, a row for each episode and a column for each token, and the router's loss."""


@dataclass
class Segment:
    """Turns that one forward pass can score, because the `last` turn's prompt contains the others token for token.

    `positions` are the action tokens' indices in that sequence, and `columns` their indices in the episode's `row`.
    """

    row: int
    last: Turn
    positions: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return self.last.prompt + self.last.completion

    def continues_in(self, turn: Turn) -> bool:
        ids, images = self.ids, images_of(self.last.conversation)
        same_images = list(map(id, images_of(turn.conversation)[: len(images)])) == list(map(id, images))
        return same_images and turn.prompt[: len(ids)] == ids


def split_into_segments(episodes: Sequence[Episode]) -> list[Segment]:
    """Split episodes into segments. A new one begins where the context window moved, or re-tokenization differs."""
    segments: list[Segment] = []
    for row, episode in enumerate(episodes):
        column = 0
        for turn in episode.trained:
            if not (column and segments[-1].continues_in(turn)):
                segments.append(Segment(row, turn))
            segment, length = segments[-1], len(turn.completion)
            segment.last = turn
            segment.positions += range(len(turn.prompt), len(turn.prompt) + length)
            segment.columns += range(column, column + length)
            column += length
    return segments


@dataclass
class ForwardPass:
    """One forward pass. `conversations` are those of its segments, followed by any dummy conversation.

    Its inputs are cached for a second run only if they fit in `allowance` bytes, since screenshots are large.
    """

    encoder: Encoder
    segments: list[Segment]
    conversations: list[list[Message]]
    allowance: int
    _kept: dict[str, torch.Tensor] | None = None

    def score(self, trainer: GrpoTrainer, model: Any, shape: tuple[int, int]) -> Scores:
        """Run the pass. Scores are 0 for tokens outside its segments."""
        device = trainer.accelerator.device
        inputs = {
            name: tensor.to(device) for name, tensor in (self._kept or self._inputs(length_multiple(trainer))).items()
        }
        options = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
        with trainer.accelerator.autocast():
            outputs = model(**inputs, **options, fused_lm_head=True, use_cache=False)

        rows = [segment.row for segment in self.segments for _ in segment.columns]
        columns = [column for segment in self.segments for column in segment.columns]
        places = tuple(torch.tensor(index, dtype=torch.long, device=device) for index in (rows, columns))
        scored = inputs["labels"][:, 1:] != -100

        def placed(values: torch.Tensor | None) -> torch.Tensor:
            blank = torch.zeros(shape, device=device)
            if values is None:  # the reference model reports no entropy
                return blank
            return blank.index_put(places, values[:, -scored.size(1) :][scored][: len(rows)].float())

        router = outputs.aux_loss * bool(rows) if options else torch.zeros((), device=device)
        return placed(outputs.log_probs), placed(getattr(outputs, "entropy", None)), router

    def _inputs(self, multiple: int = 1) -> dict[str, torch.Tensor]:
        segments, prompts = self.segments, self.encoder.encode(self.conversations)
        if any(segment.last.prompt != ids for segment, ids in zip(segments, prompts.ids, strict=False)):
            raise RuleViolation(
                SEEN_AS_TRAINED.fail("A turn's prompt was tokenized differently for training than for sampling.")
            )
        fillers = [[*ids, self.encoder.tokenizer.eos_token_id] for ids in prompts.ids[len(segments) :]]
        sequences = [*(segment.ids for segment in segments), *fillers]
        inputs = self.encoder.tensors(prompts, sequences, "right", "cpu", multiple)
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for index, ids in enumerate(sequences):
            positions = segments[index].positions if index < len(segments) else [len(ids) - 1]
            inputs["labels"][index, positions] = inputs["input_ids"][index, positions]
        if sum(tensor.nbytes for tensor in inputs.values()) <= self.allowance:
            self._kept = inputs
        return inputs


def plan_passes(episodes: Sequence[Episode], encoder: Encoder, size: int) -> list[ForwardPass]:
    """Group segments of similar length, at most `size` per pass.

    Every rank gets the same number of passes, at least one.
    """
    segments = sorted(split_into_segments(episodes), key=lambda segment: -len(segment.ids))
    number = max(1, *gather_object([-(-len(segments) // size)]))
    passes = []
    for own in (segments[index * size : (index + 1) * size] for index in range(number)):
        conversations = synced([segment.last.conversation for segment in own], gather_object)
        passes.append(ForwardPass(encoder, own, conversations or [filler(with_image=False)], KEPT_BYTES // number))
    return passes


def score_all(passes: Sequence[ForwardPass], trainer: GrpoTrainer, model: Any, shape: tuple[int, int]) -> Scores:
    parts = [one.score(trainer, model, shape) for one in passes]
    logps, entropies, router = (torch.stack(tensors).sum(dim=0) for tensors in zip(*parts, strict=True))
    return logps, entropies, router / len(parts)
