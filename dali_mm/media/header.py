"""Opens image files and reads their size and EXIF orientation from the header."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from dali_mm.core.media import Blob, ImageRef
from dali_mm.errors import DataError, Error, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media import hdf5, jpeg
from dali_mm.media.image_formats import identify
from dali_mm.storage.files import is_remote, open_blob, read_blob
from dali_mm.util.limits import check_image

_HEAD_BYTES = 1 << 13
_SUBFILE_TYPE_TAG = 254

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition that turns an image upright, for each EXIF orientation that needs one."""


@contextmanager
def open_image(name: str, file: BinaryIO) -> Iterator[Image.Image]:
    """Yields the Pillow image with only its header read.

    An exception that Pillow raises inside the block becomes a ``DataError`` that starts with ``name``.
    """
    try:
        with identify(name, file) as image:
            check_image(name, *image.size)
            yield image
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types of exception for a damaged file.
        raise DataError(f"{name}: damaged image: {error}", Reason.BAD_FILE) from error


def orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 (upright) to 8, of an image whose pixels are not loaded yet.

    An image whose EXIF data cannot be read counts as upright.
    """
    try:
        # The base class's method reads only the header, whereas the PNG class's would decode the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (Error, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - Pillow's parsers raise many types of exception for damaged data.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def shown_size(image: Image.Image, upright: bool) -> Size:
    """Returns the image's size after its EXIF orientation is applied if ``upright``, and else as stored."""
    width, height = image.size
    if image.format == "TIFF":  # TIFF is the only format for which Pillow reports the upright size.
        return Size(height, width) if not upright and orientation(image) >= 5 else Size(width, height)
    return Size(height, width) if upright and orientation(image) >= 5 else Size(width, height)


def load_as_stored(image: Image.Image) -> Image.Image:
    """Returns the image with its pixels in the orientation in which the file stores them.

    Pillow turns a TIFF upright as it loads it, and no other format. This function undoes that turn.
    """
    applied_orientation = orientation(image) if image.format == "TIFF" else 1
    return (
        image
        if applied_orientation == 1
        else image.transpose(UPRIGHT[{6: 8, 8: 6}.get(applied_orientation, applied_orientation)])
    )


def probe(blob: Blob, *, upright: bool = False) -> ImageRef:
    """Returns a reference to the image, with the size read from its header.

    With ``upright``, the EXIF orientation applies to the size, and later to the pixels.
    """
    if not is_remote(blob) and (ref := _plain_jpeg(blob, read_blob(blob, 0, _HEAD_BYTES), upright)):
        return ref  # This saves opening a stream.
    with open_blob(blob) as file:
        if ref := _plain_jpeg(blob, head := file.read(_HEAD_BYTES), upright):
            return ref
        file.seek(0)
        if head.startswith(hdf5.SIGNATURE):
            return ImageRef(blob, hdf5.colour_size(blob.name, file), upright)
        with open_image(blob.name, file) as image:
            ref = ImageRef(blob, shown_size(image, upright), upright)
            if image.format == "TIFF" and _has_second_page(image):
                cause = "the TIFF has several pages; save each as a picture of its own"
                raise DataError(f"{blob.name}: {cause}", Reason.UNSUPPORTED)
            return ref


def _has_second_page(tiff: Any) -> bool:
    """Returns whether the next image in the file is neither a smaller copy of the first nor a mask."""
    if not tiff.is_animated:
        return False
    tiff.seek(1)
    return not tiff.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & 0b101


def _plain_jpeg(blob: Blob, head: bytes, upright: bool) -> ImageRef | None:
    if header := jpeg.plain_header(head):
        check_image(blob.name, *header.size)
        return ImageRef(blob, header.shown_size(upright), upright)
    return None


def expect_size(name: str, actual: Size, expected: Size) -> None:
    """Raises ``DataError`` if the actual size of the image ``name`` differs from the expected size."""
    if actual != expected:
        raise DataError(f"{name}: the image is {actual} where {expected} was expected", Reason.BAD_FILE)
