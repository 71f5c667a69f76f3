"""The events of a run record, one frozen model for each kind.

A reader ignores keys and kinds that it does not know, so a later release may add both. An event that does not fit its
model is a damaged line.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from expspec.core.findings import Finding

FORMAT = 1


def _without_zero_byte(path: str) -> str:
    if "\0" in path:
        raise ValueError("contains a zero byte")
    return path


Natural = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Flag = Annotated[bool, Field(strict=True)]
PathText = Annotated[str, AfterValidator(_without_zero_byte)]
# JSON has no NaN or infinity, so the record writes them as text.
Number = Annotated[float, Field(strict=True), BeforeValidator(lambda v: float(v) if v in ("nan", "inf", "-inf") else v)]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Amount = Natural | Finite


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


class Event(Part):
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if kind is not None:
            cls.kind = kind
            KINDS[kind] = cls


KINDS: dict[str, type[Event]] = {}


class StepEvent(Event):
    """An event that belongs to a step. It is discarded if the run resumes from an earlier step."""

    step: Natural


class Release(Part):
    version: str | None = None
    sha256: str | None = None
    commit: str | None = None


class ShorterRun(Part):
    """The length and the digest that a run had before it was extended."""

    steps: Natural
    digest: str


class Start(Event, kind="start"):
    """The first event of each launch. A script that uses the callback has no `plan`."""

    format: Natural
    time: str | None = None
    expspec: Release = Release.model_construct()
    python: str | None = None
    platform: str | None = None
    packages: dict[str, str | None] = {}
    plan: dict[str, Any] | None = None
    resume_from: Natural = 0
    extends: ShorterRun | None = None


class InputsFound(Event, kind="inputs"):
    """The path, hash and size of each pinned source and function, by spec field.

    `rows` and `row_hashes` describe the rows that came out of a dataset's shaping. `function_outputs` names the cached
    result of its `filter` and `map`.
    """

    paths: dict[str, PathText] = {}
    tops: dict[str, PathText] = {}
    roots: dict[str, list[PathText]] = {}
    code: dict[PathText, str] = {}
    stamps: dict[str, str] = {}
    has_image_files: Flag = False
    files: dict[str, list[PathText]] = {}
    rows: dict[str, Natural] = {}
    row_hashes: dict[str, str] = {}
    function_outputs: dict[str, str] = {}
    with_images: list[str] = []
    with_untrained_turns: list[str] = []
    hashes: dict[str, str] = {}
    identities: dict[str, Any] = {}


class Lineage(Event, kind="lineage"):
    models: list[dict[str, Any]]


class MemoryEstimate(Event, kind="estimate"):
    """The estimated memory of one device, in bytes. The `host_` figures are the RAM of the first node."""

    tensors: Natural | None = None
    elements: Natural | None = None
    trainable: Natural | None = None
    parts: dict[str, Amount | int] = {}
    certain: Amount | None = None
    allocated: Amount | None = None
    reserved: Amount | None = None
    peak: Amount | None = None
    loading: Amount | None = None
    host_certain: Amount | None = None
    host_peak: Amount | None = None


class MemoryPeak(Event, kind="memory"):
    """The peak memory of any rank, in bytes: `allocated` and `reserved` on a GPU, `resident` on a CPU."""

    allocated: Natural | None = None
    reserved: Natural | None = None
    resident: Natural | None = None


class StoredFinding(Part):
    rule: str
    status: Literal["pass", "warn", "fail", "unverified", "deferred"]
    message: Annotated[str, Field(min_length=1)]
    field: str | None = None
    file: str | None = None
    line: Natural | None = None
    column: Natural | None = None
    expected: Any = None
    observed: Any = None
    fix: str | None = None
    steps: tuple[Natural, Natural] | None = None
    reward: str | None = None

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls.model_validate(finding.to_json())

    def restored(self) -> Finding:
        return Finding(**dict(self))


class Noted(Event, kind="finding"):
    """A finding made during the job, which `verify` repeats."""

    finding: StoredFinding


class HealthWarning(Event, kind="warning"):
    """A health warning that the job printed. `verify` does not repeat it, but judges the whole run."""

    finding: StoredFinding


class Stop(Event, kind="stop"):
    """The job stopped early, or a rank failed."""

    step: Natural = 0
    rank: Natural | None = None
    rule: str
    message: str
    finding: StoredFinding

    @classmethod
    def of(cls, finding: Finding, **place: int) -> Self:
        return cls(**place, rule=finding.rule, message=finding.message, finding=StoredFinding.of(finding))


class Tokens(Event, kind="tokens"):
    """The data after tokenizing. GRPO has only `rows` and `longest_prompt`."""

    rows: Natural
    kept: Natural | None = None
    sequences: Natural | None = None
    truncated: Natural | None = None
    ended: Natural | None = None
    tokens: Natural | None = None
    supervised: Natural | None = None
    looked_at: Natural | None = None
    longest: Natural | None = None
    longest_prompt: Natural | None = None


class Begin(Event, kind="begin"):
    """Training starts. `observed` has each field's value in the running trainer, except those in `declared`."""

    resumed_from: Natural
    steps: Natural
    steps_per_epoch: Natural | None = None
    sequences: Natural | None = None
    ranks: Natural | None = None
    orders: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], str] = {}
    fields: list[str] = []
    observed: dict[str, Any] = {}
    declared: list[str] | None = None

    @model_validator(mode="after")
    def _intervals_are_counts(self) -> Self:
        for path in ("train.save_every", "eval.every"):
            if not isinstance(self.interval(path), int | None):
                raise ValueError(f"{path} is not a whole number")
        return self

    def interval(self, path: str) -> Any:
        """The steps between the saves or evaluations that a field such as `train.save_every` asks for, or None."""
        return self.steps_per_epoch if self.observed.get(path) == "epoch" else self.observed.get(path)


