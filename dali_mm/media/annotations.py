"""Draws SPAR's discs, boxes and labels on a picture.

SPAR draws plain marks with Pillow and labelled ones with OpenCV. The two libraries shape a thick outline
differently, so each is used here for the same marks, and the pictures equal those that models are tested on.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw

from dali_mm.core.media import Annotation

_DISC_RADIUS = 20
_BOX_LINE = 20
_BOX_MARGIN = 17.5
"""From a plain box to the outer edge of its outline."""
_LABELLED_BOX_MARGIN = 20
"""From a labelled box to the middle of its outline."""
_FONT, _FONT_SCALE, _FONT_THICKNESS = cv2.FONT_HERSHEY_SIMPLEX, 2.0, 10
_PLATE_BELOW_BASELINE = 5
_GREEN, _WHITE = (0, 255, 0), (255, 255, 255)


def draw_marks(image: Image.Image, marks: Sequence[Annotation]) -> Image.Image:
    """The RGB image with the marks on it. The given image may be changed."""
    for mark in marks:
        sides = image.size * (len(mark.at) // 2)
        at = [value / 1000 * side for value, side in zip(mark.at, sides, strict=True)]
        if mark.label:
            pixels = np.array(image)
            draw = _draw_labelled_disc if mark.kind == "point" else _draw_labelled_box
            draw(pixels, mark, [int(value) for value in at])
            image = Image.fromarray(pixels)
        elif mark.kind == "point":
            x, y = map(int, at)
            bounds = (x - _DISC_RADIUS, y - _DISC_RADIUS, x + _DISC_RADIUS, y + _DISC_RADIUS)
            ImageDraw.Draw(image).ellipse(bounds, fill=mark.colour)
        else:
            (left, right), (top, bottom) = sorted(at[0::2]), sorted(at[1::2])
            edges = (left - _BOX_MARGIN, top - _BOX_MARGIN, right + _BOX_MARGIN, bottom + _BOX_MARGIN)
            ImageDraw.Draw(image).rectangle(list(map(int, edges)), outline=mark.colour, width=_BOX_LINE)
    return image


def _draw_labelled_disc(pixels: NDArray[np.uint8], mark: Annotation, at: Sequence[int]) -> None:
    x, y = at
    cv2.circle(pixels, (x, y), _DISC_RADIUS, ImageColor.getrgb(mark.colour), cv2.FILLED)
    origin = (x + _DISC_RADIUS, y + _DISC_RADIUS)
    cv2.putText(pixels, mark.label, origin, _FONT, _FONT_SCALE, _GREEN, _FONT_THICKNESS)


def _draw_labelled_box(pixels: NDArray[np.uint8], mark: Annotation, at: Sequence[int]) -> None:
    """The label stands under the lower right corner, or inside the box if it would fall below the image."""
    left, top, right, bottom = at
    colour, margin = ImageColor.getrgb(mark.colour), _LABELLED_BOX_MARGIN
    cv2.rectangle(pixels, (left - margin, top - margin), (right + margin, bottom + margin), colour, _BOX_LINE)
    (width, height), _ = cv2.getTextSize(mark.label, _FONT, _FONT_SCALE, _FONT_THICKNESS)
    start, baseline = right - width, bottom + height
    if baseline > len(pixels):
        baseline = bottom - (_PLATE_BELOW_BASELINE if mark.has_plate else height)
    origin = (start, baseline)
    if mark.has_plate:
        plate = (start, baseline - height), (right, baseline + _PLATE_BELOW_BASELINE)
        cv2.rectangle(pixels, *plate, colour, cv2.FILLED)
        cv2.putText(pixels, mark.label, origin, _FONT, _FONT_SCALE, _WHITE, _FONT_THICKNESS, cv2.LINE_AA)
    else:
        cv2.putText(pixels, mark.label, origin, _FONT, _FONT_SCALE, _GREEN, _FONT_THICKNESS)
