"""Small images from arrays and from charts."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

TILE_HEIGHT = 200
MISSING = (40, 40, 40)


def small(pixels: NDArray[np.uint8] | Image.Image, height: int = TILE_HEIGHT) -> Image.Image:
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    scale = min(height / image.height, 3 * height / image.width)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def coloured(shares: NDArray[Any], known: NDArray[np.bool_], palette: str = "turbo") -> NDArray[np.uint8]:
    """``shares`` from 0 to 1."""
    colours = colormaps[palette](np.clip(np.nan_to_num(shares), 0, 1), bytes=True)[..., :3]
    return np.where(known[..., None], colours, np.array(MISSING, np.uint8))


def chart(width: int, height: int) -> tuple[Figure, Any]:
    """In pixels. Without pyplot, which would need a display and keep the figure."""
    figure = Figure(figsize=(width / 100, height / 100), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def drawn(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
