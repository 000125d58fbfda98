"""NeRF's Blender scenes (``transforms_train.json``), nerfstudio and Instant-NGP (``transforms.json``)."""

import re
from dataclasses import replace
from functools import partial

from dali_mm.core.media import Blob
from dali_mm.core.scene import SceneFacts
from dali_mm.sources.scenes.files.colmap_folder import MODEL_FOLDERS
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.scenes.files.transforms import CONVENTION, frame_lists, list_transforms
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.files import read_blob

_FILE = r"transforms(?:[_-].*)?\.json"


def _list_frames(file: str | None, folder: Folder) -> Listing:
    file = file or folder.get("transforms.json", "transforms_train.json", *folder.matching(_FILE))
    return list_transforms(folder, file or "")


def of_file(name: str) -> Layout | None:
    """Returns the layout that reads the file ``name`` if it is a ``transforms*.json``, or else None."""
    match = re.fullmatch(_FILE, name, re.IGNORECASE)
    return replace(LAYOUT, list_frames=partial(_list_frames, name)) if match else None


def _list_split(split: str, folder: Folder) -> Listing:
    if file := _file_of(split, folder):
        return list_transforms(folder, file)
    return list_transforms(folder, "transforms.json", split=split)


def _file_of(split: str, folder: Folder) -> str | None:
    files = {name.lower(): file for name, file in folder.matching(r"transforms[_-](.*)\.json").items()}
    return files.get(split.lower()) or next((files[name] for name in named_for_split(files, split)), None)


def of_split(layout: Layout, split: str) -> Layout:
    """Returns the layout that reads a split's own file, or its frames in ``transforms.json``."""
    return replace(
        layout,
        fits=lambda folder: _file_of(split, folder) or named_for_split(_frame_lists(folder), split),
        list_frames=partial(_list_split, split),
    )


def mixes_splits(folder: Folder) -> bool:
    """Returns whether ``transforms.json`` divides its frames into splits."""
    return len({frozenset(names) for names in _frame_lists(folder).values()}) > 1


def _frame_lists(folder: Folder) -> dict[str, set[str]]:
    file = folder.get("transforms.json")
    if not (file and b"_filenames" in read_blob(Blob(str(folder.path / file)))):  # Parsing is much slower.
        return {}
    return frame_lists(read_json(folder.path / file))


LAYOUT: Layout = Layout(
    dataset="nerf",
    fits=lambda folder: folder.has(_FILE),
    list_frames=partial(_list_frames, None),
    convention=CONVENTION,
    float_scale=1000,
    of_split=lambda split: of_split(LAYOUT, split),
    mixes_splits=mixes_splits,
    facts=SceneFacts(is_ordered=False),
    model_folders=MODEL_FOLDERS,
)
