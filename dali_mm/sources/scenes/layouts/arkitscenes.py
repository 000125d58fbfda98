"""ARKitScenes: streams of ``<video>_<seconds>.png``, their ``.pincam`` files, and ``lowres_wide.traj``."""

import csv
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np

from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.geometry.poses import interpolated
from dali_mm.sources.scenes.files.file_reader import FileReader
from dali_mm.sources.scenes.files.folder import IMAGE, Folder
from dali_mm.sources.scenes.files.matrices import LARGEST_IN_POSE, checked_camera, checked_size
from dali_mm.sources.scenes.files.numbered import read_trajectory
from dali_mm.sources.scenes.files.numbers import read_numbers
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, RasterFile, build_listing
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import read_text
from dali_mm.storage.tree import is_file
from dali_mm.storage.zip_paths import as_unpacked

_TRAJECTORY = "lowres_wide.traj"
# The colour streams that can go with each depth stream, the best first.
_COLOURS = {
    "lowres_depth": ("vga_wide", "lowres_wide", "wide"),
    "highres_depth": ("wide", "vga_wide", "lowres_wide"),
}
_MAX_SECONDS_BETWEEN_POSES = 0.5
"""The trajectory has ten poses a second. A much longer gap means that tracking was lost."""
_ROUNDING_SECONDS = 0.0015


class _Trajectory:
    """The camera-to-world poses in ``lowres_wide.traj``, interpolated to any time."""

    def __init__(self, path: Path) -> None:
        rows = []
        for line in read_trajectory(path, has_matrices=False):
            if len(line.words) != 7:
                raise DataError(
                    f"{line.where}: expected a time, a rotation vector and a translation (7 numbers), "
                    f"but found {len(line.words)}",
                    Reason.BAD_FILE,
                )
            rows.append(line.numbers)
        table = np.array(sorted(row for row in rows if all(abs(number) < LARGEST_IN_POSE for number in row)))
        if not len(table):
            raise DataError(f"{path}: no pose is finite", Reason.BAD_FILE)
        self._times = table[:, 0]
        self._poses = np.tile(np.eye(4), (len(table), 1, 1))
        self._poses[:, :3, :3] = [cv2.Rodrigues(-vector)[0] for vector in table[:, 1:4]]
        self._poses[:, :3, 3] = -np.einsum("nij,nj->ni", self._poses[:, :3, :3], table[:, 4:])

    @property
    def upright_turn(self) -> int:
        """The number of anticlockwise quarter turns that bring the sky to the top. The world's z is up."""
        right, down = self._poses[:, 2, :2].mean(axis=0)
        if abs(right) > abs(down):
            return 1 if right > 0 else 3
        return 2 if down > 0 else 0

    def world_to_camera(self, seconds: float, where: Path) -> Floats:
        """Returns the pose at a time. Raises ``DataError``, naming ``where``, if no poses surround it."""
        times = self._times
        after = min(int(np.searchsorted(times, seconds)), len(times) - 1)
        before = max(after - 1, 0)
        nearest = min(before, after, key=lambda index: abs(times[index] - seconds))
        gap = times[after] - times[before]
        if abs(times[nearest] - seconds) <= _ROUNDING_SECONDS:
            pose = self._poses[nearest]
        elif times[before] < seconds < times[after] and gap <= _MAX_SECONDS_BETWEEN_POSES:
            pose = interpolated(self._poses[before], self._poses[after], (seconds - times[before]) / gap)
        else:
            raise DataError(f"{where}: {_TRAJECTORY} has no poses around this time", Reason.UNPAIRED)
        return np.linalg.inv(pose)


def _by_millisecond(folder: Folder, stream: str, suffix: str) -> dict[int, str]:
    paths = folder.matching(rf"(?:.*_)?([0-9]{{1,12}}\.[0-9]{{1,9}}){suffix}", stream)
    return {round(float(seconds) * 1000): path for seconds, path in paths.items()}


