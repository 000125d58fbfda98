"""Reads sources of ``kind: markup``, in which a row is one string with its images and videos inline.

An inline image or video is called an element. It is a JSON object between ``<img_start>`` and ``<img_end>``.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import NonNegativeInt

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.recipe.options import PathOrUrl, Roots, is_url, unknown
from dali_mm.sources.conversations.placeholders import IMAGE, join_text, leftover_placeholders
from dali_mm.sources.markup.candidates import candidate_frames
from dali_mm.sources.rows.fields import field
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, refuse_other_objectives, unread_keys
from dali_mm.sources.rows.media import decoded_blob, listed_clip
from dali_mm.sources.rows.table import Rows, RowSource, open_rows
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.locations import Confined, Location, locate
from dali_mm.util.parsing import parse_json

_Medium = TypeVar("_Medium", bound=ImageRef | Clip)

# The pattern also matches an element that is never closed. Otherwise the search would scan the rest of the
# line again for each such element.
_MARKUP = re.compile(
    r"(<img_start>.*?(?:<img_end>|(?=<img_start>)|$)|<noloss_start>|<noloss_end>)", re.MULTILINE
)
_START, _END = "<img_start>", "<img_end>"
_ELEMENT_SOURCES = ("path", "local", "localpath", "cos", "base64")
_ELEMENT_KEYS = ("path", "file_type", "source", "aspect_ratio", "cos_bucket")


class MarkupOptions(KeyOptions):
    """The recipe keys of a source of ``kind: markup``."""

    field: str = "text"
    """The name of the field that holds a row's text. A row may also be a bare string."""
    media_root: Roots | None = None
    """The folder or URL that the local paths inside rows are relative to, or a list of them. No path leads
    out of it. By default, files are looked for beside the file of rows, and then beside the recipe. The
    working directory is always tried last."""
    object_store: PathOrUrl | None = None
    """The URL that the paths of elements with `source: cos` are relative to, unless they name a
    `cos_bucket`."""
    buckets: dict[str, PathOrUrl] = {}  # noqa: RUF012 - pydantic copies it
    """Maps each `cos_bucket` name that elements use to the URL of that bucket."""
    frame_choice: Literal["1fps", "key"] = "1fps"
    """Which frames of a video are candidates for use: `1fps` takes one frame per second, and `key` takes the
    key frames."""
    frame_cache: PathOrUrl | None = None
    """A folder or URL in which the frames extracted from videos are cached. Without it, the chosen frames are
    decoded each time a video is used."""
    min_side: NonNegativeInt = 33
    """An image or video whose shorter side has fewer pixels than this is unusable, and is handled as
    `bad_element` says."""
    bad_element: Literal["drop", "skip_row"] = "drop"
    """What happens when an image or video is unusable: `drop` leaves out only that element, and `skip_row`
    skips its whole row."""


class Markup(RowSource):
    """A source in which each row is one string of markup."""

    def __init__(self, options: MarkupOptions, paths: Paths, table: Rows | None = None) -> None:
        self._field, self._keys = options.field, RowKeys(options)
        self._parser = MarkupParser(options, paths)
        super().__init__(table or open_rows(options.path, paths, all_members=True), options, paths)

    def sample(self, row: int) -> Sample:
        """Returns the parsed row. A final ``...`` and the outer whitespace are removed first."""
        with self._table.row(row) as stored:
            fields = self._keys.apply(stored)
            key = "text" if fields.keys() == {"text"} else self._field
            refuse_other_objectives(fields, [key])
            text = field(fields, key, str).removesuffix("\n").removesuffix("...").strip()
            if not text:
                raise DataError("the row is empty")
            sample = self._parser.parse(text)
        notices = [
            *unread_keys(fields, "a row", [key]),
            *sample.notices,
            *leftover_placeholders(sample.turns, IMAGE),
        ]
        return replace(sample, notices=tuple(dict.fromkeys(notices)))


