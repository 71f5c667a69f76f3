"""A project on the tiny vision-language model, with rows that name drawn images."""

import io

from support.cli import ROOT
from support.project import Project

MODELS = ROOT / "specs" / "mini" / "models"
TEXT_MODEL, VISION_MODEL = MODELS / "text", MODELS / "vision"
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (40, 60, 230), "white": (250, 250, 250)}


def png(colour, size=(48, 48)):
    """The bytes of a plain image in one of COLOURS."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("RGB", size, COLOURS[colour]).save(buffer, "PNG")
    return buffer.getvalue()


def image_rows(count, images=2):
    """Prompt-completion rows that ask for the colours of their images."""
    names, rows = list(COLOURS), []
    for index in range(count):
        colours = [names[index // len(names) ** place % len(names)] for place in range(images)]
        rows.append(
            {
                "images": [f"images/{colour}.png" for colour in colours],
                "prompt": [{"role": "user", "content": "Colours?"}],
                "completion": [{"role": "assistant", "content": " ".join(colours)}],
            }
        )
    return rows


def vision_project(folder):
    """A `Project` whose `spec("sft")` and `spec("grpo")` train the vision-language model on two images a row."""
    project = Project.create(folder, VISION_MODEL)
    for colour in COLOURS:
        project.write(f"images/{colour}.png", png(colour))
    rows = image_rows(16)
    project.rows("pairs.jsonl", rows)
    project.rows("prompts.jsonl", [{"images": row["images"], "prompt": row["prompt"]} for row in rows])
    return project
