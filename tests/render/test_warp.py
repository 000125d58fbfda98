"""A resize along a grid, compared with Pillow and with OpenCV."""

import cv2
import numpy as np
import pytest
from PIL import Image

from dali_mm.geometry.camera import Size
from dali_mm.render.host.warp import warped

FILTERS = {"linear": Image.BILINEAR, "cubic": Image.BICUBIC, "lanczos": Image.LANCZOS}
MARGIN = 64


def corners(size, cell):
    return np.array(np.meshgrid(*((np.arange(-(-side // cell) + 3) - 1.0) * cell for side in size)))


@pytest.mark.parametrize("filter_", FILTERS)
@pytest.mark.parametrize(("source", "size"), [((1, 1), (3, 2)), ((5, 3), (2, 2)), ((131, 77), (45, 18))])
def test_a_straight_grid_gives_pillows_resize(source, size, filter_):
    image = np.random.default_rng(0).integers(0, 256, (*source[::-1], 3), np.uint8)
    grid = corners(size, 4) * np.divide(source, size)[:, None, None] + 1.25
    padded = Image.fromarray(np.pad(image, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)), "edge"))
    box = np.array([0, 0, *source]) + MARGIN + 1.25
    expected = np.asarray(padded.resize(size, FILTERS[filter_], tuple(box)), int)
    assert np.abs(warped(image, grid, 4, Size(*size), filter_).transpose(1, 2, 0) - expected).max() <= 1


def test_pixels_of_a_turned_grid_come_from_where_opencv_takes_them():
    noise = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
    image, matrix = (
        cv2.resize(noise, (120, 100), interpolation=cv2.INTER_CUBIC),
        np.array([[0.9, 0.2], [-0.3, 0.8]]),
    )
    grid = np.tensordot(matrix, corners((70, 53), 8), 1) + 30
    places = np.float32(np.tensordot(matrix, np.indices((53, 70))[::-1] + 0.5, 1) + 29.5)
    expected = cv2.remap(image, *places, cv2.INTER_LANCZOS4).astype(int)
    assert np.abs(warped(image, grid, 8, Size(70, 53), "lanczos").transpose(1, 2, 0) - expected).mean() < 0.5


@pytest.mark.parametrize(("shift", "value"), [(-500, 0), (500, 47)])
def test_a_grid_outside_the_image_takes_its_corner(shift, value):
    image = np.arange(48, dtype=np.uint8).reshape(6, 8, 1).repeat(3, axis=2)
    assert (warped(image, corners((20, 20), 4) + shift, 4, Size(20, 20), "cubic") == value).all()


def test_a_grid_that_the_kernel_cannot_follow_is_refused():
    image, grid = np.zeros((9, 9, 3), np.uint8), corners((8, 8), 4)
    with pytest.raises(ValueError, match="does not cover"):
        warped(image, grid, 4, Size(9, 8), "cubic")
    with pytest.raises(ValueError, match="finite"):
        warped(image, grid * np.nan, 4, Size(8, 8), "cubic")
