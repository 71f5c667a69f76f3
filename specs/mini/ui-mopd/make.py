"""Draw the twin's screens and write its rows: `python specs/mini/ui-mopd/make.py`.

A screen has two buttons, 1 and 2, of which one is lit. The answer is the platform's gesture, `c` for a click or `t`
for a tap, and the lit button's number.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

GESTURES = {"desktop": "c", "mobile": "t"}
BUTTONS = {1: (2, 6, 14, 26), 2: (17, 6, 29, 26)}
SCREENS, HELD_OUT = 12, 4


def screen(platform, number):
    generator, lit = random.Random(f"{platform} {number}"), 1 + number % 2
    image = Image.new("RGB", (32, 32), tuple(generator.randrange(20, 70) for _ in range(3)))
    for button, box in BUTTONS.items():
        ImageDraw.Draw(image).rectangle(box, fill=("gold", "cyan")[lit - 1] if button == lit else "dimgray")
    return image, lit


def tasks(folder, platform, numbers):
    for number in numbers:
        image, lit = screen(platform, number)
        name = f"screens/{platform}-{number}.png"
        image.save(folder / name)
        prompt = [{"role": "user", "content": f"Press the lit button. Platform: {platform}"}]
        yield {"platform": platform, "images": [name], "prompt": prompt, "answer": f"{GESTURES[platform]}{lit}"}


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    here = Path(__file__).parent
    (here / "screens").mkdir(exist_ok=True)
    parts = {platform: list(tasks(here, platform, range(HELD_OUT, SCREENS))) for platform in GESTURES}
    for platform, rows in parts.items():
        answered = [row | {"completion": [{"role": "assistant", "content": row["answer"]}]} for row in rows]
        write(here / f"{platform}.jsonl", answered)
    write(here / "prompts.jsonl", [row for rows in parts.values() for row in rows])
    write(here / "dev.jsonl", [row for platform in GESTURES for row in tasks(here, platform, range(HELD_OUT))])
