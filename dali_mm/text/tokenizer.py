"""Tokenizers in which text stays text: control tokens are placed by id and never parsed from a string."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dali_mm.core.seeds import digest
from dali_mm.errors import DataError, RecipeError


class Controls(NamedTuple):
    turn_start: int
    turn_end: int
    image_start: int
    image_end: int


CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")


class Tokenizer(Protocol):
    controls: Controls
    vocab_size: int
    """Counts the control tokens, also those that had to be added."""

    def encode(self, text: str) -> tuple[int, ...]: ...

    def decode(self, ids: Any) -> str: ...


class ByteTokenizer:
    """Ids 0 to 255 are UTF-8 bytes; the control tokens follow."""

    def __init__(self) -> None:
        self.controls = Controls(256, 257, 258, 259)
        self.vocab_size = 260

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(_utf8(text))

    def decode(self, ids: Any) -> str:
        pieces = (bytes([i]) if i < 256 else CONTROL_TOKENS[i - 256].encode() for i in map(int, ids))
        return b"".join(pieces).decode(errors="replace")


class HuggingFaceTokenizer:
    """A tokenizer of ``transformers``, with the control tokens added at its end where it lacks them."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer  # Takes seconds, and the byte tokenizer does without.

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub, the file system and the parser each have their own types.
            raise RecipeError(f"tokenizer: cannot load {name!r}: {error}") from error
        # Also marks as special those that are there as plain added tokens, which text would match.
        self._tokenizer.add_tokens(list(CONTROL_TOKENS), special_tokens=True)
        self.controls = Controls(*self._tokenizer.convert_tokens_to_ids(list(CONTROL_TOKENS)))
        self.vocab_size = len(self._tokenizer)

    def encode(self, text: str) -> tuple[int, ...]:
        _utf8(text)
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if len(text) > 1 and not set(self.controls).isdisjoint(ids):
            # The vocabulary itself can spell a control token. Cutting its spelling apart prevents that.
            head, cut, tail = text.partition("<|")
            if cut:
                return self.encode(head + "<") + self.encode("|" + tail)
        return tuple(ids)

    def decode(self, ids: Any) -> str:
        return str(self._tokenizer.decode([int(i) for i in ids]))


def load_tokenizer(name: str, folder: Path) -> Tokenizer:
    """``bytes``, a folder (relative to ``folder``) or a name on the Hugging Face hub."""
    if name == "bytes":
        return ByteTokenizer()
    local = folder / os.path.expanduser(name)
    if os.path.isdir(local):
        return HuggingFaceTokenizer(str(local))
    if name.startswith(("/", ".", "~")) or name.endswith("/"):
        raise RecipeError(f"tokenizer: no such folder: {local}")
    return HuggingFaceTokenizer(name)


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Tells tokenizers apart by what they do, since a name or folder may change between runs."""
    probe = tokenizer.encode("Reconstruct the 3D scene: 1024 views, 图片.")
    return f"{digest(tokenizer.vocab_size, tuple(tokenizer.controls), probe):016x}"


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a surrogate pair at character {error.start}") from None
