"""Redwood and Open3D: ``color/00012.jpg``, ``depth/00012.png`` and a ``.log`` of poses."""

from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.numbered import by_row, in_order, list_along, numbered, read_trajectory

_COLOURS = ("color", "image", "rgb")
_LOG = r".*(?:traj|odometry|pose).*\.log"
_PRIMESENSE = Camera(525, 525, 319.5, 239.5, Size(640, 480))


def _log_of(folder: Folder) -> str | None:
    """Odometry is the rough first pass; the indoor scans name their log after the scene."""
    logs = folder.matching(_LOG).values()
    return folder.get("trajectory.log", f"{folder.path.name}.log", *sorted(logs, key=lambda n: "odom" in n))


def _list_frames(folder: Folder) -> Listing:
    colours = numbered(folder, f"#(?:-[0-9]+)?{IMAGE}", folder.get(*_COLOURS) or "")
    depths = numbered(folder, f"#(?:-[0-9]+)?{DEPTH}", "depth")
    rows, numbers = read_trajectory(folder.file(_log_of(folder) or "")), sorted({*colours, *depths})
    if numbers and len(numbers) != len(rows) and (numbers[0] == 0 or numbers[-1] == max(by_row(rows, 1))):
        by_number = by_row(rows, min(numbers[0], 1))
    else:
        by_number = in_order(numbers, rows, "their numbers do not tell which is which")
    return list_along(folder, colours, depths, by_number, "matrix")


def _camera(folder: Folder, size: Size) -> Camera | None:
    for inside in ("", ".."):
        for path in folder.matching(r"(?:camera|intrinsic).*\.json", inside).values():
            return read_camera(folder.path / path, size)
    return _PRIMESENSE if size == _PRIMESENSE.size else None


LAYOUT = Layout(
    dataset="redwood",
    fits=lambda folder: folder.has(r".*\.log") and folder.has("|".join(_COLOURS)) and _log_of(folder),
    list_frames=_list_frames,
    camera=_camera,
)