class Step(StepEvent, kind="step"):
    """One optimizer step, summed over all ranks.

    `signal` counts the tokens with a training signal; `cause` says why a step was not effective;
    `data` is a fingerprint of the rows that the step consumed.
    """

    applied: Flag
    effective: Flag
    moved: Flag
    signal: Natural
    tokens: Natural
    learning_rate: Number | None = None
    grad_norm: Number | None = None
    loss: Number | None = None
    cause: str | None = None
    data: str | None = None
    metrics: dict[str, Number] = {}


class SavedFile(Part):
    bytes: Natural
    sha256: str | None


class Checkpoint(StepEvent, kind="checkpoint"):
    files: dict[PathText, SavedFile]
    as_best: Flag = False
    """It was saved only for its held-out score, and is deleted once another step scores better."""
    temporary: Flag = False
    """It was saved only so that the job can resume, and is deleted once there is a later one or a final model."""


class WeightState(StepEvent, kind="weights"):
    """The live weights: how many frozen tensors have changed, and which classes of trainable ones have not.

    With a checkpoint it also has the checksums and counters that a resume must find, on the same `layout` of ranks.
    """

    frozen: Natural = 0
    unchecked: Natural = 0
    drifted: Natural = 0
    first_drifted: str | None = None
    unmoved: dict[str, str] | None = None
    layout: str | None = None
    trainable: str | None = None
    optimizer: str | None = None
    optimizer_step: Natural | None = None
    scheduler_step: Natural | None = None


class SamplerWatched(Event, kind="sampler"):
    """This launch compares vLLM's weights, which are in `dtype`, with the trainer's before each rollout."""

    dtype: str


class WeightSync(StepEvent, kind="sync"):
    """Before a rollout: how many sampled weights have `changed` in vLLM's dtype, and how many of them vLLM `missed`.

    `missed` is by part of the model, such as a layer, and counts those in a part where vLLM's weights are as before.
    """

    changed: Natural
    missed: dict[str, Natural] = {}


class Pause(StepEvent, kind="pause"):
    """The job was asked to stop, and saved this step."""


class Export(StepEvent, kind="export"):
    """The final model, with the SHA-256 of each of its files. With `eval.export: best`, `step` may not be the last."""

    files: dict[PathText, str]


class Evaluated(StepEvent, kind="evaluation"):
    """Held-out scores. `sha256` is the hash of the file with the per-item scores."""

    sha256: str
    dataset: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """The set's name in `data.extra_eval`, or None for the main held-out set."""
    scorer: str | None = None
    mean: Number | None = None
    low: Number | None = None
    high: Number | None = None
    items: Natural | None = None
    left_out: Natural | None = None


class EvalLoss(StepEvent, kind="eval_loss"):
    """The held-out loss that a script with the callback measured."""

    loss: Number


class InvalidTask(Part):
    row: Natural
    error: str


class TaskPool(Event, kind="pool"):
    """The tasks that an environment accepted as the job started."""

    requested: Natural
    valid: Natural
    floor: Natural
    invalid: list[InvalidTask]


class EpisodeSummary(Part):
    task: int
    seed: int
    ending: str | None = None
    turns: Annotated[int, Field(strict=True, ge=0, le=10**6)]
    success: Flag = False
    error: str | None = None
    shown: int = 0
    order: str | None = None
    points: Natural = 0
    score_only: Flag = False
    rewards: list[Finite] = []
    potentials: list[Finite] = []
    shaping: list[Finite] = []
    paid: Number | None = None


class Episodes(StepEvent, kind="episodes"):
    """One rollout in an environment. `attempts` are episodes or tool calls, and `errors` are counted by their text."""

    attempts: Natural
    errors: dict[str, Natural]
    episodes: list[EpisodeSummary] = []


class Mixture(Event, kind="mixture"):
    """For each dataset of a mixture: its rows, those kept, those in an epoch, and those left after tokenizing."""

    rows: list[Natural]
    counted: Flag = False
    kept: list[Natural]
    in_epoch: list[Natural]
    usable: list[Natural]

    @model_validator(mode="after")
    def _one_figure_each(self) -> Self:
        _require_same_length(self.rows, self.kept, self.in_epoch, self.usable)
        return self


class MixtureCounts(StepEvent, kind="parts"):
    sequences: list[Natural]


class Tasks(Event, kind="tasks"):
    tasks: Natural
    categories: Annotated[list[str], Field(min_length=1)]


class Draws(StepEvent, kind="draws"):
    """The task of each group of a rollout. `split` counts the groups whose ranks got different tasks."""

    tasks: list[Natural]
    categories: list[str]
    split: Natural = 0
    how: list[str]
    replay_chance: list[Finite]
    signal: list[Flag]

    @model_validator(mode="after")
    def _one_figure_each(self) -> Self:
        _require_same_length(self.tasks, self.categories, self.how, self.replay_chance, self.signal)
        return self


class Resampling(StepEvent, kind="resampling"):
    """Dynamic sampling: of `groups`, how many had signal `at_first`, and how many after the `retries`."""

    groups: Natural
    at_first: Natural
    kept: Natural
    retries: Natural
    reward: Number | None = None


class TeacherRows(Part):
    """Statistics of the rows with one routing `value` that the teacher in the folder `scorer` scored."""

    value: str | None
    scorer: PathText | None
    rows: Natural
    tokens: Natural
    taught: Natural
    kl: Number


class TeacherScores(StepEvent, kind="teachers"):
    met: list[TeacherRows]


def _require_same_length(*columns: list[Any]) -> None:
    if len({len(column) for column in columns}) != 1 or not columns[0]:
        raise ValueError("the lists are empty, or differ in length")
