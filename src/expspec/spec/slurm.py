"""The `target.slurm` section."""

from typing import Annotated, Literal

from expspec.spec.base import Count, Many, Section, setting
from expspec.spec.site import Duration, Folder, Line, matching

Option = Annotated[str, matching(r"[a-z][a-z-]+", "a long option, without its dashes")]


class Slurm(Section):
    """Settings for `launcher: slurm`. Unset fields use the cluster's defaults."""

    partition: Line | None = setting(None, doc="The partition.")
    account: Line | None = setting(None, doc="The account to charge.")
    qos: Line | None = setting(None, doc="The quality of service.")
    time: Duration | None = setting(
        None, doc="The time limit of one launch. A longer run saves a checkpoint and is requeued."
    )
    save_seconds: Count | None = setting(
        None,
        doc="Save a checkpoint this many seconds before the limit. Default: 600, or a fifth of a short `time`.",
        le=65535,
    )
    gpu_flag: Literal["gres", "gpus-per-node", "none"] = setting(
        "gres", doc="The sbatch option that requests the GPUs. Use `none` where a partition gives whole nodes."
    )
    gres: Line | None = setting(None, doc="The GPU resource without its count, such as `gpu`. Default: `gpu:TYPE`.")
    modules: Many[Line] = setting((), doc="Environment modules to load.")
    container: Literal["apptainer", "singularity", "pyxis"] = setting(
        "apptainer", doc="The container runtime for `target.image`. Each of the first two falls back to the other."
    )
    mounts: Many[Folder] = setting((), doc="Folders to mount in the container, besides the bundle and the run folder.")
    options: dict[Option, Line | None] = setting({}, doc="Other sbatch options. Use `null` for a flag without a value.")
    srun_options: dict[Option, Line | None] = setting({}, doc="Options for each `srun` of the job, in the same form.")
