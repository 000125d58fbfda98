"""The workloads by name. Each writes its files when it is opened."""

import argparse
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.chat_workload import Conversations
from benchmarks.measuring import forked
from benchmarks.scene_workload import Scenes
from dali_mm.demo.dataset import write_dataset
from dali_mm.preparation.prepare import Preparation

Workload = Conversations | Scenes
TWELVE_MEGAPIXELS = 4032, 3024
PICTURES = {
    "jpeg-224": ("JPEG, 224 x 224", (224, 224), "jpg", {}),
    "jpeg-640": ("JPEG, 640 x 480", (640, 480), "jpg", {}),
    "jpeg-1296": ("JPEG, 1296 x 968", (1296, 968), "jpg", {}),
    "jpeg-12mp": ("JPEG, 12 MP to 1 MP", TWELVE_MEGAPIXELS, "jpg", {}),
    "jpeg-shrunk": (
        "JPEG, 12 MP to 0.2 MP",
        TWELVE_MEGAPIXELS,
        "jpg",
        {"max_pixels": 200_704, "max_tokens": 2048},
    ),
    "portrait": ("JPEG, 12 MP, EXIF orientation 6", TWELVE_MEGAPIXELS, "portrait", {}),
    "grey": ("Grey JPEG, A4 at 300 dpi", (2480, 3508), "grey", {}),
    "png": ("PNG, 1296 x 968", (1296, 968), "png", {}),
    "alpha": ("PNG with alpha, 1296 x 968", (1296, 968), "alpha", {}),
}
VIDEOS = {
    "video": ("Video, 8 frames of 2 s of 1080p", (1920, 1080), 2, 8),
    "long-video": ("Video, 16 frames of 72 s of 360p", (640, 360), 72, 16),
}
TITLES = {
    "text": "Text, 1 exchange",
    "long-text": "Text, 30 exchanges",
    **{name: title for name, (title, *_) in (PICTURES | VIDEOS).items()},
    "scenes": "Scenes to 518",
    "small-scenes": "Scenes to 224",
    "lens-scenes": "Scenes to 518, undistorted",
    "long-scenes": "1,000 scenes of 1,500 frames to 224",
    "prepared": "Prepared scenes to 518",
}


def add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scenes", type=Path, help="a folder of scenes in ScanNet's layout; default: demo rooms"
    )
    parser.add_argument("--photo", type=Path, help="a photo to make the pictures from; default: a demo room")
    parser.add_argument("--tokenizer", help="a released tokenizer; default: one that is trained on the text")


@dataclass
class Workloads:
    scratch: Path
    options: argparse.Namespace

    def __post_init__(self):
        os.environ.update(DALI_MM_CACHE=str(self.scratch / "cache"), TOKENIZERS_PARALLELISM="false")

    @cached_property
    def model(self) -> str:
        return forked(inputs.write_model, self.scratch / "model", self.options.tokenizer)

    @cached_property
    def rooms(self) -> Path:
        forked(write_dataset, self.scratch, 2, 16)
        return self.scratch / "scenes"

    def open(self, name: str) -> Workload:
        """Returns the workload, after checking that its contenders deliver the same."""
        workload = self._unchecked(name, self.scratch / f"workload-{name}")
        workload.differences = forked(workload.check)
        workload.samples = workload.differences.pop("samples", 16)
        return workload

    def _unchecked(self, name: str, stem: Path) -> Workload:
        if name.endswith("text"):
            return Conversations(stem, self.model, exchanges=30 if name == "long-text" else 1)
        if name in PICTURES:
            _, size, form, settings = PICTURES[name]
            files = forked(inputs.write_pictures, stem, size, form, self.options.photo)
            return Conversations(stem, self.model, files, **settings)
        if name in VIDEOS:
            _, size, seconds, frames = VIDEOS[name]
            files = forked(inputs.write_video, stem, size, seconds, self.options.photo)
            return Conversations(
                stem, self.model, files, max_pixels=100_352, frames=frames, max_tokens=150 * frames
            )
        if name == "lens-scenes":
            return Scenes(inputs.write_lens_scenes(stem, self.rooms / "room00"), self.scratch, 518)
        if name == "long-scenes":
            return Scenes(
                inputs.write_long_scenes(stem, self.rooms / "room00", 1000), self.scratch, 224, views=4
            )
        path = self.options.scenes or self.rooms
        if name != "prepared":
            return Scenes(path, self.scratch, 224 if name == "small-scenes" else 518)
        recipe = {
            "tokenizer": "bytes",
            "sources": [{"name": "scenes", "kind": "scenes", "path": str(path.resolve())}],
        }
        (file := stem.with_suffix(".json")).write_text(json.dumps(recipe))
        depth = "tiff" if torch.cuda.device_count() else "keep"  # As the manual advises.
        forked(Preparation(stem, depth=depth).run, file)
        return Scenes(path, self.scratch, 518, shards=stem / "scenes")
