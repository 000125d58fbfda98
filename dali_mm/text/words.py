"""Tokenises text word by word from a cache, for tokenizers whose tokens never reach across a word's start.

The library splits a text by a regular expression and looks each piece up in a cache of its own, which takes
about ten times as long as this lookup does. A Python dict is slower too.
"""

import json
import re
from itertools import chain
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.util.compiled import brief_kernel, inlined_part

_SLOTS, _ENTRY_NUMBERS = 1 << 18, 1 << 21
"""The table starts with a hash table of entries' places. An entry has the number of a word's bytes, that of
its ids, and then both. A word has the space before it."""
_END, _WORDS, _HEAD = _SLOTS, _SLOTS + 1, 2
"""Between the slots and the entries are the place of the next entry, and their number."""
_NO_WORDS = np.empty(0, np.int32)
_SPACE = ord(" ")
_UNCACHED_CHARACTERS = 100_000
"""The first texts go to the library, so that a first batch does not wait for the kernel to compile."""
_MAX_MEAN_LENGTH = 20
"""Text with longer words than this on average, such as Chinese, goes to the library whole."""
_BEFORE_WORD = re.compile(r" (?<=\S )")
_TRIAL_PIECES = (
    *"aZé中٣7.,'\"-_/<([\n\n\r\t\u00a0\u0301\U0001f600",
    " ",
    " ",
    " ",
    "'s",
    "the",
    "1234",
    "of",
    "...",
)


class WordCache:
    """Gives the ids that ``backend``, a ``tokenizers.Tokenizer``, gives. Any thread may call it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._uncached = _UNCACHED_CHARACTERS
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return WordCache, (self._backend,)

    @staticmethod
    def suits(backend: Any) -> bool:
        """Returns whether the tokenizer always ends a token before the space that follows a word."""
        from tokenizers import models, normalizers

        if (
            not isinstance(backend.model, models.BPE)
            or backend.model.dropout
            or backend.pre_tokenizer is None
        ):
            return False
        if not isinstance(backend.normalizer, normalizers.NFC | None):
            return False
        added = (token for token in backend.get_added_tokens_decoder().values() if not token.special)
        if any(token.lstrip or token.rstrip or token.single_word or " " in token.content for token in added):
            return False
        splitter = json.loads(backend.pre_tokenizer.__getstate__())
        for step in splitter.get("pretokenizers", [splitter]):
            if step["type"] not in ("ByteLevel", "Split", "Digits") or step.get("add_prefix_space"):
                return False

        def pieces(text: str) -> list[str]:
            return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

        text = "".join(Random(0).choices(_TRIAL_PIECES, k=6000))
        first, *later = _BEFORE_WORD.split(text)
        return pieces(text) == [*pieces(first), *chain.from_iterable(pieces(f" {word}") for word in later)]

    def clear(self) -> None:
        """Forgets all words, as it must when the tokenizer changes."""
        self._table = np.zeros(_SLOTS + _ENTRY_NUMBERS, np.int32)
        self._table[_END] = _SLOTS + _HEAD

    def encode(self, text: str) -> list[int] | None:
        """Returns the ids of the text, or None if the library is to encode it."""
        if self._uncached > 0:
            self._uncached -= len(text)
            return None
        if len(text) > _MAX_MEAN_LENGTH * (text.count(" ") + 1):
            return None
        data = text.encode()
        letters, out = np.frombuffer(data, np.uint8), np.empty(2 * len(data) + 2, np.int32)
        if (count := _look_up(letters, self._table, _NO_WORDS, out)) < 0:
            new = self._new_words(data, out[: -2 * count].tolist())
            words, end = self._table[_WORDS] - count, self._table[_END] + len(new) + len(data)
            if words > _SLOTS // 2 or end > len(self._table):
                self.clear()
            count = _look_up(letters, self._table, new, out)
        return out[:count].tolist() if count > 0 else None

    def _new_words(self, data: bytes, edges: list[int]) -> NDArray[np.int32]:
        """Returns the start, the number of ids and the ids of each word between a pair of edges."""
        starts = edges[::2]
        texts = [data[start:stop].decode() for start, stop in zip(starts, edges[1::2], strict=True)]
        (encoding,) = self._backend.encode_batch([texts], is_pretokenized=True, add_special_tokens=False)
        words = [[start, 0] for start in starts]
        for id_, number in zip(encoding.ids, encoding.word_ids, strict=True):
            words[number].append(id_)
            words[number][1] += 1
        return np.array([*chain(*words)], np.int32)


@brief_kernel
def _look_up(
    text: NDArray[np.uint8], table: NDArray[np.int32], new: NDArray[np.int32], out: NDArray[np.int32]
) -> int:
    """Fills ``out`` with the text's ids and returns their number, or 0 if they do not fit.

    Words that are in ``new`` are added to the table. If others are missing, ``out`` gets the start and the
    stop of each, and their negated number is returned.
    """
    start = count = missing = given = 0
    while start < len(text):
        stop, slot = _word_at(text, start, table)
        entry, length = np.int64(table[slot]), stop - start
        while given < len(new) and new[given] < start:
            given += 2 + new[given + 1]
        if not entry and given < len(new) and new[given] == start:
            entry, ids = np.int64(table[_END]), new[given + 1]
            if entry + 2 + length + ids > len(table) or table[_WORDS] >= _SLOTS // 2:
                return 0
            table[slot], table[entry], table[entry + 1] = entry, length, ids
            table[_END], table[_WORDS] = entry + 2 + length + ids, table[_WORDS] + 1
            for place in range(length + ids):
                table[entry + 2 + place] = (
                    text[start + place] if place < length else new[given + 2 + place - length]
                )
        if not entry:
            out[2 * missing], out[2 * missing + 1], missing = start, stop, missing + 1
        elif not missing:
            if count + table[entry + 1] > len(out):
                return 0
            for place in range(table[entry + 1]):
                out[count], count = table[entry + 2 + length + place], count + 1
        start = stop
    return -missing if missing else count


@inlined_part
def _word_at(text: NDArray[np.uint8], start: int, table: NDArray[np.int32]) -> tuple[int, int]:
    """Returns the stop of the word that starts there, and its slot, which is empty if the word is new."""
    stop, hashed = start + 1, np.int64(text[start])
    while stop < len(text) and (text[stop] != _SPACE or not _ends_word(text, stop)):
        hashed, stop = (hashed * 0x01000193 ^ text[stop]) & 0xFFFFFFFF, stop + 1
    slot = hashed * 0x2545F491 >> 24 & _SLOTS - 1
    while table[slot]:
        entry = table[slot]
        same = table[entry] == stop - start
        for place in range(stop - start if same else 0):
            same &= table[entry + 2 + place] == text[start + place]
        if same:
            break
        slot = slot + 1 & _SLOTS - 1
    return stop, int(slot)


@inlined_part
def _ends_word(text: NDArray[np.uint8], stop: int) -> bool:
    """Returns whether the character before ``stop`` is surely no white space, which few blocks have."""
    if text[stop - 1] < 0x80:
        return bool(text[stop - 1] > _SPACE)
    second = text[stop - 2]
    is_near_spaces = stop > 2 and 0xE1 <= text[stop - 3] <= 0xE3 and (second <= 0x81 or second == 0x9A)
    return not (second == 0xC2 or is_near_spaces)
