"""The `grpo.environment` and `grpo.shaping` sections."""

from typing import Literal

from expspec.spec.base import Count, Natural, Section, setting
from expspec.spec.data import DataSource
from expspec.spec.pins import Function


class Pool(Section):
    """The tasks of `data.train`. Each is tried as the job starts, and those that fail are left out."""

    requested: Count | None = setting(None, doc="How many tasks the data must list. Default: any number.")
    min_valid: Count | None = setting(
        None, doc="The job stops if fewer tasks pass. Default: as many as one rollout takes."
    )


class Environment(Function):
    """A class that the policy acts in for several turns. A row of the data is a task; a sequence is an episode."""

    protocol: Literal["steps", "tools"] = setting(
        "steps",
        doc="`steps`: `reset` and `step`, as in Gymnasium. `tools`: TRL's own kind, whose public methods are tools.",
    )
    data: dict[str, DataSource] = setting(
        {}, doc="More pinned data, such as goal texts. The class gets each one's rows under its keyword."
    )
    prompt_profile: str | None = setting(
        None, doc="Names the wording of goals and observations. The class gets it as `prompt_profile`."
    )
    weight: float = setting(1.0, doc="The weight of the environment's own reward in the sum.")
    max_steps: Count = setting(
        10, doc="The most actions, or rounds of tool calls, in an episode.", trl="max_tool_calling_iterations"
    )
    history: Natural | None = setting(
        None, doc="How many earlier turns the policy sees beside the goal and the present one. Default: all."
    )
    order: Literal["text-first", "image-first"] = setting(
        "text-first", doc="Whether a message has its text before its images, or after them."
    )
    coordinates: Count | None = setting(
        None,
        doc="The policy names points from 0 to this on both axes, and `step` gets `to_pixels` to convert them. "
        "Default: it names pixels.",
    )
    pool: Pool = setting(Pool.model_construct(), doc="What the pool of tasks must hold.")


class Shaping(Section):
    """Potential-based reward shaping: a step earns γΦ(s′) − Φ(s), where Φ is the environment's `potential()`."""

    gamma: float = setting(1.0, doc="γ. It discounts the environment's own reward too.", gt=0, le=1)
    weight: float = setting(1.0, doc="The weight of the shaping in the sum.")
    emit: Literal["deltas", "end"] = setting(
        "deltas", doc="Pay each step its own term, or pay their discounted sum once for the whole episode."
    )
    credit: Literal["episode", "step"] = setting(
        "episode", doc="Give all turns the episode's advantage, or each turn that of the return from it onwards."
    )
    last_potential: Literal["keep", "zero"] = setting(
        "keep", doc="Whether the last state keeps its potential. At 0, an episode's sum is −Φ(start) whatever it did."
    )
