"""Moves a depth map from the sensor that measured it into the colour camera beside that sensor."""

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.depth import Registration
from dali_mm.media.depth_files import Stored
from dali_mm.util.compiled import kernel


def registered(stored: Stored, registration: Registration, units_per_metre: float) -> Stored:
    """Returns the z-depth that the colour camera sees, with 0 where the sensor saw nothing.

    The sensor's focal length must be the longer one, or there would be gaps between its pixels.
    """
    sensor, colour, baseline = registration
    height, width = stored.shape
    columns = (np.arange(width) - sensor.cx) / sensor.fx * colour.fx + colour.cx + 0.5
    rows = np.floor((np.arange(height) - sensor.cy) / sensor.fy * colour.fy + colour.cy + 0.5).astype(
        np.int64
    )
    out = np.zeros_like(stored)
    _draw(stored, rows, columns.astype(np.float32), np.float32(colour.fx * baseline * units_per_metre), out)
    return out


@kernel
def _draw(
    stored: Stored, rows: NDArray[np.int64], columns: NDArray[np.float32], parallax: np.float32, out: Stored
) -> None:
    """Draws each point on its nearest pixel. The nearest of several points wins."""
    height, width = stored.shape
    for y in range(height):
        if 0 <= rows[y] < height:
            source, target = stored[y], out[rows[y]]
            for x in range(width):
                z = source[x]
                column = columns[x] - parallax / np.float32(z) if z > 0 else np.float32(-1)
                if 0 <= column < width and (target[int(column)] == 0 or z < target[int(column)]):
                    target[int(column)] = z
