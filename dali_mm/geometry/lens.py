"""Models of lens distortion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats

_GRID_POINTS = 17
_NEWTON_STEPS, _DIFFERENCE, _TOLERANCE = 20, 1e-7, 1e-9
_TERMS = {
    "pinhole": ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "sx1", "sy1"),
    "fisheye": ("k1", "k2", "k3", "k4", "p1", "p2", "sx1", "sy1"),
    "fov": ("omega",),
    "fisheye624": ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "sx1", "sx2", "sy1", "sy2"),
    "division": ("k1",),
    "eucm": ("alpha", "beta"),
}

LensModel = Literal["pinhole", "fisheye", "fov", "fisheye624", "division", "eucm"]
"""The models of a ``Lens``."""


@dataclass(frozen=True, slots=True)
class Lens:
    """The distortion of a lens. It acts on normalised image coordinates, so it holds at any resolution.

    ``pinhole`` and ``fisheye`` are OpenCV's two models, with the thin-prism terms that COLMAP adds to them.
    The others are COLMAP's ``FOV``, ``RAD_TAN_THIN_PRISM_FISHEYE``, ``DIVISION`` and ``EUCM``. The
    coefficients have OpenCV's and COLMAP's names.
    """

    model: LensModel
    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    k5: float = 0.0
    k6: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    sx1: float = 0.0
    sy1: float = 0.0
    omega: float = 0.0
    sx2: float = 0.0
    sy2: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0

    @classmethod
    def from_terms(
        cls, terms: Mapping[str, float], where: str, model: LensModel = "pinhole"
    ) -> "Lens | None":
        """Returns the lens with these coefficients, or None for a pinhole camera without distortion.

        Raises ``DataError``, with ``where`` in its message, if the model cannot use a coefficient.
        """
        terms = {name: float(value) for name, value in terms.items() if value}
        for name, value in terms.items():
            if name not in _TERMS[model]:
                raise DataError(f"{where}: a {model} lens has no coefficient {name}", Reason.UNSUPPORTED)
            if not math.isfinite(value):
                raise DataError(f"{where}: the distortion coefficient {name} is {value}", Reason.BAD_FILE)
        return cls(model, **terms) if terms or model.startswith("fisheye") else None

    def mirrored(self, sign_x: float, sign_y: float) -> "Lens":
        """Returns the same lens for a camera whose x and y axes are multiplied by these signs."""
        of_x = {name: getattr(self, name) * sign_x for name in ("p2", "sx1", "sx2")}
        return replace(self, **of_x, **{name: getattr(self, name) * sign_y for name in ("p1", "sy1", "sy2")})

    def distort(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Returns the normalised image coordinates at which the rays (x, y, 1) appear.

        The two arrays are broadcast against each other.
        """
        with np.errstate(all="ignore"):
            if self.model == "division":
                factor = 2 / (1 + np.sqrt(1 - 4 * self.k1 * (x * x + y * y)))
                return x * factor, y * factor
            if self.model == "eucm":
                factor = 1 / (self.alpha * np.sqrt(self.beta * (x * x + y * y) + 1) + 1 - self.alpha)
                return x * factor, y * factor
            if self.model != "pinhole":
                radius = np.maximum(np.sqrt(x * x + y * y), 1e-12)
                if self.model == "fov":
                    factor = np.arctan(2 * radius * math.tan(self.omega / 2)) / (self.omega * radius)
                    return x * factor, y * factor
                factor = np.arctan(radius) / radius
                x, y = x * factor, y * factor
            r2 = x * x + y * y
            if self.model == "fisheye624":  # The other terms act on the result of the radial ones.
                radial = np.polyval([self.k6, self.k5, self.k4, self.k3, self.k2, self.k1, 1], r2)
                x, y, r2, radial = x * radial, y * radial, r2 * radial * radial, np.ones(1)
            elif self.model == "fisheye":
                radial = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * (self.k3 + r2 * self.k4)))
            else:
                radial = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * self.k3))
                radial /= 1 + r2 * (self.k4 + r2 * (self.k5 + r2 * self.k6))
            shared = radial + 2 * self.p1 * y + 2 * self.p2 * x
            across, down = self.p2 + self.sx1 + self.sx2 * r2, self.p1 + self.sy1 + self.sy2 * r2
            return x * shared + across * r2, y * shared + down * r2

    def undistort(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Returns the rays that appear at these normalised image coordinates, or NaN where there are none.

        This inverts ``distort`` by Newton's method.
        """
        ray_x, ray_y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        with np.errstate(all="ignore"):
            for _ in range(_NEWTON_STEPS):
                seen = np.array(self.distort(ray_x, ray_y))
                error_x, error_y = seen[0] - x, seen[1] - y
                is_found = np.hypot(error_x, error_y) < _TOLERANCE
                if is_found.all():
                    break
                x_by_x, y_by_x = (self.distort(ray_x + _DIFFERENCE, ray_y) - seen) / _DIFFERENCE
                x_by_y, y_by_y = (self.distort(ray_x, ray_y + _DIFFERENCE) - seen) / _DIFFERENCE
                determinant = x_by_x * y_by_y - x_by_y * y_by_x
                ray_x = ray_x - (y_by_y * error_x - x_by_y * error_y) / determinant
                ray_y = ray_y - (x_by_x * error_y - y_by_x * error_x) / determinant
        return np.where(is_found, ray_x, np.nan), np.where(is_found, ray_y, np.nan)

    def largest_shift(self, camera: Camera) -> float:
        """Returns the largest distance, in pixels, by which the lens moves a point of the camera's image.

        The distance is measured on a grid that covers the image.
        """
        columns, rows = (np.linspace(0, side - 1, _GRID_POINTS) for side in camera.size)
        x, y = (columns - camera.cx) / camera.fx, (rows[:, None] - camera.cy) / camera.fy
        distorted_x, distorted_y = self.distort(x, y)
        with np.errstate(all="ignore"):
            shifts = np.hypot((distorted_x - x) * camera.fx, (distorted_y - y) * camera.fy)
        return float(np.nan_to_num(shifts, posinf=1e9).max())
