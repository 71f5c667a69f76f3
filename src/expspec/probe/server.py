"""`probe --server`: choosing the served model, and making a contract that runs here without the model's weights."""

import contextlib
import json
import shutil
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.extras import require_extra
from expspec.core.findings import Finding
from expspec.core.hashing import files_below
from expspec.core.text import join_words
from expspec.plan.served import SERVER_MATCHES
from expspec.plan.trl_release import require_trl
from expspec.sources.content import content_hash
from expspec.sources.fetch import fetch, missing_pins
from expspec.sources.model import model_facts
from expspec.spec.loader import Contract
from expspec.spec.model import Spec
from expspec.spec.pins import ModelSource
from expspec.spec.target import Target
from expspec.spec.trl_keys import EXECUTION_KEYS

_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
"""A model's config, tokenizer, processor and own code."""
_OF_THE_WEIGHTS = ("model_init_kwargs", "sync_ref_model", "cast_lm_head_to_fp32", "optim_args", *EXECUTION_KEYS)


def server_options(spec: Spec, url: str, model: str | None, key_env: str | None) -> dict[str, Any]:
    """What the job is told of the server. It holds the name of the key's variable, and never the key."""
    require_extra("serve", "Sampling from a server", "httpx")
    from expspec.sources.server import Rejected, Server

    with contextlib.closing(Server(url, key_env)) as server:
        try:
            listing = server.request("models")
        except Rejected as error:
            if model is None or error.status in (401, 403):
                raise
            listing = None  # not every server has a list
        if model is None:
            try:
                model = _choose([str(entry["id"]) for entry in listing["data"]], spec)
            except (LookupError, TypeError):
                raise server.unreadable("models", listing) from None
        return {"url": server.url, "model": model, "key_env": key_env}


def doubts(spec: Spec, served: str) -> Iterator[Finding]:
    """No API shows which weights a server has, so only the name is compared."""
    if spec.lora and spec.lora.start_from:
        if _is_named(served, spec.model):
            message = (
                f"The server's `{served}` is named like the base, and the run starts from an adapter on top of it."
            )
            fix = "Serve the adapter, and name it with `--server-model`."
            yield SERVER_MATCHES.warn(message, fix=fix, field="lora.start_from")
    elif not _is_named(served, spec.model):
        message = f"The server's model is `{served}`, and the spec's is `{spec.model.location}`."
        yield SERVER_MATCHES.warn(message, fix="Check that they are the same weights.", field="model")


def without_weights(contract: Contract, scratch: Path, key_env: str | None, *, offline: bool) -> Contract:
    """The same data, rewards and sampling on one CPU rank, without what only training or the weights need."""
    spec, grpo = contract.spec, contract.spec.grpo
    assert grpo is not None
    if not (grpo.rewards or grpo.environment):
        message = "This spec's only signal comes from its teachers, which score the model's own log-probabilities."
        raise ExpspecError(message, fix="Probe without `--server`.")
    if too_old := list(require_trl(spec, (1, 20), "grpo", "Sampling from a server")):
        raise ExpspecError(too_old[0].message, fix=too_old[0].fix)
    secrets = tuple(dict.fromkeys([*spec.target.secrets, *filter(None, [key_env])]))
    train = {"precision": "fp32", "optimizer": "adamw_torch", "activation_checkpointing": False}
    changes = {
        "model": _stand_in(contract, scratch / "model", offline),
        "grpo": grpo.model_copy(update={"teachers": {}, "routing": None, "kl_beta": 0.0}),
        "train": spec.train.model_copy(update=train),
        "target": Target.model_construct(device="cpu", env=spec.target.env, secrets=secrets),
        "trl": {key: value for key, value in spec.trl.items() if key not in _OF_THE_WEIGHTS and "vllm" not in key},
        **dict.fromkeys(("lora", "serve", "policy")),
    }
    return replace(contract, spec=spec.model_copy(update=changes))


def _stand_in(contract: Contract, folder: Path, offline: bool) -> ModelSource:
    """A model folder with the model's small files, and a weights file that is never loaded."""
    source = contract.spec.model
    try:
        if source.repo and (unpinned := list(missing_pins("model", source.revision, needs="revision"))):
            raise RuleViolation(*unpinned)
        original = fetch(source, contract.root, offline=offline, weights=False)
        config = model_facts(original, weights=False).config
    except RuleViolation as violation:
        raise RuleViolation(
            *contract.located(replace(f, field=f.field or "model") for f in violation.findings)
        ) from None
    for name in files_below(original):
        if name.endswith(_SMALL_FILES) and not name.endswith((".index.json", "lineage.json")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original / name, folder / name)
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    header = json.dumps({"unused": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    stand_in = ModelSource.model_construct(path=str(folder))
    return stand_in.model_copy(update={"sha256": content_hash(stand_in, folder, False, ())})


def _choose(names: list[str], spec: Spec) -> str:
    fitting = names if len(names) == 1 else [name for name in names if _is_named(name, spec.model)]
    if len(fitting) != 1:
        listed = join_words((f"`{name}`" for name in names), "and") or "no model"
        raise ExpspecError(f"The server lists {listed}.", fix="Name the starting model with `--server-model`.")
    return fitting[0]


def _is_named(served: str, source: ModelSource) -> bool:
    """Whether the name is the source's, up to its folder or owner, a revision, or a suffix such as `.gguf`."""
    own = Path(source.location).name.lower()
    return bool(own) and own in served.lower().replace("--", "/").replace("@", "/").removesuffix(".gguf").split("/")
