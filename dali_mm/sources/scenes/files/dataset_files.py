"""Reads the files that lie beside the scenes of a dataset as CUT3R preprocesses it."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.media.hdf5 import open_hdf5
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.numbers import number_in, read_json
from dali_mm.sources.scenes.presets import beside
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import open_blob
from dali_mm.storage.tree import is_file
from dali_mm.storage.zip_paths import as_unpacked

_LISTED_SPLITS = ("train", "test", "val")
_MAX_LIST_LEVELS = 3


def selected_frames(scene: Path, split: str) -> set[int] | None:
    """Returns the numbers of a sequence's frames in a split, or None if no list of that split is found.

    The list is a ``selected_seqs_<split>.json`` above the sequence. That of the whole dataset maps categories
    to sequences, and is preferred to that of one category.
    """
    scene = beside(scene, ".")
    for parent in reversed(scene.parents[:_MAX_LIST_LEVELS]):
        names = [f"selected_seqs_{name}.json" for name in {split.replace("/", ""), *_LISTED_SPLITS}]
        for name in named_for_split(sorted(name for name in names if is_file(parent / name)), split):
            path, parts = parent / name, as_unpacked(str(scene.relative_to(parent))).split("/")
            try:
                listed = _parsed(path)
                if isinstance(listed.get(parts[0]), dict):
                    listed, parts = listed[parts[0]], parts[1:]
                return set(map(int, listed.get("/".join(parts), ())))
            except (AttributeError, TypeError, ValueError, OverflowError) as error:
                raise DataError(
                    f"{path}: must map sequences to lists of frame numbers: {error}", Reason.BAD_FILE
                ) from None
    return None


def units_per_millimetre(scene: Path, file: str) -> float:
    """Returns a scene's entry in the JSON file of scales beside it. A missing entry is a ``DataError``."""
    path, name = beside(scene, f"../{file}"), Folder(beside(scene, ".")).name
    scales = _parsed(path)
    scale = number_in(scales if isinstance(scales, dict) else {}, name, str(path))
    if not 1e-9 <= scale <= 1e6:
        raise DataError(f"{path}: the scale of {name} is out of range: {scale:g}", Reason.BAD_FILE)
    return scale


def invalid_frames(scene: Path, file: str, camera: str) -> set[int]:
    """Returns the numbers of a camera's frames that an HDF5 file beside the scene lists as invalid.

    The file has an array ``<scene>/invalid_pairs`` of texts such as ``2_00015``, which name camera and frame.
    """
    path, key = beside(scene, f"../{file}"), f"{Folder(beside(scene, '.')).name}/invalid_pairs"
    if not is_file(path):
        return set()
    with open_blob(Blob(str(path))) as contents, open_hdf5(str(path), contents) as root:
        pairs = [text.decode().split("_") for text in root[key][()]] if key in root else []
        return {int(number) for name, number in pairs if name == camera}


def _parsed(path: Path) -> Any:
    """Returns the content of a JSON file, which is cached because every scene of a dataset needs it."""
    return _parsed_with_stamp(path, file_stamp(path))


@lru_cache(maxsize=8)
def _parsed_with_stamp(path: Path, stamp: tuple[int, ...]) -> Any:
    return read_json(path)
