"""Finds datasets of rows for ``dali-mm init``.

The kind of source is guessed from the rows' keys, and its media and scenes by trying the nearby folders.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.inspection.find_scenes import described_scenes, known_scenes
from dali_mm.inspection.proposal import Proposal, open_source
from dali_mm.sources.conversations.listed_media import IMAGE_TAG, names_media
from dali_mm.sources.conversations.messages import ROLES, speaker_of
from dali_mm.sources.conversations.placeholders import IMAGE
from dali_mm.sources.conversations.scene_keys import SCENE_KEYS
from dali_mm.sources.conversations.styles import is_conversation
from dali_mm.sources.rows.media import are_image_names
from dali_mm.sources.rows.table import Table
from dali_mm.sources.tokens.store import META
from dali_mm.storage.files import list_folder
from dali_mm.util.plurals import counted

_TRIED_ROWS = 24
_TRIED_ROOTS = 200
_MAX_FILES = 16
_SHARD_SUFFIXES = (".parquet", ".arrow", ".tar")
_LIKE_A_PLACEHOLDER = re.compile(r"(?i)[<\[]\|?/?(?:img|image|pic(?:ture)?|photo)[\w -]{0,12}\|?[>\]]")
_READ_PLACEHOLDERS = re.compile(
    "|".join(known.pattern for known in (IMAGE.numbered, IMAGE.spellings, IMAGE_TAG))
)
_MEDIA_OF_TOKENS = {"img", "image", "video"}
_IMAGE_OPTIONS = {"image": {"size": 256}, "image_length": 256}
_FORMATS: dict[str, dict[str, Any]] = {"markup": {"name": "padded"}, "tokens": {"name": "tokens"}}


def rows_in(folder: Path, depth: int = 2, *, captions_are_answers: bool = False) -> Iterator[Proposal]:
    """Yields a proposal for each dataset of rows in a folder, and in subfolders down to ``depth`` levels.

    A folder of shards is one source. Each JSON or JSONL file is a source of its own, unless the folder has so
    many that they count as shards. ``captions_are_answers`` is as for ``rows_at``.
    """
    entries = list_folder(folder)
    names = {entry.name.lower() for entry in entries}
    if META in names and any(name.endswith(".memmap") for name in names):
        source = {"kind": "tokens", "path": folder}
        yield Proposal(
            source, f"a token store of {counted(len(open_source(source)), 'row')}", _FORMATS["tokens"]
        )
        return
    if {"images.txt", "image_class_labels.txt", "train_test_split.txt"} <= names:
        yield Proposal({"kind": "cub", "path": folder}, "CUB-200", _FORMATS["tokens"] | _IMAGE_OPTIONS)
        return
    files = [Path(entry.path) for entry in entries if entry.name.lower().endswith((".json", ".jsonl"))]
    is_sharded = len(files) > _MAX_FILES or any(name.endswith(_SHARD_SUFFIXES) for name in names)
    for path in [folder] if is_sharded else files:
        with suppress(DataError):
            yield rows_at(path, captions_are_answers)
    if depth:
        for entry in islice((entry for entry in entries if entry.is_dir()), _MAX_FILES):
            yield from rows_in(Path(entry.path), depth - 1, captions_are_answers=captions_are_answers)


def rows_at(path: Path, captions_are_answers: bool = False) -> Proposal:
    """Returns a proposal for the rows in one file or one folder of shards.

    Pictures with captions are of kind ``tokens``, or with ``captions_are_answers`` of kind ``conversations``.
    Raises ``DataError`` if no row can be read, or if the rows are of no known kind.
    """
    table, rows, errors = Table(path), [], []
    for index in _rows_to_try(len(table)):
        try:
            with table.row(index) as row:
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
    is_captioned = kind == "tokens" and any(map(is_conversation, rows))
    if is_captioned and captions_are_answers:
        kind = "conversations"
    proposal = Proposal({"kind": kind, "path": path}, f"{counted(len(table), 'row')} of kind {kind}")
    proposal.format = _FORMATS.get(kind, proposal.format)
    keys = {key for row in rows for key in row}
    if kind == "tokens" and keys & _MEDIA_OF_TOKENS:
        proposal.format = proposal.format | (
            _IMAGE_OPTIONS if "video" not in keys else {"video": {"size": 256}}
        )
    rows_folder = path if path.is_dir() else path.parent
    if kind == "conversations":
        _find_dialect(proposal, rows)
        _find_picture_key(proposal, rows)
        _find_named_scenes(proposal, rows, rows_folder)
    elif is_captioned:
        proposal.comments["kind"] = (
            "For a chat model, use `conversations`, which makes each caption an answer."
        )
    if kind == "markup":
        proposal.source["bad_element"] = "skip_row"
        proposal.comments["bad_element"] = "Use `drop` to keep a row and leave out only its bad image."
    try:
        _find_media(proposal, rows_folder)
    except RecipeError as error:  # The rows need a key whose value only the user knows.
        proposal.doubts.append(str(error))
        proposal.is_ready = False
    return proposal


def _kind(row: Mapping[str, Any]) -> str | None:
    if row.keys() & {"conversations", "conversation", "messages", "texts"}:
        return "conversations"
    if {"image_list", "question"} <= row.keys():
        return "scene_qa"
    if "img_dir" in row:
        return "scenes"
    if "<img_start>" in str(row.get("text")):
        return "markup"
    if row.keys() & {"input_ids", "img_input_ids", "txt_input_ids"}:
        return "tokens"
    # A caption with its picture under a key that `kind: tokens` reads suits either kind.
    if is_conversation({key: value for key, value in row.items() if key not in _MEDIA_OF_TOKENS}):
        return "conversations"
    if row.keys() & {"caption", "text"} and "question_id" not in row:
        return "tokens"
    return "conversations" if is_conversation(row) else None


def _find_picture_key(proposal: Proposal, rows: Sequence[Mapping[str, Any]]) -> None:
    """Maps a key of an unknown name to ``image`` if it is the only one that names pictures."""
    if any(map(names_media, rows)):
        return
    keys = {
        key
        for row in rows
        for key, value in row.items()
        if key not in ("id", "source") and _names_pictures(value)
    }
    if len(keys) == 1:
        proposal.source["columns"] = {min(keys): "image"}
        proposal.doubts.append(f"{min(keys)!r} is assumed to hold the rows' pictures")


def _find_named_scenes(proposal: Proposal, rows: Sequence[Mapping[str, Any]], rows_folder: Path) -> None:
    """Sets ``scenes_from`` to the nearest folder that holds a scene which a row without pictures names."""
    names = {str(row[key]) for row in rows if not names_media(row) for key in SCENE_KEYS[:-1] if row.get(key)}
    for root in islice(chain([rows_folder], _candidate_roots(rows_folder)), _TRIED_ROOTS if names else 0):
        if not any(os.path.isdir(root / name) for name in names):
            continue
        if scenes := known_scenes(root) or described_scenes(root):
            keys = {key: value for key, value in scenes.source.items() if key != "kind"}
            proposal.source["scenes_from"] = root if len(keys) == 1 else keys
            proposal.comments["scenes_from"] = "The scenes that the rows name."
            proposal.doubts += scenes.doubts
            return


def _names_pictures(value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    names = [entry.get("path") if isinstance(entry, dict) else entry for entry in entries]
    return bool(names) and are_image_names(names) and not any(" " in str(name) for name in names)


def _find_dialect(proposal: Proposal, rows: Sequence[Mapping[str, Any]]) -> None:
    """Adds the keys that the conversations need for audio, custom role names and image placeholders."""
    if any(row.get("audio") or row.get("audios") for row in rows):
        proposal.source["ignore_audio"] = True
        proposal.doubts.append("its rows have audio, which is ignored")
    conversations = [
        row.get("messages") or row.get("conversation") or row.get("conversations") for row in rows
    ]
    turns = [
        turn
        for conversation in conversations
        if isinstance(conversation, list)
        for turn in conversation
        if isinstance(turn, dict)
    ]
    speakers = [
        name
        for name in dict.fromkeys(str(speaker_of(turn)) for turn in turns)
        if ROLES.get(name.lower()) != "system"
    ]
    if len(speakers) == 2 and not {name.lower() for name in speakers} <= ROLES.keys():
        proposal.source["roles"] = dict(zip(speakers, ("user", "assistant"), strict=True))
        proposal.doubts.append(f"{speakers[0]!r} is assumed to be the user, because it speaks first")
    texts = [str(value) for turn in turns for value in turn.values()]
    spellings = sorted(
        {
            spelling
            for text in texts
            for spelling in _LIKE_A_PLACEHOLDER.findall(_READ_PLACEHOLDERS.sub("", text))
        }
    )
    if len(spellings) == 1:
        proposal.source["image_placeholder"] = spellings[0]
    elif spellings:
        proposal.doubts.append(
            f"{', '.join(spellings[:4])} look like image placeholders but will stay plain text, "
            "because `image_placeholder` accepts only one"
        )


def _find_media(proposal: Proposal, rows_folder: Path) -> None:
    """Sets ``media_root`` if a nearby folder leaves fewer files missing, and notes any unusable rows."""

    def errors(keys: dict[str, Any]) -> list[DataError]:
        source, raised = open_source(proposal.source | keys), []
        for row in _rows_to_try(len(source)):
            try:
                if source.sample(row).is_prompt_only:
                    raised.append(DataError(f"row {row} has no answer, so it can serve only for generation"))
            except DataError as error:
                raised.append(error)
        return raised

    def missing(raised: list[DataError]) -> int:
        return sum(error.reason is Reason.MISSING_FILE for error in raised)

    best_errors = errors({"media_root": rows_folder})
    tried = len(_rows_to_try(len(open_source(proposal.source))))
    for root in islice(_candidate_roots(rows_folder), _TRIED_ROOTS):
        if not missing(best_errors):
            break
        if missing(raised := errors({"media_root": root})) < missing(best_errors):
            best_errors, proposal.source["media_root"] = raised, root
            proposal.comments["media_root"] = "The folder that the media paths in the rows are relative to."
    if best_errors:
        proposal.doubts.append(
            f"{len(best_errors)} of {tried} rows that were tried cannot be used; "
            f"the first error is: {best_errors[0]}"
        )
        proposal.is_ready = len(best_errors) < tried


def _candidate_roots(rows_folder: Path) -> Iterator[Path]:
    """Yields the folders that could be the media root, nearest first."""
    level = [rows_folder, rows_folder.parent]
    yield from (rows_folder.parent, rows_folder.parent.parent)
    for _ in range(2):
        subfolders: list[Path] = []
        for folder in level:
            with suppress(DataError):
                subfolders += [Path(entry.path) for entry in list_folder(folder) if entry.is_dir()]
        yield from subfolders
        level = subfolders[:_MAX_FILES]


def _rows_to_try(row_count: int) -> range:
    """Returns at most ``_TRIED_ROWS`` evenly spaced row indexes."""
    return range(0, row_count, -(-row_count // _TRIED_ROWS))
