"""``kind: vggface``: VGGFace2's faces, with MAAD-Face's attributes."""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.core.progress import progress_bar
from dali_mm.core.recipe import Count, SourceOptions
from dali_mm.core.sample import Sample, Tokens, Turn
from dali_mm.core.seeds import digest
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.sources.paths import Paths
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.storage.files import list_folder, open_blob, read_text
from dali_mm.storage.places import locate

_ATTRIBUTES = 47
_CHUNK_BYTES = 1 << 20
_FEMALE = 2


class FaceOptions(SourceOptions):
    split: Literal["train", "test"] = "train"
    min_side: Count | None = 196
    gender: bool = False


class Faces:
    unframed = None

    def __init__(self, options: FaceOptions, paths: Paths) -> None:
        folder = paths.existing("path", options.path)
        self._options, self._table, self._pictures = (
            options,
            folder / "MAAD_Face.csv",
            folder / "data" / options.split,
        )
        with open_blob(Blob(str(self._table))) as file:
            if _cells(file.readline())[:2] != ["Filename", "Identity"]:
                raise DataError(
                    f"{self._table}: its header must start with Filename,Identity", Reason.BAD_FILE
                )
        entries = [entry for entry in list_folder(self._pictures) if entry.is_dir()]
        self._identities = {_identity(entry.name) for entry in entries}
        self._genders = _genders(read_text(folder / "meta/identity_meta.csv")) if options.gender else {}
        stamp = (file_stamp(self._table), [(entry.name, file_stamp(entry)) for entry in entries])
        self._starts = cached_array(f"{self._pictures} from {options.min_side}", stamp, np.int64, self._scan)
        if not len(self):
            raise DataError(f"{self._table}: no row has a picture in {self._pictures} that is large enough")
        self.blocks = [len(self)]
        self.fingerprint = f"{digest(stamp[0][0], self._starts[:: max(1, len(self) // 1000)].tobytes()):016x}"

    def __len__(self) -> int:
        return len(self._starts)

    def sample(self, row: int) -> Sample:
        with open_blob(Blob(str(self._table))) as file:
            file.seek(int(self._starts[row]))
            name, identity, *cells = _cells(file.readline())
        if len(cells) != _ATTRIBUTES or not set(cells) <= {"-1", "0", "1"}:
            raise DataError(f"{self._table}: {name} needs {_ATTRIBUTES} attributes, each -1, 0 or 1")
        values, first = np.array(cells, np.int64), 2 + self._options.gender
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
            ThreadPoolExecutor() as pool,
            progress_bar(shown=size > _CHUNK_BYTES) as progress,
        ):
            task, at = progress.add_task("Sizing faces", total=size), len(file.readline())
            while lines := file.readlines(_CHUNK_BYTES):
                names = {}
                for line in lines:
                    name, identity = [*_cells(line), "", ""][:2]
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


def _cells(line: bytes) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.decode("utf-8-sig", "replace").strip()]), [])]


def _identity(text: str) -> int:
    return int("".join(filter(str.isdecimal, text))[:18] or -1)


def _genders(text: str) -> dict[int, str]:
    """Some of the file's names hold commas, so the gender is taken from the line's end."""
    lines = [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]
    column = lines[0].index("Gender") - len(lines[0]) if lines and "Gender" in lines[0] else -1
    return {
        _identity(cells[0]): cells[column]
        for cells in lines
        if len(cells) > -column and cells[column] in ("f", "m")
    }
