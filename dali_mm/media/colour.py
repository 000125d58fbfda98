"""Colour files, checked and made ready for DALI's decoder."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from dali_mm.core.media import ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media import jpeg, png
from dali_mm.media.annotations import draw_marks
from dali_mm.media.header import UPRIGHT, expect_size, load_as_stored, open_image, orientation, shown_size
from dali_mm.storage.files import Contents, read_blob


def read_colour(ref: ImageRef, accept_truncated: bool = False, data: Contents | None = None) -> Contents:
    """Bytes that DALI decodes to the image's RGB pixels, at ``ref.size``.

    Ordinary JPEG and PNG files pass as they are. What DALI would get wrong or refuse (transparency, CMYK,
    16 bits, rare formats) and what needs turning or marks is decoded here and passed on as a PPM.
    """
    name, data = ref.blob.name, read_blob(ref.blob) if data is None else data
    if not ref.annotations and jpeg.plain_size(data, ref.upright) == ref.size:
        return data
    file = io.BytesIO(data := bytes(data))
    with open_image(name, file) as image:
        is_jpeg, is_png = image.format in ("JPEG", "MPO"), image.format == "PNG"
        # Searched from the first scan on: a thumbnail before it has an end marker of its own.
        if is_jpeg and data.rfind(jpeg.END, file.tell()) < 0:
            if not accept_truncated:
                raise DataError(f"{name}: the JPEG is cut short", Reason.BAD_FILE)
            return read_colour(ref, data=data + jpeg.END)  # The rest decodes as grey.
        if isinstance(image, PngImageFile) and accept_truncated and not data.endswith(png.END):
            is_png = False
            with suppress(OSError):  # What has been decoded stays in the image.
                image.load()
            image.tile = []
        if is_png:
            png.checked_image_data(name, data)
        expect_size(name, shown_size(image, ref.upright), ref.size)
        transpose = UPRIGHT.get(orientation(image)) if ref.upright else None
        ordinary = is_jpeg or (is_png and png.bit_depth(data) == 8 and not image.has_transparency_data)
        if ordinary and image.mode in ("RGB", "L") and transpose is None and not ref.annotations:
            return data
        pixels = _on_white(load_as_stored(image))
        if transpose is not None:
            pixels = pixels.transpose(transpose)
    pixels = draw_marks(pixels, ref.annotations)
    return as_ppm(pixels.size, pixels.tobytes())


def as_ppm(size: tuple[int, int], rgb: bytes) -> bytes:
    return b"P6 %d %d 255\n" % size + rgb


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its values are neither 8 nor 16 bits")
        grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
