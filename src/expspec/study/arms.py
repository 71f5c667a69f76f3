"""From the runs, specs and scores that a user names to the arms that are compared."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words
from expspec.features.evaluation.checks import SCORE_MET
from expspec.features.evaluation.outside_scores import read_judgements
from expspec.features.evaluation.scores import Item
from expspec.features.evaluation.settings import outside_setup
from expspec.features.evaluation.summaries import Summary, held_out
from expspec.features.serving.results import about_training
from expspec.plan.plan import PLAN, contract_at
from expspec.record.events import Export
from expspec.record.names import RECORD
from expspec.record.reader import read_record
from expspec.spec.loader import Contract
from expspec.spec.study import Study
from expspec.study.confounds import Side, varied
from expspec.verify.run import verify

VERIFIED = Rule(
    "runs-verified",
    reason="A run that broke its contract is not the arm that it claims to be, and is left out of a comparison. One "
    "that only missed a score in `expect` stays in, since leaving out low scores would flatter its arm.",
    fix="Run `expspec verify` on it, and launch it again.",
)


@dataclass(frozen=True)
class Entrant:
    """A run, or a spec that stands for one. `passes` are the evaluations of its final weights under `setup`."""

    name: str
    contract: Contract
    aliases: Sequence[str] = ()
    run_dir: Path | None = None
    arm: str | None = None
    seed: str = ""
    setup: Mapping[str, Any] | None = None
    scorer: str | None = None
    passes: Sequence[Sequence[Item]] = ()

    @property
    def side(self) -> Side:
        return Side(self.name, self.contract, self.setup)


@dataclass
class Arm:
    name: str
    values: Mapping[str, Any]
    entrants: list[Entrant] = field(default_factory=list)

    @property
    def runs(self) -> dict[str, list[Sequence[Item]]]:
        """The passes of each seed. Two runs of one seed are one run made twice, and no replicate."""
        seeds: dict[str, list[Sequence[Item]]] = {}
        for entrant in self.entrants:
            for items in entrant.passes:
                seeds.setdefault(entrant.seed, []).append(items)
        return seeds


def gather(paths: Sequence[Path], study: Study | None) -> tuple[list[Entrant], list[Finding], list[Path]]:
    """The entrants, what was found on the way, and the runs that are left out."""
    entrants, findings, left_out = [], [], []
    once = {found.resolve(): found for path in paths for found in _expanded(path)}
    for path in once.values():
        contract, is_run = contract_at(path), (path / RECORD).is_file()
        aliases = (contract.spec.name, path.name, path.stem)
        entrant = Entrant(display_path(path), contract, aliases, path if is_run else None, seed=str(contract.spec.seed))
        finding = _verified(contract, path) if is_run else None
        findings += [finding] if finding else []
        if finding and finding.observed == "fail":
            left_out.append(path)
        else:
            entrants.append(entrant)
    if study is None:
        return entrants, findings, left_out
    if not paths:
        cells = ((cell, str(cell.contract.spec.seed)) for cell in study.cells)
        return [Entrant(c.name, c.contract, (c.arm, c.name), arm=c.arm, seed=seed) for c, seed in cells], [], []
    launched = {entrant.contract.digest for entrant in entrants} | {contract_at(path).digest for path in left_out}
    if missing := [cell.name for cell in study.cells if cell.contract.digest not in launched]:
        findings.append(
            VERIFIED.warn(f"The study has no run for {join_words(missing, 'and')}.", fix="Launch the rest.")
        )
    return [_placed(entrant, study) for entrant in entrants], findings, left_out


def with_own_scores(entrants: Sequence[Entrant], scorer: str | None) -> tuple[list[Entrant], list[str]]:
    """Each run with its last step's scores, under the setup that most runs share; and the other scorers' names."""
    finals = [_finals(entrant.run_dir) if entrant.run_dir else [] for entrant in entrants]
    names = list(dict.fromkeys(summary.scorer for own in finals for summary in own))
    if scorer is not None and scorer not in names:
        fix = f"They have scores by {join_words(names, 'and')}." if names else "Add some with `expspec eval`."
        raise ExpspecError(f"No run has final scores by `{scorer}`.", fix=fix)
    finals = [[summary for summary in own if scorer in (None, summary.scorer)] for own in finals]
    setups = Counter(canonical(summary.setup) for own in finals for summary in own)
    scorers = Counter(name for own in finals for name in {summary.scorer for summary in own})
    scored = []
    for entrant, own in zip(entrants, finals, strict=True):
        if best := max(own, key=lambda s: (setups[canonical(s.setup)], scorers[s.scorer]), default=None):
            machines = [best.setup["eval.hardware"]] if "eval.hardware" in best.setup else []
            hardware = {"eval.hardware": ", ".join([*machines, *best.devices])} if best.devices else {}
            entrant = replace(entrant, setup={**best.setup, **hardware}, scorer=best.scorer, passes=best.passes)
        scored.append(entrant)
    return scored, [name for name in names if name not in {entrant.scorer for entrant in scored}]


def with_file_scores(entrants: Sequence[Entrant], path: Path) -> tuple[list[Entrant], list[str]]:
    """The entrants with a file's scores, and the names in the file that match none of them."""
    scored, used, unknown = list[Entrant](), set[str](), list[str]()
    for judged in read_judgements(path):
        if judged.arm is None:
            raise ExpspecError(
                "A row has no `arm`.", fix="Add that column, with arms' or specs' names.", file=display_path(path)
            )
        named = [entrant for entrant in entrants if judged.arm in (entrant.name, entrant.arm, *entrant.aliases)]
        owner = next((entrant for entrant in named if entrant.seed == judged.seed), named[0] if named else None)
        if owner is None:
            unknown.append(judged.arm)
            continue
        setup, seed = outside_setup(owner.contract, judged.declared), judged.seed or owner.seed
        others = [entrant for entrant in scored if entrant.contract is owner.contract and entrant.setup != setup]
        name = f"{owner.name} ({', '.join(judged.declared.values()) or 'undeclared'})" if others else owner.name
        scored.append(replace(owner, name=name, seed=seed, setup=setup, scorer="outside", passes=[judged.items]))
        used.add(owner.name)
    if not scored:
        known = join_words(dict.fromkeys(entrant.arm or entrant.aliases[0] for entrant in entrants), "and")
        message = f"The file has scores for {join_words(dict.fromkeys(unknown), 'and')}, and none for these runs."
        raise ExpspecError(message, fix=f"In the column `arm`, write {known}.", file=display_path(path))
    order = {id(entrant.contract): index for index, entrant in enumerate(entrants)}
    every = [*scored, *(entrant for entrant in entrants if entrant.name not in used)]
    return sorted(every, key=lambda entrant: order[id(entrant.contract)]), list(dict.fromkeys(unknown))


