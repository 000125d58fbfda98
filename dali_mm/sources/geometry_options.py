"""The recipe keys that override how a source's poses, intrinsics and depth are read."""

import os
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from dali_mm.core.media import DepthCoding
from dali_mm.geometry.camera import Size
from dali_mm.geometry.conventions import NAMED_AXES, Convention, DepthKind, Direction, axes_matrix
from dali_mm.recipe.options import as_several
from dali_mm.recipe.sections import Count
from dali_mm.sources.row_options import RowOptions


def _as_axes(axes: str) -> str:
    axes = axes.lower() if axes.lower() in NAMED_AXES else axes.upper()
    axes_matrix(axes)
    return axes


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


class GeometryOptions(RowOptions):
    dataset: Annotated[str, AfterValidator(_as_dataset)] | None = None
    """The dataset's name, which batches carry exactly as it is written here. Some losses depend on it. By
    default it is the name of the layout."""
    scenes: Annotated[tuple[str, ...], BeforeValidator(_as_names)] | None = None
    """Uses only some scenes. Give a file that lists their names, a pattern such as `scene00*`, or a list of
    names, patterns and such files."""
    pose_direction: Direction | None = None
    """This and the next eight keys override the layout's, usually `camera_to_world`."""
    axes: Annotated[str, AfterValidator(_as_axes)] | None = None
    """The camera's: `opencv`, `opengl`, `ned`, `pytorch3d`, or where x, y and z point, as in `RUF`."""
    pose_scale: _Scale | None = None
    """A pose's units in a metre."""
    pixel_centre: Literal[0, 0.5] | None = None  # type: ignore[valid-type]
    """The coordinate of the first pixel's centre in the intrinsics."""
    intrinsics_size: Annotated[tuple[Count, Count], AfterValidator(Size._make)] | None = None
    """`[width, height]` of the image that the intrinsics describe; else as stated, or the depth's."""
    depth_scale: _Scale | None = None
    """Stored units in a metre, times any factor that a frame states. Usually 1000; for floats, 1."""
    depth_kind: DepthKind | None = None
    """`ray` is the distance from the camera's centre."""
    depth_invalid: _Values | None = None
    """Stored values that mean no depth, beside 0 and those that are negative or not finite."""
    depth_far: Annotated[float, Field(ge=0, le=1e30)] | None = None
    """Metres from which depth is masked; 0 for no limit."""

    def convention(self, default: Convention) -> Convention:
        given = {field.name: getattr(self, field.name, None) for field in fields(default)}
        return replace(default, **{key: value for key, value in given.items() if value is not None})

    def coding(self, default: DepthCoding) -> DepthCoding:
        """But for its scale, which is the convention's."""
        return replace(
            default,
            invalid=default.invalid if self.depth_invalid is None else self.depth_invalid,
            far=default.far if self.depth_far is None else self.depth_far or float("inf"),
        )
