"""Finds a scene's covisibility matrix, and stores those that ``dali-mm covisibility`` computes.

A stored matrix is an NPY file. A second file beside it holds the poses of the frames that it was computed
for, which reveals a matrix that no longer belongs to its scene.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.scene import Covisibility, Scene
from dali_mm.errors import DataError, Reason
from dali_mm.storage.writing import atomic_write
from dali_mm.util.seeds import file_stem

_REMEDY = "run `dali-mm covisibility` on the recipe"


def find_covisibility(scene: Scene, folder: Path) -> Covisibility | None:
    """Returns the scene's own matrix, or else the one that is stored in ``folder``, or else None.

    Raises ``DataError`` if the matrix is damaged, or was computed for other frames.
    """
    if (covisibility := scene.covisibility()) is not None:
        return covisibility
    matrix_file, poses_file = _files(scene, folder)
    if not poses_file.exists():
        return None
    matrix, poses, frames = _mapped(matrix_file), _mapped(poses_file), len(scene.frames)
    has_shapes = (matrix.shape, poses.shape) == ((frames, frames), (frames, 4, 4))
    if not (has_shapes and np.allclose(poses, scene.frames.poses, rtol=1e-6, atol=1e-4)):
        raise DataError(
            f"{matrix_file}: it was computed for other frames or poses than {scene.name} has now; {_REMEDY}",
            Reason.BAD_FILE,
        )
    return Covisibility(matrix, np.arange(frames))


def require_covisibility(scene: Scene, folder: Path) -> Covisibility:
    """Returns what ``find_covisibility`` returns, but raises ``DataError`` if there is no matrix."""
    if (covisibility := find_covisibility(scene, folder)) is None:
        raise DataError(
            f"{scene.name}: the sampler 'covisibility' needs a matrix, but the scene has none and there is "
            f"none in {folder}; {_REMEDY}",
            Reason.MISSING_FILE,
        )
    return covisibility


def store_covisibility(scene: Scene, folder: Path, matrix: NDArray[np.float32]) -> None:
    """Writes the matrix of a scene's usable frames. It counts as stored once its poses are written too."""
    matrix_file, poses_file = _files(scene, folder)
    poses_file.unlink(missing_ok=True)
    for path, array in ((matrix_file, matrix), (poses_file, scene.frames.poses)):
        with atomic_write(path) as file:
            np.save(file, array)


def _files(scene: Scene, folder: Path) -> tuple[Path, Path]:
    stem = file_stem(scene.name.partition("/")[2])
    return folder / f"{stem}.npy", folder / f"{stem}.poses.npy"


def _mapped(path: Path) -> NDArray[np.floating]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: it cannot be read ({error}); {_REMEDY}", Reason.BAD_FILE) from None
    if array.dtype.kind != "f":
        raise DataError(f"{path}: it holds {array.dtype}, not floats; {_REMEDY}", Reason.BAD_FILE)
    return np.asarray(array)
