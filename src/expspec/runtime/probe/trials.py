"""Scoring made-up answers, which no reward should prefer: an empty one, a repeated one and an overlong one."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from accelerate.utils import gather_object

from expspec.core.errors import ExpspecError
from expspec.core.secrets import redact_error, redact_text
from expspec.record.probe import Scores, Trial, TrialError, TrialKind
from expspec.runtime.compat.completions import Scored, is_truncated
from expspec.runtime.compat.probe import awaited
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.failures import UserCodeError
from expspec.runtime.hooks import weighted
from expspec.runtime.setup.samples import stored_score
from expspec.sources.rows import Row

TRIED_GROUPS = 16
_COPIES = 4
_NOT_COLUMNS = ("prompt", "completion", "completion_ids")


@dataclass(frozen=True)
class _Batch:
    """A rank's first rows of a rollout. `best` maps the place of a group's best completion to the group's number."""

    rows: list[Row]
    scored: Scored
    best: dict[int, int]


class Trials:
    """A made-up answer takes the place of its group's best completion, so that a reward gets whole groups as usual.

    They are scored after the last rollout, since a reward may keep state.
    """

    def __init__(self, trainer: GrpoTrainer) -> None:
        self.trainer, self.tokenizer = trainer, tokenizer_of(trainer)
        self._batches: list[_Batch] = []
        self._errors: dict[tuple[str, str], TrialError] = {}
        self._seen = self._kept = 0

    def keep(self, rows: list[Row], scored: Scored) -> None:
        """Remember this rank's share of a rollout, until there are enough groups."""
        size, accelerator = self.trainer.num_generations, self.trainer.accelerator
        totals = weighted(scored.rewards, self.trainer.reward_weights).nan_to_num(-math.inf).view(-1, size)
        count = min(len(rows), size * math.ceil((TRIED_GROUPS - self._kept) / accelerator.num_processes))
        if count > 0:
            first = accelerator.process_index * len(rows)
            places = (group * size + best - first for group, best in enumerate(totals.argmax(dim=1).tolist()))
            best = {place: self._seen + group for group, place in enumerate(places) if 0 <= place < count}
            own = Scored(scored.rewards, scored.prompts[:count], scored.completions[:count], scored.ids[:count])
            self._batches.append(_Batch(rows[:count], own, best))
            self._kept += count * accelerator.num_processes // size
        self._seen += len(totals)

    def run(self) -> tuple[list[Trial], list[TrialError]]:
        """The trials of all ranks, and the errors that rewards raised on them. Every rank must call it."""
        own = [trial for kind in get_args(TrialKind) for batch in self._batches for trial in self._try(kind, batch)]
        errors = {(error.kind, error.reward): error for error in gather_object(list(self._errors.values()))}
        return gather_object(own), list(errors.values())

    def _try(self, kind: TrialKind, batch: _Batch) -> Iterator[Trial]:
        completions, ids = list(batch.scored.completions), list(batch.scored.ids)
        made_up = {place: answer for place in batch.best if (answer := self._made_up(kind, batch.scored, place))}
        for place, answer in made_up.items():
            completions[place], ids[place] = answer
        columns = []
        for name, reward in zip(self.trainer.reward_func_names, self.trainer.reward_funcs, strict=True):
            try:
                columns.append(self._scores(reward, batch, completions, ids))
            except ExpspecError:
                raise
            except Exception as error:
                self._note(error, kind, name, reward, batch)
        if len(columns) == len(self.trainer.reward_funcs):
            for place in made_up:
                yield Trial(kind=kind, group=batch.best[place], scores=[column[place] for column in columns])

    def _scores(self, reward: Any, batch: _Batch, completions: Sequence[Any], ids: Sequence[Any]) -> Scores:
        """Call a reward with the keywords that TRL gives it."""
        given: dict[str, Any] = {
            key: [row[key] for row in batch.rows] for key in batch.rows[0] if key not in _NOT_COLUMNS
        }
        given |= {"prompts": list(batch.scored.prompts), "completions": completions, "completion_ids": ids}
        scores = reward(**given | {"trainer_state": self.trainer.state, "log_extra": _ignore, "log_metric": _ignore})
        scores = awaited(self.trainer, scores) if inspect.iscoroutine(scores) else scores
        return [None if score is None else stored_score(float(score)) for score in scores]

    def _note(self, error: Exception, kind: TrialKind, name: str, reward: Any, batch: _Batch) -> None:
        """Blame the answer only if the real ones can be scored here. A trainer class may add its own keywords."""
        if (kind, name) in self._errors:
            return
        with contextlib.suppress(Exception):
            self._scores(reward, batch, batch.scored.completions, batch.scored.ids)
            message = str(error) if isinstance(error, UserCodeError) else f"`{name}` raised {redact_error(error)}"
            self._errors[kind, name] = TrialError(kind=kind, reward=name, message=redact_text(message))

    def _made_up(self, kind: TrialKind, scored: Scored, place: int) -> tuple[Any, list[int]] | None:
        """A completion in the form that rewards get, and its token ids. Only a conversation's last message changes.

        None if the best completion leaves no room for one.
        """
        best, limit, stop = scored.completions[place], self.trainer.max_completion_length, self.tokenizer.eos_token_id
        if kind == "empty":
            return "" if isinstance(best, str) else [{"role": "assistant", "content": ""}], [stop]
        text, ids = best if isinstance(best, str) else _content(best[-1]), self._without_stop(scored.ids[place])
        if kind == "repeated":
            if 2 * len(ids) >= limit and text == self._decoded(ids):
                ids = ids[: (limit - 1) // 2]
                text = self._decoded(ids)
            unit = self.tokenizer.encode(f"\n{text}", add_special_tokens=False)
            added, end = (unit * (_COPIES - 1))[: max(0, limit - 1 - len(ids))], [stop]
        else:
            others = (self._without_stop(other) for other in [*scored.ids[place + 1 :], *scored.ids[: place + 1]])
            filler = [token for other in others for token in other] or self.tokenizer.encode(".")
            added, end = list(itertools.islice(itertools.cycle(filler), max(0, limit - len(ids)))), []
        if not added:
            return None
        text += self._decoded(ids + added)[len(self._decoded(ids)) :]
        return text if isinstance(best, str) else [*best[:-1], best[-1] | {"content": text}], [*ids, *added, *end]

    def _decoded(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def _without_stop(self, ids: Sequence[int]) -> list[int]:
        return list(ids if is_truncated(self.trainer, ids) else ids[:-1])


def _content(message: dict[str, Any]) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""


def _ignore(*_: Any, **__: Any) -> None:
    """Takes the place of `log_metric` and `log_extra`."""
