"""Puts each image or video of a conversation at its placeholder."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Turn
from dali_mm.errors import DataError

_NUMBERED = {
    "image": re.compile(r"<\|?(?i:image|img)[ _-]?(\d{1,4})\|?>"),
    "video": re.compile(r"<\|?(?i:video)[ _-]?(\d{1,4})\|?>"),
}
_OF_MODELS = {
    "image": re.compile(
        r"<\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>|<\|begin_of_image\|>(?:<\|image\|>)+<\|end_of_image\|>"
        r"|<\|image_pad\|>|<\|image\|>|<start_of_image>|\[IMG\]"
    ),
    "video": re.compile(
        r"<\|vision_start\|>(?:<\|video_pad\|>)+<\|vision_end\|>|<\|begin_of_video\|><\|video\|><\|end_of_video\|>"
        r"|<\|video_pad\|>|<\|video\|>"
    ),
}
"""What the chat templates of Qwen-VL, GLM, Gemma and Mistral write for a picture or a video."""
_LIKE_A_PLACEHOLDER = re.compile(
    r"<\|?(?i:image|img|video|audio|pic|picture|photo)(?:[ _-]?\d{1,4})?\|?>|\[(?i:image|img)\d{0,4}\]"
    r"|<ref-object>|<bbox>"
)
"""Text that some dataset uses in the place of a picture, a video, a sound or an object."""


@dataclass(frozen=True, slots=True)
class TurnWithList(Turn):
    """A turn that begins with pictures which the row gave as a list, and not at placeholders."""

    listed: int = 0
    """The number of those pictures."""

    @classmethod
    def of(cls, turn: Turn, listed: int) -> Turn:
        """Returns the turn with that many listed pictures. Without any, it is a plain turn."""
        values = {field.name: getattr(turn, field.name) for field in fields(Turn)}
        return cls(**values, listed=listed) if listed else Turn(**values)


def listed_count(turn: Turn) -> int:
    """Returns the number of a turn's leading pictures that the row gave as a list."""
    return turn.listed if isinstance(turn, TurnWithList) else 0


@dataclass(frozen=True, slots=True)
class Placeholder:
    """The text that marks where an image or a video goes in a conversation, in all its spellings."""

    medium: str
    spellings: re.Pattern[str]
    initial: str = "<"
    """The character with which a source's own spelling begins. All others begin with ``<``."""

    @property
    def text(self) -> str:
        """Returns the standard spelling, such as ``<image>``."""
        return f"<{self.medium}>"

    @property
    def numbered(self) -> re.Pattern[str]:
        """Returns the pattern of the spellings with a number, such as ``<image 1>``."""
        return _NUMBERED[self.medium]

    def with_spelling(self, spelling: str | None) -> "Placeholder":
        """Returns a placeholder that also matches ``spelling``, or this one if ``spelling`` is not set."""
        if not spelling:
            return self
        spellings = re.compile(f"{re.escape(spelling)}|{self.spellings.pattern}")
        return replace(self, spellings=spellings, initial=spelling[0])

    def may_be_in(self, text: str) -> bool:
        """Returns False for most texts without any spelling, in a fraction of the time of a search."""
        return "<" in text or self.initial in text

    def count(self, turns: Sequence[Turn]) -> int:
        """Returns how many times the placeholder occurs in the text of the turns."""
        text = "\0".join([part for turn in turns for part in turn.parts if isinstance(part, str)])
        return len(self.spellings.findall(text)) if self.may_be_in(text) else 0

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
                    if remaining_media:
                        parts = self._fill(turns[index].parts, remaining_media)
                        filled_turns[index] = replace(turns[index], parts=parts)
                return filled_turns
        placeholder_count = self.count([turns[index] for index in user_indexes])
        if placeholder_count or not user_indexes:
            raise DataError(
                f"the text has {placeholder_count} {self.medium} placeholders, "
                f"but the row has {len(media)} {self.medium}s"
            )
        first = turns[user_indexes[0]]
        first = replace(first, parts=(*media, *first.parts))
        filled_turns[user_indexes[0]] = TurnWithList.of(first, len(media) if is_list else 0)
        return filled_turns

    def fill(self, turns: Sequence[Turn], parts: Sequence[Part]) -> list[Turn]:
        """Returns the turns with every placeholder replaced by the next of ``parts``, which are as many."""
        remaining = list(reversed(parts))
        return [replace(turn, parts=self._fill(turn.parts, remaining)) for turn in turns]

    def from_models_spellings(self, turns: list[Turn], count: int) -> list[Turn]:
        """Returns the turns with plain placeholders, if a model's spelling marks each of ``count`` media."""
        if not count or self.count(turns):
            return turns
        replaced = with_prompts_changed(turns, lambda text: _OF_MODELS[self.medium].sub(self.text, text))
        return replaced if self.count(replaced) == count else turns

    def without_numbers(self, turns: list[Turn], count: int) -> tuple[list[Turn], Sequence[int]]:
        """Replaces numbered placeholders such as ``<image 2>`` by plain ones, in a row with ``count`` media.

        Returns the new turns, and the index of the medium for each placeholder. Numbers start at 0 or at 1.
        A number that is mentioned again stays text, and so do all numbers beside plain placeholders.
        """
        numbers: dict[int, None] = {}

        def plain(match: re.Match[str]) -> str:
            is_new = int(match[1]) not in numbers
            numbers[int(match[1])] = None
            return self.text if is_new else match[0]

        if not count or self.count(turns):
            return turns, range(count)
        replaced = with_prompts_changed(turns, lambda text: self.numbered.sub(plain, text))
        if not numbers:
            return turns, range(count)
        first = min(1, *numbers)
        if sorted(numbers) != list(range(first, first + count)):
            raise DataError(
                f"the text has placeholders for the {self.medium}s {sorted(numbers)!r:.60}, "
                f"but the row has {count} {self.medium}s"
            )
        return replaced, [number - first for number in numbers]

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


def with_prompts_changed(turns: Sequence[Turn], change: Callable[[str], str]) -> list[Turn]:
    """Returns the turns with ``change`` applied to all text outside the answers."""
    changed = list(turns)
    for index, turn in enumerate(turns):
        if turn.role != "assistant":
            parts = tuple(change(part) if isinstance(part, str) else part for part in turn.parts)
            changed[index] = replace(turn, parts=parts)
    return changed


def leftover_placeholders(turns: Sequence[Turn], *placeholders: Placeholder) -> list[Notice]:
    """Returns a notice if the text of the turns still holds one of ``placeholders``, or anything like one."""
    texts = [part for turn in turns for part in (*turn.parts, turn.reasoning) if isinstance(part, str)]
    text = "\n".join(texts)
    if "[" not in text and not any(placeholder.may_be_in(text) for placeholder in placeholders):
        return []
    for pattern in (_LIKE_A_PLACEHOLDER, *(placeholder.spellings for placeholder in placeholders)):
        # An answer may write its own coordinates between a pair of <bbox> tags.
        spellings = set(pattern.findall(text))
        if spellings and "</bbox>" in text:
            spellings.discard("<bbox>")
        if spellings:
            message = (
                f"A row's text holds {min(spellings)!r}, which looks like a placeholder but stays text, "
                "because nothing in the row goes there. The row may lack its file or its 'objects', have "
                "them under a key that is not read, or need the source's `image_placeholder`."
            )
            return [Notice("leftover placeholder", message)]
    return []


def join_text(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Returns the parts with adjacent strings concatenated and empty strings removed."""
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)
