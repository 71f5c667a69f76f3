"""Make the AppGen twin's tasks, goal texts and starting model: `python specs/mini/appgen/make.py [FOLDER]`.

The model is a tiny seeded Idefics3, SmolVLM's architecture, with a vocabulary of a few dozen words. It is taught the
form of an action, `tap X Y`, on taps drawn at random. It learns nothing here of where to tap.
"""

import json
import random
import sys
from pathlib import Path

import torch
from phone import Phone
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

HERE = Path(__file__).parent
CATEGORIES = {"mail": "communication", "chat": "communication", "bank": "finance", "maps": "travel"}
WORDINGS = {"legacy": ("goal open {}", "goal use {}"), "terse": ("{}",)}
NUMBERS = ("200", "250", "300", "700", "750", "800")
SPECIAL = [f"<|{name}|>" for name in ("pad", "end", "unk", "system", "user", "assistant")]
SPECIAL += ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SIDE = 32


def tasks(first, number):
    apps = list(CATEGORIES)
    rows = [{"app": apps[layout % len(apps)], "layout": layout} for layout in range(first, first + number)]
    return [{"id": f"{row['app']}-{row['layout']}", "category": CATEGORIES[row["app"]], **row} for row in rows]


def make_data(folder):
    """Two training tasks name an app that the phone lacks, as four of the published pool failed validation."""
    broken = [{"id": f"taxi-{layout}", "category": "travel", "app": "taxi", "layout": layout} for layout in (64, 65)]
    goals = [
        {"profile": profile, "app": app, "text": wording.format(app)}
        for profile, wordings in WORDINGS.items()
        for wording in wordings
        for app in CATEGORIES
    ]
    for name, rows in {"tasks": tasks(0, 64) + broken, "held-out": tasks(1000, 64), "goals": goals}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return goals


def make_processor(system, goals):
    words = sorted({word for text in (system, *(row["text"] for row in goals)) for word in text.split()})
    vocabulary = {word: index for index, word in enumerate([*SPECIAL, *words, *NUMBERS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<|unk|>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|pad|>", eos_token="<|end|>")
    size = {"longest_edge": SIDE}
    images = Idefics3ImageProcessorPil(do_resize=False, do_image_splitting=False, size=size, max_image_size=size)
    template = (HERE.parent / "models" / "vision" / "chat_template.jinja").read_text()
    return Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=template)


def make_model(tokenizer):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 8}
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    tower = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.05, **sizes, **tokens},
        vision_config={"image_size": SIDE, "patch_size": 8, **tower},
        scale_factor=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return Idefics3ForConditionalGeneration(config)


def centre_the_projector(model, processor, phone):
    """Take out what all screens have in common, which in an untrained tower drowns how they differ."""
    screens = []
    for index, task in enumerate(tasks(2000, 48)):
        phone.reset(0, task)
        phone.depth = index % len(phone.route)
        screens.append(phone.screen()["image"])
    pixels = processor.image_processor([screens], return_tensors="pt")["pixel_values"][0]
    connector = model.model.connector
    with torch.no_grad():
        features = connector.pixel_shuffle(model.model.vision_model(pixels).last_hidden_state, connector.scale_factor)
        common = torch.nn.functional.normalize(features.mean(dim=(0, 1)), dim=0)
        weight = connector.modality_projection.proj.weight
        weight -= torch.outer(weight @ common, common)


def random_play(phone, system, chance):
    """A conversation of up to three random taps, each on a screen at a random depth."""
    _, info = phone.reset(chance.random(), chance.choice(tasks(2000, 64)))
    messages = [{"role": "system", "content": [{"type": "text", "text": system}]}]
    for turn in range(chance.randint(1, 3)):
        phone.depth = chance.randrange(len(phone.route))
        seen = phone.screen()
        text = seen["text"] if turn else f"{info['goal']}\n{seen['text']}"
        tap = f"tap {chance.choice(NUMBERS)} {chance.choice(NUMBERS)}"
        messages += [
            {"role": "user", "content": [{"type": "text", "text": text}, {"type": "image", "image": seen["image"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": tap}]},
        ]
    return messages


def teach_the_form(model, processor, phone, system, steps=60):
    chance, optimizer = random.Random(0), torch.optim.AdamW(model.model.text_model.parameters(), lr=5e-4)
    optimizer.add_param_group({"params": model.lm_head.parameters(), "lr": 3e-3})
    begins = processor.tokenizer.convert_tokens_to_ids("<|assistant|>")
    for _ in range(steps):
        conversations = [random_play(phone, system, chance) for _ in range(32)]
        batch = processor.apply_chat_template(
            conversations, tokenize=True, return_dict=True, processor_kwargs={"padding": True, "return_tensors": "pt"}
        )
        ids = batch["input_ids"]
        in_action = sum((ids == begins).roll(shift, dims=1) for shift in (1, 2, 3, 4)).bool()
        model(**batch, labels=ids.masked_fill(~in_action, -100)).loss.backward()
        optimizer.step()
        model.zero_grad()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    goals, system = make_data(folder), (HERE / "system.txt").read_text()
    processor = make_processor(system, goals)
    processor.save_pretrained(folder / "model")
    torch.manual_seed(0)
    model, phone = make_model(processor.tokenizer), Phone(goals, "legacy")
    centre_the_projector(model, processor, phone)
    teach_the_form(model, processor, phone, system)
    model.to(torch.bfloat16).save_pretrained(folder / "model")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
