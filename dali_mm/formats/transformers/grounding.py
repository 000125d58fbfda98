"""Writes a conversation's boxes and points for the pictures as the model sees them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip
from dali_mm.core.notice import BOX_CUT_OFF, Notice
from dali_mm.core.render import Render
from dali_mm.core.sample import ObjectName, Part, Region, Sample, Turn
from dali_mm.core.segments import Mark, Segment
from dali_mm.errors import DataError, Reason
from dali_mm.formats.transformers.conventions import CONVENTIONS
from dali_mm.formats.transformers.family import Family
from dali_mm.text.coordinates import Written, divided, is_inside, picture_of, rewritten

_THOUSANDTHS = (1000, 1000)


class _Frame(NamedTuple):
    """The part of a picture that the model sees, in which it counts its coordinates."""

    renders: tuple[Render, ...]
    start: tuple[float, float]
    """The left and top edges, in fractions of the whole picture."""
    extent: tuple[float, float]
    """The width and height, in fractions of the whole picture."""
    units: tuple[float, float]
    """The width and height in the model's coordinates."""

    def to_model(self, fractions: Sequence[float]) -> list[float]:
        """Converts fractions of the whole picture to the model's coordinates."""
        return [
            (fraction - self.start[index % 2]) / self.extent[index % 2] * self.units[index % 2]
            for index, fraction in enumerate(fractions)
        ]

    def to_fractions(self, numbers: Sequence[float]) -> tuple[float, ...]:
        """Converts the model's coordinates to fractions of the whole picture."""
        return tuple(
            self.start[index % 2] + share * self.extent[index % 2]
            for index, share in enumerate(divided(numbers, self.units))
        )


class Grounding:
    """Writes the boxes and points of one sample, and keeps a mark of each for previews."""

    def __init__(self, family: Family, sample: Sample, context: LayoutContext) -> None:
        self._family, self._sample, self._context = family, sample, context
        self._convention = CONVENTIONS[family.grounding]
        self._pictures = sample.pictures
        self._frames: dict[int, _Frame] = {}
        self.marks: list[Mark] = []

    def turns(self) -> Sequence[Turn]:
        """Returns the sample's turns with all boxes, points and names of objects as the model's text."""
        turns: Sequence[Turn] = self._sample.turns
        if self._pictures or self._sample.coordinates:
            turns = rewritten(turns, self._rewrite if self._sample.coordinates else self._only_mark)
        return [
            replace(turn, parts=tuple(self._written_parts(turn.parts)))
            if any(isinstance(part, (Region, ObjectName)) for part in turn.parts)
            else turn
            for turn in turns
        ]

    def _written_parts(self, parts: Sequence[Part]) -> Iterator[Part]:
        """Yields the parts, and writes each name together with the regions that directly follow it."""
        name: str | None = None
        regions: list[list[int]] = []
        for part in parts:
            if isinstance(part, Region):
                regions.append(self._numbers(part.at, part.picture, name or ""))
                continue
            yield from self._convention.written(name, regions)
            name, regions = None, []
            if isinstance(part, ObjectName):
                name = part.text
            else:
                yield part
        yield from self._convention.written(name, regions)

    def _rewrite(self, written: Written) -> list[int] | None:
        """Returns the model's numbers for coordinates in the unit that the source declares."""
        unit = self._sample.coordinates
        if not written.pictures:
            if any(isinstance(part, Clip) for turn in self._sample.turns for part in turn.parts):
                message = "The row's text has coordinates, but those of a video are left as they are."
                self._context.notices.append(Notice("coordinates in a video", message))
            return None
        picture = written.pictures[0]
        if unit == "pixels" or len({self._frame(index)[1:] for index in written.pictures}) > 1:
            picture = picture_of(written, self._pictures)
        sides = {"pixels": self._pictures[picture].size, "thousandths": _THOUSANDTHS, "fractions": (1, 1)}
        fractions = divided(written.numbers, sides[unit or "pixels"])
        if is_inside(fractions):
            return self._numbers(fractions, picture, "")
        message = (
            f"The row's text has numbers that look like coordinates, but as {unit} they lie outside the "
            "picture, so they are left as they are. Check the source's key `coordinates`."
        )
        self._context.notices.append(Notice("coordinates outside the picture", message))
        return None

    def _only_mark(self, written: Written) -> None:
        """Marks coordinates of an unknown unit where the model will take them to be."""
        if written.is_certain and written.pictures:
            frame = self._frame(written.pictures[0])
            self.marks.append(Mark(frame.renders, frame.to_fractions(written.numbers), ""))

    def _numbers(self, fractions: Sequence[float], picture: int, label: str) -> list[int]:
        """Returns a region's coordinates as the model writes them, cut to the part that the model sees."""
        frame = self._frame(picture)
        exact = frame.to_model(fractions)
        shares = divided(exact, frame.units)
        if not is_inside(shares):
            if any(
                not is_inside([max(0, min(axis)), min(1, max(axis))]) for axis in (shares[::2], shares[1::2])
            ):
                reason = Reason.FILTERED if is_inside(fractions) else Reason.BAD_ROW
                raise DataError("a box or point lies outside the picture that the model sees", reason)
            message = "A box reaches beyond the picture that the model sees, so it is cut off at the edge."
            self._context.notices.append(Notice(BOX_CUT_OFF, message))
        numbers = [round(min(max(0, number), frame.units[index % 2])) for index, number in enumerate(exact)]
        self.marks.append(Mark(frame.renders, frame.to_fractions(numbers), label))
        return numbers

    def _frame(self, picture: int) -> _Frame:
        if picture in self._frames:
            return self._frames[picture]
        image, scale = self._pictures[picture], self._context.scale
        parts = self._family.picture_parts(image, scale, len(self._pictures))
        renders = tuple(render for part in parts if isinstance(part, Segment) for render in part.renders)
        # Tiles add up to the picture and padding is left out, so only a crop makes the frame smaller.
        left = max(0, min(render.view.left / render.image.size.width for render in renders))
        top = max(0, min(render.view.top / render.image.size.height for render in renders))
        right = min(1, max(render.view.right / render.image.size.width for render in renders))
        bottom = min(1, max(render.view.bottom / render.image.size.height for render in renders))
        extent = (right - left, bottom - top)
        units: tuple[float, float] = _THOUSANDTHS
        if self._convention.counts_pixels:
            width, height = self._family.picture_size(image, scale)
            units = (width * extent[0], height * extent[1])
        self._frames[picture] = _Frame(renders, (left, top), extent, units)
        return self._frames[picture]
