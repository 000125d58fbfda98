"""The pieces into which a templated conversation is cut."""

from typing import NamedTuple

from dali_mm.core.media import Clip, ImageRef


class Piece(NamedTuple):
    """A part of a templated conversation, and whether it has loss.

    ``value`` is plain text, the id of a control token, or a picture or clip. A picture or clip also stands
    for the markers around it.
    """

    value: str | int | ImageRef | Clip
    loss: bool
    is_first: bool = False
    """Whether the template's output starts with this piece."""
