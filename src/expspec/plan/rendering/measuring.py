"""Rendering the sampled rows of a spec's datasets, once for all the rules that need them."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from expspec.core.text import display_path
from expspec.plan.methods import method_of
from expspec.plan.rendering.errors import CannotRender, RenderFailed
from expspec.sources.data import DataFacts
from expspec.sources.datasets import training_fields
from expspec.sources.inputs import Inputs
from expspec.sources.row_store import Located
from expspec.spec.model import Spec

if TYPE_CHECKING:
    from expspec.plan.rendering.renderer import Rendered, Renderer


@dataclass
class Measured:
    """One dataset's sample, tokenized and not truncated. `drawn` is the uniform part of `rows`.

    `failure` is the first row on which the trainer would raise. `unknown` says why there are no tokens.
    """

    facts: DataFacts
    rows: list[tuple[Located, "Rendered"]] = field(default_factory=list)
    drawn: list["Rendered"] = field(default_factory=list)
    failure: tuple[Located, RenderFailed] | None = None
    unknown: str | None = None

    @property
    def is_tokenized(self) -> bool:
        return bool(self.drawn) and self.failure is None and self.unknown is None

    @property
    def is_whole(self) -> bool:
        return len(self.drawn) == self.facts.rows

    @property
    def longest(self) -> int:
        return max(len(rendered.ids) for _, rendered in self.rows)

    def share(self, count: int) -> str:
        """A number of drawn rows, in words that say whether it is exact."""
        if self.is_whole:
            return f"{count:,} of {len(self.drawn):,} rows"
        return f"About {count / len(self.drawn):.0%} of the rows ({count:,} of a sample of {len(self.drawn):,})"

    def percentile(self, percent: int) -> int:
        lengths = sorted(len(rendered.ids) for rendered in self.drawn)
        return lengths[max(0, math.ceil(len(lengths) * percent / 100) - 1)]


def renderer_of(spec: Spec, inputs: Inputs) -> "Renderer":
    """Raises CannotRender if the model's files are not here, or its tokenizer cannot be reproduced."""
    if "model" not in inputs.paths or "model" not in inputs.models:
        raise CannotRender("the model's tokenizer is not available")
    from expspec.plan.rendering.renderer import Renderer

    return Renderer(spec, inputs.paths["model"], inputs.texts, inputs.models["model"].files)


def measure(spec: Spec, inputs: Inputs, name: str) -> Measured | None:
    """None if the dataset is not available, or its rows do not suit the method, or an environment takes them."""
    facts, method = inputs.data.get(name), method_of(spec)
    if facts is None or method.environment or "model" not in inputs.paths:
        return None
    if not suits_spec(spec, facts):
        return None
    options = [spec.trl.get(key) for key in ("chat_template_kwargs", "eos_token", "pad_token")]
    key = repr([spec.method, spec.sft and spec.sft.loss_on, spec.tokens, options, inputs.paths["model"], inputs.texts])
    if key not in facts.sample.memo:
        facts.sample.memo[key] = _measured(spec, inputs, facts)
    return facts.sample.memo[key]  # type: ignore[no-any-return]


def suits_spec(spec: Spec, facts: DataFacts) -> bool:
    """Whether the rows have a format that can be rendered. The format rules report those that do not."""
    formats = {method_of(spec).row_format(columns) for columns, _ in facts.shapes}
    return None not in formats and not (spec.prompt and "text" in formats)


def measure_training(spec: Spec, inputs: Inputs) -> dict[str, Measured]:
    """The training datasets whose sample could be tokenized, by field."""
    found = {name: measure(spec, inputs, name) for name in training_fields(spec)}
    return {name: measured for name, measured in found.items() if measured and measured.is_tokenized}


def longest_tokens(spec: Spec, inputs: Inputs) -> int | None:
    """The tokens of the longest row, or in GRPO the longest prompt. None unless every dataset is tokenized."""
    found = measure_training(spec, inputs)
    return max(measured.longest for measured in found.values()) if len(found) == len(spec.data.train) else None


def at(name: str, located: Located) -> dict[str, Any]:
    """The keywords that place a finding at a row."""
    return {"field": name, "file": display_path(located[0]), "line": located[1]}


def _measured(spec: Spec, inputs: Inputs, facts: DataFacts) -> Measured:
    measured, sample = Measured(facts), facts.sample
    try:
        if facts.has_images:
            raise CannotRender("the rows have images")
        renderer = renderer_of(spec, inputs)
    except CannotRender as cause:
        return Measured(facts, unknown=str(cause))
    done: dict[str, Rendered] = {}
    for group in (sample.shapes, sample.drawn, sample.extremes):
        for located in group:
            try:
                if (key := repr(located[2])) not in done:
                    done[key] = renderer.tokens(renderer.prepared(located[2]))
            except RenderFailed as failure:
                return Measured(facts, failure=(located, failure))
            except CannotRender as cause:  # the template may still raise on a later row
                measured.unknown = str(cause)
                continue
            measured.rows.append((located, done[key]))
            if group is sample.drawn:
                measured.drawn.append(done[key])
    return measured
