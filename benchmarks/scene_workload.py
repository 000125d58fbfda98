"""RGB-D scenes as G2VLM's packs: who loads them, and the check that they all deliver the same."""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional

from benchmarks import contenders, floor, g2vlm_loader, torch_loader
from benchmarks.measuring import Delivery, require
from dali_mm import Recipe
from dali_mm.sources.open import open_sources, resolve

LEAN = {"outputs": {"pixels": "uint8", "omit": ["points"]}}
MAX_LISTED_SCENES = 40
"""The rivals draw from lists that are made in advance, of at most so many scenes."""


class Scenes:
    """Packs of 16 views of the mean aspect. ``shards`` is a prepared folder that dali-mm reads instead."""

    def __init__(self, path: Path, scratch: Path, side: int, views: int = 8, shards: Path | None = None):
        shape = {"size": side, "count": [views, views], "aspect": [0.85, 0.85]}
        self.size = side, 14 * (int(0.85 * side) // 14)
        budget = 16 * (self.size[0] * self.size[1] // 14**2 + 2) + 16 // views * 100
        source = {"kind": "scenes", "path": str(path), "undistort": True}
        self.recipe = {
            "tokenizer": "bytes",
            "packing": {"max_tokens": budget},
            "views": shape,
            "sources": [source],
        }
        (scenes,) = open_sources(resolve(Recipe.load(self.recipe))).values()
        opened = [scenes.sample(row).geometry.frames for row in range(len(scenes))]  # This fills the caches.
        self.scenes = [
            [*map(frames.__getitem__, range(len(frames)))] for frames in opened[:MAX_LISTED_SCENES]
        ]
        self.checked = self.recipe | {"sources": [source | {"limit": MAX_LISTED_SCENES}]}
        source["path"] = str(shards or path)
        has_lens = bool(self.scenes[0][0].depth.undistortion)
        self.usual, self.rivals = None if has_lens else "g2vlm", ["best"]
        self.tars = Path(mkdtemp(dir=scratch), "energon")
        if (
            find_spec("megatron")
            and find_spec("megatron.energon")
            and not has_lens
            and len(scenes) < MAX_LISTED_SCENES
        ):
            self.rivals.append("energon")
        self.has_jpegs = self.has_floor = True

    def deliveries(self, name: str, seed: int, cores: int, device: str | None = None) -> Iterator[Delivery]:
        posed = self._as(torch_loader.posed) if name not in contenders.OURS else None
        if name in contenders.OURS:
            yield from contenders.ours(name, self.recipe | {"seed": seed}, LEAN, cores, device)
        elif name == "floor":
            at_least = 4 / 3 * self.size[1], self.size[1]
            yield from contenders.rival(
                floor.Decodes([one[:2] for own in posed for one in own], at_least), cores
            )
        elif name == "g2vlm":
            yield from contenders.rival(
                g2vlm_loader.Packs(self._as(g2vlm_loader.frame_files), self.recipe), cores
            )
        elif name == "energon":  # It takes its workers' packs in turn, so they are one producer.
            for pack in import_module("benchmarks.energon_loader").data_loader(self.tars, self.recipe, cores):
                yield Delivery(len(pack["packed_depths"]))
        else:
            packs = torch_loader.Packs(posed, self.recipe, decodes=name != "nvjpeg")
            yield from contenders.rival(
                packs, cores * (name != "in-process"), device, torch_loader.on_the_card
            )

    def check(self) -> dict:
        """On two frames with the draws fixed. The rivals crop on whole pixels, so they are only near."""
        if "energon" in self.rivals:  # Its transforms are those of ``best``.
            import_module("benchmarks.energon_loader").write_shards(self._as(torch_loader.posed), self.tars)
        views = self.recipe["views"] | {"count": 2, "framing": "centre"}
        budget = 2 * (self.size[0] * self.size[1] // 14**2 + 2) + 100
        recipe = self.checked | {"views": views, "colour": None, "packing": {"max_tokens": budget}}
        expected = contenders.first_batch("dali-mm", recipe, LEAN)
        named = {frame.name: frame for scene in self.scenes for frame in scene}
        frames = [named[name] for name in expected.packed_view_infos]
        drawn = [(torch_loader.posed(frame), 1, 0, ()) for frame in frames]
        packs = {"best": torch_loader.on_the_card(torch_loader.make_pack(drawn, self.size), "cpu")}
        if self.usual:
            loaded = [
                g2vlm_loader.load_view(g2vlm_loader.frame_files(one), self.size, 1, 0) for one in frames
            ]
            packs["g2vlm"] = g2vlm_loader.collate(loaded, lambda images: images)
            packs["nvjpeg"] = torch_loader.on_the_card(
                torch_loader.make_pack(drawn, self.size, decodes=False), "cpu"
            )
        found = {name: require(name, view_differences(pack, expected)) for name, pack in packs.items()}
        image = Image.open(frames[0].colour.blob.name).convert("RGB")
        steps = [("contrast", 1.3), ("hue", 0.07), ("brightness", 0.8), ("saturation", 1.4)]
        exact = functional.to_tensor(image)
        for name, value in steps:
            exact = getattr(functional, f"adjust_{name}")(exact, value)
        off = np.abs(torch_loader.jittered(np.asarray(image), steps) - 255 * exact.permute(1, 2, 0).numpy())
        found["best"] |= require("best", {"jitter, in levels": (off.mean(), 3)})
        return found

    def _as(self, convert) -> list[list]:
        return [[*map(convert, scene)] for scene in self.scenes]


def view_differences(pack, expected) -> dict[str, tuple[float, float]]:
    def off(key: str) -> torch.Tensor:
        if (pack[key].shape, pack[key].dtype) != (expected[key].shape, expected[key].dtype):
            raise SystemExit(f"a contender's {key} is {pack[key].dtype} of {list(pack[key].shape)}")
        return (pack[key].float() - expected[key].float()).abs()

    return {
        "colour, in levels": (255 * torch_loader.STD.mean() * off("packed_dino_image_tensor_list").mean(), 4),
        "median depth, in metres": (off("packed_depths").median(), 0.01),
        "median points, in metres": (off("packed_world_points").median(), 0.01),
        "share of masks": (off("packed_point_masks").mean(), 0.02),
        "intrinsics, in pixels": (off("packed_intrinsics").max(), 2),
        "poses": (off("packed_extrinsics").max(), 1e-5),
    }
