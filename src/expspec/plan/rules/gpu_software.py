"""What can be known before the queue about the job's torch and C compiler. The job checks both on its node."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.plan.allocation import has_own_python
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware import torch_builds as builds
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.hardware.toolchain import TRITON_COMPILES, image_lacks_compiler, uses_triton
from expspec.plan.hardware.torch_builds import TORCH_SUPPORTS_GPU
from expspec.plan.stack import NEWEST, WITH_VLLM


@check
def torch_supports_gpu(context: ValidationContext) -> Iterator[Finding]:
    """Only a warning, since the node may have another build than the one that is expected here."""
    spec, gpu, field = context.spec, gpu_of(context.spec), "target.device"
    if gpu is None or context.compiled_batch:
        return
    version = spec.stack.get("torch") or (WITH_VLLM if spec.target.vllm else NEWEST)["torch"] or ""
    installed = builds.installed_build() if builds.runs_in_this_python(spec) else None
    if named := builds.named_build(spec):
        build, which = named, f"The `{named}` build of torch, which the spec names,"
    elif installed and installed[1] != "cpu":  # a machine with a CPU build only compiles the bundle
        (version, build), which = installed, f"This Python's `{installed[1]}` build of torch"
    else:
        build, which = builds.ON_PYPI, f"The `{builds.ON_PYPI}` build of torch, which PyPI has,"
    supports = builds.build_supports(build, gpu)
    is_plain_image = (spec.target.image or "").startswith("python:") and not spec.target.setup
    may_have_its_own = not named and has_own_python(spec) and not is_plain_image
    if supports:
        message = f"{which} can use the {gpu.name}, with driver {builds.oldest_driver(build)} or newer."
        yield TORCH_SUPPORTS_GPU.ok(message, field=field)
    elif supports is None or may_have_its_own:
        yield TORCH_SUPPORTS_GPU.deferred(f"The job checks that its torch can use the {gpu.name}.", field=field)
    else:
        fix = builds.how_to_get(gpu, version)
        if not builds.runs_in_this_python(spec):
            fix += " For a bundle's install.sh, give that index as `PIP_EXTRA_INDEX_URL` in `target.env`."
        yield TORCH_SUPPORTS_GPU.warn(f"{which} cannot use the {gpu.name}.", fix=fix, field=field, observed=build)


@check
def image_has_compiler(context: ValidationContext) -> Iterator[Finding]:
    spec = context.spec
    if spec.target.device == "cpu" or context.compiled_batch or not image_lacks_compiler(spec):
        return
    if uses_triton(spec, spec.stack.get("trl") or NEWEST["trl"]):
        message = f"Images such as {spec.target.image} have no C compiler, which Triton needs on a GPU."
        yield TRITON_COMPILES.warn(message, field="target.image")
