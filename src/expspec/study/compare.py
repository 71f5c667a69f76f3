"""`expspec compare`: finding confounds between runs or specs, and ranking them by their scores."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report
from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
from expspec.core.secrets import redact
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.evaluation.checks import JUDGED
from expspec.features.evaluation.summaries import averaged, by_category, estimate
from expspec.spec.credentials import stored_secrets
from expspec.spec.study import Study, is_study, unknown_field
from expspec.study.arms import Arm, group_into_arms, load_candidates, with_file_scores, with_own_scores
from expspec.study.confounds import UNCONFOUNDED, Confound, confounds, score_scale
from expspec.study.opening import open_study
from expspec.study.ranking import ALPHA, Ranking, rank
from expspec.study.tables import comparison_tables

RESOLVED = Rule(
    "order-resolved",
    reason="An arm wins only if the confidence interval of its paired difference from every other arm is above 0, "
    f"counting the variance over both items and seeds. Arms that do not differ are ranked in at most {ALPHA:.0%} of "
    "comparisons.",
    fix="Add held-out items or seeds, or report the order as unresolved.",
)
REPLICATED = Rule(
    "arms-replicated",
    reason="With one run per arm, an interval covers only the sampling of items. It compares these particular "
    "models, and another seed might reverse their order.",
    fix="Run each arm with several seeds.",
)
SCORED = Rule(
    "arms-scored",
    reason="A comparison ranks the arms that have scores for their final weights.",
    fix="Add scores with `expspec eval`, or check the names in the file's `arm` column.",
)


def compare(
    paths: Sequence[Path],
    vary: Sequence[str] = (),
    *,
    scores: Path | None = None,
    scorer: str | None = None,
    flags: Sequence[str] = (),
) -> Report:
    """Compare runs, folders of runs, bundles or specs. `paths` may include one study, which supplies `vary`.

    `flags` are values of `--set`, which apply to the study and the specs.
    """
    if scores and scorer:
        raise ExpspecError(
            "`--scorer` picks among the runs' own scores, which `--scores` replaces.", fix="Pass only one of them."
        )
    study, vary = _study_and_fields(paths, vary, flags)
    candidates, findings, left_out = load_candidates(
        [path for path in paths if not study or path != study.path], study, flags
    )
    if len(candidates) + len(left_out) < 2:
        raise ExpspecError("There is only one run or spec to compare.", fix="Give two or more, or a study file.")
    if scores and candidates:
        candidates, unknown = with_file_scores(candidates, scores)
        findings += (
            [SCORED.warn(f"{display_path(scores)} also has scores for {join_words(unknown, 'and')}.")]
            if unknown
            else []
        )
        note = f"the scores in {display_path(scores)}, which are not tied to any weights"
    else:
        candidates, others = with_own_scores(candidates, scorer)
        note = f"`--scorer` can choose {join_words(others)}" if others else ""
    arms = group_into_arms(candidates, vary)
    found = confounds([candidate.side for candidate in candidates], vary) if candidates else []
    for confound in found:
        fix = confound.own_fix or UNCONFOUNDED.fix
        findings.append(
            UNCONFOUNDED.fail(confound.message, fix=fix, field=confound.field, observed=dict(confound.values))
        )
    findings += (
        [] if found else [UNCONFOUNDED.ok(f"Nothing differs but {_quoted(vary) + ' and ' if vary else ''}the seed.")]
    )

    scored = [arm for arm in arms if arm.runs]
    setups = [candidate.setup for candidate in candidates if candidate.passes and candidate.setup]
    one_scale = len({canonical(score_scale(candidate.side)) for candidate in candidates if candidate.passes}) == 1
    ranking = None
    if len(scored) > 1 and one_scale:
        ranking = rank(_replicates(scored), bool(setups[0].get("eval.lower_is_better")))
    outcome = _outcome(arms, scored, ranking, vary)
    findings += [*_caveats(arms, scored, ranking), *([outcome] if outcome else [])]
    details = {
        "study": study and {"name": study.file.study, "description": study.file.description},
        "vary": list(vary),
        "arms": [_arm_json(arm) for arm in arms],
        "confounds": [asdict(confound) for confound in found],
        "pairs": [{**asdict(pair), "resolved": pair.resolved} for pair in ranking.pairs] if ranking else [],
        "noise": ranking and ranking.noise,
        "winner": ranking and ranking.winner,
        "left_out": [str(path) for path in left_out],
    }
    summary, tables = _summary(arms, found, outcome, vary), list(comparison_tables(arms, ranking, note))
    report = Report(findings, summary, tables=tables, details=details)
    hidden = stored_secrets(*(candidate.contract.spec for candidate in candidates))
    return redact(report, hidden) if hidden else report


def _study_and_fields(
    paths: Sequence[Path], vary: Sequence[str], flags: Sequence[str]
) -> tuple[Study | None, list[str]]:
    studies = [path for path in dict.fromkeys(paths) if is_study(path)]
    if len(studies) > 1:
        raise ExpspecError(
            f"{join_words(map(display_path, studies), 'and')} are all studies.", fix="Compare one at a time."
        )
    study = open_study(studies[0], overrides=flags) if studies else None
    names = [name.strip() for given in vary for name in given.split(",") if name.strip()]
    names = list(dict.fromkeys([*(study.file.vary if study else ()), *names]))
    if not names and not study:
        raise ExpspecError(
            "The field that is meant to differ is not given.", fix="Add `--vary FIELD`, or a study file."
        )
    if problem := next(filter(None, map(unknown_field, names)), None):
        raise ExpspecError(problem[0], fix=problem[1])
    return study, names


def _has_seeds(arms: Sequence[Arm]) -> bool:
    return any(len(arm.runs) > 1 for arm in arms)


def _replicates(arms: Sequence[Arm]) -> dict[str, Any]:
    """Each arm's replicates: its seeds, averaged over their passes. If no arm has two seeds, the passes."""
    if _has_seeds(arms):
        return {arm.name: [averaged(passes) for passes in arm.runs.values()] for arm in arms}
    return {arm.name: next(iter(arm.runs.values())) for arm in arms}


