"""Draws the colour jitter and the crops of a conversation's pictures. Boxes and points follow the crops."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from random import Random

from dali_mm.core.jitter import Jitter
from dali_mm.core.media import Clip, Crop, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Region, Sample
from dali_mm.geometry.camera import Size
from dali_mm.plan.views.colour import draw_jitter, draw_shared_jitter
from dali_mm.recipe.views import ColourOptions
from dali_mm.text.coordinates import Written, divided, is_inside, may_hold_coordinates, rewritten, written_in

_MAX_STRETCH = 4 / 3
"""A crop's aspect ratio differs from its picture's by at most this factor."""
_UNPLACED = Notice(
    "picture not cropped",
    "The row's text has numbers that may be coordinates, but their unit or their picture is unknown, so the "
    "picture is not cropped. Give the unit in the source's key `coordinates`, or use `objects`.",
)


def jittered(sample: Sample, colour: ColourOptions, random: Random, *, blurs_last: bool) -> Sample:
    """Returns the sample with a jitter on each picture, and with one on all frames of each video."""
    shared = draw_shared_jitter(colour, random, blurs_last=blurs_last)

    def with_jitter(part: Part) -> Part:
        if not isinstance(part, ImageRef | Clip):
            return part
        jitter: Jitter = draw_jitter(colour, random, blurs_last=blurs_last) if shared is None else shared
        if isinstance(part, ImageRef):
            return replace(part, jitter=jitter)
        return replace(part, frame=lambda index: replace(part.frame(index), jitter=jitter))

    return replace(
        sample, turns=tuple(replace(turn, parts=tuple(map(with_jitter, turn.parts))) for turn in sample.turns)
    )


def cropped(sample: Sample, shares: tuple[float, float], random: Random) -> Sample:
    """Returns the sample with each picture cropped to a share of its area, around its boxes and points."""
    if not (pictures := sample.pictures):
        return sample
    places: dict[int, list[float]] = defaultdict(list)
    for turn in sample.turns:
        for part in turn.parts:
            if isinstance(part, Region):
                places[part.picture] += part.at
    unplaced: set[int] = set()
    for written in written_in(sample.turns) if may_hold_coordinates(sample.turns) else ():
        if sample.coordinates is None or len(written.pictures) != 1:
            unplaced.update(written.pictures)
        elif is_inside(fractions := divided(written.numbers, _units(sample, pictures[written.pictures[0]]))):
            places[written.pictures[0]] += fractions
    crops = {
        index: _crop(picture, random.uniform(*shares), places[index], random)
        for index, picture in enumerate(pictures)
        if index not in unplaced
    }
    return replace(_with_crops(sample, crops), notices=sample.notices + (_UNPLACED,) * bool(unplaced))


def _crop(picture: ImageRef, share: float, places: Sequence[float], random: Random) -> ImageRef:
    """Returns a random crop that holds all places, which are fractions of the width and height in turn."""
    most = math.log(min(_MAX_STRETCH, 1 / share))
    stretch = math.exp(random.uniform(-most, most))
    starts, lengths = [], []
    for axis, (side, kept) in enumerate(zip(picture.size, (share * stretch, share / stretch), strict=True)):
        length, earliest, latest = min(side, math.ceil(side * math.sqrt(kept))), 0, side
        if own := places[axis::2]:
            latest = min(max(0, math.floor(min(own) * side)), side - 1)
            end = min(side, max(latest, math.floor(max(own) * side)) + 1)
            length = max(length, end - latest)
            earliest = max(0, end - length)
        starts.append(random.randint(earliest, min(latest, side - length)))
        lengths.append(length)
    return replace(picture, size=Size(*lengths), crop=Crop(starts[0], starts[1], picture.size))


def _with_crops(sample: Sample, crops: Mapping[int, ImageRef]) -> Sample:
    def in_crop(fractions: Sequence[float], picture: ImageRef) -> Iterator[float]:
        assert picture.crop
        *corner, whole = picture.crop
        for axis, fraction in enumerate(fractions):
            yield (fraction * whole[axis % 2] - corner[axis % 2]) / picture.size[axis % 2]

    def numbers_in_crop(written: Written) -> list[str] | None:
        if not written.pictures or (picture := crops.get(written.pictures[0])) is None:
            return None
        if not is_inside(fractions := divided(written.numbers, _units(sample, picture.whole))):
            return None
        units = _units(sample, picture)
        digits = 4 if units == (1, 1) else 0 if all(map(float.is_integer, written.numbers)) else 2
        moved = (min(max(0, share), 1) for share in in_crop(fractions, picture))
        return [f"{share * units[axis % 2]:.{digits}f}" for axis, share in enumerate(moved)]

    def part_in_crop(part: Part) -> Part:
        if isinstance(part, ImageRef):
            return crops.get(next(numbers), part)
        if isinstance(part, Region) and part.picture in crops:
            return replace(part, at=tuple(in_crop(part.at, crops[part.picture])))
        return part

    numbers = count()
    turns = rewritten(sample.turns, numbers_in_crop) if sample.coordinates else sample.turns
    return replace(
        sample, turns=tuple(replace(turn, parts=tuple(map(part_in_crop, turn.parts))) for turn in turns)
    )


def _units(sample: Sample, picture: ImageRef) -> tuple[float, float]:
    """Returns a picture's width and height in the unit of the sample's text."""
    return {"thousandths": (1000, 1000), "fractions": (1, 1)}.get(sample.coordinates or "", picture.size)
