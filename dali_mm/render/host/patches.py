"""Normalises a resized image and cuts it into patches, in one pass."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import Canvas, Normalisation, Patches
from dali_mm.render.host.colour import Float32s, scale_and_offset
from dali_mm.render.host.simd import (
    LANES,
    copy_bytes,
    fence,
    load,
    load_inside,
    splat,
    store,
    store_first,
    stream,
)
from dali_mm.util.compiled import inlined_part, kernel, zeros

_BYTE_DIVISORS = np.array([[255], [1]], np.float32)
"""Dividing by this adapts the result of ``scale_and_offset`` to values from 0 to 255."""
_PENDING = 4096
"""The number of values that are collected before they are written to the output."""


def on_canvas(planes: NDArray[np.uint8], canvas: Canvas) -> NDArray[np.uint8]:
    """Returns ``planes`` [3, H, W] placed on the canvas."""
    _, height, width = planes.shape
    padded = np.empty((3, canvas.size.height, canvas.size.width), np.uint8)
    padded[:] = np.array(canvas.fill, np.uint8)[:, None, None]
    padded[:, canvas.top : canvas.top + height, canvas.left : canvas.left + width] = planes
    return padded


def write_patches(
    planes: NDArray[np.uint8],
    patches: Patches,
    normalisation: Normalisation,
    out: NDArray[Any],
    frame: int | None = None,
) -> None:
    """Writes ``planes`` [3, H, W] as normalised patches into the contiguous ``out`` [patches, row length].

    The image fills the given ``frame`` of each patch, or all frames if ``frame`` is None. If ``out`` is
    uint8, the normalisation must be ``LEVELS``.
    """
    if planes.size * patches.frames != out.size:
        raise ValueError(f"an image of shape {planes.shape} does not fill patches of shape {out.shape}")
    if patches.values_per_patch == 3 and out.dtype == np.uint8:
        cv2.merge(list(planes), out.reshape(*planes.shape[1:], 3))
        return
    affine = scale_and_offset(normalisation) / _BYTE_DIVISORS
    if patches.channels_last:
        _write_interleaved(planes, patches.side, affine, out.reshape(-1))
        return
    only_frame = -1 if frame is None else frame
    _write_patches(planes, patches.side, patches.merge, patches.frames, only_frame, affine, out.reshape(-1))


@kernel
def _write_patches(
    planes: NDArray[np.uint8],
    side: int,
    merge: int,
    frames: int,
    only_frame: int,
    affine: Float32s,
    out: NDArray[Any],
) -> None:
    """Writes channels-first patches, into the frame ``only_frame``, or into all frames if that is negative.

    Lines are collected in a small buffer, in which a vector may run past the end of a line because the next
    line overwrites the excess. The buffer is then streamed to ``out``, which is too large for the caches.
    """
    _, height, width = planes.shape
    band = min(side, _PENDING // side + 1)
    pending, count, out_index = zeros(2 * _PENDING + side + LANES, out.dtype), 0, 0
    for top in range(0, height, side * merge):
        for left in range(0, width, side * merge):
            for y in range(top, top + side * merge, side):
                for x in range(left, left + side * merge, side):
                    for channel in range(3):
                        scale, offset = splat(affine[0, channel]), splat(affine[1, channel])
                        for frame in range(frames):
                            if only_frame >= 0 and frame != only_frame:
                                stream(pending, count, out, out_index)
                                count, out_index = 0, out_index + count + side * side
                                continue
                            for line in range(0, side, band):
                                lines = min(band, side - line)
                                start = (channel * height + y + line) * width + x
                                _convert(planes, start, lines, side, scale, offset, pending, count)
                                count += lines * side
                                if count >= _PENDING:
                                    stream(pending, count, out, out_index)
                                    count, out_index = 0, out_index + count
    stream(pending, count, out, out_index)
    fence()


@inlined_part
def _convert(
    planes: NDArray[np.uint8],
    start: int,
    lines: int,
    side: int,
    scale: Any,
    offset: Any,
    pending: NDArray[Any],
    count: int,
) -> None:
    """Appends lines of ``side`` normalised pixels to ``pending``, from the flat index ``start`` on."""
    width = planes.shape[2]
    if side <= LANES and start + lines * width + LANES <= planes.size:
        for line in range(lines):
            if pending.itemsize == 1:
                copy_bytes(planes, start + line * width, pending, count + line * side)
            else:
                store(pending, count + line * side, load(planes, start + line * width) * scale + offset)
        return
    for line in range(lines):
        for x in range(0, side, LANES):
            values = load_inside(planes, start + line * width + x)
            store(pending, count + line * side + x, values * scale + offset)


@kernel
def _write_interleaved(planes: NDArray[np.uint8], side: int, affine: Float32s, out: NDArray[Any]) -> None:
    """Writes channels-last patches, which have one frame and are not merged."""
    out_index = 0
    line = zeros(3 * side, np.float32)
    for top in range(0, planes.shape[1], side):
        for left in range(0, planes.shape[2], side):
            for y in range(top, top + side):
                for x in range(side):
                    for channel in range(3):
                        line[3 * x + channel] = (
                            planes[channel, y, left + x] * affine[0, channel] + affine[1, channel]
                        )
                for x in range(0, 3 * side, LANES):
                    store_first(out, out_index + x, load(line, x), min(LANES, 3 * side - x))
                out_index += 3 * side
