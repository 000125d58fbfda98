"""How far a lens moves pixels from where a pinhole camera has them."""

from collections.abc import Mapping

import numpy as np

from dali_mm.geometry.camera import Camera

_GRID = 17


def largest_shift(camera: Camera, terms: Mapping[str, float], *, is_fisheye: bool = False) -> float:
    """In pixels, over the image. ``terms`` are OpenCV's (``k1`` to ``k6``, ``p1``, ``p2``) or ``omega``."""
    if not is_fisheye and not any(terms.values()):
        return 0.0
    k1, k2, k3, k4, k5, k6, p1, p2, omega = (
        terms.get(name, 0.0) for name in ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "omega")
    )
    u, v = np.meshgrid(*(np.linspace(0, side - 1, _GRID) for side in camera.size))
    x, y = (u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy
    radius = np.maximum(np.hypot(x, y), 1e-9)
    with np.errstate(all="ignore"):
        if omega:
            gain = np.arctan(2 * radius * np.tan(omega / 2)) / (omega * radius)
        elif is_fisheye:
            angle = np.arctan(radius)
            gain = angle / radius * np.polyval([k4, k3, k2, k1, 1], angle**2)
        else:
            gain = np.polyval([k3, k2, k1, 1], radius**2) / np.polyval([k6, k5, k4, 1], radius**2)
        across = x * (gain - 1) + 2 * p1 * x * y + p2 * (radius**2 + 2 * x**2)
        down = y * (gain - 1) + 2 * p2 * x * y + p1 * (radius**2 + 2 * y**2)
        return float(np.nan_to_num(np.hypot(across * camera.fx, down * camera.fy), posinf=1e9).max())
