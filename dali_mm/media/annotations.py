"""Draws the annotations of the SPAR dataset (discs, boxes and labels) on an image.

SPAR draws unlabelled annotations with Pillow and labelled ones with OpenCV. The two libraries shape a thick
outline differently, so this module uses each library where SPAR does. The images then equal those that models
are tested on.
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
"""The distance in pixels from an unlabelled box to the outer edge of its outline."""
_LABELLED_BOX_MARGIN = 20
"""The distance in pixels from a labelled box to the middle of its outline."""
_FONT, _FONT_SCALE, _FONT_THICKNESS = cv2.FONT_HERSHEY_SIMPLEX, 2.0, 10
_PLATE_BELOW_BASELINE = 5
_GREEN, _WHITE = (0, 255, 0), (255, 255, 255)


def draw_marks(image: Image.Image, annotations: Sequence[Annotation]) -> Image.Image:
    """Returns the RGB image with the annotations drawn on it. The given image may be modified."""
    for annotation in annotations:
        sides = image.size * (len(annotation.at) // 2)
        coordinates = [value / 1000 * side for value, side in zip(annotation.at, sides, strict=True)]
        if annotation.label:
            pixels = np.array(image)
            draw = _draw_labelled_disc if annotation.kind == "point" else _draw_labelled_box
            draw(pixels, annotation, [int(value) for value in coordinates])
            image = Image.fromarray(pixels)
        elif annotation.kind == "point":
            x, y = map(int, coordinates)
            bounds = (x - _DISC_RADIUS, y - _DISC_RADIUS, x + _DISC_RADIUS, y + _DISC_RADIUS)
            ImageDraw.Draw(image).ellipse(bounds, fill=annotation.colour)
        else:
            (left, right), (top, bottom) = sorted(coordinates[0::2]), sorted(coordinates[1::2])
            edges = (left - _BOX_MARGIN, top - _BOX_MARGIN, right + _BOX_MARGIN, bottom + _BOX_MARGIN)
            ImageDraw.Draw(image).rectangle(list(map(int, edges)), outline=annotation.colour, width=_BOX_LINE)
    return image


def _draw_labelled_disc(
    pixels: NDArray[np.uint8], annotation: Annotation, coordinates: Sequence[int]
) -> None:
    x, y = coordinates
    cv2.circle(pixels, (x, y), _DISC_RADIUS, ImageColor.getrgb(annotation.colour), cv2.FILLED)
    origin = (x + _DISC_RADIUS, y + _DISC_RADIUS)
    cv2.putText(pixels, annotation.label, origin, _FONT, _FONT_SCALE, _GREEN, _FONT_THICKNESS)


def _draw_labelled_box(pixels: NDArray[np.uint8], annotation: Annotation, coordinates: Sequence[int]) -> None:
    """Draws a box with its label under the lower right corner.

    The label moves inside the box if it would fall below the image.
    """
    left, top, right, bottom = coordinates
    colour, margin = ImageColor.getrgb(annotation.colour), _LABELLED_BOX_MARGIN
    cv2.rectangle(pixels, (left - margin, top - margin), (right + margin, bottom + margin), colour, _BOX_LINE)
    (width, height), _ = cv2.getTextSize(annotation.label, _FONT, _FONT_SCALE, _FONT_THICKNESS)
    text_left, baseline = right - width, bottom + height
    if baseline > len(pixels):
        baseline = bottom - (_PLATE_BELOW_BASELINE if annotation.has_plate else height)
    origin = (text_left, baseline)
    if annotation.has_plate:
        plate = (text_left, baseline - height), (right, baseline + _PLATE_BELOW_BASELINE)
        cv2.rectangle(pixels, *plate, colour, cv2.FILLED)
        cv2.putText(
            pixels, annotation.label, origin, _FONT, _FONT_SCALE, _WHITE, _FONT_THICKNESS, cv2.LINE_AA
        )
    else:
        cv2.putText(pixels, annotation.label, origin, _FONT, _FONT_SCALE, _GREEN, _FONT_THICKNESS)
