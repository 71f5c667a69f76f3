"""`trainer` and `callbacks`: the user's own classes, imported from the verified copy."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import trl
from transformers import TrainerCallback

from expspec.core.errors import RuleViolation
from expspec.core.text import closest, join_words
from expspec.features.own_code.rules import RIGHT_KIND, not_a_subclass
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.methods import method_of
from expspec.runtime.compat.trainer import overrides, own_classes
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Build, Declared, Feature, Job
from expspec.runtime.setup.rewards import blamed
from expspec.spec.pins import Function

_MAY_STOP = ("on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end")
_OPTIMIZER_FIELDS = ("optimizer", "learning_rate", "weight_decay")
_SCHEDULE_FIELDS = ("schedule", "warmup_steps", "warmup_ratio")


class TrainerClass(Feature[Trainer]):
    """Puts the user's class between TRL's trainer and expspec's mixins."""

    def applies(self) -> bool:
        return self.spec.trainer is not None

    def configure(self, build: Build) -> None:
        section, method = self.spec.trainer, method_of(self.spec)
        assert section is not None
        kind = _subclass(self.job, "trainer", section, method.trainer_class)
        if kind is not getattr(trl, method.trainer_class):
            build.mixins.insert(0, kind)
        if section.config is None:
            return
        build.config_class = _subclass(self.job, "trainer.config", section.config, method.config_class)
        fields = [field.name for field in dataclasses.fields(build.config_class)]
        if unknown := next((name for name in section.config.args if name not in fields), None):
            match = closest(unknown, fields)
            fix = f"Did you mean `{match}`?" if match else "Declare it, and decorate the class with `@dataclass`."
            message = f"`{section.config.symbol}` has no field `{unknown}`."
            raise RuleViolation(RIGHT_KIND.fail(message, fix=fix, field="trainer.config.args"))
        build.arguments |= section.config.args

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        section = self.spec.trainer
        assert section is not None
        observed: dict[str, Any] = {"trainer.args": Declared(section.args)}
        observed |= {f"trainer.functions.{name}.args": Declared(part.args) for name, part in section.functions.items()}
        if not isinstance(trainer, self.job.function("trainer")):
            observed["trainer"] = type(trainer).__name__
        if section.config:  # `__post_init__` may convert them
            observed["trainer.config.args"] = Declared(section.config.args)
        return observed


