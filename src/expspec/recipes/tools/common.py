"""What the conversions of LLaMA-Factory, Axolotl and ms-swift recipes share."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import decode
from expspec.recipes.inputs import source_of, translate_interval
from expspec.recipes.recipe import Recipe
from expspec.recipes.translation import Translation
from expspec.sources.readers.files import format_of

Source = dict[str, Any]

SAME_RESULT = "It changes only the speed or the memory use."
ONLY_REPORTS = "It changes only what is logged or plotted."
NOT_TRAINING = "It does not apply to this training."
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_VISION_MODEL = re.compile(r"vlm?\b|vl\d|vision|llava|omni|paligemma|pixtral|gemma-?[34]n?-(?!1b|270m)|qwen3\.[5-9]")
_MIRRORS = ("ai-modelscope", "swift", "modelscope", "llm-research", "iic", "zhipuai", "shanghai_ai_laboratory")


def _matching(recipe: Recipe, patterns: str) -> Iterator[str]:
    for pattern in patterns.split():
        yield from [name for name in recipe.pending if fnmatchcase(name, pattern)]


def refuse(recipe: Recipe, features: Mapping[str, str], usual: Mapping[str, tuple[Any, str]]) -> None:
    """Refuse each key that turns a feature on, and each in `usual` that has another value. Reports them all at once."""
    asked = {name: what for what, names in features.items() for name in _matching(recipe, names) if recipe.peek(name)}
    for name, (value, what) in usual.items():
        if recipe.peek(name, value) != value:
            asked[name] = what
        elif name in recipe.pending:
            recipe.drop(name, "A spec does the same.")
    if asked:
        raise RuleViolation(*(recipe.pending[name].unsupported(what).findings[0] for name, what in asked.items()))


def drop(recipe: Recipe, reasons: Mapping[str, str], *, affects_training: bool = False) -> None:
    """Drop the keys that match each reason's patterns."""
    for reason, patterns in reasons.items():
        for name in _matching(recipe, patterns):
            recipe.drop(name, reason, affects_training=affects_training)


def restate(recipe: Recipe, names: Mapping[str, str], defaults: Mapping[str, Any]) -> None:
    """Give keys their TRL names, and add the tool's defaults under those."""
    for theirs, ours in names.items():
        recipe.rename(theirs, ours)
    for name, value in defaults.items():
        recipe.imply(name, value)


def share_sequences(recipe: Recipe, config: Recipe, names: Mapping[str, str]) -> None:
    """Treat keys that split a sequence or a layer over GPUs as accelerate's: those GPUs count as one in the batch."""
    for theirs, ours in names.items():
        if theirs in recipe.pending:
            config.pending[f"parallelism_config_{ours}_size"] = recipe.pending.pop(theirs)


def translate_chat_template(draft: Translation, name: str) -> None:
    """Keep a template that the tool knows by name: as the model's own if the names agree, or else as a file."""
    recipe, model = draft.recipe, str(draft.recipe.peek("model_name_or_path", "")).lower()
    named = recipe.text(name, "chat_template")
    if named is None or named.startswith("tokenizer_default"):
        return
    family = re.match(r"[a-z]*", named.lower())
    if named == "chatml":
        recipe.imply("chat_template", _CHATML)
    elif (
        family and len(family[0]) > 2 and _family(family[0]) in model and ("distill" in model) <= ("deepseek" in named)
    ):
        message = f"The spec uses the model's own chat template in place of {recipe.tool}'s `{named}`."
        fix = "They may differ in the default system prompt and in thinking tags. `expspec preview` shows the result."
        draft.assume("model", message, fix)
    else:
        draft.set("chat_template", {"path": f"{draft.out.stem}.template.jinja"})
        message = f"{recipe.tool}'s template `{named}` is part of that tool, and may not be this model's own."
        draft.assume("chat_template", message, "Write it as Jinja in that file. For the model's own, remove the field.")


def _family(word: str) -> str:
    return re.sub(r"(?<=deepseek)\w+|(?<=intern)\w+|^chat(?=glm)", "", word)


def translate_vision(draft: Translation, frozen: Mapping[str, str], has_images: bool, max_pixels: Any) -> None:
    """Freeze the vision tower and the projector unless the recipe says otherwise, as these tools do."""
    recipe, model = draft.recipe, str(draft.recipe.peek("model_name_or_path", ""))
    config = read_json(draft, f"{model}/config.json")
    is_named = any(name in recipe.pending for name in frozen)
    looks_like_one = (
        is_named or has_images or max_pixels or _VISION_MODEL.search(f"{model} {recipe.peek('model_type')}".lower())
    )
    if not ("vision_config" in config if config else looks_like_one):
        drop(recipe, {"The model is not known to have a vision tower.": " ".join([*frozen, "*_pixels"])})
        return
    for name, part in frozen.items():
        recipe.imply(name, True)
        draft.set(f"vision.{part}", "frozen" if recipe.flag(name, f"vision.{part}") else "trained")
    if max_pixels:
        recipe.imply("max_pixels", max_pixels)


