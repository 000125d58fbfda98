"""The recipe keys that describe the files of a scene folder that has no known layout."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Options, as_several
from dali_mm.recipe.rasters import RasterName
from dali_mm.sources.scenes.files.folder import VIDEO_SUFFIXES
from dali_mm.sources.scenes.files.frame_table import RowForm
from dali_mm.sources.scenes.files.matrices import MATRIX_FORMS, TUM_FORM

CAMERA_WORDS = ("fx", "fy", "cx", "cy")
"""The names of the numbers of a camera that is not written as a matrix."""
LENS_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
"""The distortion coefficients of OpenCV's pinhole model, in its order."""
FISHEYE_TERMS = ("k1", "k2", "k3", "k4")
SCENE = "{scene}"
"""What stands for the scene's name in a path."""

_PATH_KEYS = ("colour", "depth", "poses", "intrinsics", "colour_intrinsics")
_MAX_STARS = 2


class Description(Options):
    """The recipe keys that describe the files in a scene's folder.

    Paths are relative to that folder. A ``*`` stands for the part of a file's name that identifies its frame,
    and ``{scene}`` for the name of the scene.
    """

    colour: str
    """The pattern of the colour images, relative to the scene's folder, such as `rgb/*.png`, or a video
    file, such as `rgb.mp4`. Files belong to the same frame if each `*` in their names stands for the same
    text or number. In any path, `{scene}` stands for the name of the scene's folder. In a video's own name,
    as in `videos/{scene}.mp4`, it makes each matching video a scene."""
    depth: str | None = None
    """The pattern of the depth maps, such as `depth/*.png`. Leave it out for scenes without depth."""
    poses: str | None = None
    """Where the poses are stored. Give a pattern with `*` if each frame has a pose file. Otherwise give one
    text or `.npy` file that has a line, or a block of lines, for each frame. JSON and NPZ files also need
    `pose_key`. Leave it out for images without poses, each of which is then a row with a single view."""
    intrinsics: str | None = None
    """The file with the intrinsics of all frames, or a pattern with `*` if each frame has its own. A file
    holds a 3x3 or 4x4 matrix, the numbers `fx fy cx cy`, JSON with those four keys, or Open3D's camera
    JSON. For other files, set `intrinsics_key` or `intrinsics_form`."""
    colour_intrinsics: str | None = None
    """One file with the intrinsics of the colour images, if they differ from those of depth. It holds a
    matrix, the numbers `fx fy cx cy`, JSON with those four keys, or Open3D's camera JSON."""
    pose_form: str = "matrix"
    """The order of the numbers in a pose. `matrix` is a 4x4 or 3x4 matrix written row by row, and
    `matrix_by_columns` is one written column by column. For a translation and a quaternion, give the words
    `tx ty tz qx qy qz qw` in the file's order. Add `frame` for a column that holds what the `*` in `colour`
    stands for, `camera` for a column that names the camera, and `_` for any other column, as in
    `frame matrix`. If a single pose file has column titles with the seven words, also in a comment, the
    titles give their order."""
    pose_rows: Literal["in_order", "from_0", "from_1"] = "in_order"
    """How the rows of a single file of poses or intrinsics are matched to frames, if they have no `frame`
    column. With `in_order`, the n-th row belongs to the n-th frame, and there must be as many rows as frames.
    With `from_0` or `from_1`, the number in a frame's file name is the index of its row, counted from 0 or
    1."""
    first_frame: Literal[0, 1] = 0
    """The number that the other files give to the first frame of a video. It is 1 if `ffmpeg` numbered
    them."""
    depth_form: Literal["plain", "packed_float", "half"] = "plain"
    """How depth values are encoded. `plain` uses the values as they are stored. `packed_float` reads the B,
    G, R and A bytes of a PNG's pixel as one float32. `half` reads the 16 bits of a PNG's pixel as a
    float16."""
    pose_key: str | None = None
    """The key under which the JSON or NPZ files of `poses` hold a pose, or one pose for each frame. In JSON,
    `a.b` is the key `b` inside `a`, or inside each entry of the list `a`."""
    intrinsics_key: Annotated[tuple[str, ...], BeforeValidator(as_several)] = ()
    """The key under which the JSON or NPZ files of `intrinsics` hold a matrix, or one matrix for each frame.
    A list of four keys names fx, fy, cx and cy instead. A text file of lines `key: numbers`, such as KITTI's
    calibration, is read in the same way."""
    intrinsics_form: str | None = None
    """The columns of a single intrinsics file that has a row for each frame or camera. Give `matrix` or the
    words `fx fy cx cy` in the file's order, with `frame`, `camera` and `_` as in `pose_form`."""
    camera: int | str | None = None
    """The value in the `camera` column of the rows to read, if several cameras share a file."""
    distortion: Annotated[tuple[float, ...], Field(max_length=len(LENS_TERMS))] = ()
    """The lens's distortion coefficients in OpenCV's order, `[k1, k2, p1, p2, k3, k4, k5, k6]`, of which the
    last ones may be left out. The distortion is removed."""
    fisheye: bool = False
    """Whether the lens follows OpenCV's fisheye model. `distortion` is then `[k1, k2, k3, k4]`."""
    rasters: dict[RasterName, str] = Field(default_factory=dict)
    """The pattern of each further image that a frame may have, by its name, such as
    `{object_mask: masks/*.png}`. A name ends in `_mask`, `labels` or `normals`."""

    @field_validator("colour", "depth", "poses", "intrinsics")
    @classmethod
    def _is_pattern(cls, pattern: str | None, info: Any) -> str | None:
        if pattern is None:
            return None
        is_video = pattern.lower().endswith(VIDEO_SUFFIXES)
        if info.field_name == "colour" and "*" in pattern and is_video:
            raise ValueError(
                f"a * stands for a frame; to make each video a scene, write {SCENE} in its place"
            )
        if info.field_name == "colour" and "*" not in pattern and not is_video:
            suffixes = " ".join(VIDEO_SUFFIXES)
            raise ValueError(
                f"must have one * in the file's name, or be a video ({suffixes}), not {pattern!r}"
            )
        return _as_pattern(pattern, info.field_name == "depth")

    @field_validator("rasters")
    @classmethod
    def _are_patterns(cls, patterns: dict[str, str]) -> dict[str, str]:
        return {name: _as_pattern(pattern, True) for name, pattern in patterns.items()}

    @field_validator("pose_form")
    @classmethod
    def _is_pose_form(cls, form: str) -> str:
        return _as_form(form, TUM_FORM.split())

    @field_validator("intrinsics_form")
    @classmethod
    def _is_intrinsics_form(cls, form: str | None) -> str | None:
        return None if form is None else _as_form(form, CAMERA_WORDS)

    @model_validator(mode="after")
    def _has_keys_that_go_together(self) -> Self:
        if len(self.intrinsics_key) not in (0, 1, 4):
            raise ValueError("intrinsics_key must be one key, or the four keys of fx, fy, cx and cy")
        if self.fisheye and len(self.distortion) > len(FISHEYE_TERMS):
            raise ValueError("the distortion of a fisheye lens has at most four coefficients")
        patterns = (self.colour, self.depth, self.poses, self.intrinsics, *self.rasters.values())
        if len({1 if self.is_video else 0, *(str(pattern).count("*") for pattern in patterns)} - {0}) > 1:
            raise ValueError("all patterns must have the same number of *, which for a video is one")
        self._only_with(self.is_video, "a video as `colour`", "first_frame")
        self._only_with(self.poses is not None, "`poses`", "pose_form", "pose_key")
        forms = f"{self.pose_form} {self.intrinsics_form}".split()
        self._only_with("camera" in forms, "the word `camera` in pose_form or intrinsics_form", "camera")
        return self._only_with(bool(self.intrinsics), "`intrinsics`", "intrinsics_key", "intrinsics_form")

    @property
    def is_video(self) -> bool:
        """Whether the colour of all frames lies in one video file."""
        return "*" not in self.colour

    @property
    def has_scene_for_each_video(self) -> bool:
        """Whether a folder holds as many scenes as there are videos that match ``colour``."""
        return self.is_video and SCENE in self.colour.rpartition("/")[2]

    def of_scene(self, name: str) -> Self:
        """Returns the description with a scene's name in place of ``{scene}``."""
        paths = {key: getattr(self, key) for key in _PATH_KEYS}
        named = {key: path.replace(SCENE, name) for key, path in paths.items() if path}
        rasters = {key: path.replace(SCENE, name) for key, path in self.rasters.items()}
        return self.model_copy(update={**named, "rasters": rasters})


def _as_pattern(pattern: str, needs_star: bool) -> str:
    folders, _, name = pattern.replace("\\", "/").rpartition("/")
    if "*" in folders or "**" in name or name.count("*") > _MAX_STARS or (needs_star and "*" not in name):
        raise ValueError(
            f"must have one * or two in the file's name, and none in its folders, not {pattern!r}"
        )
    return pattern.replace("\\", "/")


def _as_form(form: str, value_words: Sequence[str]) -> str:
    words = form.replace(",", " ").split()
    values = RowForm(" ".join(words)).value_words
    has_values = " ".join(values) in MATRIX_FORMS or sorted(values) == sorted(value_words)
    if not has_values or words.count("frame") > 1 or words.count("camera") > 1:
        raise ValueError(
            f"must be {' or '.join(MATRIX_FORMS)}, or the words {' '.join(value_words)} in the file's order, "
            f"with frame, camera or _ for each other column; not {form!r}"
        )
    return " ".join(words)
