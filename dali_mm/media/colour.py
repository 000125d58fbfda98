"""Checks colour image files, and decodes those that DALI's decoder cannot take."""

import io
import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from dali_mm.core.media import ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media import hdf5, jpeg, png
from dali_mm.media.annotations import draw_marks
from dali_mm.media.header import UPRIGHT, expect_size, load_as_stored, open_image, orientation, shown_size
from dali_mm.media.jpeg_body import check_body, decode_checked
from dali_mm.storage.files import Contents, read_blob

_MIN_16_BIT_MAXIMUM = 1 << 12


class Encoded(NamedTuple):
    """A file that DALI decodes correctly, and the EXIF orientation that its pixels still need."""

    data: Contents
    orientation: int = 1
    header: jpeg.PlainHeader | None = None


def read_colour(ref: ImageRef, accept_truncated: bool = False, data: Contents | None = None) -> Contents:
    """Returns bytes that DALI decodes to the image's finished RGB pixels, at ``ref.size``.

    That is the file itself if possible, and otherwise a PPM. ``data`` is the file's contents, if the caller
    has already read them.
    """
    data = read_blob(ref.blob) if data is None else data
    encoded = encoded_for_dali(ref, accept_truncated, data)
    if encoded and encoded.orientation == 1:
        return encoded.data
    return as_ppm(ref.size, decode_colour(ref, accept_truncated, data).tobytes())


def encoded_for_dali(ref: ImageRef, accept_truncated: bool, data: Contents) -> Encoded | None:
    """Checks a file without decoding it, and returns it for DALI, or None if it needs ``decode_colour``.

    DALI gets ordinary JPEG and PNG files, and the TIFF files of prepared shards. It would decode others
    wrongly or refuse them (transparency, CMYK, 16 bits, rare formats), and cannot draw.
    """
    if ref.annotations or bytes(data[: len(hdf5.SIGNATURE)]) == hdf5.SIGNATURE:
        return None
    header = jpeg.plain_header(data)
    if header and header.shown_size(ref.upright) == ref.size and jpeg.has_end(data, header):
        return Encoded(data, header.orientation if ref.upright else 1, header)
    name, data = ref.blob.name, bytes(data)
    with open_image(name, io.BytesIO(data)) as image:
        expect_size(name, shown_size(image, ref.upright), ref.size)
        turn = orientation(image) if ref.upright else 1
        is_ordinary = image.mode in ("RGB", "L") and not image.has_transparency_data
        if image.format == "JPEG":
            data, is_whole = _regular_jpeg(name, data, accept_truncated)
            return Encoded(data, turn) if is_whole and is_ordinary else None
        if image.format == "PNG" and not (accept_truncated and png.END not in data):
            data = png.cleaned(name, data)
            return Encoded(data, turn) if is_ordinary and png.bit_depth(data) == 8 else None
        # The CRC of a prepared file vouches for it. DALI's decoder would not notice damage in a TIFF.
        has_crc = ref.blob.extent is not None and ref.blob.extent.crc is not None
        return Encoded(data) if has_crc and is_ordinary and _is_plain_tiff(image) else None


def decode_colour(ref: ImageRef, accept_truncated: bool, data: Contents) -> NDArray[np.uint8]:
    """Returns the image's RGB pixels [H, W, 3], upright and annotated, but with any lens distortion."""
    name, data, transpose = ref.blob.name, bytes(data), None
    header, ppm_header = jpeg.plain_header(data), as_ppm(ref.size, b"")
    is_plain = header and header.size == ref.size and (header.orientation == 1 or not ref.upright)
    if (
        header
        and is_plain
        and jpeg.has_end(data, header)
        and (plain := decode_checked(name, data)) is not None
    ):
        pixels = plain
    elif data.startswith(ppm_header) and len(data) == len(ppm_header) + 3 * math.prod(ref.size):
        pixels = np.frombuffer(data, np.uint8, offset=len(ppm_header)).reshape(*ref.size[::-1], 3)
    elif data.startswith(hdf5.SIGNATURE):
        expect_size(name, hdf5.colour_size(name, io.BytesIO(data)), ref.size)
        pixels = hdf5.tone_mapped(name, data, ref.exposure_mask)
    else:
        with open_image(name, io.BytesIO(data)) as image:
            expect_size(name, shown_size(image, ref.upright), ref.size)
            transpose = UPRIGHT.get(orientation(image)) if ref.upright else None
            if image.format == "JPEG":
                pixels = _decode_jpeg(name, data, image, accept_truncated)
            elif image.format == "PNG":
                pixels = _decode_png(name, data, image, accept_truncated)
            else:
                pixels = np.asarray(to_rgb_on_white(load_as_stored(image)))
    if transpose is not None:
        pixels = np.asarray(Image.fromarray(pixels).transpose(transpose))
    expect_size(name, Size(pixels.shape[1], pixels.shape[0]), ref.size)
    if ref.annotations:
        pixels = np.asarray(draw_marks(Image.fromarray(pixels), ref.annotations))
    return pixels


