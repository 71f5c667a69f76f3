"""Loading the runs, specs and scores to compare, and grouping them into arms."""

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
from expspec.features.evaluation.summaries import Summary, finals, held_out
from expspec.features.serving.results import about_training
from expspec.plan.plan import PLAN, contract_at
from expspec.record.names import RECORD
from expspec.spec.loader import Contract
from expspec.spec.study import Study
from expspec.study.confounds import Side, varied_values
from expspec.study.opening import open_spec
from expspec.verify.run import verify

VERIFIED = Rule(
    "runs-verified",
    reason="A run that failed verification did not train what its spec says, so it is left out of a comparison. A "
    "run that only missed a score in `expect` is kept, since dropping low scores would bias its arm's mean.",
    fix="Run `expspec verify` on it, and launch it again.",
)


@dataclass(frozen=True)
class Candidate:
    """A run to compare, or a spec in place of one. `passes` are its final weights' evaluations under `setup`."""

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
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def runs(self) -> dict[str, list[Sequence[Item]]]:
        """The evaluation passes of each seed. Two runs with the same seed count as one replicate."""
        seeds: dict[str, list[Sequence[Item]]] = {}
        for candidate in self.candidates:
            for items in candidate.passes:
                seeds.setdefault(candidate.seed, []).append(items)
        return seeds


def load_candidates(
    paths: Sequence[Path], study: Study | None, flags: Sequence[str] = ()
) -> tuple[list[Candidate], list[Finding], list[Path]]:
    """Load and verify the runs and specs. Returns them, the findings, and the runs that are left out."""
    candidates, findings, left_out = [], [], []
    unique = {found.resolve(): found for path in paths for found in _expanded(path)}
    for path in unique.values():
        contract = contract_at(path) if path.is_dir() else open_spec(path, overrides=flags)
        is_run = (path / RECORD).is_file()
        aliases = (contract.spec.name, path.name, path.stem)
        candidate = Candidate(
            display_path(path), contract, aliases, path if is_run else None, seed=str(contract.spec.seed)
        )
        finding = _verify_run(contract, path) if is_run else None
        findings += [finding] if finding else []
        if finding and finding.observed == "fail":
            left_out.append(path)
        else:
            candidates.append(candidate)
    if study is None:
        return candidates, findings, left_out
    if not paths:
        cells = ((cell, str(cell.contract.spec.seed)) for cell in study.cells)
        return [Candidate(c.name, c.contract, (c.arm, c.name), arm=c.arm, seed=seed) for c, seed in cells], [], []
    launched = {candidate.contract.digest for candidate in candidates} | {contract_at(path).digest for path in left_out}
    if missing := [cell.name for cell in study.cells if cell.contract.digest not in launched]:
        findings.append(
            VERIFIED.warn(f"The study has no run for {join_words(missing, 'and')}.", fix="Launch the rest.")
        )
    return [_with_study_arm(candidate, study) for candidate in candidates], findings, left_out


def with_own_scores(candidates: Sequence[Candidate], scorer: str | None) -> tuple[list[Candidate], list[str]]:
    """Give each run its final scores, under the most common setup. Also returns the unused scorers' names."""
    by_run = [_final_scores(candidate.run_dir) if candidate.run_dir else [] for candidate in candidates]
    names = list(dict.fromkeys(summary.scorer for summaries in by_run for summary in summaries))
    if scorer is not None and scorer not in names:
        fix = f"They have scores by {join_words(names, 'and')}." if names else "Add some with `expspec eval`."
        raise ExpspecError(f"No run has final scores by `{scorer}`.", fix=fix)
    by_run = [[summary for summary in summaries if scorer in (None, summary.scorer)] for summaries in by_run]
    setups = Counter(canonical(summary.setup) for summaries in by_run for summary in summaries)
    scorers = Counter(name for summaries in by_run for name in {summary.scorer for summary in summaries})
    scored = []
    for candidate, summaries in zip(candidates, by_run, strict=True):
        if best := max(summaries, key=lambda s: (setups[canonical(s.setup)], scorers[s.scorer]), default=None):
            machines = [best.setup["eval.hardware"]] if "eval.hardware" in best.setup else []
            hardware = {"eval.hardware": ", ".join([*machines, *best.devices])} if best.devices else {}
            candidate = replace(candidate, setup={**best.setup, **hardware}, scorer=best.scorer, passes=best.passes)
        scored.append(candidate)
    return scored, [name for name in names if name not in {candidate.scorer for candidate in scored}]


