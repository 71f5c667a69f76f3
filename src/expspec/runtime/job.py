"""One launch of a plan, and the features that it is assembled from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from expspec.core.discovery import modules_of
from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.plan.plan import Plan, plan_from_json
from expspec.record.events import Begin, InputsFound, Stop
from expspec.record.reader import Record, read_record
from expspec.runtime.journal import Journal
from expspec.runtime.pinned import PinnedInputs
from expspec.runtime.usercode import PinnedCode
from expspec.spec.model import Spec
from expspec.spec.pins import Function


@dataclass
class Job:
    """`inputs` is the event in which `prepare` said where each checked source lies; `record` is as it was then."""

    run_dir: Path
    plan: Plan
    inputs: InputsFound
    record: Record
    resume_from: int
    journal: Journal

    @classmethod
    def open(cls, run_dir: Path) -> "Job":
        record = read_record(run_dir)
        segment = record.segments[-1] if record and record.segments else None
        inputs = segment.last(InputsFound) if segment else None
        if record is None or segment is None or inputs is None or segment.last(Begin) or segment.last(Stop):
            raise ExpspecError(
                f"{display_path(run_dir)} is not prepared for a launch.", fix="Start the job with launch.sh."
            )
        plan = plan_from_json(segment.start.plan, record.path)
        return cls(run_dir, plan, inputs, record, segment.start.resume_from, Journal(run_dir))

    @property
    def spec(self) -> Spec:
        return self.plan.spec

    def path(self, name: str) -> Path:
        """The checked local copy of the source or function at this field."""
        return Path(self.inputs.paths[name])

    @cached_property
    def pinned(self) -> PinnedInputs:
        return PinnedInputs(self.plan.contract, self.inputs)

    @cached_property
    def code(self) -> PinnedCode:
        return PinnedCode(self.inputs.code, self.inputs.roots)

    def function(self, name: str) -> Any:
        """The function or class at this field of the spec, from the copy that was checked."""
        section = self.plan.contract.pinned[name]
        assert isinstance(section, Function)
        return getattr(self.code.load(name, self.path(name), Path(self.inputs.tops[name])), section.symbol)


@dataclass(frozen=True)
class Declared:
    """What `observe` returns for a field that no live object shows, so that the report does not call it observed."""

    value: Any


@dataclass
class Build:
    """The makings of the trainer: `trainer_class(args=config_class(**arguments), **keywords)`."""

    config_class: type
    trainer_class: type
    arguments: dict[str, Any]
    keywords: dict[str, Any] = field(default_factory=dict)


class Feature:
    """Carries out some fields of the spec, and observes them.

    Every subclass in `runtime/features/` takes part where it `applies`, in rising `order`, on every rank.
    """

    order: ClassVar[int] = 50

    def __init__(self, job: Job) -> None:
        self.job, self.spec = job, job.spec

    def applies(self) -> bool:
        return True

    def configure(self, build: Build) -> None:
        """Before the config and the trainer are made."""

    def attach(self, trainer: Any) -> None:
        """After the trainer is made and before the recorder wraps it: the place to add callbacks."""

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        """As training begins: the value of each of the feature's fields, by dotted path, read from live objects."""
        return {}


def features_of(job: Job) -> list[Feature]:
    classes = [
        member
        for module in [
            *modules_of("expspec.runtime.setup"),
            *(m for m in modules_of("expspec.features", skip=("gates", "standalone")) if "runtime" in m.__name__),
        ]
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Feature) and member.__module__ == module.__name__
    ]
    features = [feature(job) for feature in sorted(classes, key=lambda feature: feature.order)]
    return [feature for feature in features if feature.applies()]