def _is_plain_tiff(image: Image.Image) -> bool:
    """Returns whether the image is an upright, 8-bit RGB TIFF with Deflate compression."""
    if not isinstance(image, TiffImageFile) or image.info.get("compression") != "tiff_adobe_deflate":
        return False
    tags = image.tag_v2
    layout = tags.get(258), tags.get(262), tags.get(284, 1)  # The bits, the colour model and the planes.
    return layout == ((8, 8, 8), 2, 1) and orientation(image) == 1


def _regular_jpeg(name: str, data: bytes, accept_truncated: bool) -> tuple[bytes, bool]:
    """Returns the JPEG in a form that decoders accept, and whether it is whole."""
    file = io.BytesIO(data)
    # The search starts at the first scan, because a thumbnail before it has an end marker of its own.
    if jpeg.has_regular_header(file) and data.rfind(jpeg.END, file.tell()) >= 0:
        return data, True
    data = jpeg.cleaned(data)
    if data.endswith(jpeg.END):
        return data, True
    if not accept_truncated:
        raise DataError(f"{name}: the JPEG is cut short", Reason.BAD_FILE)
    return data + jpeg.END, False  # The missing part decodes as grey.


def _decode_jpeg(name: str, data: bytes, header: Image.Image, accept_truncated: bool) -> NDArray[np.uint8]:
    data, is_whole = _regular_jpeg(name, data, accept_truncated)
    if is_whole and header.mode == "CMYK":
        check_body(name, data)
    elif is_whole and (pixels := decode_checked(name, data)) is not None:
        return pixels
    with open_image(name, io.BytesIO(data)) as image:
        return np.asarray(image.convert("RGB"))


def _decode_png(name: str, data: bytes, header: Image.Image, accept_truncated: bool) -> NDArray[np.uint8]:
    if accept_truncated and png.END not in data and isinstance(header, PngImageFile):
        # Pixels that were decoded before the error stay, but only in memory that was allocated beforehand.
        ImageFile.load_prepare(header)
        with suppress(OSError):
            header.load()
        header.tile = []
        return np.asarray(to_rgb_on_white(header))
    is_plain = png.is_plain_colour(data) and png.png_size(data) == header.size
    is_plain &= "transparency" not in header.info
    if is_plain and (pixels := png.decode_plain_colour(name, data)) is not None:
        return pixels
    with open_image(name, io.BytesIO(png.cleaned(name, data))) as image:
        return np.asarray(to_rgb_on_white(image))


def as_ppm(size: tuple[int, int], rgb: bytes) -> bytes:
    """Returns a binary PPM file of this (width, height) that holds the raw RGB bytes."""
    return b"P6\n%d %d\n255\n" % size + rgb


def to_rgb_on_white(image: Image.Image) -> Image.Image:
    """Returns the image as 8-bit RGB, with transparent pixels composited onto white."""
    if image.mode.startswith(("I", "F")):  # Pillow's conversion to RGB would clip these modes at 255.
        values = np.asarray(image)
        least, most = values.min(), values.max()
        is_32_bit = image.mode == "I" and image.format in ("TIFF", None)
        if image.mode == "F" or least < 0 or most > 65535:
            raise ValueError("its pixel values are neither 8-bit nor 16-bit unsigned integers")
        if (255 if is_32_bit else 0) < most < _MIN_16_BIT_MAXIMUM:
            raise ValueError(
                f"its values reach only {most} of 65535, so it would be nearly black; it may have 10 or 12 "
                "bits, so scale it to 8 or 16"
            )
        grey = np.where(
            values == image.info.get("transparency", -1), 255, values >> 8 if most > 255 else values
        )
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
