"""Print the GPU and the packages that scripts/gpu-check runs on. Exits with 1, and the fix, if one is missing."""

import importlib.metadata
import platform
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
OPTIONAL = ("triton", "deepspeed", "bitsandbytes")


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def unmet() -> list[str]:
    """The requirements of the `gpu-check` extra that this environment does not satisfy."""
    if version("packaging") is None:
        return ["packaging"]
    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = map(Requirement, [*project["dependencies"], *extras["train"], *extras["gpu-check"]])
    return [
        f"{need} ({version(need.name) or 'none'} is installed)"
        for need in wanted
        if need.name != "expspec" and not ((found := version(need.name)) and need.specifier.contains(found, True))
    ]


def main() -> None:
    if problems := unmet():
        fix = f"Install them with: {sys.executable} -m pip install '.[gpu-check]'. It keeps a torch that is new enough."
        sys.exit("\n  ".join(["These packages are needed:", *problems]) + f"\n{fix}")
    sys.path.insert(0, str(ROOT / "tests"))
    import torch

    from support.gpu import Machine

    if (machine := Machine.here()) is None:
        sys.exit(f"torch {torch.__version__} sees no GPU. Check the driver, and that this torch is a CUDA build.")
    kind = "" if machine.is_real else " (THE STAND-IN: no figure below is a GPU's)"
    capability = "{}.{}".format(*machine.capability)
    print(f"{machine.count} × {machine.name}, {machine.memory / 2**30:.1f} GiB, compute capability {capability}{kind}")
    packages = ("transformers", "trl", "peft", "accelerate", *OPTIONAL)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda or 'absent'}")
    print(", ".join(f"{name} {version(name) or 'absent'}" for name in packages))


if __name__ == "__main__":
    main()
