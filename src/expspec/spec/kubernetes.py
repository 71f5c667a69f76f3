"""The `target.kubernetes` section."""

from expspec.spec.base import Count, FreeMapping, Natural, Section, setting
from expspec.spec.site import Line, Name


class Kubernetes(Section):
    """Settings for `launcher: kubernetes`."""

    namespace: Name | None = setting(None, doc="The namespace. Default: that of kubectl's context.")
    volume: Name = setting("expspec", doc="The persistent volume claim that is mounted at `target.storage`.")
    secrets_from: Name = setting("expspec", doc="The Secret that has a key for each of `target.secrets`.")
    service_account: Name | None = setting(None, doc="The pods' service account.")
    node_selector: dict[Line, Line] = setting({}, doc="Node labels to select on, such as the GPU type.")
    labels: dict[Line, Line] = setting({}, doc="Labels for the job and its pods, such as a Kueue queue.")
    user: Natural = setting(
        1000,
        doc="The user and group id that the pods run as. 0 sets no security context, so the image's own user applies.",
        lt=2**31,
    )
    save_seconds: Count | None = setting(
        None, doc="How long an evicted pod has to save a checkpoint: its termination grace period. Default: 600."
    )
    pod: FreeMapping = setting(
        {}, doc="An overlay for the pod template: its `metadata` and `spec`. The container is named `train`."
    )
    job: FreeMapping = setting({}, doc="An overlay for the Job: its `metadata` and `spec`.")
