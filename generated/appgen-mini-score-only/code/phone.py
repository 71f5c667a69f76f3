"""A toy phone. The goal names an app on the home screen; inside it, each screen has one lit button among four."""

import random
import re

from PIL import Image, ImageDraw

WIDTH, HEIGHT = 32, 48
ICONS = {"mail": (220, 60, 50), "chat": (60, 110, 230), "bank": (230, 190, 40), "maps": (170, 70, 200)}
LIT, UNLIT = (70, 240, 110), (70, 70, 80)
SCREENS = 3


def box(place):
    """The pixels of one of the four buttons: left, top, right, bottom."""
    left, top = place % 2 * WIDTH // 2, place // 2 * HEIGHT // 2
    return left + 2, top + 3, left + WIDTH // 2 - 3, top + HEIGHT // 2 - 4


class Phone:
    def __init__(self, goals, prompt_profile, score_only=False):
        self.goals = [row for row in goals if row["profile"] == prompt_profile]
        self.score_only = score_only

    def reset(self, seed=None, options=None):
        """A task's `layout` fixes its wallpaper and which buttons are lit. The seed picks the goal's wording."""
        app, layout = options["app"], random.Random(options["layout"])
        if app not in ICONS:
            raise LookupError(f"{app} is not installed")
        self.route = [list(ICONS).index(app), *(layout.randrange(4) for _ in range(SCREENS - 1))]
        self.wallpaper = tuple(layout.randrange(40) for _ in range(3))
        self.depth = 0
        goal = random.Random(seed).choice([row["text"] for row in self.goals if row["app"] == app])
        return self.screen(), {"goal": goal, "score_only": self.score_only}

    def step(self, action, to_pixels):
        """`tap X Y` on the right button opens the next screen. Anything else does nothing."""
        if tap := re.fullmatch(r"tap (\d+) (\d+)", action.strip()):
            x, y = to_pixels(int(tap[1]), int(tap[2]))
            left, top, right, bottom = box(self.route[self.depth])
            self.depth += left <= x <= right and top <= y <= bottom
        done = self.depth == SCREENS
        return self.screen(), float(done), done, False, {"success": done, "partial_credit": self.potential()}

    def potential(self):
        return self.depth / SCREENS

    def screen(self):
        image = Image.new("RGB", (WIDTH, HEIGHT), self.wallpaper)
        draw = ImageDraw.Draw(image)
        for place, icon in enumerate(ICONS.values() if self.depth < SCREENS else ()):
            colour = icon if self.depth == 0 else LIT if place == self.route[self.depth] else UNLIT
            draw.rounded_rectangle(box(place), radius=2, fill=colour)
        return {"text": "screen", "image": image}
