"""Virtual KITTI 2: ``frames/rgb/Camera_0/rgb_00012.jpg``, ``extrinsic.txt`` and ``intrinsic.txt``."""

from dataclasses import replace
from functools import partial

from dali_mm.core.depth import DepthCoding
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import IMAGE, Folder
from dali_mm.sources.scenes.files.frame_table import FrameKey, RowForm, frame_key
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.files.numbered import Numbered, numbered
from dali_mm.sources.scenes.files.numbers import Line, read_lines
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import UNKNOWN_SIZE, Entry, Listing, RasterFile, build_listing, files_of
from dali_mm.sources.scenes.options import FolderOptions

_FORM = RowForm("frame camera matrix")
_SKY_METRES = 655.0
_LABELS = {"class": "classSegmentation", "instance": "instanceSegmentation"}


def _list_frames(camera: str, folder: Folder) -> Listing:
    def files(kind: str, pattern: str) -> Numbered:
        return numbered(folder, pattern, f"frames/{kind}/Camera_{camera}")

    kinds = {"colour": files("rgb", f"rgb_#{IMAGE}")}
    if depths := files("depth", r"depth_#\.png"):
        kinds["depth"] = depths
    labels = {name: files(kind, rf"{name}gt_#\.png") for name, kind in _LABELS.items()}
    tables: dict[str, dict[FrameKey, Line]] = {
        file: _FORM.by_frame(_FORM.of_camera(read_lines(folder.file(file)), camera))
        for file in ("extrinsic.txt", "intrinsic.txt")
    }

    def entry(number: int) -> Entry:
        colour, *depth = files_of(folder, number, **kinds)
        key = frame_key(str(number))
        for file, rows in tables.items():
            if key not in rows:
                raise DataError(
                    f"{folder.path / colour}: {file} has no row for this image", Reason.MISSING_FILE
                )
        pose, intrinsics = (_FORM.values(rows[key]) for rows in tables.values())
        return Entry(
            colour,
            depth[0] if depth else None,
            checked_pose(pose.numbers, pose.where),
            checked_camera(intrinsics.numbers, UNKNOWN_SIZE, intrinsics.where),
            rasters=tuple(
                RasterFile(name, paths[number], "labels") for name, paths in labels.items() if number in paths
            ),
        )

    numbers = sorted({number for paths in kinds.values() for number in paths})
    return build_listing(((number, number) for number in numbers), entry)


def _cameras(folder: Folder, options: FolderOptions) -> dict[str, Layout]:
    return {
        f"Camera_{camera}": replace(LAYOUT, list_frames=partial(_list_frames, camera), parts=None)
        for camera in folder.matching("Camera_([0-9]+)", "frames/rgb")
    }


LAYOUT = Layout(
    dataset="vkitti2",
    fits=lambda folder: folder.has("frames") and folder.has("Camera_[0-9]+", "frames/rgb"),
    list_frames=partial(_list_frames, "0"),
    convention=Convention("world_to_camera", depth_scale=100),
    coding=DepthCoding(sky=_SKY_METRES),
    facts=SceneFacts(is_metric=True, is_synthetic=True),
    parts=_cameras,
)
