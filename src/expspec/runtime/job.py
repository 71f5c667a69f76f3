"""One launch of a plan, and the interface of the features that set up its trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.plan.plan import Plan, plan_from_json
from expspec.record.events import Begin, InputsFound, Stop
from expspec.record.reader import Record, read_record
from expspec.runtime.compat.types import Trainer
from expspec.runtime.pinned import PinnedInputs
from expspec.runtime.recorder import Recorder
from expspec.runtime.usercode import PinnedCode, pinned_function
from expspec.runtime.writer import RankWriter
from expspec.sources.rows import Row
from expspec.spec.model import Spec
from expspec.spec.pins import Function

if TYPE_CHECKING:
    from expspec.runtime.checkpoints import Checkpoints


@dataclass
class Job:
    """One launch. `inputs` says where `prepare` found each source, and `record` is the record as `prepare` left it."""

    run_dir: Path
    plan: Plan
    inputs: InputsFound
    record: Record
    resume_from: int
    writer: RankWriter
    recorder: Recorder = field(init=False)
    """Set once the trainer is built."""
    checkpoints: "Checkpoints" = field(init=False)
    """Set with the recorder, in a job that trains."""
    held_out_scorer: Callable[[list[Row]], Sequence[Mapping[str, Any]]] | None = None
    """Set by a feature that scores held-out rows itself. Every rank calls it with all rows, and gets all results."""
    held_out_with_tools: Callable[..., Iterator[tuple[dict[int, list[int]], dict[str, list[Any]]]]] | None = None
    """Set where the policy calls tools: it answers held-out rows, as `agents.runtime.tool_answers` describes."""
    reward_objects: dict[str, Any] = field(default_factory=dict)
    """The reward models and the instances of reward classes, by field. Each is built once."""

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
        return cls(run_dir, plan, inputs, record, segment.start.resume_from, RankWriter(run_dir))

    @property
    def spec(self) -> Spec:
        return self.plan.spec

    def path(self, name: str) -> Path:
        """The verified local copy of the source or function at this field."""
        return Path(self.inputs.paths[name])

    @cached_property
    def pinned(self) -> PinnedInputs:
        return PinnedInputs(self.plan.contract, self.inputs)

    @cached_property
    def code(self) -> PinnedCode:
        return PinnedCode.of(self.plan.contract, self.inputs)

    def function(self, name: str) -> Any:
        """The function or class at this field of the spec, imported from the verified copy."""
        section = self.plan.contract.pinned[name]
        assert isinstance(section, Function)
        return pinned_function(self.code, self.inputs, name, section)


@dataclass(frozen=True)
class Declared:
    """A value that `observe` copies from the spec because no live object shows it. Reports label it "declared"."""

    value: Any


@dataclass(frozen=True)
class PartSizes:
    """Row counts for each dataset of `data.train`: in its files, after `fraction`, and in one epoch."""

    rows: list[int]
    kept: list[int]
    in_epoch: list[int]


@dataclass
class Build:
    """What the trainer is built from: TRL's trainer with `mixins`, given `keywords` and a config of `arguments`."""

    arguments: dict[str, Any]
    keywords: dict[str, Any] = field(default_factory=dict)
    mixins: list[type] = field(default_factory=list)
    patches: ExitStack = field(default_factory=ExitStack)
    """Context managers that stay entered until the trainer is built."""
    config_class: type | None = None
    """The user's subclass of TRL's config class, if there is one."""
    parts: PartSizes | None = None
    has_images: bool = False


T = TypeVar("T", bound=Trainer)


class Feature(Generic[T]):
    """Applies some fields of the spec to a trainer of type T, and reads back their values. It runs on every rank.

    Each subclass has a line in `assembly.FEATURE_ORDER`.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    """The entries of `compat.check.NEEDS` that it uses, beyond those of every job."""

    def __init__(self, job: Job) -> None:
        self.job, self.spec = job, job.spec

    def applies(self) -> bool:
        return True

    def configure(self, build: Build) -> None:
        """Called before the config and the trainer are built."""

    def attach(self, trainer: T) -> None:
        """Called once the trainer is built and has its recorder. The place to add callbacks."""

    def observe(self, trainer: T) -> Mapping[str, Any]:
        """Called as training begins. Returns the value of each of its fields, by dotted path, from live objects."""
        return {}
