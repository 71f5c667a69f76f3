"""Searching for the smallest change that makes a spec fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from expspec.core.text import join_words, pluralize
from expspec.plan.batch import ranks, splits
from expspec.plan.engine import OFFLOADS
from expspec.plan.hardware.fitting import Fit, best_fit, fit_with
from expspec.plan.hardware.gpus import GIB, GPUS, Gpu
from expspec.plan.hardware.host import host_estimate
from expspec.plan.hardware.memory import gib, loading_peak
from expspec.plan.hardware.workload import Models
from expspec.plan.methods import method_of
from expspec.plan.vllm import memory_share
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec
from expspec.spec.train import Lora

GPUS_PER_NODE = 8
MAX_GPUS = 512
MAX_SETTINGS = 3
_SHARDING = ("fsdp2", "zero2", "zero3")
_LARGER_GPUS = ("A100-80GB", "H100", "H200", "B200")
_LARGER_AMD_GPUS = ("MI300X", "MI325X")
_OFFLOADS = (("zero2", "optimizer"), ("fsdp2", "all"), ("zero3", "all"))
MAX_RAM_GIB = 2048


@dataclass(frozen=True)
class Change:
    """A change to a spec: new values by dotted path, and its description."""

    values: dict[str, Any]
    text: str


def _setting(path: str, value: Any) -> Change:
    return Change({path: value}, f"`{path}: {str(value).lower() if isinstance(value, bool) else value}`")


def changed(model: Any, values: dict[str, Any]) -> Any:
    """A copy of a section, or of a mapping in one, with new values by dotted path."""
    for path, value in values.items():
        key, _, rest = path.partition(".")
        if isinstance(model, BaseModel):
            model = model.model_copy(update={key: changed(getattr(model, key), {rest: value}) if rest else value})
        else:
            model = {**model, key: value}
    return model


@dataclass(frozen=True)
class Suggestion:
    changes: tuple[Change, ...]
    fit: Fit

    @property
    def values(self) -> dict[str, Any]:
        return {path: value for change in self.changes for path, value in change.values.items()}

    @property
    def text(self) -> str:
        return f"{join_words((change.text for change in self.changes), 'and')} ({gib(self.fit.estimate.peak)})"


@dataclass(frozen=True)
class Search:
    """The search for one spec. `allowed` says whether the other rules accept a changed spec."""

    spec: Spec
    inputs: Inputs
    models: Models
    gpu: Gpu
    allowed: Callable[[Spec], bool]

    def suggestions(self) -> dict[str, Suggestion]:
        """Suggestions by kind: only `settings` if that is enough, else `devices`, `gpu`, `offload`, `experiment`."""
        if suggestion := self._first([None]):
            return {"settings": suggestion}
        found = {
            "devices": self._first(self._more_devices()),
            "gpu": self._first(self._larger_gpus()),
            "offload": self._first(self._offloads()),
            "experiment": self._first(self._lighter_experiments()),
        }
        return {kind: suggestion for kind, suggestion in found.items() if suggestion}

    def advice(self) -> str:
        found = self.suggestions()
        if not found:
            return "None of the changes that were tried fits. Use a smaller model, or shorter sequences."
        lighter, slower = found.pop("experiment", None), found.pop("offload", None)
        sentences = (
            [f"It fits with {', or with '.join(suggestion.text for suggestion in found.values())}."] if found else []
        )
        if slower:
            sentences.append(f"With slower steps, it fits with {slower.text}.")
        if lighter:
            sentences.append(f"If you change the experiment, it fits with {lighter.text}.")
        return "\n".join(sentences)

    def _first(self, main_changes: Iterable[Change | None]) -> Suggestion | None:
        """The first of the main changes that fits, combined with as few setting changes as possible."""
        for main in main_changes:
            start, values = ((main,), main.values) if main else ((), {})
            groups = self._settings(changed(self.spec, values))
            for settings in _choices([g for g in groups if not any(c.values.keys() & values.keys() for c in g)]):
                if suggestion := self._attempt((*start, *settings)):
                    return suggestion
        return None

    def _attempt(self, changes: tuple[Change, ...]) -> Suggestion | None:
        spec = changed(self.spec, {path: value for change in changes for path, value in change.values.items()})
        if not (batches := splits(spec)):
            return None
        # These two conditions do not depend on the micro-batch size, and most attempts fail them.
        any_fit = fit_with(spec, self.inputs, self.models, batches[0])
        fit = best_fit(spec, self.inputs, self.models) if any_fit.can_start and any_fit.sampler_fits else None
        if fit is None or not fit.trainer_fits or (fit.gpu and loading_peak(fit.work) > fit.gpu.memory):
            return None
        if spec.target.cpu_offload != self.spec.target.cpu_offload:
            ram_gib = -(-host_estimate(spec, fit.work, self.inputs.models["model"].config).peak // GIB)
            if ram_gib > MAX_RAM_GIB:
                return None
            if spec.target.launcher == "local":  # there is no scheduler to ask for it
                changes += (Change({}, f"{ram_gib:,} GiB of RAM"),)
            elif ram_gib > (spec.target.ram_gib or 0):
                changes += (_setting("target.ram_gib", ram_gib),)
        if not self.allowed(spec):
            return None
        # What was tried as "any micro-batch" is reported as the one that fits.
        micro = _setting("target.micro_batch_size", fit.batch.micro)
        named = tuple(micro if "target.micro_batch_size" in change.values else change for change in changes)
        if not self.models.sizes_batch and fit.batch != batches[0] and micro not in named:
            named += (micro,)  # the compiler would take the largest
        # No change is needed where a bundle was compiled without the config, and so has too large a micro-batch.
        return Suggestion(named or (micro,), fit)

    def _settings(self, spec: Spec) -> list[list[Change]]:
        """Changes that keep the digest and the hardware, cheapest first, in groups of mutually exclusive options."""
        target, groups = spec.target, []
        if (target.micro_batch_size or 1) > 1:
            groups.append([_setting("target.micro_batch_size", None)])
        if target.attention == "eager":
            groups.append([_setting("target.attention", "sdpa")])
        if not spec.train.activation_checkpointing:
            groups.append([_setting("train.activation_checkpointing", True)])
        if ranks(spec) > 1:
            groups.append([_setting("target.strategy", name) for name in _SHARDING if name != target.strategy])
        if (vllm := target.vllm) and method_of(spec).samples_rollouts:
            shares = sorted((0.15, 0.3, 0.45, 0.6, 0.9), key=lambda share: abs(share - memory_share(vllm)))
            groups.append([_setting("target.vllm.memory_share", share) for share in shares])
            if vllm.mode == "colocate":
                wider = [n for n in (2, 4, 8) if n > vllm.tensor_parallel and target.devices_per_node % n == 0]
                groups.append([_setting("target.vllm.tensor_parallel", n) for n in wider])
                groups.append([_setting("trl.vllm_enable_sleep_mode", True)])
        return groups

    def _more_devices(self) -> Iterator[Change]:
        nodes, each = self.spec.target.nodes, self.spec.target.devices_per_node
        while nodes * each * 2 <= MAX_GPUS and not self.gpu.mig:
            nodes, each = (nodes, each * 2) if each * 2 <= GPUS_PER_NODE else (nodes * 2, each)
            text = pluralize(nodes * each, "GPU") + (f" on {nodes} nodes" if nodes > 1 else "")
            yield Change({"target.nodes": nodes, "target.devices_per_node": each}, text)

    def _larger_gpus(self) -> Iterator[Change]:
        names = _LARGER_AMD_GPUS if self.gpu.is_amd else _LARGER_GPUS
        for gpu in GPUS:
            if gpu.name in names and gpu.memory > self.gpu.memory:
                yield Change({"target.device": gpu.name, "target.gpu": None}, f"`target.device: {gpu.name}`")

    def _offloads(self) -> Iterator[Change]:
        """CPU offload, with the spec's own strategy if that supports it."""
        target = self.spec.target
        own = [(target.strategy, offload) for offload in OFFLOADS[target.strategy]]
        for strategy, offload in dict.fromkeys([*own, *_OFFLOADS]):
            if offload != target.cpu_offload and target.cpu_offload != "all":
                values = {"target.strategy": strategy, "target.cpu_offload": offload}
                named = [path for path in values if path != "target.strategy" or strategy != target.strategy]
                yield Change(values, ", ".join(_setting(path, values[path]).text for path in named))

    def _lighter_experiments(self) -> Iterator[Change]:
        spec, lora = self.spec, self.spec.lora
        shorter = list(_shorter(spec))
        yield from shorter[:1]
        if lora is None:
            if "adamw" in spec.train.optimizer and "8bit" not in spec.train.optimizer:
                yield _setting("train.optimizer", "adamw_8bit")
            yield Change({"lora": Lora()}, "a `lora` section")
        if lora is None or lora.quantize is None:
            quantized = (lora or Lora()).model_copy(update={"quantize": "nf4"})
            yield Change({"lora": quantized}, "`lora.quantize: nf4`")
        yield from shorter[1:]


def _shorter(spec: Spec) -> Iterator[Change]:
    """Changes that halve the sequence length repeatedly, down to 512 tokens."""
    path, limit = method_of(spec).length_limit
    tokens = limit or 2**15
    for _ in range(6):
        if (tokens := tokens // 2) >= 512:
            yield _setting(path, tokens)


def _choices(groups: list[list[Change]]) -> Iterator[tuple[Change, ...]]:
    """No change, then each single one, then each two from different groups, and so on."""
    for number in range(MAX_SETTINGS + 1):
        for chosen in itertools.combinations(groups, number):
            yield from itertools.product(*chosen)
