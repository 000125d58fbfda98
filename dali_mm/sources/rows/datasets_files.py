"""Lets ``datasets`` read its own forms: CSV, TSV, compressed JSON, folders of pictures and Hub names."""

import glob
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.sources.rows.parquet_file import row_of
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.cache import cache_folder
from dali_mm.storage.locations import Location
from dali_mm.util.seeds import digest

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
CONVERTED_SUFFIXES = (
    *(f"{kind}{ending}" for kind in (".jsonl", ".json") for ending in _COMPRESSED),
    *(f"{kind}{ending}" for kind in (".csv", ".tsv") for ending in ("", *_COMPRESSED)),
)
"""The endings of the files that ``datasets`` converts to Arrow, in the cache."""
_HUB_NAME = re.compile(r"\w[\w-]*/\w(?:[\w-]|\.\d)*(?::[^/]+)?", re.ASCII)


class ConvertedFile:
    """A file, or a folder of pictures, whose rows are those that ``datasets`` gives."""

    def __init__(self, path: Location) -> None:
        self.path = path
        if not isinstance(path, Path):
            raise RecipeError(f"{path}: CSV, TSV and compressed files must be local; download it first")
        datasets = _import_datasets(path)
        try:
            self._table = _converted(datasets, path, str(cache_folder() / "converted")).data.table
        except DataError:
            raise
        except Exception as error:  # noqa: BLE001 - each parser and each decompressor has its own types
            raise DataError(f"{path}: cannot be read: {error.__cause__ or error}", Reason.BAD_FILE) from None
        self.blocks = [len(self._table)]

    def row(self, number: int) -> Any:
        """Returns the row with this number as a dict."""
        return row_of(self._table, number)

    def folder_digest(self) -> int:
        """Returns a digest of a folder's rows that does not depend on where the folder is."""
        return digest(repr(self._table.to_pydict()).replace(str(self.path), ""))


def _converted(datasets: Any, path: Path, cache: str) -> Any:
    if path.is_dir():
        splits = datasets.load_dataset("imagefolder", data_dir=str(path), cache_dir=cache, drop_labels=False)
        if len(splits) > 1:
            raise DataError(f"{path}: holds the splits {', '.join(splits)}; set `split` to one of them")
        return next(iter(splits.values()))
    kind = re.findall(r"\.(csv|tsv|json)", path.name.lower())[-1]
    if kind == "json":
        return datasets.Dataset.from_json(glob.escape(str(path)), cache_dir=cache)
    # By default, an answer such as "None" or "NA" would be missing.
    options = {"sep": "," if kind == "csv" else "\t", "keep_default_na": False, "na_values": [""]}
    return datasets.Dataset.from_csv(glob.escape(str(path)), cache_dir=cache, **options)


def is_hub_name(path: object, paths: Paths) -> bool:
    """Returns whether a path is ``OWNER/NAME`` or ``OWNER/NAME:SUBSET``, and no local folder is the owner."""
    return isinstance(path, Path) and bool(_HUB_NAME.fullmatch(str(path))) and not paths.matches(path.parent)


def hub_dataset(path: Path, split: str | None, paths: Paths) -> Any:
    """Downloads a dataset into the cache of ``datasets``, and returns its only split or the named one."""
    name, _, subset = str(path).partition(":")
    missing = f"{paths.where}.path: no such file or folder: {paths.folder / path}"
    datasets = _import_datasets(f"{missing}, and a name on the Hub")
    try:
        loaded = datasets.load_dataset(name, subset or None, split=split)
    except Exception as error:  # noqa: BLE001 - the Hub, the network and the readers have their own types
        raise RecipeError(f"{missing}, and the Hub's {name} cannot be loaded: {error}") from None
    if split is None and len(loaded) > 1:
        raise RecipeError(f"{paths.where}.split: {name} has the splits {', '.join(loaded)}; choose one")
    return next(iter(loaded.values())) if split is None else loaded


def _import_datasets(what: object) -> Any:
    try:
        from datasets import Dataset, load_dataset  # Pi3 has a package of the same name.
    except ImportError:
        raise RecipeError(f"{what} needs `datasets`; install dali-mm's `datasets` extra") from None
    return SimpleNamespace(Dataset=Dataset, load_dataset=load_dataset)
