"""TIES and DARE merges of several fine-tunes of one base. PEFT computes them, in a subprocess."""

import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.extras import require_extra
from expspec.core.findings import Report
from expspec.core.jsonio import dumps
from expspec.core.text import display_path, join_words, pluralize
from expspec.merge.adapter import check_destination, nothing_written, require_no_problem, staged
from expspec.merge.lineage import merge_lineage, store_lineage, unverified_parts
from expspec.verify.audit.base import check_base, find_base, known_base
from expspec.verify.audit.integrity import check_files
from expspec.verify.audit.layout import Layout, locate
from expspec.verify.weights import check_weights
from expspec.verify.weights.checksums import write_sums
from expspec.verify.weights.evidence import CHANGED, read_base
from expspec.verify.weights.merged import read_parts
from expspec.weights.combination import METHODS, Combination, recipes_on
from expspec.weights.folder import is_adapter
from expspec.weights.merge import copy_side_files, update_config, write_weights
from expspec.weights.merge_plan import TensorPlan
from expspec.weights.stop_tokens import add_stop_tokens


def combine(
    paths: Sequence[Path | str],
    out: Path | str,
    base: Path | str | None = None,
    *,
    method: str,
    density: float = 0.5,
    weights: Sequence[float] = (),
    seed: int = 0,
    dtype: str | None = None,
) -> Report:
    """Write the base plus the combined changes of `paths` (runs, models or adapters) to the new folder `out`."""
    how = Combination(method.lower().replace("_", "-"), density, tuple(weights) or (1.0,) * len(paths), seed)
    _check_settings(how, len(paths))
    out, layouts = Path(out).resolve(), [_fine_tune(Path(path)) for path in paths]
    stored = check_destination(out, dtype)
    parts = [layout.weights for layout in layouts if layout.weights]
    folder = find_base(base) or _common_base(layouts)
    try:
        checks = [f for layout in layouts for f in (*check_files(layout), *check_base(layout, folder))]
        tensors, problems = read_base(folder)
        require_no_problem([*checks, *problems])
        for part in parts:
            if is_adapter(part):
                read_parts(folder, part)
            recipes_on(folder, part)
        lineage = merge_lineage(out.name, how.method, folder, parts, how.settings())
        with staged(out) as partial:
            plans = {name: TensorPlan(name, tensor.dtype, tensor) for name, tensor in tensors.items()}
            copy_side_files(partial, folder, parts[0])
            add_stop_tokens(partial, folder)
            update_config(partial, plans, tensors, untied=False, dtype=stored)
            write_weights(partial, plans, tensors, stored, None)
            _add_changes(partial, folder, parts, how)
            checked = check_weights(partial, folder)
            fix = "Merge models that differ from the base, at a higher --density or with --dtype fp32."
            weight_findings = [replace(f, fix=fix) if f.rule == CHANGED.id and f.fix else f for f in checked.findings]
            require_no_problem(weight_findings)
            store_lineage(partial, lineage)
            write_sums(partial)
    except RuleViolation as violation:
        return nothing_written(violation)
    summary = (
        f"Merged {pluralize(len(parts), 'model')} by {how.method} at density {how.density:g} into {display_path(out)}."
    )
    details = {"out": out, "evidence": {"base": folder, "models": parts}, "lineage": lineage.to_json()}
    findings = [*checks, *weight_findings, *unverified_parts(lineage)]
    return Report(findings, summary, weights=checked.totals, tables=checked.tables, details=details | checked.details)


def _check_settings(how: Combination, models: int) -> None:
    if how.method not in METHODS:
        raise ExpspecError(f"{how.method!r} is not a merge method.", fix=f"Use {join_words(METHODS)}.")
    if not 0 < how.density <= 1:
        raise ExpspecError("--density is the share of each change that is kept.", fix="Give one above 0, up to 1.")
    if len(how.weights) != models or not all(map(math.isfinite, how.weights)):
        message = f"{pluralize(models, 'model')} cannot be weighted by {join_words(how.weights, 'and')}."
        raise ExpspecError(message, fix="Give one finite --weight for each model, in their order, or none.")
    require_extra("train", f"A {how.method} merge", "torch", "peft")


def _fine_tune(path: Path) -> Layout:
    layout = locate(path)
    if layout.weights is None:
        raise ExpspecError(
            f"{display_path(path)} holds no model or adapter.", fix="Name a finished run, or its weights."
        )
    return layout


def _common_base(layouts: Sequence[Layout]) -> Path:
    bases = {base.resolve() for base in map(known_base, layouts) if base}
    if len(bases) != 1:
        found = (
            f"start from {join_words(sorted(map(display_path, bases)), 'and')}"
            if bases
            else "do not say where their base is"
        )
        fix = "Pass the model to measure their changes from as --base DIR or --base REPO@REVISION."
        raise ExpspecError(f"The models {found}.", fix=fix)
    return bases.pop()


def _add_changes(out: Path, base: Path, parts: Sequence[Path], how: Combination) -> None:
    request = dumps({"out": out, "base": base, "parts": parts, "how": asdict(how)})
    command = [sys.executable, "-P", "-m", "expspec.runtime.combine"]
    done = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = next(reversed(done.stderr.strip().splitlines()), f"it exited with status {done.returncode}")
        fix = "Check that there is disk space, and memory for a few fp32 copies of the largest tensor for each model."
        raise ExpspecError(f"The merge did not finish: {cause}", fix=fix)
