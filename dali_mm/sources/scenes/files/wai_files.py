"""Reads the covisibility matrices and the lists of splits that come with MapAnything's datasets."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.scene import Covisibility
from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.name_arrays import read_name_array
from dali_mm.sources.scenes.files.numbers import arrays_in
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.scenes.presets import beside, name_key, preset_named
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.storage.tree import matching_paths
from dali_mm.storage.zip_paths import as_unpacked, split_at_zip

COVISIBILITY = "pairwise_covisibility"
"""The name of the covisibility matrix among a scene's modalities."""

_SPLITS = ("train", "val", "test")


def read_covisibility(
    declared: Any, is_predicted: bool, rows: NDArray[np.intp], frames: int, scene: Path, listing: Listing
) -> Covisibility | None:
    """Maps a scene's covisibility matrix into memory, or returns None if the scene has none.

    ``declared`` is the matrix's entry in the scene's metadata, which lists ``frames`` frames. ``rows`` has
    the position in that list of each frame of ``listing``. The published matrices are copied into the scenes
    without being declared, in a folder of their own if they come from predicted depth.
    """
    versions = ("v0_mvsa_based", "v0") if is_predicted else ("v0",)
    files = [file for name in versions for file in matching_paths(scene, f"covisibility/{name}/*.npy")]
    if not files and isinstance(declared, dict) and isinstance(declared.get("scene_key"), str):
        files = [scene / declared["scene_key"]]
    if not files:
        return None
    try:
        matrix = _matrix_in(files[0])
    except Exception as error:  # NumPy raises many types of exception for a damaged file.
        raise DataError(f"{files[0]}: cannot be read as a matrix: {error}", Reason.BAD_FILE) from error
    if matrix.shape != (frames, frames) or matrix.dtype.kind != "f":
        raise DataError(
            f"{files[0]}: the covisibility of {frames} frames must be a {frames}x{frames} matrix of floats, "
            f"not {matrix.dtype} of shape {matrix.shape}",
            Reason.BAD_FILE,
        )
    return Covisibility(matrix, rows)


def _matrix_in(file: Path) -> NDArray[Any]:
    """Returns the array in an NPY file as a memory map. From a zip, the file is first cached on disk."""
    on_disk, inner = split_at_zip(str(file))
    if inner is None:
        return np.lib.format.open_memmap(on_disk, mode="r")

    def unpacked() -> list[NDArray[Any]]:
        with arrays_in(file) as matrix:
            if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind != "f":
                raise ValueError(f"it holds {matrix.dtype} of shape {matrix.shape}")
            return [matrix]

    values = cached_array(f"the matrix in {file}", file_stamp(file), np.float32, unpacked)
    return values.reshape(2 * (math.isqrt(len(values)),))


def is_in_split(split: str, folder: Folder, options: FolderOptions) -> bool | None:
    """Returns whether MapAnything's list of a split names a scene, or None if there is no such list."""
    scene = beside(folder.path, ".")
    for name in named_for_split(_SPLITS, split):
        if (listed := _listed_scenes(scene.parent, name, options.dataset)) is not None:
            return as_unpacked(scene.name) in listed
    return None


def _listed_scenes(root: Path, split: str, dataset: str | None) -> frozenset[str] | None:
    """Returns the names in ``<split>/<dataset>_scene_list_<split>.npy``.

    The split's folder is looked for in the dataset's folder ``root``, beside it, and in any folder beside it
    that has ``metadata`` in its name.
    """
    names = {name_key(name) for name in (as_unpacked(root.name), dataset) if name}
    for preset in filter(None, [preset_named(name, "wai") for name in names]):
        names.update(preset.names.split())
    ending = f"_scene_list_{split}.npy"
    for parent in (root, root.parent, *matching_paths(root.parent, "*metadata*")):
        for file in matching_paths(parent, f"{split}/*{ending}"):
            if name_key(file.name.removesuffix(ending)) in names:
                return _names_in(file, file_stamp(file))
    return None


@lru_cache(maxsize=8)
def _names_in(file: Path, stamp: tuple[int, ...]) -> frozenset[str]:
    return frozenset(read_name_array(file))
