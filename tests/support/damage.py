"""Ways to spoil a file, each with words that its error must hold."""

import io

from PIL import Image

from tests.support.files import photo


def as_bytes(image, kind):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def undecodable(data):
    """Whole as far as the host can tell, but its Huffman table is nonsense."""
    at = data.index(b"\xff\xc4") + 5
    return data[:at] + b"\xff" * 16 + data[at + 16 :]


def failed_crc(_):
    data = as_bytes(photo((64, 48)), "PNG")
    return data[:200] + bytes([data[200] ^ 1]) + data[201:]


COLOUR_DAMAGE = {
    "empty": (lambda data: b"", "the file is empty"),
    "html": (lambda data: b"<html>404</html>", "not a readable image"),
    "cut short": (lambda data: data[: len(data) - 100], "cut short"),
    "no end marker": (lambda data: data[:-2], "cut short"),
    "failed crc": (failed_crc, "CRC"),
    "undecodable": (undecodable, "the decoder refuses it"),
}
DEPTH_DAMAGE = {
    "depth cut short": (lambda data: data[:-30], "cut short"),
    "8-bit depth": (lambda data: as_bytes(Image.new("L", (64, 48), 9), "PNG"), "must be 16-bit"),
    "rgb depth": (lambda data: as_bytes(photo((64, 48)), "PNG"), "must be 16-bit"),
    "another size": (lambda data: as_bytes(Image.new("I;16", (32, 24), 9), "PNG"), "32x24 where 64x48"),
}


def spoil(path, damage):
    path.write_bytes(damage(path.read_bytes()))
