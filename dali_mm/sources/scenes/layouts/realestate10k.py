"""RealEstate10K: a clip's frames as ``<clip>/<microseconds>.png``, and its cameras in ``<clip>.txt``."""

import re
from pathlib import Path

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import IMAGE, Folder
from dali_mm.sources.scenes.files.frame_table import RowForm, frame_key
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.files.numbered import numbered
from dali_mm.sources.scenes.files.numbers import read_lines
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing
from dali_mm.storage.tree import matching_paths
from dali_mm.storage.zip_paths import as_unpacked

_CLIP = re.compile("[0-9a-f]{16}")
_FORM = RowForm("frame fx fy cx cy _ _ matrix")
_UNIT_IMAGE = Size(1, 1)
"""The intrinsics are fractions of the image's sides, so they describe an image of one pixel."""


def _cameras_file(folder: Folder) -> Path:
    """Returns the clip's text file. It is published without the frames, so people keep the two apart."""
    path = folder.path.absolute()
    name, split = f"{folder.name}.txt", as_unpacked(path.parent.name)
    above = path.parent.parent
    for root, pattern in (
        (path, name),
        (path.parent, name),
        (above, f"*/{name}"),
        (above, f"*/{split}/{name}"),
        (above.parent, f"*/{split}/{name}"),
    ):
        if files := matching_paths(root, pattern):
            return files[0]
    raise DataError(
        f"{folder.path}: the clip's cameras, {name}, are not in this folder or beside it, nor in another "
        f"folder of {above}, nor in a folder {above.parent / '*' / path.parent.name}",
        Reason.MISSING_FILE,
    )


def _list_frames(folder: Folder) -> Listing:
    file = _cameras_file(folder)
    rows = _FORM.by_frame(_FORM.of_camera(read_lines(file), None))
    colours = numbered(folder, f"#{IMAGE}")

    def entry(number: int) -> Entry:
        row = rows.get(frame_key(str(number)))
        if row is None:
            raise DataError(
                f"{folder.path / colours[number]}: {file} has no such timestamp", Reason.MISSING_FILE
            )
        if number not in colours:
            raise DataError(f"{row.where}: frame {number} has no image", Reason.UNPAIRED)
        numbers = _FORM.values(row).numbers
        camera = checked_camera(numbers[:4], _UNIT_IMAGE, row.where)
        return Entry(colours[number], None, checked_pose(numbers[4:], row.where), camera)

    timestamps = {
        int(key) for key in rows if not isinstance(key, str) and key == int(key) and abs(key) < 1e18
    }
    return build_listing(((number, number) for number in sorted({*colours, *timestamps})), entry)


LAYOUT = Layout(
    dataset="realestate10k",
    fits=lambda folder: _CLIP.fullmatch(folder.name) and folder.has(f"[0-9]+{IMAGE}"),
    list_frames=_list_frames,
    convention=Convention("world_to_camera", pixel_centre=0.5),
)
