"""Finding a model's tensors in the cheapest source that has them."""

from collections.abc import Callable
from dataclasses import replace

from expspec.models.architectures import architecture_of
from expspec.models.layout import Architecture, DamagedConfig, Packed, UnknownArchitecture
from expspec.models.quantized import packed_by_config, stays_packed
from expspec.models.support import Config, is_known
from expspec.sources.headers import Checkpoint
from expspec.weights.loader import class_name, loader_of

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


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

    has_own_code, built_in = _has_own_code(config), attempt(lambda: architecture_of(config))
    found = None if has_own_code else built_in
    if found and not method:
        return found
    damage = next((fault for fault in faults if isinstance(fault, DamagedConfig)), None)
    faults.clear()
    saved = attempt(lambda: _from_headers(config, checkpoint))
    # Of any other class, such as a reward model's, only the size matters.
    generates = (class_name(config) or _GENERATING[0]).endswith(_GENERATING)
    is_enough = saved and (saved.exact or not generates)
    if not (found or is_enough or damage):
        found = attempt(lambda: _from_transformers(config, has_own_code))
    found = found or saved or (built_in and replace(built_in, exact=False))
    if found is None:
        raise damage or UnknownArchitecture(", and ".join(map(str, faults)))
    return replace(found, packed=_packed(config, found, saved)) if method else found


def _has_own_code(config: Config) -> bool:
    """Whether the class is known to be the model's own. TRL prefers a class of that name in transformers."""
    if not config.get("auto_map") or (is_known(config) and loader_of(config)):
        return False
    return not is_known(config) or loader_of({"model_type": config["model_type"]}) is not None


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
    if saved is None:
        return packed_by_config(config, found)
    packed = saved.packed or Packed(0, 0)
    # The headers give the exact size of what is not quantized, even where they do not give the other shapes.
    return Packed(max(0, found.elements - (saved.elements - packed.elements)), packed.nbytes)
