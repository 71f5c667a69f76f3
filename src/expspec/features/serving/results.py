"""Results of serving gates as a run stores them: one numbered JSON file per check, in `RUN_DIR/gates/`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding, Status, Table
from expspec.core.jsonio import digest_of, dumps, to_jsonable, write_atomic
from expspec.core.rules import Rule
from expspec.core.secrets import redact
from expspec.core.stored import parse_stored

FORMAT = 1
FOLDER = "gates"

STARTS = Rule(
    "server-starts",
    reason="A model that trained well can still fail to load, or take longer to load than a deployment allows.",
    fix="Read the server's log beside the result, in the run's gates folder.",
)
LOOPBACK = Rule(
    "server-on-loopback",
    reason="A server under test has no authentication, so it listens on loopback only. The gates send requests only "
    "to a port that a process they started is listening on.",
    fix="Pass `{host}` and `{port}` to the program.",
)
IN_TIME = Rule(
    "requests-in-time",
    reason="A server that answers one request can be too slow for many at once.",
    fix="Serve on faster hardware, shorten the replies, or change `serve.gates`.",
)
REPLIES = Rule(
    "replies-well-formed",
    reason="A reply with status 200 can still be empty, truncated, or in the wrong format.",
    fix="Read the server's log. A truncated reply needs a higher `serve.gates.max_completion_tokens`.",
)
SURVIVES = Rule(
    "server-stays-healthy",
    reason="A server can answer every request and then crash, or stay up after its engine has died.",
    fix="Read the end of the server's log beside the result, in the run's gates folder.",
)
GATES_CURRENT = Rule(
    "gates-current",
    reason="A gate result applies only to the weights, code, hardware and gate settings that were tested. After a "
    "change to any of them it is stale.",
    fix="Run `expspec serve` again, on the machine that serves.",
)
GATES = {rule.id: rule for rule in (STARTS, LOOPBACK, IN_TIME, REPLIES, SURVIVES)}


def about_training(findings: Iterable[Finding]) -> list[Finding]:
    """Drop the findings about serving, which say nothing about training."""
    return [finding for finding in findings if finding.rule not in (*GATES, GATES_CURRENT.id)]


@dataclass(frozen=True)
class Outcome:
    """One gate's result. `gate` is a rule's id."""

    gate: str
    passed: bool
    message: str
    asked: str
    observed: str

    def finding(self) -> Finding:
        status: Status = "pass" if self.passed else "fail"
        return GATES[self.gate].finding(
            status, self.message, field="serve.gates", expected=self.asked, observed=self.observed
        )


@dataclass(frozen=True)
class Binding:
    """What a result was measured on.

    `weights` and `code` map names to SHA-256; `settings` has `serve` by dotted path.
    """

    weights: Mapping[str, str | None]
    code: Mapping[str, str | None]
    hardware: Mapping[str, Any]
    settings: Mapping[str, Any]

    @property
    def digests(self) -> dict[str, str]:
        return {name: digest_of(part) for name, part in vars(self).items()}


@dataclass(frozen=True)
class GateResult:
    """One run of the gates. `serve` is the spec's section; its paths start at `root`, which is relative to the run."""

    time: str
    serve: Mapping[str, Any]
    root: str
    binding: Binding
    outcomes: Sequence[Outcome]
    figures: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether every gate ran and passed."""
        return all(o.passed for o in self.outcomes) and {o.gate for o in self.outcomes} == GATES.keys()

    def table(self, title: str, mark: str = "ok") -> Table:
        rows = [(o.gate, o.asked, o.observed, mark if o.passed else "FAILED") for o in self.outcomes]
        return Table(title, ("gate", "asked", "observed", ""), rows)

    def to_json(self) -> dict[str, Any]:
        return to_jsonable({"format": FORMAT, **asdict(self), "digests": self.binding.digests})

    @classmethod
    def from_json(cls, data: Any) -> "GateResult":
        """Raises ValueError on anything that `to_json` did not write."""
        result = parse_stored(cls, data)
        outcomes = result.outcomes
        if data.get("format") != FORMAT or any(outcome.gate not in GATES for outcome in outcomes):
            raise ValueError("unknown format")
        if not result.passed and all(outcome.passed for outcome in outcomes):
            raise ValueError("a gate is missing")
        return result


def numbered_files(run_dir: Path, suffix: str = ".json") -> list[Path]:
    """The results, or the logs, oldest first."""
    files = (path for path in (run_dir / FOLDER).glob(f"*{suffix}") if re.fullmatch(r"[0-9]{1,9}", path.stem))
    return sorted(files, key=lambda path: int(path.stem))


def claim_log(run_dir: Path) -> Path:
    """Create the next numbered log, which reserves that number for this check."""
    (run_dir / FOLDER).mkdir(exist_ok=True)
    number = max((int(path.stem) for path in (*numbered_files(run_dir), *numbered_files(run_dir, ".log"))), default=0)
    while True:
        number += 1
        path = run_dir / FOLDER / f"{number}.log"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        return path


def write_result(log: Path, result: GateResult) -> None:
    content = result.to_json()
    write_atomic(log.with_suffix(".json"), dumps(content | {"outcomes": redact(content["outcomes"])}, indent=2) + "\n")


def read_result(path: Path) -> GateResult | None:
    """Read a stored result. Returns None if the file is damaged."""
    try:
        return GateResult.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError):
        return None
