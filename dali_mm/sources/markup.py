"""``kind: markup``: a row is one string, with images and videos written inline."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import NonNegativeInt

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.core.sample import Part, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.recipe.options import PathOrUrl, is_url, unknown
from dali_mm.sources.candidates import candidate_frames
from dali_mm.sources.clips import listed_clip
from dali_mm.sources.fields import field
from dali_mm.sources.paths import Paths
from dali_mm.sources.placeholders import join_text
from dali_mm.sources.row_media import decoded_blob
from dali_mm.sources.row_options import RowOptions
from dali_mm.sources.rows.table import Rows, RowSource, open_rows
from dali_mm.storage.locations import Location, locate
from dali_mm.util.parsing import parse_json

_Medium = TypeVar("_Medium", bound=ImageRef | Clip)

# An element that is never closed matches too. Otherwise each one would search the rest of its line again.
_MARKUP = re.compile(
    r"(<img_start>.*?(?:<img_end>|(?=<img_start>)|$)|<noloss_start>|<noloss_end>)", re.MULTILINE
)
_START, _END = "<img_start>", "<img_end>"
_PLACES = ("path", "local", "localpath", "cos", "base64")


class MarkupOptions(RowOptions):
    field: str = "text"
    """The key of the text. A row may also be a bare string."""
    media_root: PathOrUrl | None = None
    """Where local paths start. By default beside the rows; last, the working directory."""
    object_store: PathOrUrl | None = None
    """The URL at which elements of `source: cos` start."""
    buckets: dict[str, PathOrUrl] = {}  # noqa: RUF012 - pydantic copies it
    """A URL for each `cos_bucket`."""
    frame_choice: Literal["1fps", "key"] = "1fps"
    """One frame a second, or key frames."""
    frame_cache: PathOrUrl | None = None
    """A folder or URL for extracted frames. Without it, the chosen ones are decoded each time."""
    min_side: NonNegativeInt = 33
    """A smaller element is left out."""
    bad_element: Literal["drop", "skip_row"] = "drop"
    """What an unusable element costs."""


class Markup(RowSource):
    def __init__(self, options: MarkupOptions, paths: Paths, table: Rows | None = None) -> None:
        self._field, self._parser = options.field, MarkupParser(options, paths)
        super().__init__(table or open_rows(options.path, paths), options, paths)

    def sample(self, row: int) -> Sample:
        with self._table.row(row) as fields:
            text = (
                field(fields, "text" if fields.keys() == {"text"} else self._field, str)
                .removesuffix("\n")
                .removesuffix("...")
                .strip()
            )
            if not text:
                raise DataError("the row is empty")
            return self._parser.parse(text)


class MarkupParser:
    def __init__(self, options: MarkupOptions, paths: Paths) -> None:
        def from_recipe(place: Any) -> Any:
            return place if place is None or is_url(place) else paths.folder / place.expanduser()

        self._options, self._cache = options, from_recipe(options.frame_cache)
        self._roots = tuple(dict.fromkeys([*paths.media_roots(options.media_root, options.path), Path.cwd()]))
        self._stores = {name: from_recipe(url) for name, url in options.buckets.items()}
        self._stores[""] = from_recipe(options.object_store)

    def parse(self, text: str) -> Sample:
        """A turn for each stretch with or without loss. Elements that are dropped are told of as left out."""
        turns: list[tuple[bool, list[Part]]] = [(True, [])]
        dropped: list[DataError] = []
        for place, run in enumerate(_MARKUP.split(text)):
            has_loss, parts = turns[-1]
            if run.startswith(_START) != (_END in run):
                raise DataError(f"{_START} and {_END} must come in pairs, each on one line")
            if place % 2 == 0:
                parts.append(run)
            elif run.startswith(_START):
                try:
                    parts.append(self._element(run.removeprefix(_START).removesuffix(_END)))
                except DataError as error:
                    if self._options.bad_element == "skip_row" or error.reason is Reason.UNSUPPORTED:
                        raise
                    dropped.append(error)
            elif has_loss == (run == "<noloss_start>"):
                turns.append((not has_loss, []))
            else:
                raise DataError(f"{run} is out of place: spans without loss open and close in turn")
        if not turns[-1][0]:
            raise DataError("<noloss_start> is never closed")
        if dropped and all(isinstance(part, str) for _, parts in turns for part in parts):
            raise DataError(f"none of its elements is usable: {dropped[0]}", dropped[0].reason)
        left_out = tuple((error.reason, str(error)) for error in dropped)
        return Sample(tuple(Turn(None, join_text(parts), loss) for loss, parts in turns), left_out)

    def _element(self, text: str) -> ImageRef | Clip:
        element = parse_json(text, f"the element {text!r:.60}")
        if not isinstance(element, dict):
            raise DataError(f"an element must hold a JSON object, not {text!r:.60}")
        kind, path = str(element.get("file_type") or "image").lower(), field(element, "path", str)
        if (element.get("aspect_ratio") or "square") != "square":
            raise DataError(
                f"aspect_ratio must be 'square', not {element['aspect_ratio']!r:.30}", Reason.UNSUPPORTED
            )
        found: ImageRef | Clip
        if kind == "i" or "image" in kind:
            found = self._image(path, element)
        elif kind == "fv":
            frames = [self._image(one, element) for one in path.split("<sep>")]
            found = listed_clip("a list of frames", len(frames), frames.__getitem__, 1)
        elif kind == "v" or ("video" in kind and "audio" not in kind):
            found = candidate_frames(
                path,
                lambda name: self._blob(name, element),
                self._options.frame_choice,
                self._cache,
                element.get("source") == "base64",
            )
        else:
            raise DataError(f"file_type {kind!r:.30} is not supported", Reason.UNSUPPORTED)
        return self._large_enough(found, path)

    def _image(self, path: str, element: Mapping[str, Any]) -> ImageRef:
        return self._large_enough(probe(self._blob(path, element), upright=True), path)

    def _large_enough(self, found: _Medium, path: str) -> _Medium:
        if min(found.size) < self._options.min_side:
            raise DataError(f"{path:.80}: it is {found.size}, under min_side", Reason.TOO_SMALL)
        return found

    def _blob(self, path: str, element: Mapping[str, Any]) -> Blob:
        source, bucket = element.get("source") or "local", element.get("cos_bucket")
        if source not in _PLACES:
            raise DataError(unknown("source", source, _PLACES))
        if source == "base64":
            return decoded_blob(path, "an element")
        if source != "cos":
            return Blob(locate(path, self._roots))
        store: Location | None = self._stores.get(str(bucket or ""))
        if store is None:
            key = f"`buckets` has no {bucket!r}" if bucket else "`object_store` is not set"
            raise DataError(f"{path}: lies in an object store, but the source's {key}", Reason.UNSUPPORTED)
        return Blob(locate(path, [store]))