def translate_start(draft: Translation, name: str, separator: str | None = None) -> None:
    """Continue the adapter that a key names. Its own config then decides the rank and the modules, as in PEFT."""
    recipe = draft.recipe
    key, adapters = recipe.pending.get(name), recipe.words(name, "lora.start_from", separator)
    if key is None or not adapters:
        return
    if len(adapters) > 1 or recipe.peek("create_new_adapter") or not recipe.peek("use_peft"):
        raise key.unsupported("merging adapters before training", "Run `expspec merge`, and start from that model.")
    draft.set("lora.start_from", source_of(draft, adapters[0]))
    saved = read_json(draft, f"{adapters[0]}/adapter_config.json")
    if not saved:
        message = "The adapter is not at hand, so `lora` has the recipe's settings, which the adapter's own overrule."
        draft.assume("lora.start_from", message, "`expspec validate` names each field that differs from the adapter.")
    theirs = {"lora_r": "r", "lora_target_modules": "target_modules", "lora_modules_to_save": "modules_to_save"}
    for ours in (*theirs, "lora_alpha", "lora_dropout", "use_rslora", "use_dora") if saved else ():
        recipe.drop(ours, "The adapter's own config overrides it.")
        recipe.imply(ours, saved.get(theirs.get(ours, ours)))


def translate_tokens(draft: Translation, field: str, tokens: Sequence[str]) -> None:
    if tokens:
        draft.set(f"tokens.{field}", list(tokens))


def read_json(draft: Translation, written: str) -> dict[str, Any]:
    """A JSON object that the recipe names by its path. Empty if it is not at hand."""
    try:
        content = json.loads(decode(draft.recipe.locate(written).read_bytes()))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def from_modelscope(draft: Translation, name: str, field: str, *, only_there: bool = False) -> Source:
    """A ModelScope id. The same name on the Hugging Face Hub is right for its maker's account, and not for mirrors."""
    source = source_of(draft, name)
    if "repo" not in source:
        return source
    if only_there or "/" not in name or name.partition("/")[0].lower() in _MIRRORS:
        message = "expspec cannot fetch from ModelScope, so the spec has a path under `modelscope/` for what is there."
        draft.assume(field, message, "Download each to its path, or give its `repo` on the Hugging Face Hub.")
        return {"path": f"modelscope/{name}"}
    message = f"`{name}` is a ModelScope id, and the spec reads the repository of that name on the Hugging Face Hub."
    draft.assume(field, message, "Check that it is the same.")
    return source


def with_split(source: Source, split: str | None, held_out: bool) -> Source:
    """Add the split, unless it is what the source gives anyway."""
    is_file = format_of(str(source.get("file") or source.get("path") or "")) is not None
    return source if not split or (split == "train" and (is_file or not held_out)) else source | {"split": split}


def set_data(draft: Translation, training: list[Source], held_out: list[Source], share: str) -> None:
    """Set the datasets. `share` is the key with the share or the count of training rows that are held out."""
    recipe = draft.recipe
    draft.set("data.train", training[0] if len(training) == 1 else training)
    for number, source in enumerate(held_out, 1):
        draft.set("data.eval" if number == 1 else f"data.extra_eval.set{number}", source)
    if held_out:
        recipe.drop(share, "The recipe names held-out data.")
    elif size := recipe.number(share, "data.holdout", 0, "float", 0):
        draft.set("data.holdout", size if size < 1 else int(size))
    if draft.get("data.eval") or draft.get("data.holdout"):
        translate_interval(draft)
        recipe.take("do_eval", "data.eval" if held_out else "data.holdout")
    else:
        names = (
            "eval_strategy eval_steps do_eval per_device_eval_* load_best_model_at_end *_best_model greater_is_better"
        )
        drop(recipe, {"Nothing is held out.": names})


def set_loss(draft: Translation, loss_on: str, everything: str | None = None) -> None:
    """Set which tokens are trained on. `everything` is the tool's key for training on the prompts too."""
    on_all = everything and draft.recipe.flag(everything, "sft.loss_on")
    draft.set("sft.loss_on", "all" if on_all else loss_on)


def say_long_rows_are_kept(draft: Translation) -> None:
    message = f"{draft.recipe.tool} leaves out rows that are longer than this, and the spec truncates them."
    draft.assume("sft.max_tokens", message, "If there are many, remove them with the dataset's `filter`.")
