"""The launchers, by the name that `target.launcher` gives them. `base.Launcher` says what each one provides."""

from expspec.bundle.launchers.base import Launcher
from expspec.bundle.launchers.kubernetes import KubernetesLauncher
from expspec.bundle.launchers.local import LocalLauncher
from expspec.bundle.launchers.skypilot import SkypilotLauncher
from expspec.bundle.launchers.slurm import SlurmLauncher

LAUNCHERS: dict[str, Launcher] = {
    "local": LocalLauncher(),
    "slurm": SlurmLauncher(),
    "kubernetes": KubernetesLauncher(),
    "skypilot": SkypilotLauncher(),
}
