"""Tokenises the text that a processor writes in place of a picture or a video."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dali_mm.core.segments import Segment
from dali_mm.text.pieces import Piece
from dali_mm.text.row_text import spellings_pattern

_CACHED_OUTLINES = 256


class MediaTokens(NamedTuple):
    """The ids from the first control token of a picture or video to its last, and the text around them.

    That text is left as text, because its tokens can merge with those of the conversation.
    """

    before: str
    ids: tuple[int, ...]
    after: str

    def around(self, segment: Segment) -> list[Piece | Segment]:
        """Returns the segment with the text before and after it."""
        parts: list[Piece | Segment] = [Piece(self.before, False), segment, Piece(self.after, False)]
        return [part for part in parts if isinstance(part, Segment) or part.value]


class MediaText:
    """Tokenises texts that mostly repeat a slot token, at a small part of the tokenizer's cost.

    Each run of slots is cut to one slot. Pictures of thousands of sizes then share a few such outlines, and
    only those go to the tokenizer.
    """

    def __init__(self, tokenizer: Any, slots: Sequence[str], controls: Sequence[str]) -> None:
        """Takes the processor's tokenizer, its slot tokens, and the spellings of all its control tokens."""
        self._tokenizer = tokenizer
        self._slot_ids = set(tokenizer.convert_tokens_to_ids(list(slots)))
        self._runs = re.compile("|".join(f"({slot})(?:{slot})*" for slot in map(re.escape, slots)))
        self.controls = spellings_pattern(controls)
        self._cached_outline = lru_cache(_CACHED_OUTLINES)(self._outline)

    def tokens(self, text: str) -> MediaTokens:
        """Returns the tokens that the processor's tokenizer would make of the text."""
        run_lengths: list[int] = []

        def first_slot(run: re.Match[str]) -> str:
            slot = run[run.lastindex or 0]
            run_lengths.append((run.end() - run.start()) // len(slot))
            return slot

        outline = self._cached_outline(self._runs.sub(first_slot, text))
        lengths = iter(run_lengths)
        ids: list[int] = []
        for id_ in outline.ids:
            ids += [id_] * (next(lengths) if id_ in self._slot_ids else 1)
        return outline._replace(ids=tuple(ids))

    def _outline(self, text: str) -> MediaTokens:
        controls = list(self.controls.finditer(text))
        start, stop = controls[0].start(), controls[-1].end()
        ids = self._tokenizer.encode(text[start:stop], add_special_tokens=False, split_special_tokens=False)
        return MediaTokens(text[:start], tuple(ids), text[stop:])
