"""Draw the twin's screen recordings and write its rows: `python specs/mini/screenshot-diff/make.py`.

Each video has a desktop of its own colour. Between two frames, one of its widgets opens or closes.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

WIDGETS = {"menu": ((2, 8, 22, 44), "gold"), "dialog": ((26, 10, 60, 30), "white"), "toast": ((28, 36, 60, 44), "red")}
VIDEOS, HELD_OUT, PAIRS = 10, 2, 4


def frame(desktop, opened):
    image = Image.new("RGB", (64, 48), desktop)
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, 63, 5), fill="black")
    for name in sorted(opened):
        pen.rectangle(WIDGETS[name][0], fill=WIDGETS[name][1])
    return image


def record(folder, video):
    generator, opened = random.Random(video), set()
    desktop = tuple(generator.randrange(30, 120) for _ in range(3))
    names = [f"frames/{video}-{number}.png" for number in range(PAIRS + 1)]
    frame(desktop, opened).save(folder / names[0])
    for number in range(PAIRS):
        widget = generator.choice(list(WIDGETS))
        opened ^= {widget}
        frame(desktop, opened).save(folder / names[number + 1])
        yield {
            "video": f"video-{video}",
            "images": names[number : number + 2],
            "prompt": [{"role": "user", "content": "Before: <image> After: <image> What changed?"}],
            "completion": [{"role": "assistant", "content": f"{widget} {'opened' if widget in opened else 'closed'}"}],
        }


if __name__ == "__main__":
    here = Path(__file__).parent
    (here / "frames").mkdir(exist_ok=True)
    for name, videos in {"train": range(HELD_OUT, VIDEOS), "dev": range(HELD_OUT)}.items():
        rows = [row for video in videos for row in record(here, video)]
        (here / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
