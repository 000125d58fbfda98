"""Undoes what Arrow's fixed types do to free-form data, such as the arguments of a tool call."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dali_mm.errors import DataError
from dali_mm.util.parsing import parse_json

_JSON_TYPE = "arrow.json"
_FREE_FORM_FIELDS = ("arguments", "parameters", "input", "input_schema")
"""The nested fields whose keys differ from row to row. Arrow gives every row the keys of all rows."""
_NEEDS_RESTORING = re.compile("|".join([re.escape(_JSON_TYPE), *(f"{name}: " for name in _FREE_FORM_FIELDS)]))


def restored_row(row: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Returns the row with values of Arrow's JSON type parsed, and free-form objects without null keys.

    A ``ClassLabel`` of ``datasets`` becomes its name.
    """
    for name, classes in _class_names((schema.metadata or {}).get(b"huggingface", b"")).items():
        if name in row:
            row[name] = _named(row[name], classes, name)
    for column in schema:
        if _NEEDS_RESTORING.search(str(column.type)):
            row[column.name] = _restored(row[column.name], column.type, is_free_form=False)
    return row


def _restored(value: Any, arrow_type: Any, is_free_form: bool) -> Any:
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == _JSON_TYPE:
        return parse_json(value, "a value of the row")
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restored(entry, arrow_type.value_type, is_free_form) for entry in value]
    if isinstance(value, dict) and arrow_type.num_fields:
        return {
            field.name: _restored(
                value[field.name], field.type, is_free_form or field.name in _FREE_FORM_FIELDS
            )
            for field in arrow_type
            if not (is_free_form and value[field.name] is None)
        }
    return value


@lru_cache(maxsize=64)
def _class_names(metadata: bytes) -> dict[str, list[str]]:
    """Returns the names of the classes of each column that holds a class, or a list of them."""
    found = {}
    with suppress(DataError, LookupError, TypeError, AttributeError):  # Another program wrote the metadata.
        for column, feature in parse_json(metadata, "the features")["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                found[column] = inner["names"]
    return found


def _named(value: Any, classes: list[str], column: str) -> Any:
    if isinstance(value, list):
        return [_named(entry, classes, column) for entry in value]
    if not isinstance(value, int):
        return value
    if value >= len(classes):
        raise DataError(f"{column!r} is the class {value}, but there are only {len(classes)} classes")
    return classes[value] if value >= 0 else None  # Test splits hide their labels as -1.
