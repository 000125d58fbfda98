"""One view seen from the place of another, which is right only if depth, poses and intrinsics all are."""

from itertools import islice
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.viz.drawing import MISSING, coloured, small
from dali_mm.viz.panel import Group, Panel, Tile, first
from dali_mm.viz.pixels import View, label, scene_count, scenes_of

_WORST = 0.1


def warp(batch: Batch, most: int = 6) -> Panel:
    """For each scene, a view warped into another, and by how much their depths disagree."""
    groups = [
        Group(label(s), _tiles(*pair))
        if (pair := _pair(scene))
        else Group(f"{label(s)}: no two of its views overlap in depth")
        for s, scene in islice(scenes_of(batch), most)
    ]
    note = (
        "The warped view should look like its target, and lines should run on through the squares. "
        f"The error is dark at 0 and light from {_WORST:.0%} of the depth, as where a surface was hidden."
    )
    return Panel("One view warped into another", note, first(groups, most, scene_count(batch)))


def _landing(target: View, source: View, stride: int = 1) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """For each pixel of the target: where the source sees its point, and how far behind its depth, or NaN."""
    inverse = np.linalg.inv(source.pose)
    seen = (target.points[::stride, ::stride] @ inverse[:3, :3].T + inverse[:3, 3]) @ source.k.T
    with np.errstate(all="ignore"):
        pixels = np.nan_to_num(seen[..., :2] / seen[..., 2:]).clip(-9, 1e5).astype(np.float32)
        there = cv2.remap(source.depth, pixels[..., 0], pixels[..., 1], cv2.INTER_NEAREST)
        is_seen = target.mask[::stride, ::stride] & (seen[..., 2] > 0) & (there > 0)
        return pixels, np.where(is_seen, (seen[..., 2] - there) / there, np.nan)


def _pair(scene: list[View]) -> tuple[View, View] | None:
    """Those whose overlap is nearest to two thirds: enough to judge, and far enough apart to show a fault."""
    pairs = [(a, b) for a in scene[:4] for b in scene if a.render.name != b.render.name]
    overlaps = [
        np.isfinite(_landing(*pair, 8)[1]).sum() / max(1, pair[0].mask[::8, ::8].sum()) for pair in pairs
    ]
    return pairs[int(np.abs(np.array(overlaps) - 2 / 3).argmin())] if any(overlaps) else None


def _tiles(target: View, source: View) -> list[Tile]:
    pixels, errors = _landing(target, source)
    landed = np.isfinite(errors)
    warped = cv2.remap(source.colour, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR).astype(np.uint8)
    is_shown, errors = errors < _WORST, np.abs(errors)
    warped[~is_shown] = MISSING
    squares = (np.indices(landed.shape) // max(1, len(landed) // 6)).sum(axis=0) % 2 == 0
    mixed = np.where((squares & is_shown)[..., None], warped, target.colour)
    error = f"{np.nanmedian(errors):.2%}" if landed.any() else "unknown"
    images = {
        f"from {source.render.name}": source.colour,
        f"into {target.render.name}": target.colour,
        "warped": warped,
        "both, in squares": mixed,
        f"depth error: median {error}": coloured(errors / _WORST, landed, "viridis"),
    }
    return [Tile(caption, small(image)) for caption, image in images.items()]