class MarkupParser:
    """Parses a string of markup into a ``Sample``, and opens the images and videos that it names."""

    def __init__(self, options: MarkupOptions, paths: Paths) -> None:
        def from_recipe(location: Any) -> Any:
            return location if location is None or is_url(location) else paths.folder / location.expanduser()

        self._options, self._keys = options, RowKeys(options)
        self._cache = from_recipe(options.frame_cache)
        roots = paths.media_roots(options.media_root, options.path)
        self._roots = roots if isinstance(roots, Confined) else tuple(dict.fromkeys([*roots, Path.cwd()]))
        self._stores = {name: from_recipe(url) for name, url in options.buckets.items()}
        self._stores[""] = from_recipe(options.object_store)

    def parse(self, text: str) -> Sample:
        """Returns a sample with one turn for each span with or without loss.

        Elements that are dropped are reported in the sample's ``left_out``.
        """
        turns: list[tuple[bool, list[Part]]] = [(True, [])]
        dropped: list[DataError] = []
        notices: list[Notice] = []
        for index, piece in enumerate(_MARKUP.split(text)):
            has_loss, parts = turns[-1]
            if piece.startswith(_START) != (_END in piece):
                raise DataError(f"{_START} and {_END} must come in pairs, each on one line")
            if index % 2 == 0:  # The split alternates between plain text and markup.
                parts.append(piece)
            elif piece.startswith(_START):
                try:
                    parts.append(self._element(piece.removeprefix(_START).removesuffix(_END), notices))
                except DataError as error:
                    if self._options.bad_element == "skip_row" or error.reason is Reason.UNSUPPORTED:
                        raise
                    dropped.append(error)
            elif has_loss == (piece == "<noloss_start>"):
                turns.append((not has_loss, []))
            else:
                raise DataError(f"{piece} is out of place: <noloss_start> and <noloss_end> must alternate")
        if not turns[-1][0]:
            raise DataError("<noloss_start> is never closed")
        if dropped and all(isinstance(part, str) for _, parts in turns for part in parts):
            raise DataError(f"none of the row's images and videos is usable: {dropped[0]}", dropped[0].reason)
        left_out = tuple((error.reason, str(error)) for error in dropped)
        spans = tuple(Turn(None, join_text(parts), loss) for loss, parts in turns)
        return Sample(spans, left_out, notices=tuple(notices))

    def _element(self, text: str, notices: list[Notice]) -> ImageRef | Clip:
        element = parse_json(text, f"the element {text!r:.60}")
        if not isinstance(element, dict):
            raise DataError(f"an element must hold a JSON object, not {text!r:.60}")
        element = self._keys.apply(element, _ELEMENT_KEYS)
        notices += unread_keys(element, "an element", _ELEMENT_KEYS)
        file_type = str(element.get("file_type") or "image").lower()
        path = field(element, "path", str)
        if (element.get("aspect_ratio") or "square") != "square":
            raise DataError(
                f"aspect_ratio must be 'square', not {element['aspect_ratio']!r:.30}", Reason.UNSUPPORTED
            )
        medium: ImageRef | Clip
        if file_type == "i" or "image" in file_type:
            medium = self._image(path, element)
        elif file_type == "fv":
            frames = [self._image(frame_path, element) for frame_path in path.split("<sep>")]
            medium = listed_clip("a list of frames", len(frames), frames.__getitem__, 1)
        elif file_type == "v" or ("video" in file_type and "audio" not in file_type):
            medium = candidate_frames(
                path,
                lambda name: self._blob(name, element),
                self._options.frame_choice,
                self._cache,
                element.get("source") == "base64",
            )
        else:
            raise DataError(f"file_type {file_type!r:.30} is not supported", Reason.UNSUPPORTED)
        return self._large_enough(medium, path)

    def _image(self, path: str, element: Mapping[str, Any]) -> ImageRef:
        return self._large_enough(probe(self._blob(path, element), upright=True), path)

    def _large_enough(self, medium: _Medium, path: str) -> _Medium:
        if min(medium.size) < self._options.min_side:
            raise DataError(
                f"{path:.80}: its size is {medium.size}, and a side is shorter than min_side",
                Reason.TOO_SMALL,
            )
        return medium

    def _blob(self, path: str, element: Mapping[str, Any]) -> Blob:
        source = element.get("source") or "local"
        bucket = element.get("cos_bucket")
        if source not in _ELEMENT_SOURCES:
            raise DataError(unknown("source", source, _ELEMENT_SOURCES))
        if source == "base64":
            return decoded_blob(path, "an element")
        if source != "cos":
            return Blob(locate(path, self._roots))
        store: Location | None = self._stores.get(str(bucket or ""))
        if store is None:
            cause = f"`buckets` has no {bucket!r}" if bucket else "`object_store` is not set"
            raise DataError(
                f"{path}: the file is in an object store, but the source's {cause}", Reason.UNSUPPORTED
            )
        return Blob(locate(path, Confined([store])))
