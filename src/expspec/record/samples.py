"""The sample of a GRPO run's rollouts: `rollouts.jsonl`, with the best and worst completions of one rollout a line.

The file is for people to read. No check depends on it, so it is not part of the record, and may be deleted.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from expspec.core.jsonio import dumps, write_atomic
from expspec.core.secrets import redact_text
from expspec.record.events import Natural, Number, Part

ROLLOUTS = "rollouts.jsonl"
PER_END = 2
"""The completions that are kept from each end of a rollout's ranking."""
MAX_PROMPT_CHARACTERS = 1500
MAX_COMPLETION_CHARACTERS = 4000

End = Literal["best", "worst"]


class Completion(Part):
    """One completion. `reward` is the weighted sum of `rewards`, in which None means that a function abstained."""

    end: End
    prompt: str
    completion: str
    reward: Number | None
    rewards: dict[str, Number | None]
    tokens: Natural | None = None
    truncated: bool | None = None


class RolloutSample(Part):
    """What is kept of one rollout of `size` completions. `step` is the first step that trained on it."""

    step: Natural
    size: Natural
    completions: list[Completion]


def read_samples(run_dir: Path) -> list[RolloutSample]:
    """The samples by step, without the lines that cannot be read."""
    try:
        lines = (run_dir / ROLLOUTS).read_bytes().splitlines()
    except OSError:
        return []
    by_step = {}
    for line in lines:
        try:
            sample = RolloutSample.model_validate(json.loads(line))
        except (ValueError, RecursionError):
            continue
        by_step[sample.step] = sample
    return [by_step[step] for step in sorted(by_step)]


class SampleFile:
    """Keeps at most `limit` rollouts: evenly spaced ones, and the latest that it was given.

    The spacing doubles whenever the file is full. So the samples cover the run wherever it ends, and a resumed or
    extended run keeps the same ones as an uninterrupted run. A rollout is made once in `every` steps.
    """

    def __init__(self, run_dir: Path, limit: int, every: int) -> None:
        self.path, self.limit, self.every = run_dir / ROLLOUTS, limit, every
        self._lines: dict[int, str] = {}

    def is_due(self, step: int) -> bool:
        return self._is_spaced(step, latest=step)

    def resume(self, step: int) -> None:
        """Take over the samples of earlier launches, without those of the steps that are trained again."""
        if self.path.exists():
            self._lines = {s.step: _line(s) for s in read_samples(self.path.parent) if s.step <= step}
            write_atomic(self.path, "".join(self._lines.values()))

    def add(self, sample: RolloutSample) -> None:
        kept = {s: line for s, line in self._lines.items() if s < sample.step and self._is_spaced(s, sample.step)}
        is_addition = len(kept) == len(self._lines)
        self._lines = kept | {sample.step: _line(sample)}
        if is_addition:
            with self.path.open("a") as file:
                file.write(self._lines[sample.step])
        else:
            write_atomic(self.path, "".join(self._lines.values()))

    def _is_spaced(self, step: int, latest: int) -> bool:
        """Whether the rollout of `step` is one of the evenly spaced ones, in a run that has reached step `latest`."""
        places = self.limit - 1  # one is for the run's last rollout
        if places < 1:
            return False
        spacing = 1 << ((latest - 1) // self.every // places).bit_length()
        return (step - 1) // self.every % spacing == 0


def choose_ends(totals: Sequence[float], prompts: Sequence[object]) -> dict[int, End]:
    """The indices of the best and the worst completions, best first. Each end prefers different prompts.

    Completions that no function scored, whose total is NaN, are chosen only if there are no others.
    """
    scored = [index for index, total in enumerate(totals) if not math.isnan(total)]
    ranking = sorted(scored, key=lambda index: -totals[index]) or list(range(len(totals)))
    half = (len(ranking) + 1) // 2
    halves: dict[End, list[int]] = {"best": ranking[:half], "worst": ranking[half:][::-1]}
    chosen: dict[int, End] = {}
    for end, indices in halves.items():
        first_of_prompt = {prompts[index]: index for index in reversed(indices)}
        preferred = sorted(indices, key=lambda index: first_of_prompt[prompts[index]] != index)
        chosen |= dict.fromkeys(preferred[:PER_END], end)
    return {index: chosen[index] for index in ranking if index in chosen}


def stored_text(content: Any, limit: int, hidden: Sequence[str]) -> str:
    """A text or a conversation as it is stored: without credentials, and without its middle if it is over `limit`."""
    text = redact_text(as_text(content), hidden)  # first, since a credential that was cut would not be recognized
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-(limit // 2) :]}"


def as_text(content: Any) -> str:
    """A conversation as plain text. A single message is given without its role, and an image as `[image]`."""
    if not isinstance(content, list | tuple):
        return _part_text(content)
    if len(content) == 1:
        return _message_text(content[0])
    roles = [message.get("role") if isinstance(message, Mapping) else None for message in content]
    return "\n".join(f"[{role}] {_message_text(message)}" for role, message in zip(roles, content, strict=True))


def _message_text(message: Any) -> str:
    if not isinstance(message, Mapping):
        return _part_text(message)
    reasoning, content = message.get("reasoning_content") or message.get("thinking"), message.get("content")
    texts = [f"[reasoning] {reasoning}"] if reasoning else []
    texts += [_part_text(part) for part in (content if isinstance(content, list | tuple) else [content])]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, Mapping) else call
        texts.append(f"[tool call] {json.dumps(function, ensure_ascii=False, default=_part_text)}")
    return "\n".join(filter(None, texts))


def _part_text(part: Any) -> str:
    if part is None or isinstance(part, str):
        return part or ""
    if not isinstance(part, Mapping):
        return f"[{type(part).__name__}]"
    return str(part.get("text") or "") if part.get("type", "text") == "text" else f"[{part['type']}]"


def _line(sample: RolloutSample) -> str:
    return dumps(sample.model_dump()) + "\n"
