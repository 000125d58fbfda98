"""The recipe keys that say how the poses, intrinsics and depth of a source are read."""

import os
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from dali_mm.core.depth import DepthCoding
from dali_mm.core.scene import SceneFacts
from dali_mm.geometry.camera import Size
from dali_mm.geometry.conventions import NAMED_AXES, Convention, DepthKind, Direction, axes_matrix
from dali_mm.recipe.options import PathOrUrl, as_several
from dali_mm.recipe.sampling import SamplingOptions
from dali_mm.recipe.sections import Count, sides
from dali_mm.sources.rows.options import RowOptions


def _as_axes(axes: str) -> str:
    axes = axes.lower() if axes.lower() in NAMED_AXES else axes.upper()
    axes_matrix(axes)
    return axes


Axes = Annotated[str, AfterValidator(_as_axes)]
"""The type of a recipe key that names camera axes."""
_Scale = Annotated[float, Field(ge=1e-6, le=1e9)]
_Values = Annotated[
    tuple[Annotated[float, Field(ge=0)], ...],
    BeforeValidator(as_several),
]


def _as_dataset(name: str) -> str:
    if not name or "/" in name:
        raise ValueError(f"must be a name without '/', not {name!r:.60}")
    return name


def _as_names(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries]


class GeometryOptions(SamplingOptions, RowOptions):
    """The recipe keys of every source whose rows have posed frames."""

    dataset: Annotated[str, AfterValidator(_as_dataset)] | None = None
    """The dataset's name, which batches carry. G2VLM and Pi3 get their own spelling of a name that their
    losses look up. The default is the name of the layout or of its preset."""
    scenes: Annotated[tuple[str, ...], BeforeValidator(_as_names)] | None = None
    """Restricts the source to some of its scenes. Give a file that lists their names, a pattern such as
    `scene00*`, or a list of names, patterns and such files."""
    pose_direction: Direction | None = None
    """Whether a stored pose maps camera coordinates to world coordinates or the reverse. The default comes
    from the layout, and is usually `camera_to_world`."""
    axes: Axes | None = None
    """The camera axes that the stored poses use: `opencv`, `opengl`, `ned`, `pytorch3d`, or three letters
    that say where x, y and z point, such as `RUF` for right, up and forward. The default comes from the
    layout."""
    pose_scale: _Scale | None = None
    """The number of units per metre in a stored pose's translation, such as 1000 for millimetres. The default
    comes from the layout."""
    pixel_centre: Literal[0, 0.5] | None = None  # type: ignore[valid-type]
    """The coordinate, in pixels, that the stored intrinsics give to the centre of the first pixel. The
    default comes from the layout."""
    intrinsics_size: (
        Annotated[tuple[Count, Count], sides("width", "height"), AfterValidator(Size._make)] | None
    ) = None
    """The `{width, height}`, in pixels, of the image that the intrinsics describe. The default is the size
    that the layout or its files state, or else the size of the depth map."""
    depth_scale: _Scale | None = None
    """The number of stored depth units per metre. It is multiplied by any factor that a frame states. The
    default comes from the layout, and is usually 1000, or 1 for floating-point depth."""
    depth_kind: DepthKind | None = None
    """What a stored depth value measures: `z` is the distance along the optical axis, and `ray` is the
    distance from the camera's centre. The default comes from the layout."""
    depth_invalid: _Values | None = None
    """The stored values that mean that a pixel has no depth. Zero, negative and non-finite values always mean
    that, and so does [saturated depth](sampling.md#saturated-depth) unless this is `[]`. The default comes
    from the layout."""
    depth_far: Annotated[float, Field(ge=0, le=1e30)] | None = None
    """Depth of this many metres or more is masked as invalid, and 0 means no limit. The default comes from
    the layout."""
    depth_percentile: Annotated[float, Field(gt=0, le=100)] | None = None
    """Depth above this percentile of a frame's depth is masked as invalid, and 100 means no limit. The
    default comes from the dataset, and is usually 100."""
    metric: bool | None = None
    """Whether the depth and the poses are in metres, which some formats tell the loss. The default comes from
    the dataset or the layout, and is false where neither says."""
    synthetic: bool | None = None
    """Whether the images are rendered, which some formats tell the loss. The default comes from the dataset
    or the layout, and is false where neither says."""

    def facts(self, default: SceneFacts) -> SceneFacts:
        """Returns ``default`` with ``metric`` and ``synthetic`` applied."""
        return default._replace(
            is_metric=default.is_metric if self.metric is None else self.metric,
            is_synthetic=default.is_synthetic if self.synthetic is None else self.synthetic,
        )

    def convention(self, default: Convention) -> Convention:
        """Returns ``default`` with each field overridden by the recipe key of the same name, if it is set."""
        overrides = {field.name: getattr(self, field.name, None) for field in fields(default)}
        return replace(default, **{key: value for key, value in overrides.items() if value is not None})

    def coding(self, default: DepthCoding) -> DepthCoding:
        """Returns ``default`` with ``depth_invalid``, ``depth_far`` and ``depth_percentile`` applied.

        ``depth_scale`` is not applied here, because it is part of the convention.
        """
        invalid = default.invalid if self.depth_invalid is None else self.depth_invalid
        far = min(default.far, default.sky)
        if self.depth_far is not None:
            far = self.depth_far or float("inf")
        percentile = default.percentile if self.depth_percentile is None else self.depth_percentile
        return replace(
            default,
            masks_saturation=self.depth_invalid != (),
            invalid=invalid,
            far=far,
            percentile=None if percentile == 100 else percentile,
        )


class FolderOptions(GeometryOptions):
    """The recipe keys of ``kind: scenes`` that say how the files of one scene are read."""

    upright: bool = False
    """Rotates colour images by their EXIF orientation tag; depth maps are not rotated. Set it if the cameras
    were estimated from the images as a viewer shows them."""
    normal_axes: Axes | None = None
    """The camera axes in which maps of normals are stored, in the form of `axes`. The default comes from the
    layout, and is usually the axes of the poses."""
    sparse_depth: bool = False
    """Takes depth from the 3D points of the scene's COLMAP model, in place of any depth maps. Each point that
    a frame has observed gives one valid pixel of a view. Scenes without such points are reported."""
    frame_cache: PathOrUrl | None = None
    """For scenes whose colour is a video, a folder or URL in which their frames are cached as JPEG files.
    Without it, the chosen frames are decoded each time."""
    undistort: bool = True
    """Removes the lens distortion that a scene's files state, from colour and depth together. The intrinsics
    follow. If false, the distortion is ignored and reported."""
