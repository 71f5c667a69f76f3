"""Giving a colocated vLLM the prompts with images that the trainer scores.

TRL passes token ids in which the processor has already expanded each image's placeholder, and vLLM expands the
placeholders again. It would sample after extra image tokens, and put a second image inside the first.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from expspec.core.findings import Finding
from expspec.plan.vllm import SAMPLER_AGREES


def send_placeholders(llm: Any, processor: Any, image_id: int, report: Callable[[Finding], None]) -> None:
    """Undo the expansion in each prompt, and report the first one that vLLM does not expand to the same tokens."""
    generate, has_reported = llm.generate, False

    def unexpanded(prompt: Any) -> Any:
        images = prompt.get("multi_modal_data", {}).get("image") if isinstance(prompt, dict) else None
        if images is None or "prompt_token_ids" not in prompt:
            return prompt
        ids, found = collapsed(prompt["prompt_token_ids"], processor, image_id)
        is_complete = found == (len(images) if isinstance(images, list) else 1)
        return prompt | {"prompt_token_ids": ids if is_complete else prompt["prompt_token_ids"]}

    def generate_unexpanded(prompts: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal has_reported
        if not isinstance(prompts, list):
            return generate(prompts, *arguments, **keywords)
        sent = list(map(unexpanded, prompts))
        outputs = generate(sent, *arguments, **keywords)
        for prompt, own, output in zip(prompts, sent, outputs, strict=True):
            if own is not prompt and not has_reported and list(output.prompt_token_ids) != prompt["prompt_token_ids"]:
                has_reported = True
                report(_other_prompt(len(output.prompt_token_ids), len(prompt["prompt_token_ids"])))
        return outputs

    llm.generate = generate_unexpanded


def collapsed(ids: Sequence[int], processor: Any, image_id: int) -> tuple[list[int], int]:
    """The ids with one placeholder for each image, and the number of images."""

    def spelled(text: str) -> str:
        return "".join(map(chr, processor.tokenizer.encode(text, add_special_tokens=False)))

    # With one character for each token, regular expressions can match tokens.
    tokens, image = "".join(map(chr, ids)), chr(image_id)
    run = f"{re.escape(image)}+"
    if around := getattr(processor, "fake_image_token", None):  # Idefics3 and SmolVLM: tiles, then the whole image
        edge, whole = re.escape(spelled(around)), re.escape(spelled("<global-img>"))
        tokens, count = re.subn(f"{edge}.*?{whole}{run}{edge}", lambda _: image, tokens, flags=re.DOTALL)
    elif getattr(processor, "full_image_sequence", "").startswith("\n\n"):  # Gemma 3: a blank line on each side
        start, end = spelled(processor.boi_token), spelled(processor.tokenizer.eoi_token)
        tokens, count = re.subn(re.escape(start) + run + re.escape(end), lambda _: start, tokens)
        shorter = {spelled("\n" * (length + 2)): spelled("\n" * length) for length in range(3)}
        newlines = "|".join(map(re.escape, shorter))
        for beside in (f"(?<={re.escape(start)})(?:{newlines})", f"(?:{newlines})(?={re.escape(start)})"):
            tokens = re.sub(beside, lambda found: shorter[found[0]], tokens)
    else:
        tokens, count = re.subn(run, lambda _: image, tokens)
    return list(map(ord, tokens)), count


def _other_prompt(sampled: int, trained: int) -> Finding:
    message = (
        f"vLLM turned a prompt with images into other tokens ({sampled:,}) than the trainer's processor did "
        f"({trained:,}), so the completions are trained after a prompt that they were not sampled from."
    )
    return SAMPLER_AGREES.warn(message, fix="Use `mode: server`, or sample without vLLM.", field="target.vllm.mode")
