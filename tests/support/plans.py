"""Sources that need no files, for planning thousands of steps."""

import random
from itertools import islice

import numpy as np

from dali_mm import Recipe
from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.position import Position
from dali_mm.core.sample import Sample, Source, Turn
from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.formats.registry import open_format
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.plan.planner import Planner
from dali_mm.sources.open import resolve
from dali_mm.text.tokenizer import ByteTokenizer

CAMERA = Camera(577.0, 577.0, 319.5, 239.5, Size(640, 480))
PICTURE = ImageRef(Blob("colour.jpg"), CAMERA.size)
DEPTH = DepthRef(Blob("depth.png"), CAMERA.size, DepthCoding())
FRAME = Frame("frame", PICTURE, DEPTH, CAMERA, CAMERA, CAMERA, as_pose(np.eye(4)))
TEMPLATE_TOKENS = 57
"""What ChatML adds to one question and answer under the byte tokenizer, but for the end token."""


class Rows(Source):
    fingerprint = "made up"

    def __init__(self, make, rows=1_000_000):
        self.make, self.blocks = make, [rows]

    def sample(self, row):
        return self.make(random.Random(row))


def chat(parts, text_tokens):
    answer = "a" * max(1, text_tokens - TEMPLATE_TOKENS)
    return Sample((Turn("user", tuple(parts)), Turn("assistant", (answer,), loss=True)))


def vlm_sft(rows=1_000_000):
    def make(rng):
        (images,) = rng.choices((1, rng.randint(2, 4), rng.randint(8, 12)), (70, 20, 10))
        return chat([PICTURE] * images, rng.randint(50, 500))

    return Rows(make, rows)


def recon_then_und(counts=(1, 2, 3, 4, 6), rows=1_000_000):
    def make(rng):
        count = rng.choice(counts)
        return chat([Views((FRAME,) * count), *[PICTURE] * count], rng.randint(50, 300))

    return Rows(make, rows)


def tiled_vqa(rows=1_000_000):
    """Mostly one photograph, which takes 585 to 1105 tokens as nanoVLM's tiles."""
    sizes = [Size(640, 480), Size(480, 640), Size(512, 512), Size(1280, 720), Size(1000, 400)]

    def make(rng):
        (images,) = rng.choices((0, 1, 2, 3), (5, 80, 10, 5))
        pictures = [
            ImageRef(PICTURE.blob, size) for size in rng.choices(sizes, (45, 15, 20, 10, 10), k=images)
        ]
        return chat(pictures, TEMPLATE_TOKENS + min(700, round(rng.lognormvariate(4.6, 1))))

    return Rows(make, rows)


def text(least, most, rows=1_000_000):
    return Rows(lambda rng: chat([], rng.randint(least, most)), rows)


def recon(rows=1500):
    source = Rows(lambda rng: Sample((Turn(None, ("task", Scene((FRAME,) * 40))),)), rows)
    source.holds_scenes = Sample((Turn(None, ("task",)),))
    return source


MANDATORY = {"mandatory": True}
MIXES = {
    "vlm_sft": {"chat": (vlm_sft(), MANDATORY)},
    "joint": {"qa": (recon_then_und(), MANDATORY), "chat": (vlm_sft(), MANDATORY)},
    "scenes and chat": {"scans": (recon(), MANDATORY), "chat": (vlm_sft(), {"weight": 2})},
    "all three": {
        "scans": (recon(), MANDATORY),
        "qa": (recon_then_und(), MANDATORY),
        "chat": (vlm_sft(), {"weight": 3}),
    },
}


def planner(sources, rank=0, world_size=1, **settings):
    """``sources`` maps each name to its rows and its keys in the recipe."""
    entries = [
        {"name": name, "kind": "conversations", "path": ".", **keys} for name, (_, keys) in sources.items()
    ]
    recipe = resolve(
        Recipe.load({"tokenizer": "bytes", "images": {"size": [768, 768]}, "sources": entries} | settings)
    )
    rows = {name: source for name, (source, _) in sources.items()}
    return Planner(recipe, rows, open_format(recipe, ByteTokenizer()), rank, world_size)


def plan(sources, steps=None, **settings):
    return list(islice(planner(sources, **settings).steps(Position.start(len(sources))), steps))


def length(step):
    """With its views, which a planned step has yet to frame."""
    scenes = sum(item.sample.geometry is not None for item in step.items)
    views = scenes and scenes * step.shape.views * (step.shape.size.width * step.shape.size.height // 196 + 2)
    return sum(item.tokens for item in step.items) + views


def longest_wait(steps):
    return max((step.after.step - since for step in steps for _, _, since in step.after.waiting), default=0)
