"""Reads the definitions of tools and the calls to them, in the OpenAI, Anthropic and ShareGPT styles."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.core.sample import ToolCall, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.fields import as_json_data, parse_literal
from dali_mm.sources.rows.keys import present, take, unread_keys

_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_OPENING_TAG, _CLOSING_TAG = "<tool_call>", "</tool_call>"


def take_tools(row: dict[str, Any]) -> tuple[Mapping[str, Any], ...]:
    """Removes the definitions of tools from a row, and returns them in OpenAI's form."""
    row.pop("parallel_tool_calls", None)  # It is a setting for OpenAI's server, and the calls speak for it.
    return tuple(map(_tool, _objects(take(row, ("tools", "functions")), "tools")))


def _tool(entry: dict[str, Any]) -> Mapping[str, Any]:
    tool = present(entry)
    kind = tool.pop("type", "function")
    if kind != "function":
        raise DataError(f"tools of type {kind!r:.40} are not supported", Reason.UNSUPPORTED)
    function = tool.pop("function") if "function" in tool else tool
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise DataError(f"each of 'tools' needs a name, but one is {entry!r:.60}")
    definition = {
        "parameters" if key == "input_schema" else key: value for key, value in present(function).items()
    }
    if isinstance(definition.get("parameters"), str):
        definition["parameters"] = parse_literal("parameters", definition["parameters"] or "{}")
    beside = {} if function is tool else tool
    wrapped: Mapping[str, Any] = as_json_data({"type": kind, "function": definition, **beside}, "'tools'")
    return wrapped


def calls_of(value: Any, notices: list[Notice]) -> list[ToolCall]:
    """Returns the calls in one call or a list of calls. Either may be given as JSON text."""
    return [_call(entry, notices) for entry in _objects(value, "tool_calls")]


def calls_in_text(text: str, notices: list[Notice]) -> tuple[str, list[ToolCall]]:
    """Returns the words and the calls in the text of a turn whose speaker is ``function_call``.

    The calls are JSON. They may be inside ``<tool_call>`` tags, and may follow a ``<think>`` block.
    """
    thought = _THOUGHT.match(text)
    words, rest = (thought[0], text[thought.end() :]) if thought else ("", text)
    if rest.lstrip().startswith(("{", "[")) or _OPENING_TAG not in rest:
        return words, calls_of(rest, notices)
    before, *tagged = rest.split(_OPENING_TAG)
    bodies = [body.strip().removesuffix(_CLOSING_TAG) for body in tagged]
    return words + before, calls_of(bodies, notices)


def _call(entry: dict[str, Any], notices: list[Notice]) -> ToolCall:
    fields = present(entry)
    kind = fields.pop("type", "function")
    if kind not in ("function", "function_call", "tool_call", "tool_use"):
        raise DataError(f"tool calls of type {kind!r:.40} are not supported", Reason.UNSUPPORTED)
    if isinstance(fields.get("function"), dict):
        fields |= present(fields.pop("function"))
    name, call_id = fields.pop("name", None), take(fields, ("call_id", "id"))
    key = next((key for key in ("arguments", "parameters", "input", "args") if key in fields), "arguments")
    arguments = fields.pop(key, {})
    if isinstance(arguments, str):
        arguments = parse_literal(key, arguments) if arguments.strip() else {}
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise DataError(f"a tool call needs a name and an object of arguments, not {entry!r:.80}")
    notices += unread_keys(fields, "a tool call")
    return ToolCall(name, as_json_data(arguments, repr(key)), None if call_id is None else str(call_id))


def _objects(value: Any, key: str) -> list[dict[str, Any]]:
    """Returns the objects in a value that is one of them or a list. Any level may be given as text."""
    if isinstance(value, str):
        value = parse_literal(key, value)
    if value is None:
        return []
    objects = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        parsed = parse_literal(key, entry) if isinstance(entry, str) else entry
        objects += parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(entry, dict) for entry in objects):
        raise DataError(f"{key!r} must hold objects, not {value!r:.60}")
    return objects


def with_results_linked(turns: Sequence[Turn]) -> list[Turn]:
    """Returns the turns with each tool result given the name and id of its call, where it lacks them.

    A result belongs to the first unanswered call that agrees with whichever of the two it has.
    """
    linked = []
    unanswered: list[ToolCall] = []
    for turn in turns:
        if turn.role != "tool":
            unanswered = list(turn.tool_calls)
        for index, call in enumerate(unanswered if turn.role == "tool" else ()):
            has_same_id = None in (turn.tool_call_id, call.id) or turn.tool_call_id == call.id
            if has_same_id and turn.tool_name in (None, call.name):
                turn = replace(turn, tool_name=call.name, tool_call_id=turn.tool_call_id or call.id)
                del unanswered[index]
                break
        linked.append(turn)
    return linked
