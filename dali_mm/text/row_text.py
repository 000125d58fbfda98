"""Finds the text that a row supplies, and the spellings of control tokens in it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dali_mm.core.sample import ObjectName, Turn
from dali_mm.core.tokenizer import Tools


def spellings_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the text of any of the tokens, and prefers the longest."""
    spellings = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def row_strings(turns: Sequence[Turn], tools: Tools = ()) -> list[str]:
    """Returns every string that the row supplies: words, names, reasoning, calls and definitions of tools."""
    strings = list(_json_strings(tools)) if tools else []
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, str):
                strings.append(part)
            elif isinstance(part, ObjectName):
                strings.append(part.text)
        if turn.reasoning or turn.role == "tool":
            strings += filter(None, (turn.reasoning, turn.tool_name, turn.tool_call_id))
        for call in turn.tool_calls:
            strings += _json_strings([call.name, call.id, call.arguments])
    return strings


def _json_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _json_strings([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _json_strings(entry)
