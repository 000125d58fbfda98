"""From resized bytes to a jittered, normalised view, a cache-sized run of pixels at a time."""

from functools import lru_cache
from typing import Any

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import GREY, LEVELS, Adjust, Jitter, Normalisation, blur_window
from dali_mm.render.host.simd import (
    LANES,
    absolute,
    aligned,
    fence,
    greater,
    lesser,
    load,
    splat,
    store,
    stream,
    where_less,
)
from dali_mm.util.compiled import kernel

Singles = NDArray[np.float32]

_RUN = 1024
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _GREY = map(int, list(Adjust)[:5])
_LINEAR = np.empty(0, np.float32)


def hue_offsets(shift: float) -> tuple[float, float, float]:
    """For red, green and blue: the shift less the channel's own hue, in sixths of a turn within [-3, 3)."""
    red, green, blue = ((6 * shift - own + 3) % 6 - 3 for own in (0, 2, 4))
    return red, green, blue


@lru_cache
def scale_and_offset(normalisation: Normalisation) -> Singles:
    """[2, 3], so that a channel in [0, 1] is normalised by one multiplication and one addition."""
    mean, std = np.array(normalisation.mean), np.array(normalisation.std)
    return np.array([1 / std, -mean / std], np.float32)


def finish_view(
    planes: NDArray[np.uint8], jitter: Jitter, normalisation: Normalisation, out: NDArray[Any]
) -> None:
    """Both arrays are contiguous [3, H, W]."""
    pending: Jitter = ()
    for adjust, value in jitter:
        if adjust is Adjust.BLUR:
            planes, pending = _blurred(_adjusted(planes, pending), value), ()
        elif adjust is Adjust.JPEG:
            planes, pending = _compressed(_adjusted(planes, pending), int(value)), ()
        else:
            pending += ((adjust, value),)
    _finish(planes.ravel(), *_tables(pending), scale_and_offset(normalisation), out.ravel())


def _adjusted(planes: NDArray[np.uint8], jitter: Jitter) -> NDArray[np.uint8]:
    """Applies the adjustments of single pixels, and rounds the result to bytes for OpenCV."""
    if not jitter:
        return planes
    adjusted = np.empty(planes.shape, np.uint8)
    _finish(planes.ravel(), *_tables(jitter), scale_and_offset(LEVELS), adjusted.ravel())
    return adjusted


def _blurred(planes: NDArray[np.uint8], sigma: float) -> NDArray[np.uint8]:
    return np.stack([cv2.GaussianBlur(plane, (blur_window(sigma),) * 2, sigma) for plane in planes])


def _compressed(planes: NDArray[np.uint8], quality: int) -> NDArray[np.uint8]:
    """Encodes the view as a JPEG and decodes it again. OpenCV's channels are blue, green and red."""
    _, encoded = cv2.imencode(".jpg", cv2.merge(list(planes[::-1])), [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    assert decoded is not None
    return np.stack(cv2.split(decoded)[::-1])


@lru_cache
def _tables(jitter: Jitter) -> tuple[Any, ...]:
    given = dict(jitter)
    gamma = given.pop(Adjust.GAMMA, None)
    levels = (np.linspace(0, 1, 256) ** gamma).astype(np.float32) if gamma else _LINEAR
    values = [hue_offsets(value) if kind is Adjust.HUE else (value,) * 3 for kind, value in given.items()]
    return levels, np.array(list(given), np.int64), np.array(values, np.float32).reshape(-1, 3)


@numba.njit
def _clamp(value: Any) -> Any:
    return lesser(greater(value, splat(0)), splat(1))


@numba.njit
def _grey(red: Any, green: Any, blue: Any) -> Any:
    return splat(GREY[0]) * red + splat(GREY[1]) * green + splat(GREY[2]) * blue


@numba.njit
def _read(run: Singles, i: int) -> Any:
    return load(run, i), load(run, _RUN + i), load(run, 2 * _RUN + i)


@numba.njit
def _blend(run: Singles, own: float, grey: float, constant: float) -> None:
    """Brightness, contrast, saturation and grey are all this sum, with other factors."""
    for i in range(0, _RUN, LANES):
        pixels = _read(run, i)
        shared = splat(grey) * _grey(*pixels) + splat(constant)
        for channel in range(3):
            store(run, channel * _RUN + i, _clamp(splat(own) * pixels[channel] + shared))


@numba.njit
def _turn_hue(run: Singles, offsets: tuple[float, float, float]) -> None:
    """True HSV without branches: each channel is a trapezium over the distance of the hue from its own."""
    for i in range(0, _RUN, LANES):
        red, green, blue = _read(run, i)
        least = lesser(red, lesser(green, blue))
        chroma = greater(red, greater(green, blue)) - least
        hue = splat(1) + (green + blue - red - least) / greater(chroma, splat(1e-9))
        hue = where_less(green, blue, splat(0) - hue, hue)
        for channel in range(3):
            height = absolute(absolute(hue + splat(offsets[channel])) - splat(3)) - splat(1)
            store(run, channel * _RUN + i, least + chroma * _clamp(height))


@kernel
def _finish(
    planes: NDArray[np.uint8],
    levels: Singles,
    kinds: NDArray[np.int64],
    values: Singles,
    affine: Singles,
    out: NDArray[Any],
) -> None:
    """``levels`` is each byte's value after gamma, or empty.

    Contrast needs the mean grey at its moment. A first pass finds it and keeps no pixel: redoing the
    adjustments before it costs less than writing them out and reading them back.
    """
    pixels, run, sums = len(planes) // 3, aligned(3 * _RUN), aligned(LANES)
    contrast, mean = -1, 0.0
    for step in range(len(kinds)):
        contrast = step if kinds[step] == _CONTRAST else contrast
    for is_last_pass in range(contrast < 0, 2):
        total = 0.0
        for start in range(0, pixels, _RUN):
            count = min(_RUN, pixels - start)
            for channel in range(3):
                source, target = channel * pixels + start, channel * _RUN
                if len(levels):
                    for i in range(_RUN):
                        run[target + i] = levels[planes[source + i]] if i < count else 0
                elif count == _RUN:
                    for i in range(0, _RUN, LANES):
                        store(run, target + i, load(planes, source + i) * splat(1 / 255))
                else:  # Black fills the last run: before contrast it stays black, and adds nothing.
                    for i in range(_RUN):
                        run[target + i] = planes[source + i] / 255 if i < count else 0
            for step in range(len(kinds) if is_last_pass else contrast):
                kind, value = kinds[step], values[step, 0]
                if kind == _HUE:
                    _turn_hue(run, (value, values[step, 1], values[step, 2]))
                else:
                    grey = 1 - value if kind in (_SATURATION, _GREY) else 0.0
                    _blend(run, value, grey, (1 - value) * mean if kind == _CONTRAST else 0.0)
            if is_last_pass:
                for channel in range(3):
                    scale, offset = splat(affine[0, channel]), splat(affine[1, channel])
                    for i in range(channel * _RUN, (channel + 1) * _RUN, LANES):
                        store(run, i, load(run, i) * scale + offset)
                    stream(run, channel * _RUN, count, out, channel * pixels + start)
            else:
                partial = splat(0)
                for i in range(0, _RUN, LANES):
                    partial = partial + _grey(*_read(run, i))
                store(sums, 0, partial)
                for lane in range(LANES):
                    total += sums[lane]
        mean = total / pixels
    fence()
