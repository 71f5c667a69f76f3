"""What a smoke test has tried, from its record, and what it has left out."""

from collections.abc import Iterator

from expspec.core.text import join_words, pluralize
from expspec.plan.batch import ranks
from expspec.plan.smoke import EXPORT_MERGES
from expspec.record.events import Checkpoint, Episodes, Evaluated, Noted
from expspec.record.reader import Record
from expspec.spec.model import Spec

Line = tuple[str, str]


def tried(record: Record, spec: Spec, on_target: bool) -> Iterator[Line]:
    """The parts of the job that the record shows to have worked."""
    passed = {event.finding.rule for event in record.events(Noted) if event.finding.status == "pass"}
    if not record.steps:
        return
    if on_target:
        yield "site", f"{spec.target.launcher}, {spec.target.strategy} on {_devices(spec)}"
    rows = sum(count for field, count in record.inputs.rows.items() if field.startswith("data.train"))
    yield "data", f"{pluralize(rows, 'training row')} read and checked"
    yield "training", f"{pluralize(len(record.steps), 'step')} of {pluralize(spec.train.batch_size or 0, 'sequence')}"
    was_resumed = any(segment.resumed_from for segment in record.segments)
    if saved := record.events(Checkpoint):
        yield "checkpoint", f"saved at step {saved[0].step}" + ", and resumed in a new process" * was_resumed
    if steps := sorted({event.step for event in record.events(Evaluated)}):
        yield "evaluation", f"at step{'s' * (len(steps) > 1)} {join_words(steps, 'and')}"
    if record.finished:
        yield "export", "saved" + ", and merged into the base" * (EXPORT_MERGES.id in passed)


def not_tried(record: Record, real: Spec, spec: Spec, on_target: bool) -> Iterator[Line]:
    """What the real job does and the smoke test, whose spec is `spec`, does not."""
    yield "weights", "their download and pins, and the memory and time of the real model"
    if real.grpo:
        yield "reward", "whether it has signal on real completions; `expspec probe` measures that"
    calls_tools = real.grpo and (
        real.grpo.tools or (real.grpo.environment and real.grpo.environment.protocol == "tools")
    )
    if calls_tools and not any(event.attempts for event in record.events(Episodes)):
        yield "tools", "random weights never called one"
    if not on_target and (site := list(_of_the_site(real, spec))):
        yield "site", f"{', '.join(site)}; add `--on-target`"
    settings = [f"trl.{key}" for key in real.trl if key not in spec.trl]
    for name in ("precision", "optimizer", "schedule"):
        settings += [f"train.{name}"] * (getattr(real.train, name) != getattr(spec.train, name))
    if real.lora and spec.lora and real.lora.quantize != spec.lora.quantize:
        settings.append("lora.quantize")
    if real.grpo and spec.grpo:
        settings += [
            f"grpo.{n}" for n in ("iterations", "mask_truncated") if getattr(real.grpo, n) != getattr(spec.grpo, n)
        ]
    others = {"logging.report_to": real.logging.report_to, "stack": real.stack != spec.stack, "serve": real.serve}
    if settings := settings + [name for name, is_left_out in others.items() if is_left_out]:
        yield "settings", ", ".join(settings)


def _of_the_site(real: Spec, spec: Spec) -> Iterator[str]:
    target = real.target
    parts = {
        target.launcher: target.launcher != "local",
        _devices(real): target.device != "cpu" or ranks(real) > 1,
        target.strategy: target.strategy != "ddp",
        "sequence parallelism": target.sequence_parallel > 1,
        "vLLM": target.vllm,
        target.attention: target.attention != spec.target.attention,
        "the image": target.image,
        "`target.setup`": target.setup != spec.target.setup,
    }
    yield from (name for name, is_left_out in parts.items() if is_left_out)
    yield from (f"${name}" for name in target.secrets if name not in spec.target.secrets)
    yield from (f"${name}" for name in target.env if name not in spec.target.env)


def _devices(spec: Spec) -> str:
    return pluralize(ranks(spec), "CPU rank" if spec.target.device == "cpu" else spec.target.device)
