"""Tokenises text word by word from a cache, for tokenizers whose tokens never reach across a word's start.

The library splits a text by a regular expression and looks each piece up in a cache of its own, which takes
about ten times as long as this lookup does.
"""

import json
import re
from array import array
from itertools import chain
from random import Random
from typing import Any

_MAX_WORDS = 1 << 17
_MAX_WORD_LENGTH = 40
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
        self._first: dict[str, bytes] = {}
        self._later: dict[str, bytes] = {}
        """The ids of each word with the space before it. A word ends with a character that is not a space.

        They are packed, because lists of integers lie scattered and miss the processor's caches.
        """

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
        self._first, self._later = {}, {}

    def encode(self, text: str) -> tuple[int, ...] | None:
        """Returns the ids of the text, or None if it has too few spaces to gain from the cache."""
        words = text.split(" ")
        if len(text) > _MAX_MEAN_LENGTH * len(words):
            return None
        found: list[Any] = list(map(self._later.get, words))
        found[0] = self._first.get(words[0])
        if not all(found):
            found = self._with_new_words(_BEFORE_WORD.split(text))
        return tuple(array("I", b"".join(found)))

    def _with_new_words(self, words: list[str]) -> list[Any]:
        """Returns the ids of each word, and caches those that were missing."""
        if len(self._first) + len(self._later) > _MAX_WORDS:
            self.clear()
        first, later = self._first, self._later
        found: list[Any] = list(map(later.get, words))
        found[0] = first.get(words[0])
        if missing := [index for index, ids in enumerate(found) if ids is None]:
            texts = [f" {words[index]}" if index else words[0] for index in missing]
            (encoding,) = self._backend.encode_batch([texts], is_pretokenized=True, add_special_tokens=False)
            new = [array("I") for _ in missing]
            for id_, number in zip(encoding.ids, encoding.word_ids, strict=True):
                new[number].append(id_)
            for index, ids in zip(missing, new, strict=True):
                word, found[index] = words[index], ids.tobytes()
                if 0 < len(word) <= _MAX_WORD_LENGTH and not word[-1].isspace():
                    (later if index else first)[word] = found[index]
        return found
