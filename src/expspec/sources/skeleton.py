"""A model's modules from transformers itself, which another process asks, so that this one imports no torch."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from typing import Any

from expspec.core.hashing import cache_dir
from expspec.core.jsonio import digest_of, write_atomic
from expspec.core.secrets import redact_text
from expspec.models.kinds import module_of, refined_kind
from expspec.models.layout import MOST_LAYERS, Architecture, DamagedConfig, UnknownArchitecture, text_config
from expspec.models.sizes import assemble
from expspec.models.support import Config

# Raise this when `runtime/skeleton.py` answers differently, so that cached answers are not used.
_FORMAT = 1
_TIMEOUT_SECONDS = 300


def built_architecture(config: Config) -> Architecture:
    """The model that the installed transformers builds on the meta device. Raises UnknownArchitecture if none."""
    if type(layers := text_config(config).get("num_hidden_layers")) is int and layers > MOST_LAYERS:
        raise DamagedConfig("its config.json has no usable `num_hidden_layers`")
    if (version := transformers_version()) is None:
        raise UnknownArchitecture("transformers and torch are not installed here")
    text = json.dumps(config, sort_keys=True)
    entry = cache_dir() / "skeletons" / f"{digest_of([_FORMAT, version, text])}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return from_answer(json.loads(entry.read_bytes()))
    if isinstance(answer := _ask(text), str):
        raise UnknownArchitecture(f"transformers could not build it here ({answer})")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(entry, json.dumps(answer))
    return from_answer(answer)


def from_answer(answer: dict[str, Any]) -> Architecture:
    if "error" in answer:
        raise UnknownArchitecture(f"transformers cannot build it from its config.json ({answer['error'].rstrip('.')})")
    modules = [
        module_of(name, refined_kind(name, kind, shapes), shapes, tied)
        for name, kind, shapes, tied in answer["modules"]
    ]
    return assemble(answer["config"], modules, "transformers")


def transformers_version() -> str | None:
    """None unless torch is installed too."""
    from importlib import metadata

    try:
        return metadata.version("torch") and metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None


@functools.lru_cache(maxsize=16)
def _ask(config: str) -> dict[str, Any] | str:
    """The other process's answer, or why it gave none."""
    print("Asking transformers for the model's tensors. The answer is cached.", file=sys.stderr)
    # With -P, a `transformers.py` or `torch.py` of the user's in the working directory is not imported.
    command = [sys.executable, "-P", "-m", "expspec.runtime.skeleton"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, input=config.encode(), env=environment, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_TIMEOUT_SECONDS} s"
    except OSError as error:
        return str(error.strerror)
    with contextlib.suppress(ValueError, IndexError, TypeError):
        return dict(json.loads(done.stdout.splitlines()[-1]))
    lines = [line for line in done.stderr.decode(errors="replace").splitlines() if "Error" in line]
    return redact_text(lines[-1].strip())[:200] if lines else f"exit code {done.returncode}"
