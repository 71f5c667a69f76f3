"""The scheduler sections of `target`: `slurm`, `kubernetes` and `skypilot`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from expspec.spec.base import Count, Many, Section, setting

_DURATION = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {wanted}")
        return text

    return AfterValidator(check)


def seconds_of(duration: str) -> int:
    match = _DURATION.fullmatch(duration)
    assert match, "the field's type has checked it"
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


Text = Annotated[str, _matching(r"[^\x00]*", "text without a zero byte")]
Line = Annotated[str, _matching(r"[^\x00-\x1f\x7f]+", "one line of text")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]
Folder = Annotated[str, _matching(r"/[^\x00-\x1f\x7f]+", "an absolute path")]
Duration = Annotated[str, _matching(_DURATION.pattern, "written as HH:MM:SS or D-HH:MM:SS")]
Option = Annotated[str, _matching(r"[a-z][a-z-]+", "a long option of sbatch, without its dashes")]
Name = Annotated[str, _matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "lower-case letters, digits, `-` and `.`")]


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
    gres: Line | None = setting(None, doc="The GPU resource without its count, such as `gpu`. Default: `gpu:TYPE`.")
    modules: Many[Line] = setting((), doc="Environment modules to load.")
    container: Literal["apptainer", "pyxis"] = setting("apptainer", doc="The container runtime for `target.image`.")
    mounts: Many[Folder] = setting((), doc="Folders to mount in the container, besides the bundle and the run folder.")
    options: dict[Option, Line | None] = setting({}, doc="Other sbatch options. Use `null` for a flag without a value.")


class Kubernetes(Section):
    """Settings for `launcher: kubernetes`."""

    namespace: Name | None = setting(None, doc="The namespace. Default: that of kubectl's context.")
    volume: Name = setting("expspec", doc="The persistent volume claim that is mounted at `target.storage`.")
    secrets_from: Name = setting("expspec", doc="The Secret that has a key for each of `target.secrets`.")
    service_account: Name | None = setting(None, doc="The pods' service account.")
    node_selector: dict[Line, Line] = setting({}, doc="Node labels to select on, such as the GPU type.")
    labels: dict[Line, Line] = setting({}, doc="Labels for the job and its pods, such as a Kueue queue.")


class Skypilot(Section):
    """Settings for `launcher: skypilot`."""

    infra: Line | None = setting(None, doc="Where to launch, such as `aws/us-east-1`. Default: the cheapest.")
    use_spot: bool = setting(False, doc="Use spot instances.")
    disk_gib: Count | None = setting(None, doc="The size of each node's local disk, in GiB.")
    volume: Name | None = setting(
        None, doc="The SkyPilot volume mounted at `target.storage`. Default: `expspec` for several nodes, else none."
    )
