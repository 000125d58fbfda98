"""Reads the list of frames that a source of scenes leaves out."""

from pathlib import Path

from dali_mm.errors import DataError
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.tree import is_file

_INVALID_LIST = "scannet_recon_invalid_list.json"


def read_invalid_frames(file: Path | None, paths: Paths, scenes: Path) -> dict[str, tuple[int, ...]]:
    """Returns the frame numbers to leave out, by scene name.

    They come from the recipe's ``invalid_frames`` file, or else from G2VLM's list if that lies beside the
    scenes or the recipe.
    """
    if file is not None:
        path: Path | None = paths.existing("invalid_frames", file)
    else:
        candidates = (Path(root, _INVALID_LIST) for root in paths.media_roots(None, scenes))
        path = next(filter(is_file, candidates), None)
    if path is None:
        return {}
    frames_by_scene = read_json(path)
    try:
        if not all(isinstance(numbers, list) for numbers in frames_by_scene.values()):
            raise ValueError("a scene's entry is not a list")
        return {name: tuple(map(int, numbers)) for name, numbers in frames_by_scene.items()}
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise DataError(f"{path}: must be JSON that maps scenes to lists of frame numbers: {error}") from None
