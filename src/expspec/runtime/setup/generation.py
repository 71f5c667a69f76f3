"""Keeping the base's generation config out of rollouts and held-out completions, and saving it in a valid form."""

import copy
import functools
import json
import types
from textwrap import shorten
from typing import Any

from transformers import GenerationConfig

from expspec.core.jsonio import to_jsonable
from expspec.plan.carried_over import SAMPLING_AS_SPECIFIED
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Feature
from expspec.runtime.wrapping import overridden

# The special tokens, and settings that decide only how the same distribution is computed.
_KEPT = {"eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"}
_KEPT |= {"use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"}
_KEPT |= {"compile_config", "disable_compile"}
# Each setting that changes which tokens are chosen, with the value at which it does not.
_WHEN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "top_h": None, "typical_p": 1}
_WHEN_SAMPLING |= {"epsilon_cutoff": 0, "eta_cutoff": 0}
_ALWAYS: dict[str, Any] = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
}
_ALWAYS |= dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0)
_ALWAYS |= {key: [] for key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")}
_ALWAYS |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"))
_ALWAYS |= dict.fromkeys(("max_time", "watermarking_config", "prompt_lookup_num_tokens"))


class GenerationSettings(Feature[Trainer]):
    """transformers fills each unset value of the config that `generate` is given from the model's own.

    So the model has a plain config during such a call. It keeps its own for saving, and for a call without a config.
    """

    def attach(self, trainer: Trainer) -> None:
        model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
        if getattr(model, "generation_config", None) is None or not hasattr(type(model), "generate"):
            return
        make_savable(model.generation_config)
        named = self.spec.trl.get("generation_kwargs")
        named = named if isinstance(named, dict) else {}
        self._reported = set(named)
        kept = _KEPT | {key for key, value in named.items() if value is not None}
        patched = vars(model).get("generate")

        @functools.wraps(type(model).generate)
        def as_specified(live: Any, *arguments: Any, **keywords: Any) -> Any:
            generate = patched or functools.partial(type(live).generate, live)
            if (asked := keywords.get("generation_config")) is None:
                return generate(*arguments, **keywords)
            self._report(left_out(live.generation_config, asked))
            with overridden(live, generation_config=_only(kept, live.generation_config)):
                return generate(*arguments, **keywords)

        # As a method, so that a copy of the model generates with its own weights.
        model.generate = types.MethodType(as_specified, model)

    def _report(self, settings: dict[str, Any]) -> None:
        new = {key: value for key, value in settings.items() if key not in self._reported}
        if not new:
            return
        self._reported |= new.keys()
        listed = ", ".join(f"{key}: {shorten(json.dumps(to_jsonable(value)), 60)}" for key, value in new.items())
        message = (
            f"This run generates without settings that only the base's generation config has ({listed}). Earlier "
            "releases of expspec applied them, and the export keeps them."
        )
        fix = SAMPLING_AS_SPECIFIED.fix if self.spec.grpo else "To serve the model as it was scored, unset them there."
        self.job.writer.report(SAMPLING_AS_SPECIFIED.warn(message, fix=fix, field="model", observed=list(new)))


def left_out(own: GenerationConfig, asked: GenerationConfig) -> dict[str, Any]:
    """The model's settings that transformers would have added to `asked`, and that would have changed the tokens."""
    neutral = _ALWAYS | (_WHEN_SAMPLING if asked.do_sample else {})
    unset = {key: getattr(own, key, None) for key in neutral if getattr(asked, key, None) is None}
    return {key: value for key, value in unset.items() if value not in (None, neutral[key])}


def _only(kept: set[str], config: GenerationConfig) -> GenerationConfig:
    """A copy with only those settings, and any that a model's own code has added."""
    plain = copy.copy(config)
    vars(plain).update({key: None for key in vars(GenerationConfig()) if key not in kept and not key.startswith("_")})
    return plain


def make_savable(config: GenerationConfig) -> None:
    """Repair a config that transformers loads but refuses to save, which would stop the job at its first checkpoint.

    A temperature turns sampling on. Other settings without effect, such as `length_penalty` without beams, are unset.
    """
    if _is_valid(config):
        return
    if any(getattr(config, name, None) is not None for name in _WHEN_SAMPLING):
        config.do_sample = True
    values = {key: value for key, value in vars(config).items() if value is not None and not key.startswith("_")}
    vars(config).update(dict.fromkeys(values))
    switches = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")  # the others depend on these
    for key in sorted(values, key=lambda key: key not in switches):
        setattr(config, key, values[key])
        if not _is_valid(config):
            setattr(config, key, None)


def _is_valid(config: GenerationConfig) -> bool:
    try:
        config.validate(strict=True)
    except ValueError:
        return False
    return True
