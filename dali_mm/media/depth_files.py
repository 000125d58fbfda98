"""Depth maps in each format, told apart by their first bytes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, DepthForm
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.media import png
from dali_mm.media.header import expect_size, load_as_stored, open_image, shown_size
from dali_mm.storage.files import open_blob
from dali_mm.util.limits import check_image

Stored = NDArray[np.uint16 | np.float32]

NPY = b"\x93NUMPY"
_EXR = b"v/1\x01"
_COLMAP = re.compile(rb"(\d{1,6})&(\d{1,6})&1&")
_EXR_CHANNELS = ("z", "depth", "y", "r", "v")


class DepthHeader(NamedTuple):
    size: Size
    is_float: bool


def probe_depth(blob: Blob, form: DepthForm = "plain") -> DepthHeader:
    with open_blob(blob) as file:
        header = _header(blob.name, file, form)
    check_image(blob.name, *header.size)
    return header


def decode_depth(name: str, data: bytes, size: Size, form: DepthForm) -> Stored:
    """[H, W]: the numbers as stored. Its size is checked before any memory is taken for it."""
    if png.is_plain_grey16(data) and form != "packed_float":
        expect_size(name, png.png_size(data), size)
        values: NDArray[Any] = png.decode_grey16(name, data)
    else:
        expect_size(name, _header(name, io.BytesIO(data), form).size, size)
        values = _values(name, data, size, form)
    if form == "half":
        values = values.astype(np.uint16).view(np.float16)
    is_short = values.dtype.kind == "u" and values.itemsize == 2
    with np.errstate(all="ignore"):
        stored: Stored = np.require(values, np.uint16 if is_short else np.float32, ["C", "W", "A"])
    return stored


def _header(name: str, file: BinaryIO, form: DepthForm) -> DepthHeader:
    head = file.read(32)
    file.seek(0)
    if form != "plain" and not head.startswith(png.SIGNATURE):
        raise DataError(f"{name}: depth of the form {form!r} must be a PNG", Reason.BAD_FILE)
    if head.startswith(NPY):
        return _npy_header(name, file)
    if head.startswith(_EXR):
        with _exr(name, file, header_only=True) as exr:
            first, last = exr.header()["dataWindow"]
            return DepthHeader(Size(*(last.astype(int) - first + 1).tolist()), True)
    if found := _COLMAP.match(head):
        return DepthHeader(Size(int(found[1]), int(found[2])), True)
    with open_image(name, file) as image:
        if form == "packed_float" and image.mode != "RGBA":
            raise DataError(f"{name}: packed depth must be RGBA, not of mode {image.mode}", Reason.BAD_FILE)
        if form != "packed_float" and not image.mode.startswith(("I", "F")):
            raise DataError(
                f"{name}: depth must be 16-bit grey or floats, not of mode {image.mode}", Reason.BAD_FILE
            )
        return DepthHeader(shown_size(image, upright=False), image.mode == "F" or form != "plain")


def _values(name: str, data: bytes, size: Size, form: DepthForm) -> NDArray[Any]:
    file, shape = io.BytesIO(data), (size.height, size.width)
    if data.startswith(NPY):
        with _damage(name, "NPY"):
            return np.asarray(np.load(file, allow_pickle=False)).reshape(shape)
    if data.startswith(_EXR):
        with _exr(name, file, separate_channels=True) as exr:
            return _exr_depth(name, exr.channels()).reshape(shape)
    if found := _COLMAP.match(data):
        with _damage(name, "COLMAP"):
            return np.frombuffer(data, "<f4", offset=found.end()).reshape(shape)
    with open_image(name, file) as image:
        if image.format == "PNG":
            png.checked_image_data(name, data)
        values = np.asarray(load_as_stored(image))
    if form == "packed_float":
        return np.ascontiguousarray(values[..., [2, 1, 0, 3]]).view("<f4")[..., 0]
    return values


def _npy_header(name: str, file: BinaryIO) -> DepthHeader:
    with _damage(name, "NPY"):
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
    if len(shape) == 3 and 1 in (shape[0], shape[2]):
        shape = shape[:2] if shape[2] == 1 else shape[1:]
    if len(shape) != 2 or min(shape) < 1 or dtype.kind not in "uif" or dtype.itemsize == 1:
        raise DataError(f"{name}: not a depth map, but {dtype} of shape {shape}", Reason.BAD_FILE)
    return DepthHeader(Size(shape[1], shape[0]), dtype.kind == "f")


@contextmanager
def _exr(name: str, file: BinaryIO, **how: bool) -> Iterator[Any]:
    try:
        import OpenEXR
    except ImportError:
        raise RecipeError(f"{name}: EXR needs the `exr` extra of dali-mm, which is OpenEXR") from None
    with _damage(name, "EXR"), OpenEXR.File(io.BytesIO(file.read()), num_threads=0, **how) as exr:
        yield exr


def _exr_depth(name: str, channels: dict[str, Any]) -> NDArray[Any]:
    by_name = {key.rpartition(".")[2].lower(): channel for key, channel in channels.items()}
    chosen = next((key for key in _EXR_CHANNELS if key in by_name), next(iter(by_name)))
    depth = np.array(by_name[chosen].pixels)
    # Depth saved as colour repeats itself; a real picture, or a map of points, does not.
    others = [c.pixels for key, c in by_name.items() if key != "a" and chosen not in ("z", "depth")]
    others += [by_name[key].pixels for key in "xy" if key in by_name]
    if not all(np.array_equal(other, depth, equal_nan=True) for other in others):
        raise DataError(f"{name}: none of the channels {', '.join(channels)} is depth", Reason.BAD_FILE)
    return depth


@contextmanager
def _damage(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # These parsers raise many types for a damaged file.
        raise DataError(f"{name}: damaged {kind} depth: {error}", Reason.BAD_FILE) from error
