"""Reads sources of ``kind: scene_qa``, such as G2VLM's ``recon_then_und`` rows.

Each row has a question about a scene, its answer, and frames that feed both of a model's encoders.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob
from dali_mm.core.sample import Sample, Turn
from dali_mm.core.scene import Frame, SceneFacts, Views
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.recipe.options import Roots, unknown
from dali_mm.sources.conversations.placeholders import IMAGE, leftover_placeholders
from dali_mm.sources.rows.fields import field, text_of
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, refuse_other_objectives, unread_keys
from dali_mm.sources.rows.table import Rows, RowSource, open_rows
from dali_mm.sources.scene_qa.marks import annotations_by_frame
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.options import GeometryOptions
from dali_mm.sources.scenes.posed import posed_frame
from dali_mm.sources.scenes.presets import PRESETS, Preset
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import read_scene_names, scene_of_files
from dali_mm.storage.locations import locate

_PER_FRAME_KEYS = ("image_list", "depth_list", "poses")
_KEYS = (*_PER_FRAME_KEYS, "question", "answer", "scene_name", "intrinsic", "depth_intrinsic", "metadata")
_SPAR = {preset.name: preset for preset in PRESETS if preset.form == "spar"}
_PLAIN = Preset("", "spar", SceneFacts(is_metric=True), DepthCoding(scale=1))
_INTRINSICS = {
    "scannet": ("depth_intrinsic", "depth"),
    "scannetpp": ("intrinsic", "colour"),
    "structured3d": ("depth_intrinsic", "both"),
}
"""The key of a dataset's intrinsics, and the images that they describe. Usually ``intrinsic`` is for both."""


class PosedRowOptions(GeometryOptions):
    """The recipe keys of a source whose rows list their own posed frames."""

    media_root: Roots | None = None
    """The folder or URL that the paths inside rows are relative to, or a list of them. No path leads out
    of it. By default, files are looked for beside
    the file of rows, and then beside the recipe."""


class SceneQAOptions(PosedRowOptions, KeyOptions):
    """The recipe keys of a source of ``kind: scene_qa``."""


class SceneQA(RowSource):
    """A source in which each row is a question and an answer about some posed frames of a scene."""

    def __init__(self, options: SceneQAOptions, paths: Paths, table: Rows | None = None) -> None:
        self._options, self._keys = options, RowKeys(options)
        self._roots = paths.media_roots(options.media_root, options.path)
        super().__init__(table or open_rows(options.path, paths, all_members=True), options, paths)
        self.has_shared_keys = False  # Rows that share a frame share its scene.

    def sample(self, row: int) -> Sample:
        """Returns a user turn with the posed frames, the marked images and the question, then the answer."""
        with self._table.row(row) as stored:
            fields = self._keys.apply(stored)
            refuse_other_objectives(fields)
            question, answer = (text_of(fields.get(key), repr(key)) for key in ("question", "answer"))
            fields = {
                key: field(fields, key, list) if key in _PER_FRAME_KEYS else value
                for key, value in fields.items()
            }
            count = _frame_count(fields)
            marks = annotations_by_frame(
                field(fields, "metadata", dict) if "metadata" in fields else {}, count
            )
            frames = tuple(self._frame(fields, index) for index in range(count))
            images = [replace(frame.colour, annotations=marks[index]) for index, frame in enumerate(frames)]
            (question_turn,) = IMAGE.place([Turn("user", (question,))], images)
        user = Turn("user", (Views(frames), *question_turn.parts))
        turns = (user, Turn("assistant", (answer,) if answer else (), loss=True))
        notices = unread_keys(fields, "a row", _KEYS) + leftover_placeholders(turns, IMAGE)
        return Sample(turns, notices=tuple(notices))

    def scene_names(self) -> list[str]:
        """Returns the scene of each row, which is found from the paths of the row's first frame."""
        return read_scene_names(self, self._scene_of, self._options)

    def _scene_of(self, row: int) -> str:
        with self._table.row(row) as stored:
            fields = self._keys.apply(stored)
            colours = field(fields, "image_list", list)
            depths = field(fields, "depth_list", list) if "depth_list" in fields else []
        return scene_of_files(str(colours[0]), str(depths[0]) if depths else None) if colours else ""

    def _frame(self, row: Mapping[str, Any], index: int) -> Frame:
        # Despite its name, `scene_name` names the original dataset.
        origin, dataset_name = (
            field(row, key, str) if key in row else "scene_qa" for key in ("scene_name", "dataset_name")
        )
        is_spar = "spar" in dataset_name.lower()
        if is_spar and origin not in _SPAR:
            raise DataError(unknown("scene_name", origin, _SPAR))
        preset = _SPAR[origin] if is_spar else _PLAIN

        def file(key: str) -> Blob:
            return Blob(locate(text_of(row[key][index], f"{key}[{index}]"), self._roots))

        colour, depth, depth_scale = probe(file("image_list")), None, 1.0
        if "depth_list" in row:
            header = probe_depth(depth_file := file("depth_list"))
            depth = DepthRef(depth_file, header.size, self._options.coding(preset.coding))
            depth_scale = preset.float_scale if header.is_float else preset.integer_scale
        depth_size = (depth or colour).size

        def camera(key: str, size: Size) -> Camera:
            return checked_camera(field(row, key, list), size, key)

        key, described = (
            _INTRINSICS.get(origin, ("intrinsic", "both")) if is_spar else ("intrinsic", "colour")
        )
        if described == "both" and depth and colour.size != depth.size:
            raise DataError(
                f"{depth.blob.name} is {depth.size}, but its colour image is {colour.size}; "
                "the sizes must agree",
                Reason.BAD_FILE,
            )
        cameras: tuple[Camera, Camera | None] = (
            camera(key, colour.size if described == "colour" else depth_size),
            None,
        )
        if not is_spar and depth and "depth_intrinsic" in row:
            cameras = camera("depth_intrinsic", depth_size), cameras[0]
        pose = checked_pose(row["poses"][index], f"poses[{index}]")
        convention = self._options.convention(
            Convention(pose_scale=preset.pose_scale, depth_scale=depth_scale)
        )
        frame = posed_frame(
            f"{origin}/{dataset_name}/{origin}/{index}", colour, depth, *cameras, pose, convention
        )
        return (
            replace(frame, camera=frame.colour_camera) if described == "colour" and not cameras[1] else frame
        )


def _frame_count(row: Mapping[str, Any]) -> int:
    counts = {key: len(field(row, key, list)) for key in _PER_FRAME_KEYS if key != "depth_list" or key in row}
    if len(set(counts.values())) != 1 or not counts["poses"]:
        raise DataError(f"a row needs one or more frames, each with its files and its pose, not {counts}")
    return counts["poses"]
