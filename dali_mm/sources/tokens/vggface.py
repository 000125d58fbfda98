"""The source ``kind: vggface``, which reads the faces of VGGFace2 with the attributes of MAAD-Face."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.core.sample import Sample, Source, Tokens, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.recipe.sections import Count
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.storage.files import list_folder, open_blob, read_text
from dali_mm.storage.locations import locate
from dali_mm.util.parsing import csv_separator, decode_text
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_ATTRIBUTES = 47
_CHUNK_BYTES = 1 << 20
_FEMALE = 2
_VALUE = re.compile(r"[-+]?[01](\.0*)?")


class FaceOptions(SourceOptions):
    """The recipe keys of a source of ``kind: vggface``."""

    split: Literal["train", "test"] = "train"
    """The split of the dataset to read, which is a folder under `data/`."""
    min_side: Count | None = 196
    """Images whose shorter side has fewer pixels than this are left out, and `null` keeps all. The list of
    the remaining images is cached."""
    gender: bool = False
    """Adds a token for the gender, from `meta/identity_meta.csv`, before the 47 attribute tokens."""


class Faces(Source):
    """A source with one sample per line of ``MAAD_Face.csv`` whose face is in the split and large enough."""

    def __init__(self, options: FaceOptions, paths: Paths) -> None:
        folder = paths.existing("path", options.path)
        self._options = options
        self._csv_path = folder / "MAAD_Face.csv"
        self._image_folder = folder / "data" / options.split
        with open_blob(Blob(str(self._csv_path))) as file:
            self._columns = Columns(self._csv_path, file.readline(), ("Filename", "Identity"))
        if (count := len(self._columns.others)) != _ATTRIBUTES:
            raise DataError(
                f"{self._csv_path}: it has {count} attributes, not {_ATTRIBUTES}", Reason.BAD_FILE
            )
        entries = [entry for entry in list_folder(self._image_folder) if entry.is_dir()]
        # None is included, so that a row without an identity is kept and later counted as a bad row.
        self._identities = {None, *(_identity(entry.name) for entry in entries)}
        self._genders = _genders(folder / "meta/identity_meta.csv") if options.gender else {}
        stamp = (file_stamp(self._csv_path), [(entry.name, file_stamp(entry)) for entry in entries])
        self._starts = cached_array(
            f"{self._image_folder} from {options.min_side}", stamp, np.int64, self._scan
        )
        self.blocks = [len(self._starts)]
        if not len(self):
            raise DataError(
                f"{self._csv_path}: no row has a picture in {self._image_folder} that is large enough"
            )
        self.fingerprint = f"{digest(stamp[0][0], self._starts[:: max(1, len(self) // 1000)].tobytes()):016x}"

    def sample(self, row: int) -> Sample:
        """Returns a row's attribute tokens followed by its image."""
        with open_blob(Blob(str(self._csv_path))) as file:
            file.seek(int(self._starts[row]))
            (name, identity), cells = self._columns.split(file.readline())
        if _identity(identity) is None or not all(map(_VALUE.fullmatch, cells)):
            raise DataError(f"{self._csv_path}: {name} needs an identity, and attributes that are -1, 0 or 1")
        values = np.array(cells, float).astype(np.int64)
        first_id = 3 if self._options.gender else 2
        ids = np.where(values == 1, np.arange(first_id, first_id + _ATTRIBUTES), values + 1)
        mask = None
        if self._options.gender:
            gender = self._genders.get(_identity(identity))
            ids = np.r_[_FEMALE if gender == "f" else 0, ids]
            mask = np.r_[gender is not None, np.ones(_ATTRIBUTES, bool)]
        image = probe(Blob(locate(name, [self._image_folder])), upright=True)
        return Sample((Turn(None, (Tokens(ids, mask), image)),), fields={"idx": row})

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Yields the byte offsets of the CSV lines of this split, except for images known to be too small."""
        size = self._csv_path.stat().st_size
        with (
            open_blob(Blob(str(self._csv_path))) as file,
            Workers(FETCHERS, "fetcher") as pool,
            progress_bar(shown=size > _CHUNK_BYTES) as progress,
        ):
            task = progress.add_task("Reading the sizes of face images", total=size)
            offset = len(file.readline())
            while lines := file.readlines(_CHUNK_BYTES):
                names_by_offset = {}
                for line in lines:
                    (name, identity), _ = self._columns.split(line)
                    if name and _identity(identity) in self._identities:
                        names_by_offset[offset] = name
                    offset += len(line)
                kept = (
                    pool.map(self._may_be_large, names_by_offset.values())
                    if self._options.min_side
                    else names_by_offset.values()
                )
                yield np.array(list(compress(names_by_offset, kept)), np.int64)
                progress.update(task, completed=offset)

    def _may_be_large(self, name: str) -> bool:
        try:
            return min(probe(Blob(locate(name, [self._image_folder]))).size) >= (self._options.min_side or 0)
        except DataError:
            return True  # The row is kept, so that its error is reported and counted when it is drawn.


def _identity(text: str) -> int | None:
    """Returns the number in an identity such as ``n000002`` or ``2``, or None if there is none."""
    digits = re.search(r"\d{1,18}", text)
    return int(digits[0]) if digits else None


def _genders(path: Path) -> dict[int | None, str]:
    """Returns the gender, ``f`` or ``m``, of each identity. Malformed lines are skipped."""
    header, *lines = read_text(path).encode().splitlines() or [b""]
    columns = Columns(path, header, ("Class_ID", "Gender"))
    pairs = (columns.split(line)[0] for line in lines)
    genders = {_identity(name): gender.lower() for name, gender in pairs if gender.lower() in ("f", "m")}
    if not genders:
        raise DataError(f"{path}: no line has the gender f or m", Reason.BAD_FILE)
    return genders


class Columns:
    """The columns of a CSV file, as its header line names them.

    The separator may be a comma, a semicolon or a tab. Names may come in any case and order, and whitespace
    around cells is ignored. ``others`` holds the indices of the named columns that are not in ``wanted``.
    """

    def __init__(self, path: Path, header: bytes, wanted: Sequence[str]) -> None:
        self._path, self._separator = path, csv_separator(decode_text(header, path))
        names = [name.casefold() for name in self._cells(header)]
        if missing := [name for name in wanted if name.casefold() not in names]:
            raise DataError(f"{path}: its first line must name a column {missing[0]!r}", Reason.BAD_FILE)
        self._wanted = [names.index(name.casefold()) for name in wanted]
        self._count = len(names)
        self.others = [index for index, name in enumerate(names) if name and index not in self._wanted]

    def split(self, line: bytes) -> tuple[list[str], list[str]]:
        """Returns a line's wanted cells and those of its other named columns. Missing cells are empty."""
        cells = self._cells(line) + [""] * self._count
        return [cells[index] for index in self._wanted], [cells[index] for index in self.others]

    def _cells(self, line: bytes) -> list[str]:
        try:
            text = decode_text(line, self._path).rstrip("\r\n")
            return [
                cell.strip()
                for cell in next(csv.reader([text], delimiter=self._separator, skipinitialspace=True))
            ]
        except (csv.Error, DataError):
            return []
