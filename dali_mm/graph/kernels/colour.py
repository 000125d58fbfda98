"""From resized bytes to a jittered, normalised view, a cache-sized run of pixels at a time."""

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import GREY, Adjust, Jitter, Normalisation

Singles = NDArray[np.float32]

_RUN = 1024
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _GREY = map(int, Adjust)
_RED, _GREEN, _BLUE = map(np.float32, GREY)
_ZERO, _ONE, _THREE, _TINY = map(np.float32, (0, 1, 3, 1e-9))
_OPTIONS = {"nogil": True, "fastmath": True, "error_model": "numpy"}


def hue_offsets(shift: float) -> tuple[float, float, float]:
    """For red, green and blue: the shift less the channel's own hue, in sixths of a turn within [-3, 3)."""
    red, green, blue = ((6 * shift - own + 3) % 6 - 3 for own in (0, 2, 4))
    return red, green, blue


def scale_and_offset(normalisation: Normalisation) -> Singles:
    """[2, 3], so that a channel in [0, 1] is normalised by one multiplication and one addition."""
    mean, std = np.array(normalisation.mean), np.array(normalisation.std)
    return np.array([1 / std, -mean / std], np.float32)


def finish_view(
    planes: NDArray[np.uint8], jitter: Jitter, normalisation: Normalisation, out: Singles
) -> None:
    """Both arrays are contiguous [3, H, W]."""
    kinds = np.array([kind for kind, _ in jitter], np.int64)
    values = [hue_offsets(value) if kind is Adjust.HUE else (value,) * 3 for kind, value in jitter]
    table = np.array(values, np.float32).reshape(-1, 3)
    _finish(planes.reshape(3, -1), kinds, table, scale_and_offset(normalisation), out.reshape(3, -1))


@numba.njit(inline="always")
def _clamp(value: float) -> float:
    return min(max(value, _ZERO), _ONE)  # type: ignore[return-value]


@numba.njit(**_OPTIONS)
def _blend(run: Singles, own: float, grey: float, constant: float) -> None:
    """Brightness, contrast, saturation and grey are all this sum, with other factors."""
    for i in range(_RUN):
        red, green, blue = run[i], run[_RUN + i], run[2 * _RUN + i]
        shared = grey * (_RED * red + _GREEN * green + _BLUE * blue) + constant
        run[i] = _clamp(own * red + shared)
        run[_RUN + i] = _clamp(own * green + shared)
        run[2 * _RUN + i] = _clamp(own * blue + shared)


@numba.njit(**_OPTIONS)
def _turn_hue(run: Singles, to_red: float, to_green: float, to_blue: float) -> None:
    """True HSV without branches: each channel is a trapezium over the distance of the hue from its own."""
    for i in range(_RUN):
        red, green, blue = run[i], run[_RUN + i], run[2 * _RUN + i]
        least = min(red, min(green, blue))
        chroma = max(red, max(green, blue)) - least
        hue = _ONE + (green + blue - red - least) / max(chroma, _TINY)
        hue = -hue if green < blue else hue
        run[i] = least + chroma * _clamp(abs(abs(hue + to_red) - _THREE) - _ONE)
        run[_RUN + i] = least + chroma * _clamp(abs(abs(hue + to_green) - _THREE) - _ONE)
        run[2 * _RUN + i] = least + chroma * _clamp(abs(abs(hue + to_blue) - _THREE) - _ONE)


@numba.njit(cache=True, **_OPTIONS)
def _finish(
    planes: NDArray[np.uint8], kinds: NDArray[np.int64], values: Singles, affine: Singles, out: Singles
) -> None:
    """Contrast needs the mean grey at its moment. A first pass finds it, and keeps no pixel: redoing the
    adjustments before it costs less than writing them out and reading them back."""
    pixels, run = planes.shape[1], np.zeros(3 * _RUN, np.float32)
    contrast, mean = -1, _ZERO
    for step in range(len(kinds)):
        contrast = step if kinds[step] == _CONTRAST else contrast
    for is_last_pass in range(contrast < 0, 2):
        total = 0.0
        for start in range(0, pixels, _RUN):
            count = min(_RUN, pixels - start)
            for channel in range(3):
                source, target = planes[channel, start:], run[channel * _RUN :]
                for i in range(count):
                    target[i] = np.float32(source[i]) * np.float32(1 / 255)
            for step in range(len(kinds) if is_last_pass else contrast):
                kind, value = kinds[step], values[step, 0]
                if kind == _HUE:
                    _turn_hue(run, value, values[step, 1], values[step, 2])
                else:
                    grey = _ONE - value if kind in (_SATURATION, _GREY) else _ZERO
                    _blend(run, value, grey, (_ONE - value) * mean if kind == _CONTRAST else _ZERO)
            if is_last_pass:
                for channel in range(3):
                    done, finished = run[channel * _RUN :], out[channel, start:]
                    scale, offset = affine[0, channel], affine[1, channel]
                    for i in range(count):
                        finished[i] = done[i] * scale + offset
            else:
                partial = _ZERO
                for i in range(count):
                    partial += _RED * run[i] + _GREEN * run[_RUN + i] + _BLUE * run[2 * _RUN + i]
                total += partial
        mean = np.float32(total / pixels)
