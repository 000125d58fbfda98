"""``kind: vggface``: VGGFace2's faces, with MAAD-Face's attributes."""

import re
from collections.abc import Iterator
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
from dali_mm.sources.attributes.columns import Columns
from dali_mm.sources.paths import Paths
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.storage.files import list_folder, open_blob, read_text
from dali_mm.storage.locations import locate
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_ATTRIBUTES = 47
_CHUNK_BYTES = 1 << 20
_FEMALE = 2
_VALUE = re.compile(r"[-+]?[01](\.0*)?")


class FaceOptions(SourceOptions):
    split: Literal["train", "test"] = "train"
    """Which part."""
    min_side: Count | None = 196
    """A smaller face is left out. The list of the others is cached."""
    gender: bool = False
    """Adds a 48th token for it."""


class Faces(Source):
    def __init__(self, options: FaceOptions, paths: Paths) -> None:
        folder = paths.existing("path", options.path)
        self._options, self._table, self._pictures = (
            options,
            folder / "MAAD_Face.csv",
            folder / "data" / options.split,
        )
        with open_blob(Blob(str(self._table))) as file:
            self._columns = Columns(self._table, file.readline(), ("Filename", "Identity"))
        if (count := len(self._columns.others)) != _ATTRIBUTES:
            raise DataError(f"{self._table}: it has {count} attributes, not {_ATTRIBUTES}", Reason.BAD_FILE)
        entries = [entry for entry in list_folder(self._pictures) if entry.is_dir()]
        # With None, so that a row without an identity is counted as a bad row.
        self._identities = {None, *(_identity(entry.name) for entry in entries)}
        self._genders = _genders(folder / "meta/identity_meta.csv") if options.gender else {}
        stamp = (file_stamp(self._table), [(entry.name, file_stamp(entry)) for entry in entries])
        self._starts = cached_array(f"{self._pictures} from {options.min_side}", stamp, np.int64, self._scan)
        self.blocks = [len(self._starts)]
        if not len(self):
            raise DataError(f"{self._table}: no row has a picture in {self._pictures} that is large enough")
        self.fingerprint = f"{digest(stamp[0][0], self._starts[:: max(1, len(self) // 1000)].tobytes()):016x}"

    def sample(self, row: int) -> Sample:
        with open_blob(Blob(str(self._table))) as file:
            file.seek(int(self._starts[row]))
            (name, identity), cells = self._columns.split(file.readline())
        if _identity(identity) is None or not all(map(_VALUE.fullmatch, cells)):
            raise DataError(f"{self._table}: {name} needs an identity, and attributes that are -1, 0 or 1")
        values, first = np.array(cells, float).astype(np.int64), 2 + self._options.gender
        ids, mask = np.where(values == 1, np.arange(first, first + _ATTRIBUTES), values + 1), None
        if self._options.gender:
            gender = self._genders.get(_identity(identity))
            ids = np.r_[_FEMALE if gender == "f" else 0, ids]
            mask = np.r_[gender is not None, np.ones(_ATTRIBUTES, bool)]
        image = probe(Blob(locate(name, [self._pictures])), upright=True)
        return Sample((Turn(None, (Tokens(ids, mask), image)),), fields={"idx": row})

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Where each line of this split starts, but for pictures known to be too small."""
        size = self._table.stat().st_size
        with (
            open_blob(Blob(str(self._table))) as file,
            Workers(FETCHERS, "fetcher") as pool,
            progress_bar(shown=size > _CHUNK_BYTES) as progress,
        ):
            task, at = progress.add_task("Sizing faces", total=size), len(file.readline())
            while lines := file.readlines(_CHUNK_BYTES):
                names = {}
                for line in lines:
                    (name, identity), _ = self._columns.split(line)
                    if name and _identity(identity) in self._identities:
                        names[at] = name
                    at += len(line)
                kept = (
                    pool.map(self._may_be_large, names.values()) if self._options.min_side else names.values()
                )
                yield np.array(list(compress(names, kept)), np.int64)
                progress.update(task, completed=at)

    def _may_be_large(self, name: str) -> bool:
        try:
            return min(probe(Blob(locate(name, [self._pictures]))).size) >= (self._options.min_side or 0)
        except DataError:
            return True  # It stays, to be named and counted when it is drawn.


def _identity(text: str) -> int | None:
    """From ``n000002`` or ``2``."""
    digits = re.search(r"\d{1,18}", text)
    return int(digits[0]) if digits else None


def _genders(path: Path) -> dict[int | None, str]:
    """Malformed lines are passed over."""
    header, *lines = read_text(path).encode().splitlines() or [b""]
    columns = Columns(path, header, ("Class_ID", "Gender"))
    pairs = (columns.split(line)[0] for line in lines)
    found = {_identity(name): gender.lower() for name, gender in pairs if gender.lower() in ("f", "m")}
    if not found:
        raise DataError(f"{path}: no line has the gender f or m", Reason.BAD_FILE)
    return found
