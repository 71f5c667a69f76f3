"""The `target.kubernetes` section."""

from expspec.spec.base import Section, setting
from expspec.spec.site import Line, Name


class Kubernetes(Section):
    """Settings for `launcher: kubernetes`."""

    namespace: Name | None = setting(None, doc="The namespace. Default: that of kubectl's context.")
    volume: Name = setting("expspec", doc="The persistent volume claim that is mounted at `target.storage`.")
    secrets_from: Name = setting("expspec", doc="The Secret that has a key for each of `target.secrets`.")
    service_account: Name | None = setting(None, doc="The pods' service account.")
    node_selector: dict[Line, Line] = setting({}, doc="Node labels to select on, such as the GPU type.")
    labels: dict[Line, Line] = setting({}, doc="Labels for the job and its pods, such as a Kueue queue.")
