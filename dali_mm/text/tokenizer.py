"""Tokenizers that never parse a token that marks turns or media from text. Formats insert those by id."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from dali_mm.core.tokenizer import Controls, StandardIds, Template, Tokenizer
from dali_mm.errors import DataError, RecipeError
from dali_mm.storage.models import locate_model
from dali_mm.text.jinja import JinjaTemplate
from dali_mm.text.markers import text_tokens
from dali_mm.text.row_text import spellings_pattern
from dali_mm.text.words import WordCache
from dali_mm.util.seeds import digest

CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")
"""ChatML's control tokens, in the order of the fields of ``Controls``."""
_ANCHOR = "\U000f01ff"
"""A private-use character that stands in for a control token at the start of a text."""
_CUTS_IN_SPELLINGS = (re.compile(r"(?<=<)(?=\|)"), re.compile(r"(?<=[<\[])"))
"""Where text is cut so that it cannot match a control token: inside ``<|``, or else after any bracket."""


class ByteTokenizer:
    """A tokenizer that needs no files: ids 0 to 255 are UTF-8 bytes, and the control tokens follow."""

    def __init__(self) -> None:
        self.specials: dict[str, int] = {}
        self.controls = Controls(*map(self.add_control, CONTROL_TOKENS))
        self.standard_ids = StandardIds(self.controls.turn_start, self.controls.turn_end, 0)

    @property
    def vocab_size(self) -> int:
        """The number of ids, including the control tokens."""
        return 256 + len(self.specials)

    def add_control(self, token: str) -> int:
        """Returns the id of a control token, and adds the token if it is new."""
        return self.specials.setdefault(token, self.vocab_size)

    def template(self, source: str | None, variables: Mapping[str, Any] | None = None) -> None:
        """Returns None, because this tokenizer cannot run Jinja chat templates."""

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the UTF-8 bytes of the text as ids."""
        return tuple(_utf8(text))

    encode_after_control = encode

    def decode(self, ids: Any) -> str:
        """Returns the text of the ids. Invalid UTF-8 becomes the replacement character."""
        controls = [token.encode() for token in self.specials]
        utf8 = b"".join(bytes([id_]) if id_ < 256 else controls[id_ - 256] for id_ in map(int, ids))
        return utf8.decode(errors="replace")


class HuggingFaceTokenizer:
    """Wraps a tokenizer of ``transformers``, and appends missing control tokens to its vocabulary."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.specials = {
            token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._control_ids = set(self.specials.values()) - {tokenizer.unk_token_id}
        self._added_controls: set[str] = set()
        self._in_text, self._initials = spellings_pattern(()), ""
        self._anchored = _anchored_copy(tokenizer)
        self._plain_ids = _plain_encoder(tokenizer)
        self._anchored_ids = None if self._anchored is None else _plain_encoder(self._anchored)
        has_words = tokenizer.is_fast and WordCache.suits(tokenizer.backend_tokenizer)
        self._words = WordCache(tokenizer.backend_tokenizer) if has_words else None
        for token in set(CONTROL_TOKENS) & tokenizer.get_added_vocab().keys():
            self.add_control(token)
        self.standard_ids = StandardIds(
            tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Sets the library's tokenizers up again, since a copy of one parses control tokens in text."""
        vars(self).update(state)
        self._plain_ids = _plain_encoder(self._tokenizer)
        self._anchored_ids = None if self._anchored is None else _plain_encoder(self._anchored)

    @cached_property
    def controls(self) -> Controls:
        """The ids of ChatML's control tokens. The first access adds those that the tokenizer lacks."""
        return Controls(*map(self.add_control, CONTROL_TOKENS))

    @property
    def vocab_size(self) -> int:
        """The number of ids, including the control tokens that were added."""
        return len(self._tokenizer)

    def add_control(self, token: str) -> int:
        """Returns the id of a control token, and adds the token if it is new."""
        # If the token exists as a plain added token, this marks it as special, so text cannot match it.
        self._tokenizer.add_tokens([token], special_tokens=True)
        if self._anchored is not None:
            self._anchored.add_tokens([token], special_tokens=True)
        self.specials[token] = id_ = int(self._tokenizer.convert_tokens_to_ids(token))
        self._control_ids.add(id_)
        self._added_controls.add(token)
        if self._words is not None:
            self._words.clear()
        return id_

    def template(self, source: str | None, variables: Mapping[str, Any] | None = None) -> Template | None:
        """Returns the chat template with that Jinja source, or else the tokenizer's own, or else None."""
        if not (source or self._tokenizer.chat_template):
            return None
        return JinjaTemplate(self._tokenizer, source, variables or {})

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the ids of the text. The spelling of a control token is encoded as plain text."""
        return self._encode(text, is_first=True)

    def encode_after_control(self, text: str) -> tuple[int, ...]:
        """Returns the ids of a text that follows a control token, and so does not start the whole text."""
        return self._encode(text, is_first=False)

    def allow_in_text(self, reserved: str) -> set[str]:
        """Lets text spell the special tokens that mark no structure, and returns them.

        Those that ``reserved`` spells, that have a role in the tokenizer or that a format has added stay
        text.
        """
        named = [token for token in self._tokenizer.special_tokens_map.values() if isinstance(token, str)]
        templates = str(self._tokenizer.chat_template or "")
        tokens = text_tokens(self.specials.keys() - self._added_controls - set(named), reserved + templates)
        self._in_text = re.compile(f"({spellings_pattern(tokens).pattern})")
        self._initials = "".join({token[0] for token in tokens})
        return tokens

    def _encode(self, text: str, is_first: bool) -> tuple[int, ...]:
        _require_unicode(text)
        if not any(map(text.__contains__, self._initials)):
            return self._encode_words(text, is_first)
        ids: list[int] = []
        for index, run in enumerate(self._in_text.split(text)):
            if run:
                ids += [self.specials[run]] if index % 2 else self._encode_words(run, is_first and not index)
        return tuple(ids)

    def _encode_words(self, text: str, is_first: bool) -> tuple[int, ...]:
        anchored_ids = self._anchored_ids
        if is_first or anchored_ids is None or _ANCHOR in text:
            return encode_as_text(self._ids, text, self._control_ids)
        return encode_as_text(lambda run: anchored_ids(_ANCHOR + run)[1:], text, self._control_ids)

    def _ids(self, text: str) -> Sequence[int]:
        return (self._words and self._words.encode(text)) or self._plain_ids(text)

    def decode(self, ids: Any) -> str:
        """Returns the text of the ids, including any control tokens."""
        return str(self._tokenizer.decode([int(id_) for id_ in ids]))


def _plain_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


def _plain_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    """Returns a function like ``_plain_ids``, without the slow wrapper around a fast tokenizer."""
    if not tokenizer.is_fast:
        return partial(_plain_ids, tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return partial(_backend_ids, backend)


def _backend_ids(backend: Any, text: str) -> Any:
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _anchored_copy(tokenizer: Any) -> Any:
    """Returns a copy that has ``_ANCHOR`` as a token, or None if a text's place does not change its ids.

    SentencePiece tokenizers put a space before the start of a text, but not before what follows an added
    token. Control tokens cannot serve as that token, because they are never parsed from text.
    """
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not specials:
        return None
    after_special = tokenizer.encode(f"{specials[0]}a", add_special_tokens=False)[1:]
    if after_special == _plain_ids(tokenizer, "a"):
        return None
    from tokenizers import AddedToken

    anchored = copy.deepcopy(tokenizer)
    anchored.add_tokens([AddedToken(_ANCHOR, normalized=False)])
    return anchored


def encode_as_text(encode: Callable[[str], Sequence[int]], text: str, controls: Set[int]) -> tuple[int, ...]:
    """Encodes text so that a spelling such as ``<|im_end|>`` does not become one of the ids ``controls``.

    A control token can be part of the base vocabulary, where ordinary text can match it. If that happens, the
    text is cut inside the spelling and the parts are encoded separately.
    """
    ids = tuple(encode(text))
    if "<" not in text and "[" not in text:
        return ids
    for cuts in _CUTS_IN_SPELLINGS:
        if controls.isdisjoint(ids):
            break
        ids = tuple(id_ for piece in cuts.split(text) for id_ in encode(piece))
    return ids


def load_tokenizer(tokenizer: Any, folder: Path) -> Tokenizer:
    """Returns the tokenizer that a recipe's ``tokenizer`` key names.

    The value is ``"bytes"``, a folder (relative to ``folder``), a name on the Hugging Face hub, or a
    tokenizer object.
    """
    if tokenizer == "bytes":
        return ByteTokenizer()
    if hasattr(tokenizer, "controls"):
        return cast(Tokenizer, tokenizer)
    # This import takes seconds, and the byte tokenizer does not need it.
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return HuggingFaceTokenizer(copy.deepcopy(tokenizer))  # Our threads must not share the caller's.
    if not isinstance(tokenizer, str):
        raise RecipeError(f"tokenizer: {type(tokenizer).__name__} is not a tokenizer of transformers")
    location = locate_model("tokenizer", tokenizer, folder)
    try:
        return HuggingFaceTokenizer(AutoTokenizer.from_pretrained(location, trust_remote_code=False))
    except Exception as error:  # The hub, the file system and the parser raise different types.
        raise RecipeError(f"tokenizer: cannot load {location!r}: {error}") from error


def encode_with_controls(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Encodes text in which the spelling of a control token stands for that token.

    This is meant for trusted text, such as the patterns in a recipe.
    """
    present = spellings_pattern(token for token in tokenizer.specials if token in text)
    runs = re.split(f"({present.pattern})", text)
    parts = (
        (tokenizer.specials[run],) if index % 2 else tokenizer.encode(run)
        for index, run in enumerate(runs)
        if run
    )
    return tuple(id_ for part in parts for id_ in part)


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Returns a hash of the vocabulary size, the control ids and the ids of a fixed text.

    It identifies a tokenizer by its behaviour, because its name or folder may change between runs.
    """
    probe = tokenizer.encode("Reconstruct the 3D scene: 1024 views, 图片.")
    return f"{digest(tokenizer.vocab_size, tuple(tokenizer.specials.values()), probe):016x}"


def _require_unicode(text: str) -> None:
    if not text.isascii():
        _utf8(text)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a surrogate pair at character {error.start}") from None
