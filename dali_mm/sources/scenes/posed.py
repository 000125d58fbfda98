"""Converts a frame from the convention of its files to the one convention that dali-mm uses."""

import math
from dataclasses import replace
from functools import lru_cache

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import ImageRef
from dali_mm.core.raster import RasterRef
from dali_mm.core.scene import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Floats, Size, as_pose
from dali_mm.geometry.conventions import NAMED_AXES, Convention
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.poses import split_transform
from dali_mm.geometry.turns import QuarterTurn


def posed_frame(
    name: str,
    colour: ImageRef,
    depth: DepthRef | None,
    camera: Camera,
    colour_camera: Camera | None,
    pose: Floats,
    convention: Convention,
    rasters: tuple[RasterRef, ...] = (),
    turn: QuarterTurn = QuarterTurn.NONE,
    lens: Lens | None = None,
) -> Frame:
    """Returns a frame whose pose, intrinsics and depth scale are converted from ``convention``.

    ``camera.size`` is the size of the image that the intrinsics describe. The scale of ``depth`` is
    multiplied by the convention's ``depth_scale``. The pose gets a true rotation, and depth takes over any
    scale that the stored pose has, so that each pixel stays at its point of the world or of its mirror image.
    """
    convention, depth_camera, colour_camera = _cameras(
        camera, colour_camera, convention, (depth or colour).size, colour.size
    )
    pose, pose_scale = split_transform(convention.transforms(pose))
    if pose_scale < 0:
        convention = replace(convention, is_mirrored=True)
    if depth is not None:
        scale = depth.coding.scale * convention.depth_scale / abs(pose_scale)
        if not is_depth_scale(scale):
            raise DataError(
                f"{depth.blob.name}: a depth scale of {scale:g} stored units per metre is out of range"
            )
        ray_camera = depth_camera if convention.depth_kind == "ray" else None
        depth = DepthRef(depth.blob, depth.size, scaled(depth.coding, scale), depth.masks, ray_camera)
    return Frame(
        name,
        colour,
        depth,
        depth_camera,
        colour_camera,
        depth_camera,
        as_pose(pose),
        convention,
        tuple(_mirrored(raster, convention) for raster in rasters),
        turn,
        lens and lens.mirrored(*convention.focal_signs),
    )


def _mirrored(raster: RasterRef, convention: Convention) -> RasterRef:
    """Returns the raster with the axes of its normals mirrored where a focal length is negative."""
    letters = NAMED_AXES.get(raster.axes, raster.axes)
    for sign, pair in zip(convention.focal_signs, ("RL", "DU"), strict=True):
        if sign < 0:
            letters = letters.translate(str.maketrans(pair, pair[::-1]))
    return replace(raster, axes=letters)


def is_depth_scale(units_in_a_metre: float) -> bool:
    """Returns whether a number of stored depth units per metre is in the supported range."""
    return 1e-6 <= units_in_a_metre <= 1e12


@lru_cache
def scaled(coding: DepthCoding, scale: float) -> DepthCoding:
    """Returns ``coding`` with its scale replaced. Results are cached, so that frames share one object."""
    return replace(coding, scale=scale)


@lru_cache
def _cameras(
    camera: Camera, colour_camera: Camera | None, convention: Convention, depth_size: Size, colour_size: Size
) -> tuple[Convention, Camera, Camera]:
    """Returns the convention with its size and focal signs filled in, the depth camera and the colour camera.

    Results are cached, because in most scenes all frames share them.
    """
    size = convention.intrinsics_size or camera.size
    signs = math.copysign(1, camera.fx), math.copysign(1, camera.fy)
    convention = replace(convention, intrinsics_size=size, focal_signs=signs)
    camera = _pinhole(replace(camera, size=size), convention)
    colour_camera = _pinhole(colour_camera, convention) if colour_camera else camera
    return convention, camera.resized(depth_size), colour_camera.resized(colour_size)


def _pinhole(camera: Camera, convention: Convention) -> Camera:
    shift = convention.pixel_centre
    return Camera(abs(camera.fx), abs(camera.fy), camera.cx - shift, camera.cy - shift, camera.size)