def _file_at(files: dict[int, str], millisecond: int) -> str | None:
    """Returns the file of a time, which different streams may have rounded differently."""
    return files.get(millisecond) or files.get(millisecond - 1) or files.get(millisecond + 1)


def _read_pincam(file: str) -> Floats:
    numbers = read_numbers(file)
    if len(numbers) != 6:
        raise DataError(
            f"{file}: expected width, height, fx, fy, cx and cy, but found {len(numbers)} numbers",
            Reason.BAD_FILE,
        )
    camera = checked_camera(numbers[2:], checked_size(numbers[0], numbers[1], file), file)
    return np.array([*camera.size, *numbers[2:]])


def _list_frames(depth_stream: str, folder: Folder) -> Listing:
    """Lists the times at which there is both colour and depth. A frame's number is its millisecond."""
    streams = [stream for stream in _COLOURS[depth_stream] if folder.get(stream)]
    stream = next((stream for stream in streams if folder.get(f"{stream}_intrinsics")), None)
    if stream is None:
        raise DataError(
            f"{folder.path}: none of the colour streams {', '.join(_COLOURS[depth_stream])} is there "
            "together with its _intrinsics folder",
            Reason.MISSING_FILE,
        )
    colours, depths = _by_millisecond(folder, stream, IMAGE), _by_millisecond(folder, depth_stream, r"\.png")
    cameras = _by_millisecond(folder, f"{stream}_intrinsics", r"\.pincam")
    confidences = _by_millisecond(folder, "confidence", r"\.png")
    read_camera = FileReader(folder.path, cameras.values(), _read_pincam, 6)
    trajectory = _Trajectory(folder.file(_TRAJECTORY))
    turn = trajectory.upright_turn
    # The streams have different rates. Only the times of the slower one can have both files.
    times = min(colours, depths, key=len) if depths else colours

    def entry(millisecond: int) -> Entry:
        colour, depth, camera_file, confidence = (
            _file_at(files, millisecond) for files in (colours, depths, cameras, confidences)
        )
        where = folder.path / times[millisecond]
        if not colour or not camera_file or (depths and not depth):
            missing = stream if not colour else depth_stream if camera_file else f"{stream}_intrinsics"
            raise DataError(f"{where}: {missing} has no file of this time", Reason.UNPAIRED)
        width, height, fx, fy, cx, cy = read_camera(camera_file).tolist()
        return Entry(
            colour,
            depth,
            trajectory.world_to_camera(millisecond / 1000, where),
            Camera(fx, fy, cx, cy, Size(int(width), int(height))),
            rasters=(RasterFile("confidence", confidence, "labels"),) if confidence else (),
            turn=turn,
            cached=read_camera.cached(camera_file),
        )

    return build_listing(((millisecond, millisecond) for millisecond in sorted(times)), entry)


def _depth_streams(folder: Folder, options: FolderOptions) -> dict[str, Layout]:
    return {
        stream: replace(LAYOUT, list_frames=partial(_list_frames, stream), parts=None)
        for stream in _COLOURS
        if folder.get(stream)
    }


def _visit_of(scene: Path) -> str | None:
    """Returns the id of the visit to a home, during which several videos were recorded."""
    scene = scene.absolute()
    files = (folder / "metadata.csv" for folder in scene.parents[:2])
    file = next(filter(is_file, files), None)
    return _visits(file, file_stamp(file)).get(as_unpacked(scene.name)) if file else None


@lru_cache(maxsize=4)
def _visits(file: Path, stamp: object) -> dict[str, str]:
    rows = csv.DictReader(read_text(file).splitlines())
    visits = {row.get("video_id", ""): (row.get("visit_id") or "").partition(".")[0] for row in rows}
    return {video: f"visit {visit}" for video, visit in visits.items() if visit.isdigit()}


LAYOUT = Layout(
    dataset="arkitscenes",
    fits=lambda folder: folder.has(r"lowres_wide\.traj"),
    list_frames=partial(_list_frames, "lowres_depth"),
    convention=Convention("world_to_camera"),
    facts=SceneFacts(is_metric=True),
    parts=_depth_streams,
    place=_visit_of,
)
