"""Puts each image or video of a conversation at its placeholder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dali_mm.core.sample import Part, Turn
from dali_mm.errors import DataError


@dataclass(frozen=True, slots=True)
class Placeholder:
    medium: str
    spellings: re.Pattern[str]

    @property
    def text(self) -> str:
        return f"<{self.medium}>"

    def also(self, spelling: str | None) -> "Placeholder":
        return (
            replace(self, spellings=re.compile(f"{re.escape(spelling)}|{self.spellings.pattern}"))
            if spelling
            else self
        )

    def count(self, turns: Sequence[Turn]) -> int:
        return sum(len(self.spellings.findall(p)) for turn in turns for p in turn.parts if isinstance(p, str))

    def place(self, turns: Sequence[Turn], media: Sequence[Part], *, is_list: bool = False) -> list[Turn]:
        """Without any placeholder, the media go before the user's first words.

        Placeholders outside the user's turns count only if the media need them; otherwise they are text.
        """
        users = [index for index, turn in enumerate(turns) if turn.role == "user"]
        placed = list(turns)
        for chosen in (users, range(len(turns))):
            if self.count([turns[index] for index in chosen]) == len(media):
                waiting = list(reversed(media))
                for index in chosen:
                    placed[index] = replace(turns[index], parts=self._fill(turns[index].parts, waiting))
                return placed
        asked = self.count([turns[index] for index in users])
        if asked or not users:
            kind = self.medium
            raise DataError(f"the text has {asked} {kind} placeholders, but the row has {len(media)} {kind}s")
        first = turns[users[0]]
        placed[users[0]] = replace(first, parts=(*media, *first.parts), listed=len(media) * is_list)
        return placed

    def _fill(self, parts: Sequence[Part], waiting: list[Part]) -> tuple[Part, ...]:
        filled: list[Part] = []
        for part in parts:
            first, *rest = self.spellings.split(part) if isinstance(part, str) else [part]
            filled.append(first)
            for text in rest:
                filled += [waiting.pop(), text]
        return join_text(filled)


IMAGE = Placeholder("image", re.compile("<image>|<IMG_CONTEXT>|<ImageHere>|<image_placeholder>"))
VIDEO = Placeholder("video", re.compile("<video>|<VIDEO_CONTEXT>"))


def join_text(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Neighbouring texts as one, and none that is empty."""
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)
