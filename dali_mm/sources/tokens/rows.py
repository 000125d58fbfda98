"""The source ``kind: tokens``.

It reads a token store, or rows of token ids, image codes, raw text, raw images or captioned clips.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.core.sample import Part, Sample, Tokens, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import Roots
from dali_mm.sources.rows.fields import text_of
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, unread_keys
from dali_mm.sources.rows.media import RowMedia
from dali_mm.sources.rows.options import Transform
from dali_mm.sources.rows.table import Rows, RowSource, open_rows
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.tokens.arrays import read_tokens, whole_numbers
from dali_mm.sources.tokens.store import META, Store

_TEXT_KEYS = ("content", "text", "caption")
_IMAGE_KEYS = ("img", "image")
_CONSUMED_KEYS = {
    "input_ids",
    "attention_mask",
    "modality",
    "sample_ids",
    "idx",
    "img_label",
    "label",
    "video",
}
_CONSUMED_KEYS |= {"txt_input_ids", "txt_attention_mask", "img_input_ids", *_TEXT_KEYS, *_IMAGE_KEYS}
_LISTED_FRAME_RATE = 25.0


class TokenOptions(KeyOptions):
    """The recipe keys of a source of ``kind: tokens``."""

    media_root: Roots | None = None
    """The folder or URL that media paths in the rows are relative to, or a list of them. No path leads out
    of it. By default they are looked up beside
    the row files, and then beside the recipe."""
    as_stored: bool = False
    """Passes the fields of each row to the batch as they are stored, without joining text and image codes or
    shifting ids. Set it on every source or on none."""
    documents: bool = False
    """Splits `input_ids` into documents. Each start token begins a new sample, and documents of fewer than
    10 tokens get the sample id -1."""
    keywords: tuple[str, ...] = ()
    """Keeps only the rows whose raw text contains at least one of these strings, ignoring case."""
    where: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """Keeps only the rows whose fields equal all of these values, as in `where: {celeb: true}`."""


def open_token_rows(path: Any, paths: Paths, key: str = "path", reports_members: bool = False) -> Rows:
    """Opens ``path`` as a token store if it is a TensorDict memmap folder, and otherwise as plain rows."""
    folder = paths.existing(key, path) if isinstance(path, Path) else None
    if folder and ((folder / META).exists() or any(folder.glob("*.memmap"))):
        return Store(folder)
    return open_rows(path, paths, key, all_members=reports_members)


class TokenRows(RowSource):
    """A source of tokenised or raw rows. Each row's fields decide how it is read."""

    def __init__(self, options: TokenOptions, paths: Paths, table: Rows | None = None) -> None:
        self._stored = table or open_token_rows(options.path, paths, reports_members=not options.as_stored)
        super().__init__(self._stored, options, paths)
        self.notices = self._stored.notices if isinstance(self._stored, Store) else ()
        self._options, self._keys = options, RowKeys(options)
        self._transform = None if options.transform is None else Transform(options.transform, paths.where)
        self._media = RowMedia(paths.media_roots(options.media_root, options.path), _LISTED_FRAME_RATE)
        self._is_store = isinstance(self._stored, Store)

    def sample(self, row: int) -> Sample:
        """Returns a row's sample. Raises ``DataError`` if the row is unusable or filtered out."""
        # The transform is applied here, because the fields that it adds pass through to the batch.
        with self._stored.row(row) as fields:
            stored_keys = fields.keys()
            if self._transform:
                fields = self._transform(fields, row)
            if self._options.columns or self._options.ignore_keys:
                fields = self._keys.apply(fields)
            self._filter(fields)
            if self._options.as_stored:
                return Sample((), fields=_as_stored(fields))
            (parts, read), kept = self._parts(fields), self._passed_through(fields, row, stored_keys)
            read += [*kept, *self._options.where, "write_flag", "img_label"]
            unread = {key: fields[key] for key in fields if key not in read}
            return Sample((Turn(None, parts),), fields=kept, notices=tuple(unread_keys(unread, "a row")))

    def _filter(self, row: Mapping[str, Any]) -> None:
        if "write_flag" in row and not all(_flat(row["write_flag"])):
            raise DataError("field 'write_flag' says that the row was never written", Reason.FILTERED)
        for key, wanted in self._options.where.items():
            if _flat(row.get(key, ())) != [wanted]:
                raise DataError(f"field {key!r} is not {wanted!r}", Reason.FILTERED)
        if self._options.keywords:
            text = (_raw_text(row) or "").casefold()
            if not any(word.casefold() in text for word in self._options.keywords):
                raise DataError("the row's text has none of the keywords", Reason.FILTERED)

    def _parts(self, row: Mapping[str, Any]) -> tuple[tuple[Part, ...], list[str]]:
        """Returns the row's token ids or raw text, followed by its image codes, raw image or clip.

        The second result lists the keys that they were read from.
        """
        parts: list[Part] = []
        text_keys = [key for key in _TEXT_KEYS if key in row][:1]
        read = text_keys.copy() if self._options.keywords else []
        if "input_ids" in row:
            tokens = read_tokens(row)
            parts.append(replace(tokens, sample_ids="documents") if self._options.documents else tokens)
            read += ["input_ids", "attention_mask", "modality", "sample_ids"]
        elif "txt_input_ids" in row:
            parts.append(read_tokens(row, "txt_"))
            read += ["txt_input_ids", "txt_attention_mask"]
        elif (text := _raw_text(row)) is not None:
            parts.append(text)
            read += text_keys
        if "img_input_ids" in row and "input_ids" not in row:
            parts.append(Tokens(whole_numbers(row, "img_input_ids"), modality=1))
            read.append("img_input_ids")
        elif not self._is_store and (key := next((key for key in _IMAGE_KEYS if key in row), None)):
            parts.append(self._media.image(row[key]))
            read.append(key)
        elif not self._is_store and "video" in row:
            parts.append(self._media.video(row["video"]))
            read.append("video")
        if not parts:
            raise DataError(
                f"the row has no ids, codes, text, image or video; its keys are {', '.join(row):.200}"
            )
        return tuple(parts), read

    def _passed_through(
        self, row: Mapping[str, Any], number: int, stored_keys: Collection[str]
    ) -> dict[str, Any]:
        """Returns the fields that are copied to the batch.

        Every row keeps its label and the fields that a transform adds. A store of complete sequences also
        keeps its other fields, and a row that is not from a store gets ``idx``.
        """
        keeps_all = self._is_store and "input_ids" in row
        kept = {}
        if keeps_all or self._options.transform:
            kept = {
                key: row[key]
                for key in row
                if (keeps_all or key not in stored_keys) and key not in _CONSUMED_KEYS
            }
        if "label" in row or "img_label" in row:
            kept["label"] = row["label" if "label" in row else "img_label"]
        if not self._is_store:
            kept["idx"] = row.get("idx", number)
        return kept


def _flat(value: Any) -> list[Any]:
    try:
        return list(np.ravel(value).tolist())
    except ValueError:  # The value is a ragged list.
        return [value]


def _raw_text(row: Mapping[str, Any]) -> str | None:
    return next((text_of(row[key], repr(key)) for key in _TEXT_KEYS if key in row), None)


def _as_stored(row: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(row)
    for key in fields.keys() & {"img_input_ids", "txt_input_ids"}:
        fields[key] = whole_numbers(row, key).astype(np.int64)
    if "img_label" in row:
        fields["img_label"] = whole_numbers(row, "img_label")[0]
    return fields
