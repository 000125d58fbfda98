"""The kernels against plain NumPy statements of what they compute, at sizes that no vector width divides."""

import colorsys
import os
import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.jitter import Adjust
from dali_mm.core.media import Blob
from dali_mm.core.render import CLIP, IMAGENET, LEVELS, UNIT, Geometry, Patches
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.buffers import BufferPool
from dali_mm.render.host.colour import finish_view
from dali_mm.render.host.patches import write_patches
from dali_mm.render.host.points import unproject
from dali_mm.render.host.resample import resampled
from tests.support.files import pose

sizes = st.builds(Size, st.integers(1, 70), st.integers(1, 70))


def weights(start, end, count, length, filter_):
    step = (end - start) / count
    pixels = np.arange(-500, 600)
    x = np.abs(pixels + 0.5 - (start + (np.arange(count)[:, None] + 0.5) * step)) / max(step, 1)
    cubic = np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, (x < 2) * (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2))
    taps = (x < 3) * np.sinc(x) * np.sinc(x / 3) if filter_ == "lanczos" else cubic
    return taps / taps.sum(axis=1, keepdims=True) @ np.eye(length)[pixels.clip(0, length - 1)]


def guarded(shape, offset):
    """An array at any alignment, and a check that nothing around it was written."""
    memory = np.full(np.prod(shape) + 64, 7, np.float32)
    end = offset + np.prod(shape)
    return memory[offset:end].reshape(
        shape
    ), lambda: np.all(memory[:offset] == 7) and np.all(memory[end:] == 7)


@given(
    sizes,
    sizes,
    st.lists(st.floats(-0.2, 0.4), min_size=4, max_size=4),
    st.sampled_from(["cubic", "lanczos"]),
    st.sampled_from([1, 3]),
)
def test_resampling_is_two_matrix_products(source, size, insets, filter_, channels):
    image = np.random.default_rng(0).integers(0, 256, (source.height, source.width, channels), np.uint8)
    view = ViewMap(*np.multiply([insets[0], insets[1], 1 - insets[2], 1 - insets[3]], source * 2), size)
    planes = resampled(image, view, filter_)
    vertical = weights(view.top, view.bottom, size.height, source.height, filter_)
    horizontal = weights(view.left, view.right, size.width, source.width, filter_)
    assert np.abs(planes - (vertical @ image.transpose(2, 0, 1) @ horizontal.T).clip(0, 255)).max() < 0.51


def test_a_view_samples_a_square_just_when_its_indexes_say_so():
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(2000):
        edges = random.uniform([-1, -1, 20, 20], [19, 19, 41, 41]).round(random.integers(3)).tolist()
        view, (top, left, side) = ViewMap(*edges, Size(*random.integers(1, 30, 2))), random.integers(1, 30, 3)
        expected = all(
            0 <= taken.min() <= taken.max() < 40 and np.isin(taken, range(first, first + side)).any()
            for taken, first in zip(view.nearest(), (top, left), strict=True)
        )
        found = view.samples_square(Size(40, 40), top, left, side)
        assert found <= expected  # A tie may be missed, which only costs a decoding on the host.
        outcomes.add((found, expected))
    assert {(True, True), (False, False)} <= outcomes


@given(sizes, st.integers(0, 31))
def test_normalising_writes_its_own_array_alone(size, offset):
    planes = np.random.default_rng(0).integers(0, 256, (3, size.height, size.width), np.uint8)
    out, is_intact = guarded(planes.shape, offset)
    finish_view(planes, (), IMAGENET, out)
    np.testing.assert_allclose(out.T, (planes.T / 255 - IMAGENET.mean) / IMAGENET.std, atol=1e-5)
    assert is_intact()


def adjusted(pixels, kind, value):
    """[N, 3] from 0 to 1."""
    grey = pixels @ [[0.2989], [0.587], [0.114]]
    if kind is Adjust.HUE:
        hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in pixels)
        return np.array([colorsys.hsv_to_rgb((h + value / 5 - 0.2) % 1, s, v) for h, s, v in hsv])
    towards = {Adjust.BRIGHTNESS: 0, Adjust.CONTRAST: grey.mean(), Adjust.SATURATION: grey}[kind]
    return (value * pixels + (1 - value) * towards).clip(0, 1)


