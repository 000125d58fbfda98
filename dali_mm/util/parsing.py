"""JSON and YAML, refused before their nesting or their aliases can exhaust the stack or the memory."""

import json
import re
from typing import Any

import numpy as np
import yaml

from dali_mm.errors import DataError, Reason
from dali_mm.util.limits import Limit

_NOT_BRACKETS = re.compile(r'"[^"]*"?|[^"\[\]{}]+')


def decode_text(data: bytes, what: object, reason: Reason = Reason.BAD_FILE, errors: str = "strict") -> str:
    """Decodes any text that users save: UTF-8, or UTF-16 or UTF-32 as their first bytes announce."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise DataError(f"{what}: not UTF-8 text (byte {error.start})", reason) from None


def parse_json(text: str | bytes, what: object, reason: Reason = Reason.BAD_ROW, **how: Any) -> Any:
    text = text if isinstance(text, str) else decode_text(text, what, reason)
    try:
        check_nesting(text, what)
        return json.loads(text, **how)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what}: not valid JSON: {error}", reason) from None


def check_nesting(text: str, what: object) -> None:
    if text.count("[") + text.count("{") > Limit.NESTING.most:
        without_escapes = text.replace("\\\\", "").replace('\\"', "")
        brackets = np.frombuffer(_NOT_BRACKETS.sub("", without_escapes).encode(), np.int8)
        steps = (brackets & 2) - 1  # This bit is set in the opening ones.
        Limit.NESTING.check(steps.cumsum(dtype=np.int32).max(initial=0), what, "levels of nesting")


def parse_yaml(data: bytes, what: object) -> Any:
    """A key given twice is refused, of which plain YAML silently keeps the last."""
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
        self._spread: dict[int, tuple[int, int]] = {}
        """Each finished node's values and levels, with its aliases written out."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        where = f"line {self.peek_event().start_mark.line + 1}"
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if id(node) not in self._spread:
                raise yaml.YAMLError(f"{where}: an alias lies inside what it names")
            return node
        Limit.NESTING.check(self._level, where, "levels of nesting")
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        inner = [self._spread[id(child)] for child in _children(node)]
        values, levels = 1 + sum(n for n, _ in inner), max((1 + n for _, n in inner), default=0)
        Limit.NESTING.check(levels, where, "levels of nesting")
        Limit.YAML_VALUES.check(values, where, "values, counting those of aliases")
        self._spread[id(node)] = values, levels
        return node


def _children(node: Any) -> list[Any]:
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
        seen.add(key.value)
    return [one for pair in node.value for one in pair]