def arms_of(entrants: Sequence[Entrant], vary: Sequence[str]) -> list[Arm]:
    """Entrants that agree in the varied fields are one arm."""
    arms: dict[str, Arm] = {}
    for entrant in entrants:
        values = varied(entrant.side, vary)
        name = entrant.arm or re.sub(r"-s\d+$", "", entrant.contract.spec.name)
        arms.setdefault(canonical(values), Arm(name, values)).entrants.append(entrant)
    names = Counter(arm.name for arm in arms.values())
    return [arm if names[arm.name] == 1 else replace(arm, name=arm.entrants[0].name) for arm in arms.values()]


def _expanded(path: Path) -> Iterator[Path]:
    """A folder of runs stands for the runs in it."""
    if not path.exists():
        raise ExpspecError(
            f"{display_path(path)} does not exist.", fix="Give runs, folders of runs, specs, or a study file."
        )
    is_one = not path.is_dir() or (path / RECORD).exists() or (path / PLAN).exists()
    yield from ([] if is_one else sorted(record.parent for record in path.glob(f"*/{RECORD}"))) or [path]


def _verified(contract: Contract, run_dir: Path) -> Finding:
    findings = about_training(verify(contract, run_dir).findings)
    problems = [finding for finding in findings if finding.rule != SCORE_MET.id]
    if failure := next((finding for finding in problems if finding.status == "fail"), None):
        return VERIFIED.warn(
            f"{display_path(run_dir)} failed verify, and is left out: {failure.message}", observed="fail"
        )
    if gap := next((finding for finding in problems if finding.status == "unverified"), None):
        message = f"{display_path(run_dir)} is compared though it is unverified: {gap.message}"
        return VERIFIED.warn(message, fix=gap.fix, observed="unverified")
    return VERIFIED.ok(f"{display_path(run_dir)} is verified.", observed="pass")


def _placed(entrant: Entrant, study: Study) -> Entrant:
    same = [cell for cell in study.cells if cell.contract.digest == entrant.contract.digest]
    named = [cell for cell in same if cell.contract.spec.name == entrant.contract.spec.name]
    return replace(entrant, arm=(named or same)[0].arm) if same else entrant


def _finals(run_dir: Path) -> list[Summary]:
    record = read_record(run_dir)
    export = record.last(Export) if record else None
    return [series[-1] for series in held_out(run_dir) if export and series[-1].step == export.step]
