"""The ways in which image processors fit a picture into a rectangle: stretched, cropped or padded."""

from collections.abc import Callable
from typing import NamedTuple

from dali_mm.core.render import Canvas
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap

Offset = Callable[[int], int]
"""Takes the pixels by which a side exceeds a crop, and returns the crop's offset along that side."""


class Fit(NamedTuple):
    """The geometry of a ``Render``, which depends on the size of its picture but not on the picture."""

    view: ViewMap
    canvas: Canvas | None = None
    via: Size | None = None


def stretched(source: Size, size: Size) -> Fit:
    """Resizes the whole picture to ``size``, whatever that does to its aspect ratio."""
    return Fit(ViewMap.whole(source, size))


def stretched_twice(source: Size, first: Size, size: Size) -> Fit:
    """Resizes the whole picture to ``first`` and then to ``size``.

    One resize does for both unless the first loses detail, because it has about as few pixels along an axis
    as both the picture and the result.
    """
    loses_detail = any(
        between != after and between < 1.25 * before and between < 2 * after
        for before, between, after in zip(source, first, size, strict=True)
    )
    return Fit(ViewMap.whole(source, size), via=first if loses_detail and first != source else None)


def centred(excess: int) -> int:
    """Returns the offset of a centre crop."""
    return excess // 2


def cropped(source: Size, resized: Size, size: Size, offset: Offset = centred) -> Fit:
    """Resizes the picture to ``resized``, and keeps a rectangle of ``size``, by default at its centre."""
    left, top = offset(resized.width - size.width), offset(resized.height - size.height)
    scale_x, scale_y = source.width / resized.width, source.height / resized.height
    right, bottom = left + size.width, top + size.height
    return Fit(ViewMap(left * scale_x, top * scale_y, right * scale_x, bottom * scale_y, size))


def letterboxed(source: Size, resized: Size, size: Size) -> Fit:
    """Resizes the picture to ``resized``, and centres it on a black rectangle of ``size``."""
    left, top = (size.width - resized.width) // 2, (size.height - resized.height) // 2
    return Fit(ViewMap.whole(source, resized), Canvas(size, left, top) if resized != size else None)


def padded_to_square(source: Size, side: int, fill: tuple[int, int, int]) -> Fit:
    """Centres the picture on a square of the colour ``fill``, and then resizes that square to ``side``.

    The picture's edges seldom fall between two pixels of the result. The view covers the nearest whole
    pixels, so that everything inside them is where the resized square would have it.
    """
    scale = side / max(source)
    starts, counts, edges = [], [], []
    for length in source:
        padding = (max(source) - length) // 2
        start = min(round(padding * scale), side - 1)
        stop = max(round((padding + length) * scale), start + 1)
        starts.append(start)
        counts.append(stop - start)
        edges.append((start / scale - padding, stop / scale - padding))
    (left, right), (top, bottom) = edges
    view = ViewMap(left, top, right, bottom, Size(*counts))
    if not view.part_inside(source):  # A picture that is thinner than one pixel can lie beside that pixel.
        view = ViewMap.whole(source, view.size)
    return Fit(view, Canvas(Size(side, side), starts[0], starts[1], fill))
