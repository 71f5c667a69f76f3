"""The `target.skypilot` section."""

from expspec.spec.base import Count, Section, setting
from expspec.spec.site import Line, Name


class Skypilot(Section):
    """Settings for `launcher: skypilot`."""

    infra: Line | None = setting(None, doc="Where to launch, such as `aws/us-east-1`. Default: the cheapest.")
    use_spot: bool = setting(False, doc="Use spot instances.")
    disk_gib: Count | None = setting(None, doc="The size of each node's local disk, in GiB.")
    volume: Name | None = setting(
        None, doc="The SkyPilot volume mounted at `target.storage`. Default: `expspec` for several nodes, else none."
    )
