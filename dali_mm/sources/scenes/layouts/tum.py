"""TUM RGB-D: ``rgb.txt``, ``depth.txt`` and ``groundtruth.txt``, each with its own timestamps."""

import re
from pathlib import Path

import numpy as np

from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.poses import interpolated
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import TUM_FORM
from dali_mm.sources.scenes.files.numbered import line_pose, pose_form_from_header, read_trajectory
from dali_mm.sources.scenes.files.numbers import Line
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing

_MAX_SECONDS_APART = 0.08
_MAX_SECONDS_TO_A_LONE_POSE = 0.005
_SIZE = Size(640, 480)
_TERMS = ("k1", "k2", "p1", "p2", "k3")
_CAMERAS = {
    "1": (Camera(517.3, 516.5, 318.6, 255.3, _SIZE), (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "2": (Camera(520.9, 521.0, 325.1, 249.7, _SIZE), (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "3": (Camera(535.4, 539.2, 320.1, 247.6, _SIZE), (0, 0, 0, 0, 0)),
}


class _TimedLines:
    """The lines of a file, sorted by the timestamp with which each line starts."""

    def __init__(self, path: Path) -> None:
        lines = read_trajectory(path, has_matrices=False)
        times = np.array([line._replace(words=line.words[:1]).numbers[0] for line in lines])
        order = np.argsort(times, kind="stable")
        self.path, self.times = path, times[order]
        self.lines: list[Line] = [lines[index] for index in order]

    def nearest(self, time: float, where: str) -> list[int]:
        """Returns the indexes of the close lines just before and after ``time``, nearest first.

        Raises ``DataError``, naming ``where``, if neither is.
        """
        after = int(np.searchsorted(self.times, time))
        neighbours = [index for index in (after - 1, after) if 0 <= index < len(self.times)]
        close = [index for index in neighbours if abs(self.times[index] - time) <= _MAX_SECONDS_APART]
        if not close:
            cause = f"{self.path.name} has no entry within {_MAX_SECONDS_APART} s of this image"
            raise DataError(f"{where}: {cause}", Reason.UNPAIRED)
        return sorted(close, key=lambda index: abs(self.times[index] - time))


def _list_frames(folder: Folder) -> Listing:
    colours, depths, poses = (
        _TimedLines(folder.file(f"{name}.txt")) for name in ("rgb", "depth", "groundtruth")
    )
    # No file has the intrinsics. The name of the folder or its parent tells which of three cameras was used.
    matches = (
        re.search(r"(?i)(?:freiburg|fr)_?([123])", part)
        for part in reversed(folder.path.absolute().parts[-2:])
    )
    camera, terms = next((_CAMERAS[match[1]] for match in matches if match), (None, ()))
    lens = Lens.from_terms(dict(zip(_TERMS, terms, strict=False)), str(folder.path))
    distortion = lens.largest_shift(camera) if lens and camera else 0
    form = pose_form_from_header(poses.path) or f"_ {TUM_FORM}"

    def pose_at(time: float, colour_time: float, where: str) -> Floats:
        first, *others = poses.nearest(time, where)
        pose: Floats = line_pose(poses.lines[first], form)
        apart = min(abs(poses.times[first] - one) for one in (time, colour_time))
        if not others and apart > _MAX_SECONDS_TO_A_LONE_POSE:
            raise DataError(f"{where}: {poses.path.name} has no poses around this time", Reason.UNPAIRED)
        if not others or poses.times[first] == time:
            return pose
        share = (time - poses.times[first]) / (poses.times[others[0]] - poses.times[first])
        return interpolated(pose, line_pose(poses.lines[others[0]], form), share)

    def entry(index: int) -> Entry:
        colour, time = colours.lines[index], colours.times[index]
        depth = depths.nearest(time, colour.where)[0]
        colour_file, depth_file = (
            folder.find(" ".join(line.words[1:])) for line in (colour, depths.lines[depth])
        )
        pose = pose_at(depths.times[depth], time, colour.where)
        return Entry(colour_file, depth_file, pose, camera, distortion=distortion, lens=lens)

    return build_listing(enumerate(range(len(colours.lines))), entry)


LAYOUT = Layout(
    dataset="tum",
    fits=lambda folder: folder.has(r"rgb\.txt") and folder.has(r"depth\.txt"),
    list_frames=_list_frames,
    convention=Convention(depth_scale=5000),
    facts=SceneFacts(is_metric=True),
)
