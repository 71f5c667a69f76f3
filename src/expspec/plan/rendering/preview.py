"""What `expspec preview` shows: the first rows as the trainer gets them, and statistics of a sample."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from expspec.core.findings import Finding, Report, Table
from expspec.core.text import display_path, pluralize
from expspec.plan.context import ValidationContext, apply_rules
from expspec.plan.mixture import kept_rows
from expspec.plan.rendering.errors import CannotRender, RenderFailed
from expspec.plan.rendering.measuring import Measured, at, measure_training, renderer_of, suits_spec
from expspec.plan.rendering.renderer import Rendered, Renderer
from expspec.plan.rules.templates import RENDERS
from expspec.sources.datasets import training_fields
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.spec.model import Spec

_RULES_ON_ROWS = ("formats", "rows", "templates", "tokens", "head_rows", "model_support")
_MOST_SKIPPED = 1000
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class ShownRow:
    """`length` is the row's before truncation. `reward_inputs` has, for GRPO, what a reward gets from the row."""

    field: str
    file: str
    line: int
    rendered: Rendered
    length: int
    reward_inputs: dict[str, Any] | None

    def to_json(self) -> dict[str, Any]:
        tokens = {"text": self.rendered.text, "input_ids": self.rendered.ids, "supervised": self.rendered.supervised}
        place = {"field": self.field, "file": self.file, "line": self.line}
        rewards = {} if self.reward_inputs is None else {"reward_inputs": self.reward_inputs}
        return tokens | place | {"length": self.length} | rewards


def preview(context: ValidationContext, count: int) -> tuple[list[ShownRow], Report]:
    """The first `count` rows of each training dataset. The report has the findings on the rows, and no others."""
    spec = context.spec
    rows: list[ShownRow] = []
    findings = apply_rules(context, only=[f"plan.rules.{name}" for name in _RULES_ON_ROWS])[0]
    cause = None
    try:
        renderer = renderer_of(spec, context.inputs)
        for name in training_fields(spec):
            rows += itertools.islice(_first_rows(context, renderer, name, findings), count)
    except CannotRender as error:
        cause = f"The rows cannot be shown, since {error}."
    failure = next((finding for finding in findings if finding.status == "fail"), None)
    if cause and failure is None:
        findings = [finding for finding in findings if (finding.rule, finding.status) != (RENDERS.id, "deferred")]
        findings.append(RENDERS.unverified(cause, fix="The job checks the tokenized rows when it starts."))
    datasets = measure_training(spec, context.inputs)
    lengths = [_statistics(renderer, name, measured) for name, measured in datasets.items()]
    summary = "" if cause or failure else _summary(spec, rows)
    details = {"rows": [row.to_json() for row in rows], "lengths": lengths}
    return rows, Report(findings, summary, tables=[_table(spec, lengths)] if lengths else [], details=details)


def _first_rows(
    context: ValidationContext, renderer: Renderer, name: str, findings: list[Finding]
) -> Iterator[ShownRow]:
    """Rows that the trainer drops are skipped. A row that cannot be rendered ends the stream, and is reported."""
    spec, skipped = context.spec, 0
    is_packed = bool(spec.sft and spec.sft.packing)
    for located in _training_rows(context, name):
        file, line, row = located
        try:
            whole = renderer.tokens(renderer.prepared(row))
        except RenderFailed as failure:
            if not any(finding.status == "fail" for finding in findings):
                findings.append(RENDERS.fail(str(failure), fix=failure.fix or RENDERS.fix, **at(name, located)))
            return
        shown = renderer.truncated(whole)
        if spec.sft and spec.sft.max_tokens and not is_packed and not any(shown.supervised):
            if (skipped := skipped + 1) == _MOST_SKIPPED:
                return
            continue
        if spec.trl.get("padding_free") or (is_packed and spec.trl.get("packing_strategy") != "wrapped"):
            shown = replace(shown, supervised=[False, *shown.supervised[1:]][: len(shown.ids)])
        rewards = _reward_inputs(renderer, row) if spec.grpo else None
        yield ShownRow(name, display_path(file), line, shown, len(whole.ids), rewards)


def _training_rows(context: ValidationContext, name: str) -> Iterator[Located]:
    spec, method, facts = context.spec, context.method, context.inputs.data.get(name)
    if facts is None:
        raise CannotRender(f"`{name}` is not available")
    if facts.has_images:
        raise CannotRender("they have images")
    if method.environment:
        raise CannotRender("the environment writes the prompts")
    if not suits_spec(spec, facts):
        raise CannotRender("their format does not suit the spec")
    part = spec.data.train[training_fields(spec).index(name)]
    kept = None if part.fraction == 1 else set(kept_rows(part, facts.rows, spec.seed))
    return (located for number, located in enumerate(facts.read()) if kept is None or number in kept)


def _reward_inputs(renderer: Renderer, row: Row) -> dict[str, Any]:
    """A prompt of text stays text for the rewards, even where the system prompt makes it a conversation."""
    is_text = isinstance(row["prompt"], str) and not (renderer.spec.grpo and renderer.spec.grpo.tools)
    prompt = row["prompt"] if is_text else renderer.prepared(row)["prompt"]
    hidden = ("prompt", "completion", "completion_ids", "image", "images")
    completion = "…" if isinstance(prompt, str) else [{"role": "assistant", "content": "…"}]
    return {"prompts": prompt, "completions": completion} | {k: v for k, v in row.items() if k not in hidden}


def _statistics(renderer: Renderer, name: str, measured: Measured) -> dict[str, Any]:
    found: dict[str, Any] = {"field": name, "rows": measured.facts.rows, "sampled": len(measured.drawn)}
    found |= {f"p{percent}": measured.percentile(percent) for percent in _PERCENTILES} | {"longest": measured.longest}
    if renderer.spec.sft is None:
        return found
    kept = [renderer.truncated(rendered) for rendered in measured.drawn]
    cut = sum(len(after.ids) < len(before.ids) for before, after in zip(measured.drawn, kept, strict=True))
    supervised, tokens = sum(sum(row.supervised) for row in kept), sum(len(row.ids) for row in kept)
    return found | {"truncated": cut / len(kept), "supervised": supervised / max(1, tokens)}


def _table(spec: Spec, lengths: list[dict[str, Any]]) -> Table:
    names = {"field": "", "truncated": "rows truncated", "supervised": "tokens supervised"}
    rows = [[f"{value:.1%}" if isinstance(value, float) else value for value in each.values()] for each in lengths]
    title = "Tokens in a row, before truncation" if spec.sft else "Tokens in a prompt"
    return Table(title, [names.get(key, key) for key in lengths[0]], rows)


def _summary(spec: Spec, rows: list[ShownRow]) -> str:
    if spec.grpo is None:
        return f"{spec.name}: {pluralize(len(rows), 'row')}, as fed to the trainer."
    tools = " The job adds the schemas of `grpo.tools`." if spec.grpo.tools else ""
    return f"{spec.name}: {pluralize(len(rows), 'prompt')}, as fed to the model.{tools}"
