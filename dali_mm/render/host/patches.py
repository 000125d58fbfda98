"""From resized bytes to normalised patches, in one pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import Normalisation, Patches
from dali_mm.render.host.colour import Singles, scale_and_offset
from dali_mm.render.host.simd import LANES, aligned, load, splat, store, store_first
from dali_mm.util.compiled import kernel

_OF_BYTES = np.array([[255], [1]], np.float32)


def write_patches(
    planes: NDArray[np.uint8],
    patches: Patches,
    normalisation: Normalisation,
    out: NDArray[Any],
    frame: int | None = None,
) -> None:
    """From [3, H, W] into contiguous [patches, row length]: into one ``frame`` of each patch, or into all."""
    if planes.size * patches.frames != out.size:
        raise ValueError(f"an image of {planes.shape} does not fill patches of {out.shape}")
    affine = scale_and_offset(normalisation) / _OF_BYTES
    if patches.channels_last:
        _write_interleaved(planes, patches.side, affine, out.reshape(-1))
        return
    only = -1 if frame is None else frame
    _write_patches(planes, patches.side, patches.merge, patches.frames, only, affine, out.reshape(-1))


@kernel
def _write_patches(
    planes: NDArray[np.uint8],
    side: int,
    merge: int,
    frames: int,
    only: int,
    affine: Singles,
    out: NDArray[Any],
) -> None:
    """Output is written in order, so a vector may run past a patch's line: the next line overwrites that.

    It never runs into a frame that another thread writes.
    """
    _, height, width = planes.shape
    source, at, reach = planes.reshape(-1), 0, (side + LANES - 1) // LANES * LANES
    edge = aligned(reach)
    for top in range(0, height, side * merge):
        for left in range(0, width, side * merge):
            for patch in range(merge * merge):
                corner = (top + patch // merge * side) * width + left + patch % merge * side
                for plane in range(3 * frames):
                    if only >= 0 and plane % frames != only:
                        at += side * side
                        continue
                    channel, end = plane // frames, len(out) if only < 0 else at + side * side
                    scale, offset = affine[0, channel], affine[1, channel]
                    line = channel * height * width + corner
                    for _ in range(side):
                        if line + reach <= len(source) and at + reach <= end:
                            for x in range(0, side, LANES):
                                store(out, at + x, load(source, line + x) * splat(scale) + splat(offset))
                        else:
                            for x in range(side):
                                edge[x] = source[line + x]
                            for x in range(0, side, LANES):
                                values = load(edge, x) * splat(scale) + splat(offset)
                                store_first(out, at + x, values, min(LANES, side - x))
                        line, at = line + width, at + side


@kernel
def _write_interleaved(planes: NDArray[np.uint8], side: int, affine: Singles, out: NDArray[Any]) -> None:
    at, line = 0, aligned(3 * side)
    for top in range(0, planes.shape[1], side):
        for left in range(0, planes.shape[2], side):
            for y in range(top, top + side):
                for x in range(side):
                    for channel in range(3):
                        line[3 * x + channel] = (
                            planes[channel, y, left + x] * affine[0, channel] + affine[1, channel]
                        )
                for x in range(0, 3 * side, LANES):
                    store_first(out, at + x, load(line, x), min(LANES, 3 * side - x))
                at += 3 * side
