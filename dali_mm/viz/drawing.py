"""Makes small images from arrays and from Matplotlib charts."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

TILE_HEIGHT = 200
"""The height of a thumbnail in pixels."""
MISSING_COLOUR = (40, 40, 40)
"""The RGB colour of pixels that have no value."""


def thumbnail(pixels: NDArray[np.uint8] | Image.Image, height: int = TILE_HEIGHT) -> Image.Image:
    """Returns the image resized to ``height`` pixels, or less if its width would exceed three times that."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    scale = min(height / image.height, 3 * height / image.width)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def coloured(values: NDArray[Any], is_valid: NDArray[np.bool_], palette: str = "turbo") -> NDArray[np.uint8]:
    """Returns an RGB image of values from 0 to 1 in a colour map. Invalid pixels get ``MISSING_COLOUR``."""
    colours = colormaps[palette](np.clip(np.nan_to_num(values), 0, 1), bytes=True)[..., :3]
    return np.where(is_valid[..., None], colours, np.array(MISSING_COLOUR, np.uint8))


def chart(width: int, height: int) -> tuple[Figure, Any]:
    """Returns a new figure of the given size in pixels, and its axes.

    This avoids pyplot, which would need a display and would keep the figure alive.
    """
    figure = Figure(figsize=(width / 100, height / 100), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def figure_image(figure: Figure) -> Image.Image:
    """Returns a figure rendered as an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
