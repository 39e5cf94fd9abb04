"""Learn to draw digits from pictures of them, with no example of a stroke and no reward.

    python trainer.py experiment=gail_drawing

The environment does pay a score, the drawing's overlap with its target. Only evaluation sees it.
`python -m examples.drawing` makes digits.npz again.
"""

from functools import cache
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

PICTURES = Path(__file__).with_name("digits.npz")
HEIGHT, WIDTH, MOVES = 16, 12, 8
ROWS, COLUMNS = (2, 5, 7.5, 10, 13), (2, 5.5, 9)
POINTS = np.array([(row, column) for row in ROWS for column in COLUMNS])


@cache
def stroke(start, end):
    """Return a picture of the line between two of the points."""
    pixels = np.stack(np.mgrid[:HEIGHT, :WIDTH], axis=-1) - POINTS[start]
    line = POINTS[end] - POINTS[start]
    along = (pixels @ line / max(1, line @ line)).clip(0, 1)
    distances = np.linalg.norm(pixels - along[..., None] * line, axis=-1)
    return (255 * (1.7 - distances).clip(0, 1)).astype(np.uint8)


def overlap(first, second):
    """Intersection over union."""
    return np.minimum(first, second).sum(axis=(-2, -1)) / np.maximum(first, second).sum(
        axis=(-2, -1)
    )


class Canvas(gymnasium.Env):
    """Each move takes the pen to one of 15 points, lifted or drawing."""

    def __init__(self):
        self.pictures = np.load(PICTURES)["target"]
        picture = spaces.Box(0, 255, (HEIGHT, WIDTH), np.uint8)
        pen, moves = spaces.Discrete(len(POINTS)), spaces.Discrete(MOVES + 1)
        self.observation_space = spaces.Dict(canvas=picture, target=picture, pen=pen, moves=moves)
        self.action_space = spaces.MultiDiscrete([len(POINTS), 2])

    def observe(self):
        target = self.pictures[self.digit]
        return {"canvas": self.canvas, "target": target, "pen": self.pen, "moves": self.moves}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit = (options or {}).get("digit", self.np_random.integers(len(self.pictures)))
        self.canvas, self.pen, self.moves = np.zeros((HEIGHT, WIDTH), np.uint8), 0, 0
        return self.observe(), {}

    def step(self, action):
        point, is_down = map(int, action)
        if is_down:
            self.canvas = np.maximum(self.canvas, stroke(self.pen, point))
        self.pen, self.moves = point, self.moves + 1
        if self.moves < MOVES:
            return self.observe(), 0.0, False, False, {}
        scores = overlap(self.canvas, self.pictures)
        info = {"success": bool(scores.argmax() == self.digit)}  # it is likest its own digit
        return self.observe(), scores[self.digit], True, False, info


def typeset(digit):
    """Return it in Aileron, the font that comes with Pillow."""
    page = Image.new("L", (200, 200))
    ImageDraw.Draw(page).text(
        (20, 20), str(digit), 255, ImageFont.load_default(120), stroke_width=3
    )
    ink = page.crop(page.getbbox())
    width = min(WIDTH - 2, round(ink.width * (HEIGHT - 2) / ink.height))
    small = Image.new("L", (WIDTH, HEIGHT))
    small.paste(ink.resize((width, HEIGHT - 2), Image.Resampling.BOX), ((WIDTH - width) // 2, 1))
    return np.asarray(small)


if __name__ == "__main__":
    digits = np.stack([typeset(digit) for digit in range(10)])
    # An example outcome is a canvas that equals its target, which is the condition.
    np.savez_compressed(PICTURES, canvas=digits, target=digits)
