"""Jitters and normalises a resized view, in runs of pixels that fit in the CPU's cache."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.jitter import GREY, Adjust, Jitter, blur_window
from dali_mm.core.render import LEVELS, Normalisation
from dali_mm.render.host.simd import (
    LANES,
    absolute,
    fence,
    greater,
    lesser,
    load,
    splat,
    store,
    stream,
    where_less,
)
from dali_mm.util.compiled import kernel, kernel_part, zeros

Float32s = NDArray[np.float32]

_RUN = 1024
"""The number of pixels that are processed at a time, which is small enough to stay in the cache."""
_CONTRAST, _SATURATION, _HUE, _GREY = map(int, list(Adjust)[1:5])
_NO_GAMMA = np.empty(0, np.float32)


def hue_offsets(shift: float) -> tuple[float, float, float]:
    """Returns the hue shift minus the hue of red, of green and of blue, in sixths of a turn within [-3, 3).

    ``shift`` is a fraction of a full turn.
    """
    red, green, blue = ((6 * shift - channel_hue + 3) % 6 - 3 for channel_hue in (0, 2, 4))
    return red, green, blue


@lru_cache(maxsize=16)
def scale_and_offset(normalisation: Normalisation) -> Float32s:
    """Returns the scales and offsets [2, 3] that normalise channels in [0, 1] as ``x * scale + offset``."""
    mean, std = np.array(normalisation.mean), np.array(normalisation.std)
    return np.array([1 / std, -mean / std], np.float32)


def finish_view(
    planes: NDArray[np.uint8], jitter: Jitter, normalisation: Normalisation, out: NDArray[Any]
) -> None:
    """Writes the jittered and normalised ``planes`` into ``out``. Both arrays are contiguous [3, H, W]."""
    pending: Jitter = ()
    for adjust, value in jitter:
        if adjust is Adjust.BLUR:
            planes, pending = _blurred(_adjusted(planes, pending), value), ()
        elif adjust is Adjust.JPEG:
            planes, pending = _compressed(_adjusted(planes, pending), int(value)), ()
        else:
            pending += ((adjust, value),)
    _finish(planes.ravel(), *_kernel_arguments(pending), scale_and_offset(normalisation), out.ravel())


def jittered_levels(planes: NDArray[np.uint8], jitter: Jitter) -> NDArray[np.uint8]:
    """Returns the jittered ``planes``, rounded to bytes."""
    levels = np.empty(planes.shape, np.uint8)
    finish_view(np.ascontiguousarray(planes), jitter, LEVELS, levels)
    return levels


def _adjusted(planes: NDArray[np.uint8], jitter: Jitter) -> NDArray[np.uint8]:
    """Applies the per-pixel adjustments, and returns the result rounded to bytes for OpenCV."""
    if not jitter:
        return planes
    adjusted = np.empty(planes.shape, np.uint8)
    _finish(planes.ravel(), *_kernel_arguments(jitter), scale_and_offset(LEVELS), adjusted.ravel())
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
def _kernel_arguments(jitter: Jitter) -> tuple[Any, ...]:
    """Returns the ``levels``, ``kinds`` and ``values`` arguments of ``_finish`` for per-pixel adjustments."""
    adjustments = dict(jitter)
    gamma = adjustments.pop(Adjust.GAMMA, None)
    levels = (np.linspace(0, 1, 256) ** gamma).astype(np.float32) if gamma else _NO_GAMMA
    values = [
        hue_offsets(value) if kind is Adjust.HUE else (value,) * 3 for kind, value in adjustments.items()
    ]
    return levels, np.array(list(adjustments), np.int64), np.array(values, np.float32).reshape(-1, 3)


@kernel_part
def _clamp(value: Any) -> Any:
    return lesser(greater(value, splat(0)), splat(1))


@kernel_part
def _grey(red: Any, green: Any, blue: Any) -> Any:
    return splat(GREY[0]) * red + splat(GREY[1]) * green + splat(GREY[2]) * blue


@kernel_part
def _load_rgb(run: Float32s, i: int) -> Any:
    return load(run, i), load(run, _RUN + i), load(run, 2 * _RUN + i)


@kernel_part
def _blend(run: Float32s, channel_factor: float, grey_factor: float, constant: float) -> None:
    """Sets each channel to ``channel_factor * channel + grey_factor * grey + constant``, clamped to [0, 1].

    Brightness, contrast, saturation and the conversion to grey are all this sum, with different factors.
    """
    for i in range(0, _RUN, LANES):
        pixels = _load_rgb(run, i)
        shared = splat(grey_factor) * _grey(*pixels) + splat(constant)
        for channel in range(3):
            store(run, channel * _RUN + i, _clamp(splat(channel_factor) * pixels[channel] + shared))


@kernel_part
def _shift_hue(run: Float32s, offsets: tuple[float, float, float]) -> None:
    """Shifts the hue exactly as in HSV space, but without branches.

    Each channel is a trapezoidal function of the distance between the pixel's hue and that channel's hue.
    """
    for i in range(0, _RUN, LANES):
        red, green, blue = _load_rgb(run, i)
        minimum = lesser(red, lesser(green, blue))
        chroma = greater(red, greater(green, blue)) - minimum
        hue = splat(1) + (green + blue - red - minimum) / greater(chroma, splat(1e-9))
        hue = where_less(green, blue, splat(0) - hue, hue)
        for channel in range(3):
            height = absolute(absolute(hue + splat(offsets[channel])) - splat(3)) - splat(1)
            store(run, channel * _RUN + i, minimum + chroma * _clamp(height))


@kernel
def _finish(
    planes: NDArray[np.uint8],
    levels: Float32s,
    kinds: NDArray[np.int64],
    values: Float32s,
    affine: Float32s,
    out: NDArray[Any],
) -> None:
    """Applies gamma, the adjustments and the normalisation ``affine`` to flat planes, and writes ``out``.

    ``levels`` holds each byte's value after gamma, or is empty if there is no gamma. ``kinds`` and ``values``
    list the adjustments in order.

    Contrast needs the mean grey of the image after the adjustments that precede it. A first pass computes
    that mean and keeps no pixels, because repeating those adjustments costs less than writing their result to
    memory and reading it back.
    """
    pixel_count = len(planes) // 3
    run, sums, finished = zeros(3 * _RUN, np.float32), zeros(LANES, np.float32), zeros(_RUN, out.dtype)
    contrast_step, mean = -1, 0.0
    for step in range(len(kinds)):
        if kinds[step] == _CONTRAST:
            contrast_step = step
    first_pass = 1 if contrast_step < 0 else 0  # Pass 0 computes the mean, which only contrast needs.
    for pass_number in range(first_pass, 2):
        is_last_pass = pass_number == 1
        total = 0.0
        for start in range(0, pixel_count, _RUN):
            count = min(_RUN, pixel_count - start)
            for channel in range(3):
                source, target = channel * pixel_count + start, channel * _RUN
                if len(levels):
                    for i in range(_RUN):
                        run[target + i] = levels[planes[source + i]] if i < count else 0
                elif count == _RUN:
                    for i in range(0, _RUN, LANES):
                        store(run, target + i, load(planes, source + i) * splat(1 / 255))
                else:  # The last run is padded with black, which adds nothing to the mean for contrast.
                    for i in range(_RUN):
                        run[target + i] = planes[source + i] / 255 if i < count else 0
            for step in range(len(kinds) if is_last_pass else contrast_step):
                kind, value = kinds[step], values[step, 0]
                if kind == _HUE:
                    _shift_hue(run, (value, values[step, 1], values[step, 2]))
                else:
                    grey_factor = 1 - value if kind in (_SATURATION, _GREY) else 0.0
                    _blend(run, value, grey_factor, (1 - value) * mean if kind == _CONTRAST else 0.0)
            if is_last_pass:
                for channel in range(3):
                    scale, offset = splat(affine[0, channel]), splat(affine[1, channel])
                    for i in range(0, _RUN, LANES):
                        store(finished, i, load(run, channel * _RUN + i) * scale + offset)
                    stream(finished, count, out, channel * pixel_count + start)
            else:
                lane_sums = splat(0)
                for i in range(0, _RUN, LANES):
                    lane_sums = lane_sums + _grey(*_load_rgb(run, i))
                store(sums, 0, lane_sums)
                for lane in range(LANES):
                    total += sums[lane]
        mean = total / pixel_count
    fence()
