"""Tells the special tokens that give a conversation its structure from those that are words of its text."""

import re
from collections.abc import Iterable

_MARKER = re.compile(
    r"im_|turn|header|eo[tms]|bos|inst\b|sys|user|human|assistant|bot\b|model|role|message|channel|observation"
    r"|of_?text|of.sentence|of_utterance|\A<[|/]?(?:s|start|end|return|call|pad|unk|sep|cls|mask|sop|eop)\|?>|gmask"
    r"|im(?:a?ge?)(?![a-z])|pic|patch|slice|tile|row_\d|video|vision|frame|audio|media|[bes]o[iva](?![a-z])"
    r"|tool|function|python_tag|\[args\]",
    re.IGNORECASE,
)
"""The usual names of the tokens that mark turns, the ends of a sequence, media and tools."""
_OF_ANSWERS = re.compile(
    r"<\|?/?(?:think|answer|(?:(?:begin|end)_of_)?box|(?:object_)?ref|quad|point)\w*\|?>"
)
"""Tokens that a model writes in its answers, although its chat template may spell them too."""


def text_tokens(specials: Iterable[str], reserved: str) -> set[str]:
    """Returns the special tokens that a row's text may spell. None that ``reserved`` spells is among them."""
    return {
        token
        for token in specials
        if _OF_ANSWERS.fullmatch(token) or not (token in reserved or _MARKER.search(token))
    }
