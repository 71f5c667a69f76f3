"""Finding a model's tensors in the cheapest source that has them."""

from collections.abc import Callable
from dataclasses import replace

from expspec.models.architectures import architecture_of
from expspec.models.layout import Architecture, DamagedConfig, Packed, UnknownArchitecture
from expspec.models.quantized import packed_by_config, stays_packed
from expspec.models.support import Config, is_known
from expspec.sources.headers import Checkpoint
from expspec.weights.loader import class_name, loader_of


def find_architecture(config: Config, checkpoint: Checkpoint | None) -> Architecture:
    """A built-in type, or else what the safetensors headers say, or else what transformers builds.

    Raises UnknownArchitecture with the reasons why the last two failed.
    """
    method, faults = stays_packed(config), list[UnknownArchitecture]()

    def attempt(source: Callable[[], Architecture]) -> Architecture | None:
        try:
            return source()
        except UnknownArchitecture as fault:
            faults.append(fault)
            return None

    has_own_code = bool(config.get("auto_map")) and loader_of(config) is None
    found = None if has_own_code else attempt(lambda: architecture_of(config))
    if found and not method:
        return found
    damage = next((fault for fault in faults if isinstance(fault, DamagedConfig)), None)
    faults.clear()
    saved = attempt(lambda: _from_headers(config, checkpoint))
    # A reward model's class is never exact, and only its size matters.
    is_enough = saved and (saved.exact or (class_name(config) or "").endswith("Classification"))
    if not (found or is_enough or damage):
        found = attempt(lambda: _from_transformers(config, has_own_code))
    found = found or saved
    if found is None:
        raise damage or UnknownArchitecture(", and ".join(map(str, faults)))
    return replace(found, packed=_packed(config, found, saved)) if method else found


def _from_headers(config: Config, checkpoint: Checkpoint | None) -> Architecture:
    if checkpoint is None:
        raise UnknownArchitecture("its safetensors headers are not available")
    from expspec.weights.saved_model import saved_architecture

    return saved_architecture(config, checkpoint.tensors())


def _from_transformers(config: Config, has_own_code: bool) -> Architecture:
    if has_own_code:
        raise UnknownArchitecture("its custom code is not run before the job")
    if config.get("model_type") is None:
        raise UnknownArchitecture("its config.json has no type")
    if not is_known(config):
        raise UnknownArchitecture(f"the architecture `{config['model_type']}` is unknown")
    from expspec.sources.skeleton import built_architecture

    return built_architecture(config)


def _packed(config: Config, found: Architecture, saved: Architecture | None) -> Packed:
    if saved is None or saved.packed is None:
        return packed_by_config(config, found)
    # The headers give the exact size of what is not quantized, even where they do not give the other shapes.
    return Packed(max(1, found.elements - (saved.elements - saved.packed.elements)), saved.packed.nbytes)
