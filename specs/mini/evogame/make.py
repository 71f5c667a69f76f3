"""Write the twin's three corpora and its held-out rows: `python specs/mini/evogame/make.py`.

A game is one line of a level: the player `@`, some ground, and the goal `*`.
"""

import json
from pathlib import Path

GROUND = {"platformer": "=", "topdown": ".", "metroidvania": "#", "rhythm": "~"}


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def level(genre, width):
    return f"@{GROUND[genre] * width}*"


def generation(genre, width):
    return turns(f"Make a {genre}, {width} wide.", level(genre, width))


def planning(genre, width):
    return turns(f"Plan a {genre}, {width} wide.", f"Player, {width} tiles, goal.", "Make it.", level(genre, width))


def repair(genre, width):
    return turns(f"This {genre} cannot be won: {level(genre, width)[:-1]}", f"It has no goal. {level(genre, width)}")


if __name__ == "__main__":
    files = {
        "generation": (generation, (1, 2, 3, 5, 6, 8)),
        "planning": (planning, (1, 2, 3, 5, 6, 8)),
        "repair": (repair, (2, 5)),
        "held-out": (generation, (4, 7)),
    }
    for name, (write, widths) in files.items():
        rows = [{"genre": genre, "messages": write(genre, width)} for width in widths for genre in GROUND]
        (Path(__file__).parent / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
