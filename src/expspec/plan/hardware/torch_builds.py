"""Which build of torch can use a GPU, and which driver it needs. Nothing here imports torch."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.plan.allocation import has_own_python
from expspec.plan.hardware.gpus import Gpu, gpu_of
from expspec.spec.model import Spec

TORCH_SUPPORTS_GPU = Rule(
    "torch-supports-gpu",
    reason="Each build of torch has kernels for some GPUs only, and needs a driver at least as new as its CUDA. "
    "Otherwise the job fails at its first operation on the GPU.",
    fix="Install the build of torch for this GPU and driver, from PyTorch's own index.",
)

ON_PYPI = "cu130"
"""The build that `pip install torch` gives on Linux."""
# The kernels of PyTorch's released builds, from `PYTORCH_RELEASES_CODE_CC` in torch.cuda.
_FROM_TURING = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
_KERNELS_BY_BUILD = {
    "cu126": ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"),
    **dict.fromkeys(("cu129", "cu130", "cu132"), _FROM_TURING),
}
_OLDEST_DRIVER = {"12": 525, "13": 580}
_INDEX = "https://download.pytorch.org/whl"
_BUILD = re.compile(r"\b(cu1\d\d|rocm)(?![a-z])")


@dataclass(frozen=True)
class TorchBuild:
    """An installed torch. `kernels` is `torch.cuda.get_arch_list()`, and `cuda` and `hip` are from `torch.version`."""

    version: str
    cuda: str | None = None
    hip: str | None = None
    kernels: tuple[str, ...] = ()


def has_kernels(kernels: Sequence[str], capability: tuple[int, int]) -> bool:
    """Whether CUDA code runs on a GPU: binary code within its major version, and PTX on any later GPU."""
    for kernel in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in kernels)):
        built = (int(kernel[2]), int(kernel[3]))
        is_portable = kernel[1] == "compute" and not kernel[4]
        runs_on_later = is_portable or (built[0] == capability[0] and kernel[4] != "a")
        if built == capability or (built < capability and runs_on_later):
            return True
    return False


def build_supports(build: str, gpu: Gpu) -> bool | None:
    """Whether a released build, such as `cu126`, `rocm` or `cpu`, can use the GPU. None if the build is not known."""
    if build == "cpu" or gpu.is_amd != (build == "rocm"):
        return False
    return has_kernels(_KERNELS_BY_BUILD[build], gpu.capability) if build in _KERNELS_BY_BUILD else None


def oldest_driver(build: str) -> int | None:
    return _OLDEST_DRIVER.get(build[2:4]) if build.startswith("cu") else None


def how_to_get(gpu: Gpu, version: str, builds: Sequence[str] = (ON_PYPI, "cu126")) -> str:
    """The command that installs the first of these builds that can use the GPU."""
    torch = f"torch=={version.partition('+')[0]}"
    if gpu.is_amd:
        return f"Install {torch} from the ROCm index that https://pytorch.org/get-started/locally names."
    build = next((build for build in builds if build_supports(build, gpu)), None)
    if build is None:
        return f"Build torch with `TORCH_CUDA_ARCH_LIST={gpu.capability_text}`, or use an image from the GPU's maker."
    return f"Run `pip install --force-reinstall {torch} --index-url {_INDEX}/{build}` in the job's Python."


def named_build(spec: Spec) -> str | None:
    """The build that the spec names, as in an index's address in `target.env` or `target.setup`."""
    target = spec.target
    texts = [spec.stack.get("torch") or "", *target.env.values(), *target.setup, target.image or ""]
    return next((found[1] for text in texts if (found := _BUILD.search(text.lower()))), None)


@functools.cache
def installed_build() -> tuple[str, str] | None:
    """The version and the build of this Python's torch, if it is one of PyTorch's own releases."""
    found = importlib.util.find_spec("torch")
    try:
        text = (Path(found.origin).parent / "version.py").read_text() if found and found.origin else ""
    except OSError:
        return None
    version = re.search(r"""__version__ = ['"]([\w.]+)\+(cpu|cu\d+|rocm)""", text)
    return (version[1], version[2]) if version else None


def runs_in_this_python(spec: Spec) -> bool:
    return spec.target.launcher in ("local", "slurm") and not has_own_python(spec)


def judge_installed(spec: Spec) -> Finding | None:
    """A warning if the job will run in this Python, and its torch cannot use the target's GPU."""
    gpu = gpu_of(spec)
    installed = installed_build() if gpu and runs_in_this_python(spec) else None
    if gpu is None or installed is None or build_supports(installed[1], gpu) is not False:
        return None
    message = f"This Python has the `{installed[1]}` build of torch, which cannot use the {gpu.name}."
    return TORCH_SUPPORTS_GPU.warn(message, fix=how_to_get(gpu, installed[0]), field="target.device")


def judge_driver(build: TorchBuild, gpu: Gpu, error: str) -> Finding | None:
    """The failure, if this error from starting CUDA says that the driver is too old."""
    if not re.search(r"driver on your system is too old|driver version is insufficient", error):
        return None
    found = re.search(r"found version (\d+)", error)
    supported = divmod(int(found[1]) // 10, 100) if found else None
    has = "supports only CUDA {}.{}".format(*supported) if supported else "is too old for it"
    message = f"torch {build.version} is built for CUDA {build.cuda}, and this machine's driver {has}."
    major = (build.cuda or "").partition(".")[0]
    oldest = _OLDEST_DRIVER.get(major)
    fix = f"Update the driver to {oldest} or newer." if oldest else "Update the driver."
    if major != "12" and (supported is None or supported[0] == 12):
        fix = f"{how_to_get(gpu, build.version, ('cu126', 'cu129'))} Or {fix[0].lower()}{fix[1:]}"
    return TORCH_SUPPORTS_GPU.fail(message, fix=fix, field="target.device", observed=build.cuda)


def judge_kernels(build: TorchBuild, gpu: Gpu, capability: tuple[int, int], gfx: str | None) -> Finding | None:
    """Check the kernels of the job's torch against the GPU that it sees. None if torch does not list them."""
    if not build.kernels or any("generic" in kernel for kernel in build.kernels) or (build.hip and not gfx):
        return None
    names = [kernel.partition(":")[0] for kernel in build.kernels]
    needed = gfx.partition(":")[0] if build.hip and gfx else "sm_{}{}".format(*capability)
    if needed in names or has_kernels(names, capability):
        return TORCH_SUPPORTS_GPU.ok(f"torch {build.version} has kernels for the {gpu.name}.", field="target.device")
    message = (
        f"The {gpu.name} needs {needed}, and torch {build.version} has kernels for {join_words(names, 'and', 20)}."
    )
    fix = how_to_get(gpu, build.version)
    return TORCH_SUPPORTS_GPU.fail(message, fix=fix, field="target.device", expected=needed, observed=names)
