"""Exact colour jitter in DALI operators, without conditionals.

The random order is a fixed chain: three linear slots, hue, three linear slots, then grey. A view's
adjustments fill the slots in their order; the rest are identities.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from dali_mm.core.render import GREY, Adjust, Jitter
from dali_mm.render.host.colour import hue_offsets
from dali_mm.render.runner import Inputs

_SLOTS_PER_SIDE = 3
_SLOTS = 2 * _SLOTS_PER_SIDE
_TO_GREY = np.tile(np.array(GREY, np.float32), (3, 1))


def jittered(source: Inputs, pixels: Any, device: str) -> Any:
    """From float HWC in [0, 1] to the same."""

    def on_device(node: Any) -> Any:
        return node.gpu() if device == "gpu" else node

    for slot in range(_SLOTS):
        if slot == _SLOTS_PER_SIDE:
            pixels = _turn_hue(pixels, on_device(source("hue", types.FLOAT, 1)))
        means = fn.reductions.mean(pixels, axes=(0, 1), keep_dims=True)
        # Added by arithmetic: as the transform's own offset it would have to come back to the host.
        constant = fn.coord_transform(means, M=source(f"from_means{slot}", types.FLOAT, 2))
        mixed = fn.coord_transform(pixels, M=source(f"matrix{slot}", types.FLOAT, 2))
        pixels = math.clamp(mixed + constant, 0.0, 1.0)
    return fn.coord_transform(pixels, M=source(f"matrix{_SLOTS}", types.FLOAT, 2))


def _turn_hue(pixels: Any, offsets: Any) -> Any:
    """The formula of the host kernel. Sums over channels keep a last axis of 1, which broadcasts."""
    least = fn.reductions.min(pixels, axes=2, keep_dims=True)
    chroma = fn.reductions.max(pixels, axes=2, keep_dims=True) - least
    from_red = 1.0 + (fn.coord_transform(pixels, M=[-1.0, 1.0, 1.0]) - least) / math.max(chroma, 1e-9)
    is_negative = fn.coord_transform(pixels, M=[0.0, 1.0, -1.0]) < 0.0
    hue = from_red * (1.0 - 2.0 * is_negative)
    return least + chroma * math.clamp(math.abs(math.abs(hue + offsets) - 3.0) - 1.0, 0.0, 1.0)


def jitter_inputs(jitters: Sequence[Jitter]) -> dict[str, Any]:
    distinct: dict[Jitter, int] = {}
    places = np.array([distinct.setdefault(jitter, len(distinct)) for jitter in jitters])
    return {name: values[places] for name, values in _slots([*distinct]).items()}


def _slots(jitters: Sequence[Jitter]) -> dict[str, Any]:
    matrices = np.tile(np.eye(3, dtype=np.float32), (_SLOTS + 1, len(jitters), 1, 1))
    from_means = np.zeros((_SLOTS, len(jitters), 1, 3), np.float32)
    hues = np.tile(np.array(hue_offsets(0), np.float32), (len(jitters), 1))
    for view, jitter in enumerate(jitters):
        slot = 0
        for adjust, value in jitter:
            if adjust is Adjust.HUE:
                hues[view], slot = hue_offsets(value), _SLOTS_PER_SIDE
            elif adjust is Adjust.GREY:
                matrices[_SLOTS, view] = _TO_GREY
            elif adjust not in (Adjust.BLUR, Adjust.GAMMA, Adjust.JPEG):
                matrices[slot, view] *= value
                if adjust is Adjust.SATURATION:
                    matrices[slot, view] += (1 - value) * _TO_GREY
                if adjust is Adjust.CONTRAST:
                    from_means[slot, view] = (1 - value) * _TO_GREY[0]
                slot += 1
    return {
        "hue": hues,
        **{f"matrix{slot}": values for slot, values in enumerate(matrices)},
        **{f"from_means{slot}": values for slot, values in enumerate(from_means)},
    }