def with_file_scores(candidates: Sequence[Candidate], path: Path) -> tuple[list[Candidate], list[str]]:
    """Give the candidates a file's scores. Also returns the names in the file that match none of them."""
    scored, used, unknown = list[Candidate](), set[str](), list[str]()
    for judged in read_judgements(path):
        if judged.arm is None:
            raise ExpspecError(
                "A row has no `arm`.", fix="Add that column, with arms' or specs' names.", file=display_path(path)
            )
        named = [
            candidate for candidate in candidates if judged.arm in (candidate.name, candidate.arm, *candidate.aliases)
        ]
        owner = next((candidate for candidate in named if candidate.seed == judged.seed), named[0] if named else None)
        if owner is None:
            unknown.append(judged.arm)
            continue
        setup, seed = outside_setup(owner.contract, judged.declared), judged.seed or owner.seed
        others = [
            candidate for candidate in scored if candidate.contract is owner.contract and candidate.setup != setup
        ]
        name = f"{owner.name} ({', '.join(judged.declared.values()) or 'undeclared'})" if others else owner.name
        scored.append(replace(owner, name=name, seed=seed, setup=setup, scorer="outside", passes=[judged.items]))
        used.add(owner.name)
    if not scored:
        known = join_words(dict.fromkeys(candidate.arm or candidate.aliases[0] for candidate in candidates), "and")
        message = f"The file has scores for {join_words(dict.fromkeys(unknown), 'and')}, and none for these runs."
        raise ExpspecError(message, fix=f"In the column `arm`, write {known}.", file=display_path(path))
    order = {id(candidate.contract): index for index, candidate in enumerate(candidates)}
    every = [*scored, *(candidate for candidate in candidates if candidate.name not in used)]
    return sorted(every, key=lambda candidate: order[id(candidate.contract)]), list(dict.fromkeys(unknown))


def group_into_arms(candidates: Sequence[Candidate], vary: Sequence[str]) -> list[Arm]:
    """Group the candidates that agree in the varied fields into arms."""
    arms: dict[str, Arm] = {}
    for candidate in candidates:
        values = varied_values(candidate.side, vary)
        name = candidate.arm or re.sub(r"-s\d+$", "", candidate.contract.spec.name)
        arms.setdefault(canonical(values), Arm(name, values)).candidates.append(candidate)
    names = Counter(arm.name for arm in arms.values())
    return [arm if names[arm.name] == 1 else replace(arm, name=arm.candidates[0].name) for arm in arms.values()]


def _expanded(path: Path) -> Iterator[Path]:
    """The runs in a folder of runs, or else the path itself."""
    if not path.exists():
        raise ExpspecError(
            f"{display_path(path)} does not exist.", fix="Give runs, folders of runs, specs, or a study file."
        )
    is_one = not path.is_dir() or (path / RECORD).exists() or (path / PLAN).exists()
    yield from ([] if is_one else sorted(record.parent for record in path.glob(f"*/{RECORD}"))) or [path]


def _verify_run(contract: Contract, run_dir: Path) -> Finding:
    findings = about_training(verify(contract, run_dir).findings)
    problems = [finding for finding in findings if finding.rule != SCORE_MET.id]
    if failure := next((finding for finding in problems if finding.status == "fail"), None):
        return VERIFIED.warn(
            f"{display_path(run_dir)} failed verify, and is left out: {failure.message}", observed="fail"
        )
    if gap := next((finding for finding in problems if finding.status == "unverified"), None):
        message = f"{display_path(run_dir)} is included, although it is unverified: {gap.message}"
        return VERIFIED.warn(message, fix=gap.fix, observed="unverified")
    return VERIFIED.ok(f"{display_path(run_dir)} is verified.", observed="pass")


def _with_study_arm(candidate: Candidate, study: Study) -> Candidate:
    same = [cell for cell in study.cells if cell.contract.digest == candidate.contract.digest]
    named = [cell for cell in same if cell.contract.spec.name == candidate.contract.spec.name]
    return replace(candidate, arm=(named or same)[0].arm) if same else candidate


def _final_scores(run_dir: Path) -> list[Summary]:
    return [final for final in finals(held_out(run_dir)) if final.dataset is None]
