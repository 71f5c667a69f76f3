"""The `trainer` section: the user's own subclass of TRL's trainer."""

from expspec.spec.base import setting
from expspec.spec.pins import Function


class OwnTrainer(Function):
    """A subclass of the method's TRL trainer. `args` are passed to its constructor, besides the usual arguments."""

    config: Function | None = setting(
        None, doc="A subclass of the method's TRL config class. Its `args` set the fields that it adds."
    )
    functions: dict[str, Function] = setting(
        {},
        doc="Constructor arguments that are code, by name: `rollout_func`, `compute_loss_func`, `data_collator`. A "
        "class is instantiated with its `args`.",
    )
