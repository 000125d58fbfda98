"""What an image's first bytes say about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from dali_mm.core.media import Blob, ImageRef
from dali_mm.errors import DataError, Error, Reason
from dali_mm.geometry.camera import Size
from dali_mm.storage.files import open_blob
from dali_mm.util.limits import check_image

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, among them some that start other programs."""
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def open_image(name: str, file: BinaryIO) -> Iterator[Image.Image]:
    """The image with its header read. Whatever Pillow raises inside the block becomes a ``DataError``."""
    try:
        with _identified(file) as image:
            check_image(name, *image.size)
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


def _identified(file: BinaryIO) -> Image.Image:
    """As ``Image.open`` does, but without its limit on pixels, which is the whole process's to set."""
    Image.init()
    head, _ = file.read(16), file.seek(0)
    for opener, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(head) is True:
            return opener(file, "")
    raise UnidentifiedImageError


def orientation(image: Image.Image) -> int:
    """The EXIF orientation of an image whose pixels have not been loaded, from 1 (none) to 8."""
    # The base class's method reads the header alone; PNG's own would decode the pixels.
    value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def shown_size(image: Image.Image, upright: bool) -> Size:
    width, height = image.size
    if image.format == "TIFF":  # Pillow gives the upright size of these alone.
        return Size(height, width) if not upright and orientation(image) >= 5 else Size(width, height)
    return Size(height, width) if upright and orientation(image) >= 5 else Size(width, height)


def load_as_stored(image: Image.Image) -> Image.Image:
    """Pillow turns a TIFF upright as it loads it, and no other format. This turns it back."""
    turned = orientation(image) if image.format == "TIFF" else 1
    return image if turned == 1 else image.transpose(UPRIGHT[{6: 8, 8: 6}.get(turned, turned)])


def probe(blob: Blob, *, upright: bool = False) -> ImageRef:
    with open_blob(blob) as file, open_image(blob.name, file) as image:
        return ImageRef(blob, shown_size(image, upright), upright)


def expect_size(name: str, found: Size, planned: Size) -> None:
    if found != planned:
        raise DataError(f"{name}: the image is {found} where {planned} was expected", Reason.BAD_FILE)
