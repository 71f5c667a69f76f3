"""Modules that the pinned code imports, and that nothing would install."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check
from expspec.plan.requirements import canonical_name, missing_modules, needed

IMPORTS_AVAILABLE = Rule(
    "imports-available",
    reason="A bundle lists the packages that the pinned code imports by finding them installed where it is compiled. "
    "It never guesses a package from a module's name, since that name may be anyone's.",
    fix="Install its package here, or name it under `stack`, as in `stack: {math-verify: 0.8.0}`.",
)

_PACKAGE_NAMES = {"sklearn": "scikit-learn", "cv2": "opencv-python", "bs4": "beautifulsoup4", "dotenv": "python-dotenv"}


@check
def imports_available(context: ValidationContext) -> Iterator[Finding]:
    for module, (field, _) in missing_modules(context.inputs).items():
        package = _PACKAGE_NAMES.get(module, canonical_name(module))
        if not any(name.startswith(package) for name in needed(context.spec, context.inputs)):
            message = f"The code imports `{module}`, which is neither installed here nor among the pinned files."
            yield IMPORTS_AVAILABLE.warn(message, field=field)
