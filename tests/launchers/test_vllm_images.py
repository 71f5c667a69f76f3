"""Vision-language models with vLLM: it expands image placeholders itself, and has its own names for some tensors."""

from types import SimpleNamespace

import pytest
import transformers
from PIL import Image

from expspec.runtime.compat.vllm_names import send_names_that_vllm_loads
from expspec.runtime.sampler.image_prompts import collapsed, send_placeholders
from support.vision import VISION_MODEL

IMAGES = [Image.new("RGB", (48, 48)), Image.new("RGB", (64, 20))]


def gemma3():
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(VISION_MODEL, extra_special_tokens=names)
    tokenizer.add_tokens(["\n" * length for length in range(1, 5)])
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


@pytest.mark.parametrize("text", ["Look:\n{0}{0}Which?", "{0}\nand\n\n{0}"])
@pytest.mark.parametrize("make", [lambda: transformers.AutoProcessor.from_pretrained(VISION_MODEL), gemma3])
def test_collapsing_undoes_the_real_processor(make, text):
    processor = make()
    text, tokenizer = text.format(processor.image_token), processor.tokenizer
    [expanded] = processor(text=[text], images=[IMAGES], add_special_tokens=False)["input_ids"]
    plain = tokenizer.encode(text, add_special_tokens=False)
    assert len(expanded) > len(plain)
    assert collapsed(expanded, processor, tokenizer.convert_tokens_to_ids("<image>")) == (plain, 2)


@pytest.mark.parametrize(("tokens_per_image", "warnings"), [(3, 0), (4, 1)])
def test_a_prompt_that_vllm_expands_differently_is_reported_once(tokens_per_image, warnings):
    def generate(prompts):
        rows = (prompt["prompt_token_ids"] for prompt in prompts)
        expanded = ([t for token in row for t in [token] * (tokens_per_image if token == 42 else 1)] for row in rows)
        return [SimpleNamespace(prompt_token_ids=row) for row in expanded]

    llm, found = SimpleNamespace(generate=generate), []
    send_placeholders(llm, SimpleNamespace(), 42, found.append)
    pictured = {"prompt_token_ids": [1, 42, 42, 42, 2, 42, 42, 42, 3], "multi_modal_data": {"image": IMAGES}}
    outputs = llm.generate([pictured, {"prompt_token_ids": [1, 2]}, pictured])
    assert (outputs[0].prompt_token_ids == pictured["prompt_token_ids"]) == (not warnings)
    assert [(finding.rule, finding.status) for finding in found] == [("sampler-matches-trainer", "warn")] * warnings


@pytest.mark.parametrize(("model_type", "level"), [("gemma3", "vision_model."), ("mistral3", "")])
def test_only_gemma_3s_tower_is_sent_under_its_published_names(model_type, level):
    weights = {"model.vision_tower.post_layernorm.bias": 1, "lm_head.weight": 2}
    generation = SimpleNamespace(model_impl="vllm", _iter_named_params=weights.items)
    model = SimpleNamespace(config=SimpleNamespace(model_type=model_type))
    send_names_that_vllm_loads(SimpleNamespace(model=model, vllm_generation=generation))
    sent = dict(generation._iter_named_params())
    assert sent == {f"model.vision_tower.{level}post_layernorm.bias": 1, "lm_head.weight": 2}
