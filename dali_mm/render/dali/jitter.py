"""Applies exact colour jitter with DALI operators, without conditionals.

Each view has its adjustments in a random order, but the graph is a fixed chain. It has a side before the hue
shift and a side after it, and each side has slots for saturation, contrast and saturation again. A slot that
a view does not use leaves its pixels as they are.

Every adjustment gives the same result if its input and its white level are multiplied by one factor. So the
graph never multiplies by brightness or contrast. It lowers the white level at which pixels are clamped
instead, and applies all factors at once in its last operator.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from dali_mm.core.jitter import GREY, Adjust, Jitter, blur_window
from dali_mm.recipe.views import ColourOptions
from dali_mm.render.dali.operators import as_float32, on_device
from dali_mm.render.runner import Inputs, prefixed

_SIDES = ("before.", "after.")
_IDENTITY = np.eye(3)
_TO_GREY = np.tile(GREY, (3, 1))
_LEAST_FACTOR = 1e-6
"""A factor of 0 cannot be put off, since the white level is divided by it. This one looks the same."""

_TRIANGLE = 2 * _IDENTITY - 1
_SLOPE = 1e6 * (np.roll(_IDENTITY, -1, axis=1) - np.roll(_IDENTITY, 1, axis=1))


def augmented(source: Inputs, pixels: Any, colour: ColourOptions, device: str) -> Any:
    """Returns uint8 pixels as floats in [0, 1], augmented in the order that ``Jitter`` describes."""
    if colour.blur and not colour.jpeg:
        pixels = _blurred(source, pixels)
    if colour.gamma != (1, 1):
        pixels = (pixels * (1 / 255)) ** on_device(source, device)("gamma", types.FLOAT, 0)
    pixels = _jittered(source, pixels, device)
    if colour.jpeg:
        # Every JPEG quality changes the pixels. So all views are compressed, and a factor of 0 or 1
        # selects the original or the compressed view.
        levels = fn.cast(pixels * 255.0, dtype=types.UINT8)
        compressed = fn.jpeg_compression_distortion(levels, quality=source("quality", types.INT32, 0))
        is_compressed = on_device(source, device)("is_compressed", types.FLOAT, 0)
        pixels = pixels * (1.0 - is_compressed) + compressed * (is_compressed / 255.0)
        if colour.blur:
            pixels = _blurred(source, pixels)
    return pixels


def augmentation_inputs(jitters: Sequence[Jitter], colour: ColourOptions) -> dict[str, Any]:
    """Returns the arrays to feed to ``augmented``."""
    inputs = _jitter_inputs(jitters, 255 if colour.gamma == (1, 1) else 1)
    if colour.blur:
        # A view without blur gets a window of 1, which leaves it unchanged.
        sigmas = [dict(jitter).get(Adjust.BLUR, 0) for jitter in jitters]
        inputs["window"] = np.array([blur_window(sigma) for sigma in sigmas], np.int32)
        inputs["sigma"] = as_float32([sigma or 1 for sigma in sigmas])
    if colour.gamma != (1, 1):
        inputs["gamma"] = as_float32([dict(jitter).get(Adjust.GAMMA, 1) for jitter in jitters])
    if colour.jpeg:
        qualities = [dict(jitter).get(Adjust.JPEG) for jitter in jitters]
        inputs["quality"] = np.array([quality or 100 for quality in qualities], np.int32)
        inputs["is_compressed"] = as_float32([quality is not None for quality in qualities])
    return inputs


def _blurred(source: Inputs, pixels: Any) -> Any:
    sigma, window = source("sigma", types.FLOAT, 0), source("window", types.INT32, 0)
    return fn.gaussian_blur(pixels, sigma=sigma, window_size=window)


def _jittered(source: Inputs, pixels: Any, device: str) -> Any:
    """Returns a node of the jittered pixels, as float HWC in [0, 1]."""
    moved = on_device(source, device)
    before, after = _SIDES
    pixels = _side(prefixed(source, before), prefixed(moved, before), pixels)
    pixels = _shift_hue(source, moved, pixels)
    pixels = _side(prefixed(source, after), prefixed(moved, after), pixels)
    return fn.coord_transform(pixels, M=source("last", types.FLOAT, 2))


def _side(source: Inputs, moved: Inputs, pixels: Any) -> Any:
    """Returns the pixels after saturation, contrast and saturation, with a clamp before and after each."""
    whites = [moved(f"white{slot}", types.FLOAT, 0) for slot in range(4)]
    pixels = math.min(pixels, whites[0])
    pixels = math.clamp(fn.coord_transform(pixels, M=source("matrix1", types.FLOAT, 2)), 0.0, whites[1])
    offset = fn.reductions.mean(fn.coord_transform(pixels, M=source("to_offset", types.FLOAT, 2)))
    pixels = math.clamp(pixels + offset, 0.0, whites[2])
    return math.clamp(fn.coord_transform(pixels, M=source("matrix3", types.FLOAT, 2)), 0.0, whites[3])


def _shift_hue(source: Inputs, moved: Inputs, pixels: Any) -> Any:
    """Returns the pixels with their hue shifted, as torchvision shifts it.

    As the hue goes round, each channel follows a triangle wave that is cut off at the pixel's least and
    greatest channel. For red that wave is R - G - B + least + greatest, and it rises where B exceeds G. A
    shift of up to a sixth of a turn moves along the wave, and a shift by thirds only swaps the channels.
    """
    least = fn.reductions.min(pixels, axes=2, keep_dims=True)
    greatest = fn.reductions.max(pixels, axes=2, keep_dims=True)
    wave = fn.coord_transform(pixels, M=source("wave", types.FLOAT, 2)) + (least + greatest)
    slope = fn.coord_transform(pixels, M=source("slope", types.FLOAT, 2))
    step = math.clamp(slope, moved("step_down", types.FLOAT, 0), moved("step_up", types.FLOAT, 0))
    return math.min(math.max(wave + step * (greatest - least), least), greatest)


def _jitter_inputs(jitters: Sequence[Jitter], white: float) -> dict[str, Any]:
    """Returns the arrays to feed to ``_jittered``, whose pixels are ``white`` when fully bright."""
    index_by_jitter: dict[Jitter, int] = {}
    indexes = np.array([index_by_jitter.setdefault(jitter, len(index_by_jitter)) for jitter in jitters])
    inputs = [_inputs_of(jitter, white) for jitter in index_by_jitter]
    return {name: np.array([values[name] for values in inputs], np.float32)[indexes] for name in inputs[0]}


def _inputs_of(jitter: Jitter, white: float) -> dict[str, Any]:
    """Returns the inputs of one view."""
    kinds, values = [kind for kind, _ in jitter], dict(jitter)
    hue_index = kinds.index(Adjust.HUE) if Adjust.HUE in values else len(jitter)
    inputs = _hue_inputs(values.get(Adjust.HUE, 0))
    limit = white
    for prefix, adjustments in zip(_SIDES, (jitter[:hue_index], jitter[hue_index:]), strict=True):
        side: dict[str, Any] = {"matrix1": _IDENTITY, "to_offset": np.zeros((1, 3)), "matrix3": _IDENTITY}
        slot, limits = 0, [limit] * 4
        for kind, value in adjustments:
            factor = max(value, _LEAST_FACTOR)
            if kind is Adjust.BRIGHTNESS:  # It shares the clamp of whatever came before it.
                white /= factor
                limit = min(limit, white)
            elif kind is Adjust.CONTRAST:
                white /= factor
                slot, limit = 2, white
                side["to_offset"] = (1 - factor) / factor * _TO_GREY[:1]
            elif kind is Adjust.SATURATION:
                slot, limit = slot + 1, white
                side[f"matrix{slot}"] = value * _IDENTITY + (1 - value) * _TO_GREY
            limits[slot:] = [limit] * (4 - slot)
        side |= {f"white{slot}": level for slot, level in enumerate(limits)}
        inputs |= {prefix + name: value for name, value in side.items()}
    return inputs | {"last": (_TO_GREY if Adjust.GREY in values else _IDENTITY) / white}


def _hue_inputs(shift: float) -> dict[str, Any]:
    """Returns the inputs that shift the hue by this share of a turn."""
    thirds = round(3 * shift)
    sixths = 6 * shift - 2 * thirds
    swap = np.roll(_IDENTITY, thirds, axis=0)
    return {
        "wave": _TRIANGLE @ swap,
        "slope": np.sign(sixths) * _SLOPE @ swap,
        "step_down": -abs(sixths),
        "step_up": abs(sixths),
    }
