"""Finds depth that is clipped at a largest value, which would be trained on as a false wall."""

from contextlib import suppress

import numpy as np

from dali_mm.core.notice import Notice
from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.errors import DataError
from dali_mm.media.depth import whole_depth

_FRAMES_READ = 6
_MIN_SHARE = 0.01


def saturation_notices(geometry: Scene | Views) -> list[Notice]:
    """Returns a notice if many pixels of a few evenly spaced frames have the largest valid depth.

    That value might be a wall that faces the camera, so it must be the same from two camera positions. Masked
    depth does not count.
    """
    peaks: list[tuple[Frame, float, float]] = []
    count = len(geometry.frames)
    for index in np.unique(np.linspace(0, count - 1, _FRAMES_READ).astype(int)).tolist():
        with suppress(DataError):  # Reading the files reports damage.
            frame = geometry.frames[index]
            if frame.depth is not None and frame.depth.coding.form != "points":
                stored, coding = whole_depth(frame.depth), frame.depth.coding
                largest = stored.max()
                if 0 < np.float32(largest) / np.float32(coding.scale) < np.float32(coding.far):
                    peaks.append((frame, float(largest), np.count_nonzero(stored == largest) / stored.size))
    value = max((largest for _, largest, _ in peaks), default=0.0)
    clipped = [(frame, share) for frame, largest, share in peaks if largest == value and share >= _MIN_SHARE]
    if len({frame.pose for frame, _ in clipped}) < 2:
        return []
    frame, share = max(clipped, key=lambda pair: pair[1])
    assert frame.depth is not None
    stored_value = np.format_float_positional(np.float32(value), trim="-")
    invalid = ", ".join([*(f"{other:g}" for other in frame.depth.coding.invalid), stored_value])
    message = (
        f"{frame.depth.blob.name}: {share:.1%} of the pixels have the largest stored depth, {stored_value} "
        f"({value / frame.depth.coding.scale:.4g} m), and count as valid. If the depth is clipped there, set "
        f"`depth_invalid: [{invalid}]` in the source."
    )
    return [Notice("saturated depth", message)]
