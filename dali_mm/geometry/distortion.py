"""Measures how far lens distortion moves pixels from where a pinhole camera would put them."""

from collections.abc import Mapping

import cv2
import numpy as np

from dali_mm.geometry.camera import Camera, Floats

_GRID_POINTS = 17
_PINHOLE_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_FISHEYE_TERMS = ("k1", "k2", "k3", "k4")


def largest_shift(camera: Camera, terms: Mapping[str, float], *, is_fisheye: bool = False) -> float:
    """Returns the largest distance, in pixels, by which distortion moves a point of the image.

    The distance is measured on a grid that covers the image. ``terms`` holds OpenCV's distortion coefficients
    by name, or ``omega`` for COLMAP's field-of-view model.
    """
    if not is_fisheye and not any(terms.values()):
        return 0.0
    columns, rows = np.meshgrid(*(np.linspace(0, side - 1, _GRID_POINTS) for side in camera.size))
    focal_lengths = camera.fx, camera.fy
    rays = (np.column_stack([columns.ravel(), rows.ravel()]) - (camera.cx, camera.cy)) / focal_lengths
    with np.errstate(all="ignore"):
        shifts = np.linalg.norm((_distorted(rays, terms, is_fisheye) - rays) * focal_lengths, axis=1)
    return float(np.nan_to_num(shifts, posinf=1e9).max())


def _distorted(rays: Floats, terms: Mapping[str, float], is_fisheye: bool) -> Floats:
    """Returns ``rays`` after distortion. Both are [N, 2] in normalised image coordinates."""
    if omega := terms.get("omega"):  # OpenCV does not have this model.
        radius = np.maximum(np.linalg.norm(rays, axis=1, keepdims=True), 1e-9)
        return np.asarray(rays * np.arctan(2 * radius * np.tan(omega / 2)) / (omega * radius))
    if not is_fisheye:
        return _through_pinhole_model(rays, terms)
    coefficients = np.array([terms.get(name, 0.0) for name in _FISHEYE_TERMS])
    distorted = cv2.fisheye.distortPoints(rays[None], np.eye(3), coefficients)[0]
    # COLMAP's thin-prism fisheye also has tangential terms, which OpenCV's fisheye model lacks.
    tangential_terms = {name: terms.get(name, 0.0) for name in ("p1", "p2")}
    return np.asarray(distorted + _through_pinhole_model(rays, tangential_terms) - rays, np.float64)


def _through_pinhole_model(rays: Floats, terms: Mapping[str, float]) -> Floats:
    coefficients = np.array([terms.get(name, 0.0) for name in _PINHOLE_TERMS])
    points = np.column_stack([rays, np.ones(len(rays))])
    projected, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), np.eye(3), coefficients)
    return np.asarray(projected[:, 0], np.float64)
