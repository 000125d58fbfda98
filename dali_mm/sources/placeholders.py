"""Puts each image of a conversation at its placeholder."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dali_mm.core.sample import Part, Turn
from dali_mm.errors import DataError

IMAGE = "<image>"
VIDEO = "<video>"
_PLACEHOLDER = re.compile(f"{IMAGE}|<IMG_CONTEXT>")


def count_placeholders(turns: Sequence[Turn]) -> int:
    return sum(len(_PLACEHOLDER.findall(p)) for turn in turns for p in turn.parts if isinstance(p, str))


def place_images(turns: Sequence[Turn], images: Sequence[Part], *, lead: str = "") -> list[Turn]:
    """Without any placeholder, the images and then ``lead`` go before the user's first words.

    Placeholders outside the user's turns count only if the images need them; otherwise they are text.
    """
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    placed = list(turns)
    for chosen in (users, range(len(turns))):
        if count_placeholders([turns[index] for index in chosen]) == len(images):
            waiting = list(reversed(images))
            for index in chosen:
                placed[index] = replace(turns[index], parts=_fill(turns[index].parts, waiting))
            return placed
    asked = count_placeholders([turns[index] for index in users])
    if asked or not users:
        raise DataError(f"the text has {asked} image placeholders, but the row has {len(images)} images")
    first = turns[users[0]]
    placed[users[0]] = replace(first, parts=join_text((*images, lead, *first.parts)))
    return placed


def join_text(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Neighbouring texts as one, and none that is empty."""
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)


def _fill(parts: Sequence[Part], waiting: list[Part]) -> tuple[Part, ...]:
    filled: list[Part] = []
    for part in parts:
        first, *rest = _PLACEHOLDER.split(part) if isinstance(part, str) else [part]
        filled.append(first)
        for text in rest:
            filled += [waiting.pop(), text]
    return join_text(filled)
