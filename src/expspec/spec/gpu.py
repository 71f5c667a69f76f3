"""The `target.gpu` section."""

from pydantic import field_validator

from expspec.spec.base import Positive, Section, setting


class GpuFacts(Section):
    """Describe a GPU that expspec does not know, or override a known one. A new GPU needs the first two fields."""

    memory_gib: Positive | None = setting(None, doc="The memory of one GPU, in GiB.", le=65536)
    compute_capability: Positive | None = setting(None, doc="Its CUDA compute capability, such as 8.9.")
    reports_as: str | None = setting(
        None,
        doc="Words that must appear in the device name that the driver reports. Default: `target.device`.",
        min_length=1,
    )
    slurm_name: str | None = setting(None, doc="Its type in Slurm's GRES.", kind="label", pattern=r"^[\w.-]+$")
    skypilot_name: str | None = setting(None, doc="Its name in SkyPilot.", kind="label", pattern=r"^[\w.-]+$")

    @field_validator("compute_capability")
    @classmethod
    def _major_and_minor(cls, value: float | None) -> float | None:
        if value is not None and (value >= 30 or round(value, 1) != value):
            raise ValueError("must be a major and a minor version, such as 8.9")
        return value
