"""Trying `grpo.environment` on a few tasks from all over the data, before the job is queued."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.features.agents.rules import ENVIRONMENT_WORKS, FIELD
from expspec.features.agents.runtime.environments import Environments, factory_of
from expspec.features.agents.runtime.episode import Episode, opening_of
from expspec.runtime.pinned import PinnedInputs
from expspec.runtime.portability import is_portable
from expspec.sources.datasets import training_fields
from expspec.sources.inputs import Inputs

TASKS = 5


def try_environment(pinned: PinnedInputs, inputs: Inputs, loaded: Mapping[str, Any]) -> Iterator[Finding]:
    """Create one instance, and check tasks as the job does. The job drops single tasks that fail, so all must."""
    spec = pinned.contract.spec
    section, field = spec.grpo.environment if spec.grpo else None, training_fields(spec)[0]
    if section is None or FIELD not in loaded:
        return
    if field not in inputs.data or not inputs.data[field].rows or field in pinned.inputs.with_images:
        yield ENVIRONMENT_WORKS.deferred("The environment needs its tasks as the trainer prepares them.", field=FIELD)
        return
    data = {name: [row for _, _, row in pinned.rows(f"{FIELD}.data.{name}")] for name in section.data}
    environments = Environments(factory_of(loaded[FIELD], section, data), section, sees_images=True)
    columns, errors = dict.fromkeys(inputs.data[field].columns), []
    with contextlib.closing(environments):
        for _, _, row in itertools.islice(pinned.stream(field), 0, None, -(-inputs.data[field].rows // TASKS)):
            episode = Episode(columns | row | {"prompt": opening_of(row)}, seed=0)
            environments.check({0: episode})
            if not episode.error:
                return
            errors.append(episode.error)
    message = f"The environment failed on each of the {pluralize(len(errors), 'task')} that it was given: {errors[0]}."
    if all(_is_sure(error, pinned, inputs) for error in errors):
        yield ENVIRONMENT_WORKS.fail(message, field=FIELD)
    else:
        yield ENVIRONMENT_WORKS.deferred(message, field=FIELD)


def _is_sure(error: str, pinned: PinnedInputs, inputs: Inputs) -> bool:
    """A breach of the protocol has no exception's name. A task that `validate` turns down is no error in the code."""
    if re.match(r"[A-Z]\w*(:| \(|$)", error):
        return is_portable(error, pinned.contract, inputs, FIELD)
    return "must return" in error or error.startswith("an observation")
