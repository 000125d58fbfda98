"""What an image's first bytes say about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from dali_mm.core.media import Blob, ImageRef
from dali_mm.errors import DataError, Error, Reason
from dali_mm.geometry.camera import Size
from dali_mm.storage.files import open_blob

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, among them some that start other programs."""


@contextmanager
def open_image(name: str, file: BinaryIO) -> Iterator[Image.Image]:
    """The image with its header read. Whatever Pillow raises inside the block becomes a ``DataError``."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except Error:
        raise
    except UnidentifiedImageError:
        file.seek(0)
        head = file.read(16)
        cause = f"not a readable image; it starts with {head!r}" if head else "the file is empty"
        raise DataError(f"{name}: {cause}", Reason.BAD_FILE) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen types for a damaged file.
        raise DataError(f"{name}: damaged image: {error}", Reason.BAD_FILE) from error


def orientation(image: Image.Image) -> int:
    """The EXIF orientation that the decoded pixels still need, from 1 (none) to 8."""
    if image.format == "TIFF":
        return 1  # Pillow turns these itself.
    # The base class's method reads the header alone; PNG's own would decode the pixels.
    value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def shown_size(image: Image.Image, upright: bool) -> Size:
    width, height = image.size
    return Size(height, width) if upright and orientation(image) >= 5 else Size(width, height)


def probe(blob: Blob, *, upright: bool = False) -> ImageRef:
    with open_blob(blob) as file, open_image(blob.name, file) as image:
        return ImageRef(blob, shown_size(image, upright), upright)


def expect_size(name: str, found: Size, planned: Size) -> None:
    if found != planned:
        raise DataError(f"{name}: the image is {found} where {planned} was expected", Reason.BAD_FILE)
