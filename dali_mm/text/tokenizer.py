"""Tokenizers in which text stays text: control tokens are placed by id and never parsed from a string."""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from dali_mm.core.tokenizer import Controls, Messages, Template, Tokenizer, UsualIds
from dali_mm.errors import DataError, RecipeError
from dali_mm.storage.models import locate_model
from dali_mm.util.seeds import digest

CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")


class ByteTokenizer:
    """Ids 0 to 255 are UTF-8 bytes; the control tokens follow."""

    def __init__(self) -> None:
        self.specials: dict[str, int] = {}
        self.controls = Controls(*map(self.add_control, CONTROL_TOKENS))
        self.usual = UsualIds(self.controls.turn_start, self.controls.turn_end, 0)

    @property
    def vocab_size(self) -> int:
        return 256 + len(self.specials)

    def add_control(self, token: str) -> int:
        return self.specials.setdefault(token, self.vocab_size)

    def template(self, fallback: str | None) -> None:
        return None

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(_utf8(text))

    def decode(self, ids: Any) -> str:
        controls = [token.encode() for token in self.specials]
        return b"".join(bytes([i]) if i < 256 else controls[i - 256] for i in map(int, ids)).decode(
            errors="replace"
        )


class HuggingFaceTokenizer:
    """A tokenizer of ``transformers``, to whose end the control tokens that it lacks are added."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.specials = {
            token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._guarded = set(self.specials.values()) - {tokenizer.unk_token_id}
        for token in set(CONTROL_TOKENS) & tokenizer.get_added_vocab().keys():
            self.add_control(token)
        self.usual = UsualIds(tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)

    @cached_property
    def controls(self) -> Controls:
        return Controls(*map(self.add_control, CONTROL_TOKENS))

    @property
    def vocab_size(self) -> int:
        return len(self._tokenizer)

    def add_control(self, token: str) -> int:
        # Also marks it as special if it is there as a plain added token, which text would match.
        self._tokenizer.add_tokens([token], special_tokens=True)
        self.specials[token] = id_ = int(self._tokenizer.convert_tokens_to_ids(token))
        self._guarded.add(id_)
        return id_

    def template(self, fallback: str | None) -> Template | None:
        if not (self._tokenizer.chat_template or fallback):
            return None
        source = None if self._tokenizer.chat_template else fallback

        def render(messages: Messages, opens_answer: bool) -> str:
            try:
                options = {"chat_template": source, "add_generation_prompt": opens_answer}
                return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
            except Exception as error:  # A template may raise anything, and does so to refuse a conversation.
                raise DataError(f"the chat template refuses it: {error}") from error

        return render

    def encode(self, text: str) -> tuple[int, ...]:
        _utf8(text)
        how = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return encode_as_text(partial(self._tokenizer.encode, **how), text, self._guarded)

    def decode(self, ids: Any) -> str:
        return str(self._tokenizer.decode([int(i) for i in ids]))


def encode_as_text(
    encode: Callable[[str], Sequence[int]], text: str, controls: Collection[int]
) -> tuple[int, ...]:
    """A vocabulary itself may spell a control token. Cutting each such spelling apart prevents that."""
    ids = tuple(encode(text))
    if "<|" not in text or not any(id_ in controls for id_ in ids):
        return ids
    return tuple(id_ for piece in re.split(r"(?<=<)(?=\|)", text) for id_ in encode(piece))


def load_tokenizer(given: Any, folder: Path) -> Tokenizer:
    """``bytes``, a folder (relative to ``folder``), a name on the Hugging Face hub, or a tokenizer."""
    if given == "bytes":
        return ByteTokenizer()
    if hasattr(given, "controls"):
        return cast(Tokenizer, given)
    from transformers import AutoTokenizer, PreTrainedTokenizerBase  # Takes seconds; bytes do without.

    if isinstance(given, PreTrainedTokenizerBase):
        return HuggingFaceTokenizer(copy.deepcopy(given))  # Our threads must not share the caller's.
    if not isinstance(given, str):
        raise RecipeError(f"tokenizer: {type(given).__name__} is not a tokenizer of transformers")
    place = locate_model("tokenizer", given, folder)
    try:
        return HuggingFaceTokenizer(AutoTokenizer.from_pretrained(place, trust_remote_code=False))
    except Exception as error:  # The hub, the file system and the parser each have their own types.
        raise RecipeError(f"tokenizer: cannot load {place!r}: {error}") from error


def encode_with_controls(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """For a recipe's own text, in which the spelling of a control token stands for it."""
    present = sorted((token for token in tokenizer.specials if token in text), key=len, reverse=True)
    runs = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    parts = (
        (tokenizer.specials[run],) if i % 2 else tokenizer.encode(run) for i, run in enumerate(runs) if run
    )
    return tuple(id_ for part in parts for id_ in part)


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Tells tokenizers apart by what they do, since a name or folder may change between runs."""
    probe = tokenizer.encode("Reconstruct the 3D scene: 1024 views, 图片.")
    return f"{digest(tokenizer.vocab_size, tuple(tokenizer.specials.values()), probe):016x}"


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a surrogate pair at character {error.start}") from None
