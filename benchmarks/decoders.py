"""The fastest way that well-kept libraries have to decode a picture for a given size."""

import cv2
import numpy as np
import simplejpeg


def decoded(data: bytes, at_least: tuple[float, float], mode: str = "RGB") -> np.ndarray:
    """Returns pixels [H, W, 3 or 1]. A JPEG is reduced to no less than ``at_least`` in width and height."""
    if data.startswith(b"\xff\xd8"):
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        factor = next((n for n in (8, 4, 2) if width >= n * at_least[0] and height >= n * at_least[1]), 1)
        least = {"min_width": -(-width // factor), "min_height": -(-height // factor)}
        return simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else "RGB", **least)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if mode == "RGBA":  # On white, alpha scales the distance from white.
        alpha = cv2.cvtColor(cv2.extractChannel(pixels, 3), cv2.COLOR_GRAY2RGB)
        return ~cv2.multiply(~cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB), alpha, scale=1 / 255)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
