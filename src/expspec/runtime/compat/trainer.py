"""Hooks into any transformers trainer. They patch the instance, so they also work on a trainer that the user built."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from expspec.runtime.compat.types import Arguments, Batch, Trainer
from expspec.runtime.wrapping import listen, overridden

_STACK = ("trl.trainer.", "transformers.", "expspec.", "builtins.")


def private(live: object) -> Any:
    """The object without its declared type, for access to the attributes that `check.NEEDS` lists."""
    return live


def compose(base: type, mixins: Sequence[type]) -> Callable[..., Trainer]:
    """A subclass of a TRL trainer in which each mixin wraps the ones before it."""
    return cast(Callable[..., Trainer], type(base.__name__, (*reversed(mixins), base), {}))


def own_classes(kind: type) -> list[type]:
    """The classes among a trainer's bases that come from neither TRL's stable trainers, transformers nor expspec."""
    return [base for base in kind.__mro__ if not f"{base.__module__}.".startswith(_STACK)]


def overrides(trainer: Trainer, *methods: str) -> bool:
    """Whether the user's subclass defines one of these methods."""
    return any(method in vars(base) for base in own_classes(type(trainer)) for method in methods)


def after_model_load(trainer_class: type, edit: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Inside the block, call `edit` on each model that this TRL trainer loads: the policy, and GRPO's reference."""
    module = sys.modules[trainer_class.__module__]
    load = module.create_model_from_path

    def load_and_edit(*arguments: Any, **keywords: Any) -> Any:
        model = load(*arguments, **keywords)
        edit(model)
        return model

    return overridden(module, create_model_from_path=load_and_edit)


def on_prepared_batch(trainer: Trainer, listener: Callable[[Any], None]) -> None:
    """Call `listener` with each batch as the loss would get it: on the device and, for GRPO, after the rollout."""
    listen(trainer, "_prepare_inputs", lambda batch, *_: listener(batch))


def tokenizer_of(trainer: Trainer) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def sees_images(trainer: Trainer) -> bool:
    return tokenizer_of(trainer) is not trainer.processing_class


def on_grad_norm(trainer: Trainer, listener: Callable[[Any], None]) -> None:
    """Call `listener` with each step's gradient norm. No callback is given it before the step is logged."""
    listen(trainer, "_get_grad_norm", lambda norm, *_: listener(norm))


def pending_metrics(trainer: Trainer) -> Mapping[str, list[float]]:
    """The training metrics that TRL has collected since it last logged."""
    return dict(getattr(trainer, "_metrics", {}).get("train", {}))


def add_metric(trainer: Trainer, name: str, value: float) -> None:
    """Add a value to TRL's next log entry, as `expspec/NAME`."""
    private(trainer)._metrics["train"][f"expspec/{name}"].append(value)


def use_one_gpu(args: Arguments) -> None:
    """A single process that sees several GPUs would use DataParallel, and multiply the batch size by their number."""
    private(args)._n_gpu = min(args.n_gpu, 1)


def use_current_intervals(trainer: Trainer) -> None:
    """On resume, transformers restores the checkpoint's save and logging intervals. Use this launch's instead."""
    listen(trainer, "_init_training_state", lambda _, steps, *__: trainer.state.compute_steps(trainer.args, steps))


def skip_training(trainer: Trainer) -> None:
    """transformers takes one more step when it resumes a run that has reached its last step."""
    private(trainer)._run_epoch = lambda **_: None


def save_model(trainer: Trainer, folder: Path) -> None:
    """Save as for a checkpoint, which never pushes to the Hub."""
    private(trainer).save_model(str(folder), _internal_call=True)


def save_state_dict(trainer: Trainer, folder: Path, state: Mapping[str, Any]) -> None:
    private(trainer)._save(str(folder), state_dict=state)


def replace_save(trainer: Trainer, save: Callable[[Path], None]) -> None:
    """Have `save` write the model of every checkpoint."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        save(Path(output_dir or trainer.args.output_dir))

    private(trainer).save_model = save_model


def prepare_inputs(trainer: Trainer, batch: Batch) -> Batch:
    """The batch on the trainer's device."""
    return dict(private(trainer)._prepare_inputs(batch))


def carry_column(trainer: Trainer, column: str, listener: Callable[[Sequence[Any]], None]) -> None:
    """Keep a column that the trainer would drop, and give each batch's values to `listener` instead of the model."""
    live, prepare = private(trainer), private(trainer)._prepare_inputs
    live._set_signature_columns_if_needed()
    live._signature_columns = [*live._signature_columns, column]

    def without_column(batch: Batch) -> Any:
        listener(batch.pop(column, ()))
        return prepare(batch)

    live._prepare_inputs = without_column


def loaded_from(model: Any) -> str:
    """The folder or repository that a model was loaded from; empty if it was built in memory."""
    return str(getattr(model.config, "_name_or_path", "") or "")


def attention_of(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)
