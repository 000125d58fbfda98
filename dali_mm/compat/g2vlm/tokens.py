"""The script's tokenizer and its special tokens."""

import copy
from collections.abc import Mapping
from typing import Any

from dali_mm.core.tokenizer import Controls
from dali_mm.errors import RecipeError
from dali_mm.text.tokenizer import CONTROL_TOKENS, HuggingFaceTokenizer, encode_as_text

_KEYS = ("bos_token_id", "eos_token_id", "start_of_image", "end_of_image")


def add_special_tokens(tokenizer: Any) -> tuple[Any, dict[str, int], int]:
    """Adds those of the four control tokens that are missing. Gives their ids, and how many were new."""
    before = len(tokenizer)
    tokenizer.add_tokens(list(CONTROL_TOKENS), special_tokens=True)
    ids = {
        key: tokenizer.convert_tokens_to_ids(token) for key, token in zip(_KEYS, CONTROL_TOKENS, strict=True)
    }
    return tokenizer, ids, len(tokenizer) - before


class ScriptTokenizer:
    """What ``format: g2vlm`` asks of a tokenizer, with the control ids that the script gives."""

    def __init__(self, tokenizer: Any, special_tokens: Mapping[str, int]) -> None:
        if missing := [key for key in _KEYS if key not in special_tokens]:
            raise RecipeError(f"special_tokens: lacks {', '.join(missing)}; see add_special_tokens")
        self.controls = Controls(*(int(special_tokens[key]) for key in _KEYS))
        self.specials = dict(zip(CONTROL_TOKENS, self.controls, strict=True))
        self._inner = tokenizer
        if hasattr(tokenizer, "added_tokens_decoder"):
            self._inner = HuggingFaceTokenizer(copy.deepcopy(tokenizer))
        self.vocab_size = getattr(self._inner, "vocab_size", 0)

    def encode(self, text: str) -> tuple[int, ...]:
        return encode_as_text(self._inner.encode, text, self.controls)
