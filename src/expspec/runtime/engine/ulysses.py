"""Data loading for DeepSpeed's Ulysses sequence parallelism, such that each update equals DDP's on the same rows.

DeepSpeed's own data adapter cannot be resumed or reshuffled, and fails on a short last batch. With it, the loss is the
mean of the micro-batch means, not the mean over the update's tokens. So here the ranks of a group load the same rows,
each keeps its slice of the sequence, and each micro-batch is weighted as in an unsplit run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from torch.nn.functional import pad

from expspec.core.errors import RuleViolation
from expspec.plan.layer_types import LINEAR, family
from expspec.plan.rules.sequence_parallel import FIELD, SEQUENCE_PARALLEL, unsplittable_layers
from expspec.runtime.compat.types import Arguments, Trainer
from expspec.runtime.compat.ulysses import allow_recurrent_layers
from expspec.runtime.engine.linear_attention import ROW_BOUNDS, ROW_INDEX, split_layers
from expspec.runtime.wrapping import overridden

IGNORED = -100
# Their attention gets no positions unless the model is given those of the text before the three rotary axes.
_NEEDS_TEXT_POSITIONS = ("qwen2_vl", "qwen2_5_vl")


def parallelism(size: int, replicas: int, attention: str) -> ParallelismConfig:
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation=attention)
    return ParallelismConfig(sp_backend="deepspeed", sp_size=size, dp_shard_size=replicas, sp_handler=handler)


def adapt_model(model: Any) -> bool:
    """Do what DeepSpeed's attention leaves undone. Returns whether the model has linear-attention layers."""
    model_family = family({"model_type": model.config.model_type})
    layers = getattr(model.config.get_text_config(), "layer_types", None) or []
    for message, fix in unsplittable_layers(model_family, layers):
        raise RuleViolation(SEQUENCE_PARALLEL.fail(message, fix=fix, field=FIELD))
    if model_family in _NEEDS_TEXT_POSITIONS:
        model.get_decoder().register_forward_pre_hook(_with_text_positions, with_kwargs=True)
    return LINEAR in layers and split_layers(model) >= layers.count(LINEAR)


def _with_text_positions(decoder: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Without images, a token has the same position on every axis."""
    if not decoder.training:
        return None
    return arguments, keywords | {"position_ids": keywords["position_ids"].expand(4, -1, -1)}


def _weighs_passes_equally(model: Any) -> bool:
    """Whether an unsplit run's loss is the mean of its passes' means, as for most vision-language models."""
    return hasattr(model.config, "vision_config") and not getattr(model, "accepts_loss_kwargs", True)


@dataclass
class PartOfEachRow:
    """A collator that pads a batch to `rows` rows and to a length divisible by `parts`, and keeps one slice of it.

    With `keeps_bounds`, a packed batch also says where its rows start. Attention finds that from the positions.
    """

    collate: Callable[[list[Any]], dict[str, torch.Tensor]]
    rows: int
    part: int
    parts: int
    keeps_bounds: bool = False

    def __call__(self, examples: list[Any]) -> dict[str, torch.Tensor]:
        batch = self.collate(examples)
        rows, length = batch["input_ids"].shape
        padding = (0, -length % self.parts, 0, self.rows - rows)
        positions = batch["position_ids"]
        whole = {
            "input_ids": pad(batch["input_ids"], padding),
            "position_ids": pad(positions, padding),
            # Shifted before the cut, since the last token of a part predicts the first of the next.
            "shift_labels": pad(pad(batch["labels"][:, 1:], (0, 1), value=IGNORED), padding, value=IGNORED),
        }
        own = {name: tensor.chunk(self.parts, dim=1)[self.part].contiguous() for name, tensor in whole.items()}
        if self.keeps_bounds and "seq_idx" in batch:  # the padding joins the last row
            index, bounds, added = batch["seq_idx"], batch["cu_seq_lens_q"], padding[1]
            own[ROW_INDEX] = pad(index, (0, added), value=int(index[0, -1]))
            own[ROW_BOUNDS] = bounds.masked_fill(bounds == length, length + added)
        return own


class UlyssesMixin(Trainer):
    """Splits each row across the ranks of a sequence-parallel group, and weights each pass as DDP would."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._has_linear_attention = adapt_model(self.model)
        if self._has_linear_attention:
            allow_recurrent_layers(self.accelerator)

    def get_train_dataloader(self) -> Any:
        accelerator, size = self.accelerator, self.get_sp_size()
        replica, part = divmod(accelerator.process_index, size)
        rows = self.args.per_device_train_batch_size
        collator = PartOfEachRow(self.data_collator, rows, part, size, keeps_bounds=self._has_linear_attention)
        accelerator.deepspeed_ulysses_dl_adapter = lambda loader, _: loader
        as_replica = {"num_processes": accelerator.num_processes // size, "process_index": replica}
        with overridden(self, data_collator=collator), overridden(accelerator.state, **as_replica):
            return super().get_train_dataloader()

    def set_initial_training_values(self, args: Arguments, dataloader: Any) -> Any:
        """Count steps without sequence parallelism, by whose size the trainer would multiply them."""
        batch = self.get_total_train_batch_size(args)
        with overridden(self, get_sp_size=lambda: 1, get_total_train_batch_size=lambda _: batch):
            return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, *arguments: Any) -> Any:
        batches, items = super().get_batch_samples(*arguments)
        if _weighs_passes_equally(self.model):
            self._pass_weights = [1.0] * len(batches)
        elif batches:
            own = torch.stack([(batch["shift_labels"] != IGNORED).sum() for batch in batches])
            size = self.get_sp_size()
            tokens = self.accelerator.gather(own.to(self.args.device)).view(-1, size, len(batches)).sum(dim=1)
            mine = tokens[self.accelerator.process_index // size]
            among = tokens if self.args.average_tokens_across_devices else mine
            self._pass_weights = (mine * among.numel() / among.sum().clamp(min=1)).tolist()
        return batches, items

    def compute_loss(self, *arguments: Any, **keywords: Any) -> Any:
        loss = super().compute_loss(*arguments, **keywords)
        return loss * self._pass_weights.pop(0) if self.model.training else loss
