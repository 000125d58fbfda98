"""Cubic interpolation at any places, compared with OpenCV."""

import cv2
import numpy as np
import pytest

from dali_mm.render.host.remap import remapped


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (4, 6), (40, 33)])
def test_pixels_inside_and_outside_the_image_are_those_of_opencv(shape):
    random = np.random.default_rng(0)
    image = random.integers(0, 256, (*shape, 3), np.uint8)
    rows, columns = (np.float32(random.integers(-160, 32 * side + 160, (50, 37)) / 32) for side in shape)
    expected = cv2.remap(image, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    assert np.abs(remapped(image, columns, rows, 0.75).transpose(1, 2, 0).astype(int) - expected).max() <= 1


def test_a_place_that_is_not_finite_takes_an_edge():
    image, places = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), np.float32([[np.nan, -np.inf, np.inf]])
    assert remapped(image, places, places, 0.75)[0].tolist() == [[0, 0, 45]]
