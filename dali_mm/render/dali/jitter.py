"""Applies exact colour jitter with DALI operators, without conditionals.

Each view has its adjustments in a random order, but the graph is a fixed chain: three slots for linear
transforms, the hue shift, three more slots, and the conversion to grey. A view's brightness, contrast and
saturation fill the slots in their order, and the remaining slots hold the identity.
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
    """Returns a node of the jittered pixels. Both the input and the output are float HWC in [0, 1]."""

    def on_device(node: Any) -> Any:
        return node.gpu() if device == "gpu" else node

    for slot in range(_SLOTS):
        if slot == _SLOTS_PER_SIDE:
            pixels = _shift_hue(pixels, on_device(source("hue", types.FLOAT, 1)))
        means = fn.reductions.mean(pixels, axes=(0, 1), keep_dims=True)
        # The constant is added separately. As an argument of the transform, it would have to be on the CPU.
        constant = fn.coord_transform(means, M=source(f"from_means{slot}", types.FLOAT, 2))
        mixed = fn.coord_transform(pixels, M=source(f"matrix{slot}", types.FLOAT, 2))
        pixels = math.clamp(mixed + constant, 0.0, 1.0)
    return fn.coord_transform(pixels, M=source(f"matrix{_SLOTS}", types.FLOAT, 2))


def _shift_hue(pixels: Any, offsets: Any) -> Any:
    """Returns the pixels with their hue shifted, by the same formula as the host renderer's kernel.

    Reductions over the channels keep a last axis of length 1, so that they broadcast.
    """
    minimum = fn.reductions.min(pixels, axes=2, keep_dims=True)
    chroma = fn.reductions.max(pixels, axes=2, keep_dims=True) - minimum
    from_red = 1.0 + (fn.coord_transform(pixels, M=[-1.0, 1.0, 1.0]) - minimum) / math.max(chroma, 1e-9)
    is_negative = fn.coord_transform(pixels, M=[0.0, 1.0, -1.0]) < 0.0
    hue = from_red * (1.0 - 2.0 * is_negative)
    return minimum + chroma * math.clamp(math.abs(math.abs(hue + offsets) - 3.0) - 1.0, 0.0, 1.0)


def jitter_inputs(jitters: Sequence[Jitter]) -> dict[str, Any]:
    """Returns the arrays to feed to ``jittered``, by input name. Equal jitters are computed only once."""
    index_by_jitter: dict[Jitter, int] = {}
    indexes = np.array([index_by_jitter.setdefault(jitter, len(index_by_jitter)) for jitter in jitters])
    return {name: values[indexes] for name, values in _slot_inputs([*index_by_jitter]).items()}


def _slot_inputs(jitters: Sequence[Jitter]) -> dict[str, Any]:
    """Returns each slot's matrices and the hue offsets, with one entry for each jitter."""
    matrices = np.tile(np.eye(3, dtype=np.float32), (_SLOTS + 1, len(jitters), 1, 1))
    from_means = np.zeros((_SLOTS, len(jitters), 1, 3), np.float32)
    hues = np.tile(np.array(hue_offsets(0), np.float32), (len(jitters), 1))
    for view, jitter in enumerate(jitters):
        slot = 0
        for adjust, value in jitter:
            if adjust is Adjust.HUE:
                hues[view] = hue_offsets(value)
                slot = _SLOTS_PER_SIDE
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
