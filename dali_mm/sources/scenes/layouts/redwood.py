"""Redwood and Open3D: ``color/00012.jpg``, ``depth/00012.png`` and a ``.log`` of poses."""

from pathlib import Path

from dali_mm.core.scene import SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.matrices import read_camera
from dali_mm.sources.scenes.files.numbered import (
    by_frame_number,
    list_with_trajectory,
    numbered,
    pair_in_order,
    read_trajectory,
)
from dali_mm.sources.scenes.files.unread import with_camera_file
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing

_COLOURS = ("color", "image", "rgb")
_LOG = r".*(?:traj|odometry|pose).*\.log"
_PRIMESENSE = Camera(525, 525, 319.5, 239.5, Size(640, 480))


def _log_of(folder: Folder) -> str | None:
    """Returns the path of the scene's trajectory log, or None.

    The indoor scans name their log after the scene. An odometry log is only a rough first estimate, so it is
    the last choice.
    """
    logs = folder.matching(_LOG).values()
    return folder.get("trajectory.log", f"{folder.name}.log", *sorted(logs, key=lambda name: "odom" in name))


def _list_frames(folder: Folder) -> Listing:
    colours = numbered(folder, f"#(?:-[0-9]+)?{IMAGE}", folder.get(*_COLOURS) or "")
    depths = numbered(folder, f"#(?:-[0-9]+)?{DEPTH}", "depth")
    lines = read_trajectory(folder.file(_log_of(folder) or ""))
    numbers = sorted({*colours, *depths})
    if (
        numbers
        and len(numbers) != len(lines)
        and (numbers[0] == 0 or numbers[-1] == max(by_frame_number(lines, 1)))
    ):
        by_number = by_frame_number(lines, min(numbers[0], 1))
    else:
        by_number = pair_in_order(
            numbers, lines, "the frame numbers do not show which pose belongs to which frame"
        )
    return list_with_trajectory(folder, colours, depths, by_number, "matrix")


def _camera_file(folder: Folder) -> Path | None:
    for subfolder in ("", ".."):
        for path in folder.matching(r"(?:camera|intrinsic).*\.json", subfolder).values():
            return folder.path / path
    return None


def _camera(folder: Folder, size: Size) -> Camera | None:
    """Returns the camera in a JSON file in the scene's folder or its parent.

    Without such a file, 640x480 images get the default camera of the PrimeSense sensor.
    """
    if file := _camera_file(folder):
        return read_camera(file, size)
    return _PRIMESENSE if size == _PRIMESENSE.size else None


LAYOUT = Layout(
    dataset="redwood",
    fits=lambda folder: folder.has(r".*\.log") and folder.has("|".join(_COLOURS)) and _log_of(folder),
    list_frames=_list_frames,
    camera=_camera,
    for_scene=lambda layout, folder, options: with_camera_file(layout, _camera_file(folder)),
    facts=SceneFacts(is_metric=True),
)
