"""Renames and ignores the keys of a row as the recipe says, and reports the keys that nothing has read.

A reader takes the keys that it understands out of a copy of the row. Whatever is left over is reported.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import as_several
from dali_mm.sources.rows.members import CaptionTurns
from dali_mm.sources.rows.options import RowOptions

_HARMLESS_KEYS = frozenset(
    {"id", "ids", "idx", "index", "uid", "uuid", "key", "sample_id", "question_id", "conversation_id"}
    | {"source", "data_source", "dataset", "dataset_name", "_dataset_name", "split", "channel", "license"}
    | {"width", "height", "width_list", "height_list", "image_wh", "image_size"}
    | {"__index_level_0__", "__key__", "__url__"}
)
"""Keys that only say which row this is, where it came from, or how large its pictures are."""
_PREFERENCE_KEYS = frozenset(
    {"chosen", "rejected", "chosen_messages", "chosen_response", "rejected_response", "completions"}
    | {"rejected_messages", "rejected_images", "rejected_videos", "positive_messages", "negative_messages"}
)
_VERDICT_KEYS = frozenset({"label", "kto_tag"})
_JUDGED_KEYS = frozenset({"completion", "messages", "conversations", "response", "output"})
"""The keys beside which TRL and ms-swift have a verdict as ``label``."""
_WEIGHT_KEYS = frozenset({"loss_weight", "loss_scale"})
_MOST_REPORTED_KEYS = 16


class KeyOptions(RowOptions):
    """The recipe keys of a source that reports the keys of its rows that are not read."""

    columns: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    """Maps the rows' own key names to the names that dali-mm reads, as in `{photo: image, reply: response}`.
    It also applies to the keys of turns and typed parts, and comes after any `transform`."""
    ignore_keys: Annotated[tuple[str, ...], BeforeValidator(as_several)] = ()
    """The keys of rows, turns and typed parts that are neither read nor reported, as in `[score, url]`."""


class RowKeys:
    """Applies the ``columns`` and ``ignore_keys`` of a source."""

    def __init__(self, options: KeyOptions) -> None:
        # The keys are None in a registered source whose opener takes them itself.
        self._columns, self._ignored = options.columns or {}, frozenset(options.ignore_keys or ())

    def apply(self, values: Mapping[str, Any], fixed: Collection[str] = ()) -> dict[str, Any]:
        """Returns a copy of a row, turn or part with its keys renamed, and without null and ignored keys.

        The keys in ``fixed`` stay as they are, so that a rule for a row's ``text`` spares that of its parts.
        """
        fields = present(values)
        if not (self._columns or self._ignored):
            return fields
        renamed: dict[str, Any] = {}
        for key, value in fields.items():
            if key in self._ignored and key not in fixed:
                continue
            name = key if key in fixed else self._columns.get(key, key)
            if is_empty(renamed.get(name)):
                renamed[name] = value
            elif not is_empty(value):
                raise DataError(
                    f"with `columns`, two keys are named {name!r}; add one of them to `ignore_keys`"
                )
        return renamed


def present(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy without the keys that are null or NaN. The lists that pandas gives become lists."""
    fields = {}
    for key, value in values.items():
        if not isinstance(value, (str, list)):
            if isinstance(value, (np.ndarray, np.generic)) and value.ndim <= 1:
                value = value.tolist()
            if value is None or (isinstance(value, float) and value != value):
                continue
        fields[key] = value
    return fields


def is_empty(value: object) -> bool:
    """Returns whether a value is null, NaN, an empty string, or a list or object that holds nothing else.

    Rows share a table's columns, and leave the columns that they do not use in one of these states.
    """
    if value is None or isinstance(value, (str, bytes)):
        return not value
    if isinstance(value, (list, tuple)):
        return all(map(is_empty, value))
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return isinstance(value, float) and value != value


def take(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """Removes the first of ``names`` that is not empty from ``fields``, and returns its value, or else None.

    Another of the names is removed too if it only repeats the same text.
    """
    taken = None
    for name in names if fields else ():
        if name not in fields:
            continue
        if taken is None and not is_empty(fields[name]):
            taken = fields.pop(name)
        elif isinstance(taken, str) and isinstance(fields[name], str) and fields[name] == taken:
            del fields[name]
    return taken


def reported_keys(fields: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """Returns the keys that hold something, unless they are harmless or among ``read``."""
    return [
        key
        for key, value in fields.items()
        if key not in read
        and key not in _HARMLESS_KEYS
        and not is_empty(value)
        and not isinstance(value, CaptionTurns)
    ]


def unread_keys(fields: Mapping[str, Any], holder: str, read: Collection[str] = ()) -> list[Notice]:
    """Returns a notice for each of the ``reported_keys``.

    ``holder`` says what the keys belong to, as in "a row".
    """
    if not fields:
        return []
    keys = [f"{key!s:.40}" for key in reported_keys(fields, read)]
    return [
        Notice(
            f"unread key {key!r}",
            f"The key {key!r} of {holder} is not read. To use it, map it to a key that is read, with "
            f"`columns: {{{key!r}: NAME}}` in the source. If it is not needed, set `ignore_keys: [{key!r}]`.",
        )
        for key in keys[:_MOST_REPORTED_KEYS]
    ]


def refuse_other_objectives(row: Mapping[str, Any], read: Collection[str] = ()) -> None:
    """Raises if a key outside ``read`` says that the row is not a plain example to imitate.

    Preference data refuses the whole source, since leaving some of its rows out would skew the rest.
    """
    for key, value in row.items():
        if key in _PREFERENCE_KEYS and not (is_empty(value) or isinstance(value, bool)):
            cause = f"a row's {key!r} makes the source preference data"
        elif key in _VERDICT_KEYS and isinstance(value, bool | str) and str(value).lower() == "false":
            if key == "label" and _JUDGED_KEYS.isdisjoint(row):
                continue  # It is the class of a question.
            cause = f"a row's {key!r} is false, which marks a rejected answer in preference data"
        elif key in _WEIGHT_KEYS and isinstance(value, int | float) and value != 1 and key not in read:
            cause = f"its {key!r} is {value!r:.20}, but loss weights for whole rows are not supported"
            raise DataError(f"{cause} (`ignore_keys` uses the row without that key)", Reason.UNSUPPORTED)
        else:
            continue
        if key not in read:
            raise RecipeError(
                f"{cause}, which is not supported. Choose the rows and answers to imitate with a "
                f"`transform`, or use all without that key with `ignore_keys: [{key}]`"
            )
