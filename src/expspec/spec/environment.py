"""The `grpo.environment` and `grpo.shaping` sections."""

from typing import Literal

from expspec.spec.base import Count, Natural, Section, setting
from expspec.spec.data import DataSource
from expspec.spec.pins import Function


class Pool(Section):
    """Requirements on the tasks in `data.train`. Each is tried at the job's start, and failing ones are dropped."""

    requested: Count | None = setting(None, doc="How many tasks the data must list. Default: any number.")
    min_valid: Count | None = setting(
        None, doc="The job stops if fewer tasks pass. Default: as many as one rollout takes."
    )


class Environment(Function):
    """A multi-turn environment class. Each row of the data is a task, and each sequence is an episode."""

    protocol: Literal["steps", "tools"] = setting(
        "steps",
        doc="`steps`: `reset` and `step`, as in Gymnasium. `tools`: a TRL environment, whose public methods are tools.",
    )
    data: dict[str, DataSource] = setting(
        {}, doc="Other pinned datasets, such as goal texts. The class gets the rows of each as a keyword argument."
    )
    prompt_profile: str | None = setting(
        None, doc="Selects the wording of goals and observations. It is passed to the class as `prompt_profile`."
    )
    weight: float = setting(1.0, doc="The weight of the environment's own reward in the sum.")
    max_steps: Count = setting(
        10,
        doc="The maximum number of actions, or rounds of tool calls, in an episode.",
        trl="max_tool_calling_iterations",
    )
    history: Natural | None = setting(
        None, doc="How many earlier turns stay in the context, besides the goal and the current turn. Default: all."
    )
    order: Literal["text-first", "image-first"] = setting(
        "text-first", doc="Whether a message has its text before its images, or after them."
    )
    coordinates: Count | None = setting(
        None,
        doc="The policy gives coordinates from 0 to this on both axes, and `step` gets `to_pixels` to convert them. "
        "Default: pixel coordinates.",
    )
    pool: Pool = setting(Pool.model_construct(), doc="Requirements on the set of tasks.")


class Shaping(Section):
    """Potential-based reward shaping: a step earns γΦ(s′) − Φ(s), where Φ is the environment's `potential()`."""

    gamma: float = setting(
        1.0, doc="The discount factor γ. It also discounts the environment's own reward.", gt=0, le=1
    )
    weight: float = setting(1.0, doc="The weight of the shaping reward in the sum.")
    emit: Literal["deltas", "end"] = setting(
        "deltas", doc="`deltas`: each step gets its own shaping reward. `end`: the episode gets their discounted sum."
    )
    credit: Literal["episode", "step"] = setting(
        "episode",
        doc="`episode`: all turns get the episode's advantage. `step`: each turn's advantage comes from its "
        "return-to-go.",
    )
    last_potential: Literal["keep", "zero"] = setting(
        "keep",
        doc="Whether the terminal state keeps its potential. With `zero`, an episode's shaping rewards always sum to "
        "−Φ(start).",
    )
