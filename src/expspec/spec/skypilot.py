"""The `target.skypilot` section."""

from typing import Annotated, Literal

from expspec.spec.base import Count, Section, setting
from expspec.spec.site import Line, Name, matching

Bucket = Annotated[
    str,
    matching(
        r"(s3|gs|r2|oci|nebius|cw|vastdata)://[\w.-]+|(cos|https)://[\w.-]+/[\w.-]+",
        "the address of a whole bucket, such as `s3://my-runs`, with no path inside it",
    ),
]


class Skypilot(Section):
    """Settings for `launcher: skypilot`."""

    infra: Line | None = setting(None, doc="Where to launch, such as `aws/us-east-1`. Default: the cheapest.")
    use_spot: bool = setting(False, doc="Use spot instances.")
    disk_gib: Count | None = setting(None, doc="The size of each node's local disk, in GiB.")
    volume: Name | None = setting(
        None,
        doc="On Kubernetes and RunPod, the SkyPilot volume mounted at `target.storage`. Default: `expspec` for several "
        "nodes, else none.",
    )
    bucket: Bucket | None = setting(
        None, doc="An existing bucket that keeps a copy of the run, from which a new machine resumes."
    )
    when_done: Literal["stop", "down", "keep"] | None = setting(
        None,
        doc="What happens to the machines when the job ends. Default: `down` with a volume or a bucket, else `stop` "
        "if the cloud can do that, else `keep`.",
    )
    network_tier: Literal["standard", "best"] | None = setting(
        None, doc="`best` asks for the cloud's fastest network between nodes, such as InfiniBand or EFA."
    )
