import io
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dali_mm import DataError
from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import read_depth
from dali_mm.media.png import decode_grey16
from tests.support.fuzz_kernels import png


def read(data, size):
    return read_depth(DepthRef(Blob("depth", data), size, DepthCoding()), ViewMap.whole(size, size))


@given(st.integers(1, 60), st.lists(st.integers(0, 4), min_size=1, max_size=70), st.sampled_from([2, 5, 256]))
def test_every_filter_decodes_as_in_pillow(width, filters, levels):
    """Few levels make ties, which is where Paeth's rule is easy to get wrong."""
    lines = np.random.default_rng(width).integers(0, levels, (len(filters), 1 + 2 * width)).astype(np.uint8)
    lines[:, 0] = filters
    data = png(width, len(filters), zlib.compress(lines.tobytes()))
    assert np.array_equal(decode_grey16("depth", data), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize(
    "pixel_data",
    [zlib.compress(bytes(n)) for n in (0, 9, 11, 10**6)] + [zlib.compress(b"\5" + bytes(9)), b"not deflate"],
)
def test_damaged_pixel_data_is_refused(pixel_data):
    with pytest.raises(DataError, match="depth: the PNG's pixel data is damaged"):
        read(png(2, 2, pixel_data), Size(2, 2))


@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_any_changed_byte_or_cut_is_noticed_unless_it_spares_the_pixels(offset, flip, cut):
    values = np.arange(1, 49, dtype=np.uint16).reshape(6, 8) * 1000
    data = bytearray(cv2.imencode(".png", values)[1])
    offset, end_chunk = offset % len(data), len(data) - 12
    data[offset] ^= flip
    damaged = bytes(data[:offset] if cut else data)
    if offset >= end_chunk:
        assert np.array_equal(read(damaged, Size(8, 6)), values)
    else:
        with pytest.raises(DataError):
            read(damaged, Size(8, 6))


def test_other_16_bit_files_are_read_too(shared):
    for name in ("basn0g16.png", "basi0g16.png", "oi9n0g16.png"):
        path = shared / "images/pngsuite" / name
        expected = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        assert np.array_equal(read(path.read_bytes(), Size(32, 32)), expected * (expected < 65535))


def test_depth_outside_the_image_is_none():
    data, size = cv2.imencode(".png", np.uint16([[1, 2], [3, 4]]))[1].tobytes(), Size(2, 2)
    values = read_depth(DepthRef(Blob("depth", data), size, DepthCoding()), ViewMap(-1, 1, 3, 3, Size(4, 2)))
    assert values.tolist() == [[0, 3, 4, 0], [0, 0, 0, 0]]