def _outcome(
    arms: Sequence[Arm], scored: Sequence[Arm], ranking: Ranking | None, vary: Sequence[str]
) -> Finding | None:
    if not vary and arms:
        return None  # seeds alone: there is nothing to rank
    if len(arms) < 2:
        message = f"The order is unresolved: no two of the included runs differ in {_quoted(vary or ['seed'])}."
        return RESOLVED.unverified(message, fix="Check `--vary`, and the runs that were left out.")
    if not scored:
        return None
    if ranking is None:
        cause = "only one arm has scores" if len(scored) < 2 else "the scores come from different items or scorers"
        return RESOLVED.unverified(
            f"The order is unresolved: {cause}.", fix="Score all runs the same way: `expspec eval --spec`."
        )
    if ranking.winner:
        closest = min((p for p in ranking.pairs if p.ahead == ranking.winner), key=lambda p: p.difference.low or 0)
        among = "" if len(scored) == len(arms) else " of the arms with scores"
        return RESOLVED.ok(
            f"{ranking.winner} scores best{among}, {closest.difference.text()} ahead of {closest.behind}."
        )
    resolved, items = sum(pair.resolved for pair in ranking.pairs), max(p.difference.items for p in ranking.pairs)
    if resolved:
        return RESOLVED.unverified(f"The best is unresolved: only {resolved} of {len(ranking.pairs)} pairs are ranked.")
    return RESOLVED.unverified(
        f"The order is unresolved: on {pluralize(items, 'shared item')}, no two arms can be ranked."
    )


def _caveats(arms: Sequence[Arm], scored: Sequence[Arm], ranking: Ranking | None) -> Iterator[Finding]:
    if scored and (
        unscored := [candidate.name for arm in arms for candidate in arm.candidates if not candidate.passes]
    ):
        yield SCORED.warn(f"There are no final scores for {join_words(unscored, 'and')}.")
    if ranking is None:
        return
    if not _has_seeds(scored):
        yield REPLICATED.warn("No arm has a second seed, so the intervals do not include the variance between seeds.")
    if most := max(pair.difference.left_out for pair in ranking.pairs):
        yield JUDGED.warn(
            f"Up to {pluralize(most, 'item')} had no score in one run of a pair, and are left out of both."
        )


def _summary(arms: Sequence[Arm], found: Sequence[Confound], outcome: Finding | None, vary: Sequence[str]) -> str:
    scores = outcome.message if outcome else "There are no scores to rank them by." if vary else _spread(arms[0])
    if found:
        return f"The comparison is confounded by {join_words((c.title for c in found), 'and', most=5)}. {scores}"
    if outcome:
        return scores
    if not vary:
        return f"The {pluralize(len(arms[0].candidates), 'run')} differ only in the seed. {scores}"
    return f"The {len(arms)} arms differ only in {_quoted(vary)}. {scores}"


def _spread(arm: Arm) -> str:
    """A sentence on how much an arm's score depends on the seed."""
    means = [mean for passes in arm.runs.values() if (mean := estimate(averaged(passes)).mean) is not None]
    if len(means) < 2:
        return "Fewer than two have held-out scores."
    mean, deviation = statistics.mean(means), statistics.stdev(means)
    return f"Over {len(means)} seeds the held-out score has mean {mean:.3f} and standard deviation {deviation:.3f}."


def _arm_json(arm: Arm) -> dict[str, Any]:
    runs = [averaged(passes) for passes in arm.runs.values()]
    items = averaged(runs)
    return {
        "name": arm.name,
        "values": dict(arm.values),
        "runs": list(dict.fromkeys(candidate.name for candidate in arm.candidates)),
        "score": asdict(estimate(items)) if runs else None,
        "categories": {name: asdict(part) for name, part in by_category(items).items()},
        "seeds": {seed: [estimate(items).mean for items in passes] for seed, passes in arm.runs.items()},
    }


def _quoted(names: Sequence[str]) -> str:
    return join_words((f"`{name}`" for name in names), "and")
