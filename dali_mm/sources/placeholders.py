"""Puts each image or video of a conversation at its placeholder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dali_mm.core.sample import Part, Turn
from dali_mm.errors import DataError


@dataclass(frozen=True, slots=True)
class Placeholder:
    """The text that marks where an image or a video goes in a conversation, in all its spellings."""

    medium: str
    spellings: re.Pattern[str]

    @property
    def text(self) -> str:
        """Returns the standard spelling, such as ``<image>``."""
        return f"<{self.medium}>"

    def with_spelling(self, spelling: str | None) -> "Placeholder":
        """Returns a placeholder that also matches ``spelling``, or this one if ``spelling`` is not set."""
        if not spelling:
            return self
        return replace(self, spellings=re.compile(f"{re.escape(spelling)}|{self.spellings.pattern}"))

    def count(self, turns: Sequence[Turn]) -> int:
        """Returns how many times the placeholder occurs in the text of the turns."""
        return sum(
            len(self.spellings.findall(part))
            for turn in turns
            for part in turn.parts
            if isinstance(part, str)
        )

    def place(self, turns: Sequence[Turn], media: Sequence[Part], *, is_list: bool = False) -> list[Turn]:
        """Returns the turns with each placeholder replaced by the next of ``media``.

        If there is no placeholder, the media go at the start of the first user turn, and ``is_list`` says
        whether the row gave them as a list. Placeholders outside the user's turns count only if the media
        need them; otherwise they stay as text.
        """
        user_indexes = [index for index, turn in enumerate(turns) if turn.role == "user"]
        filled_turns = list(turns)
        for turn_indexes in (user_indexes, range(len(turns))):
            if self.count([turns[index] for index in turn_indexes]) == len(media):
                remaining_media = list(reversed(media))
                for index in turn_indexes:
                    filled_turns[index] = replace(
                        turns[index], parts=self._fill(turns[index].parts, remaining_media)
                    )
                return filled_turns
        placeholder_count = self.count([turns[index] for index in user_indexes])
        if placeholder_count or not user_indexes:
            raise DataError(
                f"the text has {placeholder_count} {self.medium} placeholders, "
                f"but the row has {len(media)} {self.medium}s"
            )
        first = turns[user_indexes[0]]
        listed = len(media) if is_list else 0
        filled_turns[user_indexes[0]] = replace(first, parts=(*media, *first.parts), listed=listed)
        return filled_turns

    def _fill(self, parts: Sequence[Part], remaining_media: list[Part]) -> tuple[Part, ...]:
        filled: list[Part] = []
        for part in parts:
            first, *rest = self.spellings.split(part) if isinstance(part, str) else [part]
            filled.append(first)
            for text in rest:
                filled += [remaining_media.pop(), text]
        return join_text(filled)


IMAGE = Placeholder("image", re.compile("<image>|<IMG_CONTEXT>|<ImageHere>|<image_placeholder>"))
"""The placeholder of an image, in the spellings that common datasets use."""
VIDEO = Placeholder("video", re.compile("<video>|<VIDEO_CONTEXT>"))
"""The placeholder of a video, in the spellings that common datasets use."""


def join_text(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Returns the parts with adjacent strings concatenated and empty strings removed."""
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)
