"""Finds rows for ``init``: their kind by their keys, and their media by trying the folders around them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason
from dali_mm.inspection.found import Found, counted, open_source
from dali_mm.sources.conversations import ROLES, speaker_of
from dali_mm.sources.placeholders import IMAGE
from dali_mm.sources.rows.table import Table
from dali_mm.sources.tokens.store import META
from dali_mm.storage.files import list_folder

_TRIED_ROWS = 24
_TRIED_ROOTS = 200
_MOST_FILES = 16
_LIKE_A_PLACEHOLDER = re.compile(r"(?i)[<\[]\|?/?(?:img|image|pic(?:ture)?|photo)[\w -]{0,12}\|?[>\]]")
_PIXELS = {"image": {"size": 256}, "image_length": 256}
_FORMATS: dict[str, dict[str, Any]] = {"markup": {"name": "padded"}, "tokens": {"name": "tokens"}}


def rows_in(folder: Path, depth: int = 2) -> Iterator[Found]:
    """Shards are one source. A file of JSON is one by itself, unless there are many."""
    entries = list_folder(folder)
    names = {entry.name.lower() for entry in entries}
    if META in names and any(name.endswith(".memmap") for name in names):
        source = {"kind": "tokens", "path": folder}
        yield Found(
            source, f"a token store of {counted(len(open_source(source)), 'row')}", _FORMATS["tokens"]
        )
        return
    if {"images.txt", "image_class_labels.txt", "train_test_split.txt"} <= names:
        yield Found({"kind": "cub", "path": folder}, "CUB-200", _FORMATS["tokens"] | _PIXELS)
        return
    files = [Path(entry.path) for entry in entries if entry.name.lower().endswith((".json", ".jsonl"))]
    is_sharded = len(files) > _MOST_FILES or any(name.endswith((".parquet", ".arrow")) for name in names)
    for path in [folder] if is_sharded else files:
        with suppress(DataError):
            yield rows_at(path)
    for entry in islice((entry for entry in entries if depth and entry.is_dir()), _MOST_FILES):
        yield from rows_in(Path(entry.path), depth - 1)


def rows_at(path: Path) -> Found:
    """Raises ``DataError`` if they are of no known kind."""
    table, rows, errors = Table(path), [], []
    for number in _tried(len(table)):
        try:
            with table.row(number) as row:
                rows.append(row)
        except DataError as error:
            errors.append(error)
    if not rows:
        raise errors[0]
    kind = next(filter(None, map(_kind, rows)), None)
    if kind is None:
        raise DataError(
            f"{path}: rows with the keys {', '.join(map(str, rows[0])):.200} are of no known kind"
        )
    found = Found({"kind": kind, "path": path}, f"{counted(len(table), 'row')} of kind {kind}")
    found.format = _FORMATS.get(kind, found.format)
    keys = {key for row in rows for key in row}
    if kind == "tokens" and keys & {"img", "image", "video"}:
        found.format = found.format | (_PIXELS if "video" not in keys else {"video": {"size": 256}})
    if kind == "conversations":
        _find_dialect(found, rows)
    if kind == "markup":
        found.source["bad_element"] = "skip_row"
        found.comments["bad_element"] = "Or `drop`, to keep a row without its bad image."
    _find_media(found, path if path.is_dir() else path.parent)
    return found


def _kind(row: Mapping[str, Any]) -> str | None:
    if row.keys() & {"conversations", "conversation", "messages", "texts"}:
        return "conversations"
    if {"image_list", "question"} <= row.keys():
        return "scene_qa"
    if "img_dir" in row:
        return "scenes"
    if "<img_start>" in str(row.get("text")):
        return "markup"
    return (
        "tokens" if row.keys() & {"input_ids", "img_input_ids", "txt_input_ids", "caption", "text"} else None
    )


def _find_dialect(found: Found, rows: Sequence[Mapping[str, Any]]) -> None:
    if any(row.get("audio") or row.get("audios") for row in rows):
        found.source["ignore_audio"] = True
        found.doubts.append("its audio is not read")
    talks = [row.get("messages") or row.get("conversation") or row.get("conversations") for row in rows]
    turns = [turn for talk in talks if isinstance(talk, list) for turn in talk if isinstance(turn, dict)]
    names = [
        name
        for name in dict.fromkeys(str(speaker_of(turn)) for turn in turns)
        if ROLES.get(name.lower()) != "system"
    ]
    if len(names) == 2 and not {name.lower() for name in names} <= ROLES.keys():
        found.source["roles"] = dict(zip(names, ("user", "assistant"), strict=True))
        found.doubts.append(f"{names[0]!r} is taken for the user, since it speaks first")
    texts = [str(value) for turn in turns for value in turn.values()]
    spellings = sorted(
        {one for text in texts for one in _LIKE_A_PLACEHOLDER.findall(IMAGE.spellings.sub("", text))}
    )
    if len(spellings) == 1:
        found.source["image_placeholder"] = spellings[0]
    elif spellings:
        found.doubts.append(f"{', '.join(spellings[:4])} will stay text, since `image_placeholder` takes one")


def _find_media(found: Found, beside: Path) -> None:
    def errors(keys: dict[str, Any]) -> list[DataError]:
        source, raised = open_source(found.source | keys), []
        for row in _tried(len(source)):
            try:
                source.sample(row)
            except DataError as error:
                raised.append(error)
        return raised

    def missing(raised: list[DataError]) -> int:
        return sum(error.reason is Reason.MISSING_FILE for error in raised)

    best = errors({"media_root": beside})
    tried = len(_tried(len(open_source(found.source))))
    for root in islice(_roots(beside), _TRIED_ROOTS):
        if not missing(best):
            break
        if missing(raised := errors({"media_root": root})) < missing(best):
            best, found.source["media_root"] = raised, root
            found.comments["media_root"] = "Where the paths in its rows start."
    if best:
        found.doubts.append(
            f"{len(best)} of {tried} rows that were tried cannot be used; the first: {best[0]}"
        )
        found.is_ready = len(best) < tried


def _roots(beside: Path) -> Iterator[Path]:
    """Nearer ones first."""
    level = [beside, beside.parent]
    yield from (beside.parent, beside.parent.parent)
    for _ in range(2):
        below: list[Path] = []
        for folder in level:
            with suppress(DataError):
                below += [Path(entry.path) for entry in list_folder(folder) if entry.is_dir()]
        yield from below
        level = below[:_MOST_FILES]


def _tried(rows: int) -> range:
    return range(0, rows, -(-rows // _TRIED_ROWS))
