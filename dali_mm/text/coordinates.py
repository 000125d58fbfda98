"""Finds and rewrites the boxes and points that a conversation's own text holds."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dali_mm.core.media import ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Sample, ToolCall, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.text.row_text import row_strings

_NUMBER = r"(-?\d{1,6}(?:\.\d{1,20})?)(?!\d)"
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
_QUOTE = r"""(?:\\?["'])?"""
_IS = rf"{_QUOTE}\s*[:=]\s*{_QUOTE}"
_SPELLINGS = re.compile(
    rf"[\[(]{_PAIR},{_PAIR}[\])]"  # [x1, y1, x2, y2]
    rf"|\({_PAIR}\),\s*\({_PAIR}\)"  # (x1,y1),(x2,y2)
    rf"|<b?box>\s*{_NUMBER}[ ,]+{_NUMBER}[ ,]+{_NUMBER}[ ,]+{_NUMBER}\s*</b?box>"
    rf"|<point>\s*{_NUMBER}[ ,]+{_NUMBER}\s*</point>"
    rf"|\bx\d*{_IS}{_NUMBER}{_QUOTE}[\s,]+{_QUOTE}y\d*{_IS}{_NUMBER}"  # x=1, y=2 or "x1": 1, "y1": 2
    rf"|(?P<pair>[\[(]{_PAIR}[\])])"
)
_NUMBER_GROUPS = [
    group for group in range(1, _SPELLINGS.groups + 1) if group != _SPELLINGS.groupindex["pair"]
]
_TWO_NUMBERS = re.compile(r"\d[^\d]{1,40}\d")
"""A quick test that most texts without coordinates fail."""
_NEIGHBOURING_NUMBERS = re.compile(r"""\d[\s,"'\\]+(?:-?\d|y)""")
_NAMES_A_PLACE = re.compile("point|coord|click|box|position", re.IGNORECASE)
_NAME_REACH = 24
"""A bare pair of numbers is surely a point if such a word comes at most this many characters before it."""
_MARGIN = 0.02
"""Coordinates may lie outside their picture by this fraction of its sides, as rounded labels often do."""


class Written(NamedTuple):
    """A point or a box that is written in a conversation's text."""

    numbers: tuple[float, ...]
    pictures: range
    """The indexes in ``Sample.pictures`` of the pictures in the same turn, or else in the latest turn that
    has any."""
    is_certain: bool
    """False for a bare pair of numbers inside a sentence, which may well be something else."""


def may_hold_coordinates(turns: Sequence[Turn]) -> bool:
    """Returns False for most conversations that hold no box or point, and does so quickly."""
    if any(turn.tool_calls for turn in turns):
        return True
    text = "\0".join(row_strings(turns))
    may_have_digits = not text.isascii() or any(map(text.__contains__, "0123456789"))
    return may_have_digits and bool(_NEIGHBOURING_NUMBERS.search(text))


def rewritten(turns: Sequence[Turn], rewrite: Callable[[Written], Sequence[object] | None]) -> list[Turn]:
    """Returns the turns with the numbers of each box and point replaced by those that ``rewrite`` returns.

    Words, reasoning, the arguments of calls and the results of tools are searched. System prompts are not.
    If ``rewrite`` returns None, the numbers stay as they are.
    """
    pictures = range(0)

    def replacement(match: re.Match[str]) -> str:
        groups = [group for group in _NUMBER_GROUPS if match[group] is not None]
        is_certain = (
            match["pair"] is None
            or match[0] == match.string.strip()
            or bool(_NAMES_A_PLACE.search(match.string, max(0, match.start() - _NAME_REACH), match.start()))
        )
        numbers = rewrite(Written(tuple(float(match[group]) for group in groups), pictures, is_certain))
        if numbers is None:
            return match[0]
        text, start = "", match.start()
        for group, number in zip(groups, numbers, strict=True):
            text += f"{match.string[start : match.start(group)]}{number}"
            start = match.end(group)
        return text + match.string[start : match.end()]

    def in_text(text: str) -> str:
        return _SPELLINGS.sub(replacement, text) if _TWO_NUMBERS.search(text) else text

    def in_call(call: ToolCall) -> ToolCall:
        before = json.dumps(call.arguments, ensure_ascii=False, default=str)
        after = in_text(before)
        return call if after == before else replace(call, arguments=json.loads(after))

    result = []
    for turn in turns:
        if count := sum([isinstance(part, ImageRef) for part in turn.parts]):
            pictures = range(pictures.stop, pictures.stop + count)
        if turn.role != "system":
            reasoning = turn.reasoning and in_text(turn.reasoning)
            parts = tuple([in_text(part) if isinstance(part, str) else part for part in turn.parts])
            calls = tuple(map(in_call, turn.tool_calls))
            if (reasoning, parts, calls) != (turn.reasoning, turn.parts, turn.tool_calls):
                turn = replace(turn, reasoning=reasoning, parts=parts, tool_calls=calls)
        result.append(turn)
    return result


def written_in(turns: Sequence[Turn]) -> list[Written]:
    """Returns the boxes and points in the turns' text."""
    found: list[Written] = []
    rewritten(turns, found.append)
    return found


def divided(numbers: Sequence[float], size: tuple[float, float]) -> tuple[float, ...]:
    """Returns alternating x and y coordinates divided by a width and a height."""
    return tuple(number / size[index % 2] for index, number in enumerate(numbers))


def is_inside(fractions: Sequence[float]) -> bool:
    """Returns whether coordinates, given as fractions of a picture's sides, lie within that picture."""
    return all(-_MARGIN <= fraction <= 1 + _MARGIN for fraction in fractions)


def picture_of(written: Written, pictures: Sequence[ImageRef]) -> int:
    """Returns the index of the picture whose pixels the numbers count, or raises if that is unclear."""
    if len({pictures[index].size for index in written.pictures}) > 1:
        raise DataError(
            "the row's text has coordinates after several pictures of different sizes, so it is unclear "
            "which they belong to; give them as `objects` with an `image_id`",
            Reason.UNSUPPORTED,
        )
    return written.pictures[0]


def stale_coordinates(sample: Sample, resized: Sequence[Size]) -> Iterator[Notice]:
    """Yields a notice if the text seems to hold pixels of a picture whose size is among ``resized``."""
    for written in written_in(sample.turns) if may_hold_coordinates(sample.turns) else ():
        if max(written.numbers) <= 1 or not (written.is_certain or sample.coordinates):
            continue
        sizes = [picture.size for picture in sample.pictures[written.pictures.start : written.pictures.stop]]
        if any(size in resized and is_inside(divided(written.numbers, size)) for size in sizes):
            numbers = ", ".join(f"{number:g}" for number in written.numbers)
            yield Notice(
                "coordinates in a resized picture",
                f"The row's text has the coordinates {numbers}, and its picture is resized. If they count "
                "pixels, they no longer point at the same place. Give their unit in the source's key "
                "`coordinates`, so that the format `transformers` rewrites them.",
            )
            return


def with_resized_pictures(sample: Sample, turns: Sequence[Turn]) -> Sample:
    """Returns the sample with ``turns``, which are its own but for pictures that are stored at another size.

    Coordinates that are known to count pixels follow their picture, and others that seem to are reported.
    """
    stored = replace(sample, turns=tuple(turns))
    pairs = list(zip(sample.pictures, stored.pictures, strict=True))
    resized = [before.size for before, after in pairs if before.size != after.size]
    if not resized or sample.coordinates not in (None, "pixels") or not is_conversation(sample):
        return stored
    if sample.coordinates is None:
        return replace(stored, notices=(*sample.notices, *stale_coordinates(sample, resized)))

    def rescaled(written: Written) -> list[str] | None:
        if not written.pictures:
            return None
        before, after = pairs[picture_of(written, sample.pictures)]
        fractions = divided(written.numbers, before.size)
        if not is_inside(fractions):
            return None
        return [f"{share * after.size[index % 2]:.2f}" for index, share in enumerate(fractions)]

    return replace(stored, turns=tuple(rewritten(turns, rescaled)))


def is_conversation(sample: Sample) -> bool:
    """Returns whether the sample comes from a source of conversations, which has the key ``coordinates``."""
    return sample.turns[0].role is not None and sample.geometry is None
