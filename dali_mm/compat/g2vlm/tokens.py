"""Adapts the tokenizer and the special tokens of G2VLM's training script."""

import copy
from collections.abc import Mapping
from typing import Any

from dali_mm.core.tokenizer import Controls
from dali_mm.errors import RecipeError
from dali_mm.text.tokenizer import CONTROL_TOKENS, HuggingFaceTokenizer, encode_as_text

_KEYS = ("bos_token_id", "eos_token_id", "start_of_image", "end_of_image")


def add_special_tokens(tokenizer: Any) -> tuple[Any, dict[str, int], int]:
    """Adds any of the four control tokens that the tokenizer lacks.

    Returns the tokenizer, the ids of the four tokens under G2VLM's names, and the number of tokens added.
    """
    old_size = len(tokenizer)
    tokenizer.add_tokens(list(CONTROL_TOKENS), special_tokens=True)
    ids = {
        key: tokenizer.convert_tokens_to_ids(token) for key, token in zip(_KEYS, CONTROL_TOKENS, strict=True)
    }
    return tokenizer, ids, len(tokenizer) - old_size


class ScriptTokenizer:
    """Wraps the script's tokenizer and its control token ids for ``format: g2vlm``."""

    def __init__(self, tokenizer: Any, special_tokens: Mapping[str, int]) -> None:
        if missing := [key for key in _KEYS if key not in special_tokens]:
            raise RecipeError(
                f"special_tokens: lacks {', '.join(missing)}; pass the ids that add_special_tokens returns"
            )
        self.controls = Controls(*(int(special_tokens[key]) for key in _KEYS))
        self.specials = dict(zip(CONTROL_TOKENS, self.controls, strict=True))
        self._tokenizer = tokenizer
        if hasattr(tokenizer, "added_tokens_decoder"):
            self._tokenizer = HuggingFaceTokenizer(copy.deepcopy(tokenizer))
        self.vocab_size = getattr(self._tokenizer, "vocab_size", 0)

    def allow_in_text(self, reserved: str) -> set[str]:
        """Lets text spell the special tokens that mark no structure, and returns them."""
        is_wrapped = isinstance(self._tokenizer, HuggingFaceTokenizer)
        return self._tokenizer.allow_in_text(reserved) if is_wrapped else set()

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the token ids of a text. The text of a control token is encoded as ordinary text."""
        return encode_as_text(self._tokenizer.encode, text, set(self.controls))
