"""The template that TRL trains with under `assistant_only_loss`. It swaps those that it knows for marked copies."""

import functools
import importlib.util
import re
from pathlib import Path

from expspec.plan.rendering.errors import CannotRender, NoAssistantTokens
from expspec.plan.requirements import installed
from expspec.plan.stack import NEWEST
from expspec.spec.model import Spec
from expspec.spec.trl_keys import minor_release

_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_LOADED = re.compile(r'^(\w+) = [\s(]*\w+ / "([\w.]+\.jinja)"', re.MULTILINE)
_SWAPPED = re.compile(r"if chat_template == (\w+):\s+return (\w+_training_chat_template)$", re.MULTILINE)
_KEEPS_MARKED_TEMPLATES_UNTIL = (1, 17)


def training_template(source: str, spec: Spec) -> str:
    """Raises NoAssistantTokens if TRL would refuse the template."""
    version = installed(["trl"])["trl"]
    if version is None or minor_release(spec.stack.get("trl") or version) != minor_release(version):
        raise CannotRender("with `loss_on: assistant` TRL may swap the chat template, and the job's TRL is not here")
    release, is_marked = minor_release(version), bool(_MARKER.search(source))
    copy = _marked_copies().get(source.removesuffix("\n"))
    if is_marked and release <= _KEEPS_MARKED_TEMPLATES_UNTIL:
        return source
    if release != minor_release(NEWEST["trl"]) or not _marked_copies():  # other releases list the pairs differently
        raise CannotRender(f"with `loss_on: assistant` TRL {version} may swap the chat template")
    if copy is None and is_marked:
        return source
    if copy is None:
        message = "The chat template has no `{% generation %}` block, so TRL cannot tell the assistant's tokens."
        fix = "Give a `chat_template` that has the block around each answer, or use prompt-completion rows."
        raise NoAssistantTokens(message, fix=fix, is_about_row=False)
    return copy.read_text(encoding="utf-8")


def templates_folder() -> Path | None:
    """Where the installed TRL keeps its templates. It is found without importing TRL."""
    found = importlib.util.find_spec("trl")
    return Path(found.origin).with_name("chat_templates") if found and found.origin else None


@functools.cache
def _marked_copies() -> dict[str, Path]:
    """Each training template, by the text that it replaces. The pairs are read from TRL's source, which is not run."""
    folder = templates_folder()
    try:
        source = folder.with_name("chat_template_utils.py").read_text(encoding="utf-8") if folder else ""
        files = {name: Path(str(folder), file) for name, file in _LOADED.findall(source)}
        pairs = _SWAPPED.findall(source)
        return {files[known].read_text(encoding="utf-8").removesuffix("\n"): files[copy] for known, copy in pairs}
    except (OSError, KeyError):
        return {}
