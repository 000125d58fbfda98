"""Turns the images and depth maps that a program holds in memory into files that the decoders read."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.media.colour import as_ppm, to_rgb_on_white
from dali_mm.util.limits import check_image

_CHANNELS = (1, 3, 4)


def colour_blob(name: str, value: Any) -> Blob:
    """Returns a file's bytes, a Pillow image, or uint8 pixels with the channels first or last, as a blob."""
    if isinstance(value, Image.Image):
        try:
            check_image(name, *value.size)
            is_plain = value.mode == "RGB" and not value.has_transparency_data
            return Blob(name, as_ppm(value.size, (value if is_plain else to_rgb_on_white(value)).tobytes()))
        except (OSError, ValueError) as error:
            raise DataError(f"{name}: damaged image: {error}", Reason.BAD_FILE) from None
    if _is_file(pixels := _as_array(name, value)):
        return Blob(name, value if isinstance(value, bytes) else pixels.tobytes())
    described = f"{pixels.dtype} of shape {pixels.shape}"
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise DataError(f"{name}: pixels must be uint8 [H, W, 3] or [3, H, W], not {described}")
    check_image(name, *pixels.shape[1::-1])
    if pixels.shape[2:] == (3,):
        return Blob(name, as_ppm((pixels.shape[1], pixels.shape[0]), pixels.tobytes()))
    return colour_blob(name, Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def depth_blob(name: str, value: Any) -> Blob:
    """Returns a file's bytes, a Pillow image or an array of depth as a blob."""
    if _is_file(values := _as_array(name, value)):
        return Blob(name, value if isinstance(value, bytes) else values.tobytes())
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return Blob(name, file.getvalue())


def _is_file(array: NDArray[Any]) -> bool:
    return array.ndim == 1 and array.dtype == np.uint8


def _as_array(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    try:
        array = np.asarray(value)
    except (OSError, TypeError, ValueError, RuntimeError) as error:  # Such as for a tensor on a GPU.
        raise DataError(f"{name}: cannot be read as an array: {error}") from None
    if array.dtype.kind not in "uif" or not array.ndim:
        raise DataError(f"{name}: must be a path, bytes, an array or a Pillow image, not {value!r:.60}")
    return array
