"""Parses JSON and YAML, and refuses input whose nesting or aliases could exhaust the stack or the memory."""

import csv
import json
import re
from typing import Any

import numpy as np
import yaml

from dali_mm.errors import DataError, Reason
from dali_mm.util.limits import Limit

_NOT_BRACKETS = re.compile(r'"[^"]*"?|[^"\[\]{}]+')


def decode_text(data: bytes, what: object, reason: Reason = Reason.BAD_FILE) -> str:
    """Decodes a text file as UTF-8, or as UTF-16 or UTF-32 if its first bytes indicate that.

    ``what`` names the file in the ``DataError`` that is raised for invalid bytes.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise DataError(f"{what}: not UTF-8 text (byte {error.start})", reason) from None


def csv_separator(text: str) -> str:
    """Returns the separator in a table's line of titles, which is a comma if there is only one column."""
    try:
        return csv.Sniffer().sniff(text.partition("\n")[0], ",;\t").delimiter
    except csv.Error:
        return ","


def parse_json(text: str | bytes, what: object, reason: Reason = Reason.BAD_ROW, **json_options: Any) -> Any:
    """Returns the parsed JSON, or raises a ``DataError`` whose message starts with ``what``."""
    text = text if isinstance(text, str) else decode_text(text, what, reason)
    try:
        check_nesting(text, what)
        return json.loads(text, **json_options)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what}: not valid JSON: {error}", reason) from None


def check_nesting(text: str, what: object) -> None:
    """Raises ``DataError`` if the brackets of a JSON text are nested deeper than ``Limit.NESTING``."""
    if text.count("[") + text.count("{") > Limit.NESTING.maximum:
        without_escapes = text.replace("\\\\", "").replace('\\"', "")
        brackets = np.frombuffer(_NOT_BRACKETS.sub("", without_escapes).encode(), np.int8)
        depth_changes = (brackets & 2) - 1  # Bit 1 is set in "[" and "{", but not in "]" and "}".
        Limit.NESTING.check(depth_changes.cumsum(dtype=np.int32).max(initial=0), what, "levels of nesting")


def parse_yaml(data: bytes, what: object) -> Any:
    """Returns the parsed YAML, or raises a ``DataError`` whose message starts with ``what``.

    A key that is given twice is refused, whereas PyYAML would silently keep the last value.
    """
    text = decode_text(data, what)
    try:
        return yaml.load(text, _StrictYaml)
    except DataError as error:
        raise DataError(f"{what}: {error}", error.reason) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DataError(f"{what}: not valid YAML: {error}", Reason.BAD_FILE) from None


class _StrictYaml(yaml.SafeLoader):
    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._level = 0
        self._expanded_sizes: dict[int, tuple[int, int]] = {}
        """The number of values and of nesting levels in each finished node, with its aliases expanded."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        where = f"line {self.peek_event().start_mark.line + 1}"
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if id(node) not in self._expanded_sizes:
                raise yaml.YAMLError(f"{where}: an alias lies inside what it names")
            return node
        Limit.NESTING.check(self._level, where, "levels of nesting")
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        child_sizes = [self._expanded_sizes[id(child)] for child in _children(node)]
        values = 1 + sum(child_values for child_values, _ in child_sizes)
        levels = max((1 + child_levels for _, child_levels in child_sizes), default=0)
        Limit.NESTING.check(levels, where, "levels of nesting")
        Limit.YAML_VALUES.check(values, where, "values, counting those of aliases")
        self._expanded_sizes[id(node)] = values, levels
        return node


def _children(node: Any) -> list[Any]:
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    seen_keys = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen_keys:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
        seen_keys.add(key.value)
    return [child for pair in node.value for child in pair]
