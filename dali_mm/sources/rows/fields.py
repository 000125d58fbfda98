"""Reads the fields of a row, and checks their types."""

import ast
import json
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any, TypeVar
from uuid import UUID

import numpy as np

from dali_mm.errors import DataError
from dali_mm.util.parsing import check_nesting

_T = TypeVar("_T")
_TYPE_NAMES = {str: "text", int: "a whole number", list: "a list", dict: "an object"}


def field(row: Mapping[str, Any], key: str, kind: type[_T]) -> _T:
    """Returns the required field ``key``, or raises ``DataError`` if it is missing or not of type ``kind``.

    A list or an object may be stored as text, as it often is in Parquet files. That text is parsed.
    """
    if row.get(key) is None:
        raise DataError(f"the row has no {key!r}; its keys are {', '.join(map(str, row)):.200}")
    value = row[key]
    if kind in (list, dict) and isinstance(value, str):
        value = parse_literal(key, value)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, kind) or isinstance(value, bool):
        raise DataError(f"{key!r} must be {_TYPE_NAMES[kind]}, not {value!r:.60}")
    return value


def text_of(value: Any, what: str) -> str:
    """Returns ``value`` as text. ``what`` names the value in the error if it is neither text nor a number.

    Numbers other than NaN are accepted, because the answers of counting tasks are often stored as numbers.
    """
    if isinstance(value, str | int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise DataError(f"{what} must be text, not {value!r:.60}")


def as_json_data(value: Any, what: str) -> Any:
    """Returns a copy of ``value`` that holds only JSON's types. Arrays become lists, and dates text."""

    def plain(inner: Any) -> Any:
        if isinstance(inner, np.ndarray | np.generic):
            return inner.tolist()
        if isinstance(inner, date | time | Decimal | PurePath | UUID):
            return str(inner)
        raise TypeError(f"it holds a value of type {type(inner).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{what} must be data that JSON can hold: {error}") from None


def parse_literal(key: str, text: str) -> Any:
    """Parses JSON, or the text that Python prints for the same data. No code is run."""
    check_nesting(text, repr(key))
    for parse in (json.loads, _parse_python):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise DataError(f"{key!r} is neither JSON nor a Python literal: {text!r:.60}")


def _parse_python(text: str) -> Any:
    return ast.literal_eval(_PlainLiterals().visit(ast.parse(text.strip(), mode="eval")))


class _PlainLiterals(ast.NodeTransformer):
    """Rewrites what pandas prints for a nested column: ``array([...], dtype=...)`` and ``null``.

    Any other call or name stays in the tree, where ``literal_eval`` refuses it.
    """

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        if is_array and all(keyword.arg == "dtype" for keyword in node.keywords):
            return self.visit(node.args[0])
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(None) if node.id == "null" else node


def present_fields(row: object) -> dict[str, Any]:
    """Returns a row without its null fields. A row that is a bare string becomes ``{"text": row}``."""
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, Mapping):
        raise DataError(f"a row must be an object, not {row!r:.40}")
    return {key: value for key, value in row.items() if value is not None}
