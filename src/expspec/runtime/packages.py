"""Checking the job's Python against its bundle, before any model is loaded."""

import importlib.util
import sys
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from expspec.core.errors import ExpspecError
from expspec.core.extras import how_to_install
from expspec.core.findings import Finding
from expspec.core.text import join_words
from expspec.core.version import __version__
from expspec.plan.linear_attention import BUILD_CAUSAL_CONV, needs_kernels
from expspec.plan.plan import Plan
from expspec.plan.requirements import canonical_name, installed, missing_modules, needed
from expspec.plan.rules.requirements import untested_trl
from expspec.plan.rules.settings import STACK_SUPPORTED
from expspec.plan.stack import ATTENTION_BUILDS, EXTRAS, NEWEST, SUPPORTED, same_version, torchvision_for, undeclared_by
from expspec.sources.imports import Need
from expspec.sources.inputs import Inputs
from expspec.spec.trl_keys import is_newer_than_table

_REINSTALL = "Run the bundle's install.sh."


def check_packages(plan: Plan, inputs: Inputs) -> Iterator[Finding]:
    """Raises ExpspecError where the job could not start. A version other than the bundle's is a warning."""
    required = {*needed(plan.spec, inputs), *plan.requirements.for_code, *undeclared_by(installed(["trl"])["trl"])}
    found = installed({*required, *plan.requirements.versions})
    _require_present(plan, inputs, sorted(package for package in required if found[package] is None))
    asked = {canonical_name(name): name for name in plan.spec.stack}
    for package, wanted in plan.requirements.versions.items():
        package = canonical_name(package)
        version = found.get(package)
        if package in ("trl", "torch") and version and not SpecifierSet(SUPPORTED[package]).contains(version, True):
            message = f"expspec needs {package}{SUPPORTED[package]}, and {version} is installed."
            yield STACK_SUPPORTED.fail(message, fix=_REINSTALL, observed=version)
        elif version is None:
            yield STACK_SUPPORTED.warn(f"The bundle lists {package}, which is not installed.", fix=_REINSTALL)
        elif wanted and not same_version(wanted, version) and package in asked:
            message = f"The spec asks for {package} {wanted}, and {version} is installed."
            yield STACK_SUPPORTED.fail(message, fix=_REINSTALL, field=f"stack.{asked[package]}")
        elif wanted and not same_version(wanted, version):
            message = f"The bundle was compiled for {package} {wanted}, and {version} is installed."
            yield STACK_SUPPORTED.warn(message, fix=_REINSTALL, expected=wanted, observed=version)
    if "trl" not in asked and is_newer_than_table(trl := found["trl"] or ""):
        yield untested_trl(trl)
    if plan.version != __version__:
        message = f"The bundle was compiled by expspec {plan.version}, and {__version__} is installed."
        yield STACK_SUPPORTED.warn(message, fix="Run the bundle's install.sh, or compile the spec again.")


def _require_present(plan: Plan, inputs: Inputs, lacking: list[str]) -> None:
    if lacking:
        extras = [EXTRAS[package] for package in lacking if package in EXTRAS]
        others = [package for package in lacking if package not in {*EXTRAS, *NEWEST, "pillow", "requests"}]
        fixes = [how_to_install(["train", *extras])] if len(others) < len(lacking) else []
        fixes += [f"Run `pip install {' '.join(others)}`."] if others else []
        if "torchvision" in lacking and (torch := installed(["torch"])["torch"]):
            fixes.append(f"torch {torch} needs torchvision {torchvision_for(torch)}, from the same index.")
        if set(lacking) <= plan.requirements.versions.keys():
            fixes.append("Or run the bundle's install.sh.")
        message = f"Training needs {join_words(lacking, 'and')}, which {sys.executable} lacks."
        raise ExpspecError(message, fix=" ".join(fixes))
    if modules := [module for module, (_, need) in missing_modules(inputs).items() if need == Need.ALWAYS]:
        message = f"The pinned code imports {join_words(modules, 'and')}, which {sys.executable} cannot find."
        raise ExpspecError(message, fix="Install its package. If it is a module of your own, run `expspec pin`.")
    if needs_kernels(plan.spec, inputs) and importlib.util.find_spec("causal_conv1d") is None:
        message = f"Packed rows in linear-attention layers need the module causal_conv1d, which {sys.executable} lacks."
        raise ExpspecError(message, fix=BUILD_CAUSAL_CONV)
    module, how = ATTENTION_BUILDS.get(plan.spec.target.attention, ("", ""))
    if module and importlib.util.find_spec(module) is None:
        raise ExpspecError(f"`target.attention` needs the module {module}, which {sys.executable} lacks.", fix=how)