@given(sizes, st.permutations(list(Adjust)[:4]), st.lists(st.floats(0, 2), max_size=4))
def test_jitter_is_a_chain_of_blends_and_a_turn_of_the_hue(size, order, values):
    planes = np.random.default_rng(0).integers(0, 256, (3, size.height, size.width), np.uint8)
    steps, expected = list(zip(order, values, strict=False)), planes.reshape(3, -1).T / 255
    for kind, value in steps:
        expected = adjusted(expected, kind, value)
    out, is_intact = guarded(planes.shape, 3)
    jitter = tuple((kind, value / 5 - 0.2 if kind is Adjust.HUE else value) for kind, value in steps)
    finish_view(planes, jitter, UNIT, out)
    np.testing.assert_allclose(out.reshape(3, -1).T, expected, atol=2e-5)
    assert is_intact()


@given(sizes, st.integers(0, 31))
def test_a_point_is_its_ray_times_its_depth(size, offset):
    stored = np.random.default_rng(0).integers(0, 8, size[::-1], np.uint16) * np.uint16(700)
    camera, to_world = Camera(60, 55, 20.5, 31, size), pose(offset)
    ref = DepthRef(Blob("depth"), size, DepthCoding(scale=1000, far=4))
    (depth, depth_is_intact), (points, is_intact) = (guarded(stored.shape + s, offset) for s in ((), (3,)))
    mask, geometry = (
        np.empty(stored.shape, bool),
        Geometry(ref, ViewMap.whole(size, size), camera, as_pose(to_world)),
    )
    unproject(stored, geometry, depth, mask, points)
    (v, u), z = np.indices(stored.shape), stored / 1000
    rays = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(camera.matrix()).T @ to_world[:3, :3].T
    np.testing.assert_allclose(points, rays * z[..., None] + to_world[:3, 3], atol=1e-5)
    np.testing.assert_array_equal(mask, (z > 0) & (z < 4))
    np.testing.assert_allclose(depth, z * mask, rtol=1e-7)
    assert is_intact()
    assert depth_is_intact()


@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([Patches(), Patches(16, 2, 2), Patches(20, 1, 1), Patches(3, 2, 2), Patches(101, 1, 2)]),
)
def test_patches_are_a_reshape_and_a_transpose(rows, columns, patches):
    side, merge = patches.side, patches.merge
    planes = np.random.default_rng(0).integers(
        0, 256, (3, rows * merge * side, columns * merge * side), np.uint8
    )
    out, is_intact = guarded((rows * columns * merge**2, patches.values_per_patch), 5)
    write_patches(planes, patches, CLIP, out)
    blocks = ((planes.T / 255 - CLIP.mean) / CLIP.std).T.reshape(3, rows, merge, side, columns, merge, side)
    expected = np.tile(blocks.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, side**2), patches.frames)
    np.testing.assert_allclose(out, expected.reshape(out.shape), atol=1e-5)
    assert is_intact()

    padded = np.full(out.size + 134, 7, np.uint8)
    write_patches(planes, patches, LEVELS, padded[67:-67])
    blocks = planes.reshape(3, rows, merge, side, columns, merge, side)
    expected = np.tile(blocks.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, side**2), patches.frames)
    np.testing.assert_array_equal(padded, np.pad(expected.ravel(), 67, constant_values=7))


def test_a_buffer_returns_only_when_its_last_slice_is_gone():
    pool = BufferPool(spare=2)
    first = pool.take((4, 100), np.float32)
    address, corner = first.ctypes.data, first[1:, 3]
    del first
    second = pool.take((4, 100), np.float32)
    assert second.ctypes.data != address
    del corner
    assert pool.take((2, 100), np.float32).ctypes.data == address


STORES_HALVES = """
import numba, numpy as np
from dali_mm.render.host.simd import LANES, load, store

@numba.njit
def convert(values, out):
    for start in range(0, len(values), LANES):
        store(out, start, load(values, start))

every = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
ties = (every[:-1] + every[1:]) / 2
values = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
values = np.resize(np.concatenate([values, -values]), 1 << 18).astype(np.float32)
out = np.zeros(len(values), np.uint16)
convert(values, out)
assert np.array_equal(out, values.astype(np.float16).view(np.uint16))
"""


def test_float16_is_that_of_numpy_on_a_processor_without_f16c():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    assert subprocess.run([sys.executable, "-c", STORES_HALVES], env=environment).returncode == 0