class TrainerArguments(Feature[Trainer]):
    """Passes `trainer.args` and `trainer.functions`, and checks that the class can be combined with the mixins."""

    def applies(self) -> bool:
        return self.spec.trainer is not None

    def configure(self, build: Build) -> None:
        section = self.spec.trainer
        assert section is not None
        kind = self.job.function("trainer")
        with blamed(section.symbol, "trainer.args"):
            own = _with_dataclasses(kind, section.args)
        own |= {name: self._function(f"trainer.functions.{name}", part) for name, part in section.functions.items()}
        usual = inspect.signature(getattr(trl, method_of(self.spec).trainer_class).__init__).parameters
        _require_constructor(kind, ["args", *(name for name in build.keywords if name in usual)], list(own))
        _require_distinct_names(kind, [mixin for mixin in build.mixins if mixin is not kind])
        build.keywords |= own

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        """A subclass that builds the optimizer or the scheduler may use the spec's values in any way."""
        fields: list[str] = []
        if overrides(trainer, "create_optimizer", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs"):
            fields += _OPTIMIZER_FIELDS
        if overrides(trainer, "create_scheduler", "create_optimizer_and_scheduler"):
            fields += _SCHEDULE_FIELDS
        return {f"train.{name}": Declared(getattr(self.spec.train, name)) for name in fields}

    def _function(self, field: str, section: Function) -> Any:
        target = self.job.function(field)
        if inspect.isclass(target):
            with blamed(section.symbol, field):
                return target(**_with_dataclasses(target, section.args))
        return functools.partial(target, **section.args) if section.args else target


class Callbacks(Feature[Trainer]):
    def applies(self) -> bool:
        return bool(self.spec.callbacks) and self.job.record.has_plan  # `expspec eval` trains nothing

    def configure(self, build: Build) -> None:
        """Import them now. A file that seeds a generator when it is imported must not reseed the training."""
        self.targets = [self.job.function(f"callbacks.{index}") for index in range(len(self.spec.callbacks))]

    def attach(self, trainer: Trainer) -> None:
        """Put them before expspec's own, which then see what they did to the model and to `control`."""
        self.callbacks = [self._built(index, trainer) for index in range(len(self.targets))]
        live = trainer.callback_handler.callbacks
        first = next((i for i, other in enumerate(live) if type(other).__module__.startswith("expspec.")), len(live))
        live[first:first] = self.callbacks
        for index, callback in enumerate(self.callbacks):
            for event in _MAY_STOP:
                setattr(callback, event, self._noting_stop(index, getattr(callback, event)))
            given = {"model": trainer.model, "processing_class": trainer.processing_class}
            callback.on_init_end(trainer.args, trainer.state, trainer.control, **given)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        observed: dict[str, Any] = {}
        for index, (section, callback) in enumerate(zip(self.spec.callbacks, self.callbacks, strict=True)):
            observed[f"callbacks.{index}.args"] = Declared(section.args)
            if not any(live is callback for live in trainer.callback_handler.callbacks):
                observed[f"callbacks.{index}"] = None
        return observed

    def _noting_stop(self, index: int, handler: Callable[..., Any]) -> Callable[..., Any]:
        """The handler, which now also records that it ended the training. Such a run is complete, with a warning."""

        @functools.wraps(handler)
        def noting(args: Arguments, state: State, control: Control, **keywords: Any) -> Any:
            was_stopping, step = control.should_training_stop, state.global_step
            result = handler(args, state, control, **keywords)
            if (result or control).should_training_stop and not was_stopping and step < state.max_steps:
                message = (
                    f"`{self.spec.callbacks[index].symbol}` ended the run at step {step:,} of {state.max_steps:,}."
                )
                fix = "This is expected if it is meant to stop early."
                self.job.writer.report(JOB_RUNS.warn(message, fix=fix, field=f"callbacks.{index}", observed=step))
            return result

        return noting

    def _built(self, index: int, trainer: Trainer) -> Any:
        section, target, field = self.spec.callbacks[index], self.targets[index], f"callbacks.{index}"
        if inspect.isclass(target) and not issubclass(target, TrainerCallback):
            raise RuleViolation(not_a_subclass(section.symbol, "TrainerCallback", _kind_of(target), field))
        if callable(target) and not isinstance(target, TrainerCallback):
            given = {"trainer": trainer} if "trainer" in inspect.signature(target).parameters else {}
            with blamed(section.symbol, field):
                target = target(**given, **_with_dataclasses(target, section.args))
        elif section.args:
            message = f"`{section.symbol}` is an instance already, so it takes no `args`."
            raise RuleViolation(RIGHT_KIND.fail(message, fix="Remove them, or name its class.", field=f"{field}.args"))
        if not isinstance(target, TrainerCallback):
            message = (
                f"`{section.symbol}` gives a {type(target).__name__}, which is not a transformers.TrainerCallback."
            )
            raise RuleViolation(RIGHT_KIND.fail(message, fix="Return a callback.", field=f"{field}.function"))
        return target


def _with_dataclasses(target: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with each mapping made into the dataclass that its parameter is annotated with."""
    try:
        hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError, AttributeError):  # an annotation that exists only for type checkers
        hints = {}
    converted = dict(args)
    for name, value in args.items():
        kinds = [kind for kind in typing.get_args(hints.get(name)) or [hints.get(name)] if kind is not type(None)]
        if isinstance(value, Mapping) and len(kinds) == 1 and dataclasses.is_dataclass(kind := kinds[0]):
            converted[name] = typing.cast(type, kind)(**_with_dataclasses(kind, value))
    return converted


def _subclass(job: Job, field: str, section: Function, base: str) -> type:
    kind = job.function(field)
    if not (inspect.isclass(kind) and issubclass(kind, getattr(trl, base))):
        raise RuleViolation(not_a_subclass(section.symbol, base, _kind_of(kind), field))
    return kind


def _kind_of(value: Any) -> str:
    if not inspect.isclass(value):
        return f"is a {type(value).__name__}"
    bases = [base.__name__ for base in value.__bases__ if base is not object]
    return f"derives from {join_words(bases, 'and')}" if bases else "has no base class"


def _require_constructor(kind: type, usual: list[str], own: list[str]) -> None:
    """Fail unless the class can be called with these keywords. `**kwargs` are taken to go to the next base class."""
    name, accepted = kind.__name__, set[str]()
    for base in (base for base in kind.__mro__[:-1] if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        missing = [each.name for each in named if each.default is each.empty and each.name not in (*usual, *own)]
        if missing and not accepted:
            message = f"`{name}` needs the argument `{missing[0]}`."
            raise RuleViolation(RIGHT_KIND.fail(message, fix="Give it in `trainer.args`.", field="trainer"))
        accepted |= {"self", *(each.name for each in named)}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
        if base in own_classes(kind):  # it may pop any name from `kwargs`
            accepted |= set(own)
    if refused := [keyword for keyword in own if keyword not in accepted]:
        message = f"`{name}` takes no argument `{refused[0]}`."
        raise RuleViolation(RIGHT_KIND.fail(message, fix="Correct or remove it.", field="trainer.args"))
    if refused := [keyword for keyword in usual if keyword not in accepted]:
        message = f"`{name}` takes no argument `{refused[0]}`, which this spec needs."
        fix = "Add `**kwargs` to its `__init__`, and pass them on to `super().__init__`."
        raise RuleViolation(RIGHT_KIND.fail(message, fix=fix, field="trainer"))


def _require_distinct_names(kind: type, mixins: list[type]) -> None:
    """Fail if a mixin would hide a method that the user's class adds to TRL's."""
    own = own_classes(kind)
    inherited = {name for base in kind.__mro__ if base not in own for name in vars(base)}
    added = {name for base in own for name, member in vars(base).items() if inspect.isfunction(member)} - inherited
    if hidden := sorted(name for name in added if any(hasattr(mixin, name) for mixin in mixins)):
        message = f"`{kind.__name__}` defines `{hidden[0]}`, and so does a part of expspec that this spec uses."
        raise RuleViolation(RIGHT_KIND.fail(message, fix="Rename the method.", field="trainer"))
