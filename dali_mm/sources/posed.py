"""A frame as its files state it, brought to our one convention."""

import math
from dataclasses import replace
from functools import lru_cache

from dali_mm.core.media import DepthCoding, DepthRef, ImageRef
from dali_mm.core.sample import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Floats, Size, as_pose
from dali_mm.geometry.conventions import Convention


def posed_frame(
    name: str,
    colour: ImageRef,
    depth: DepthRef | None,
    camera: Camera,
    colour_camera: Camera | None,
    pose: Floats,
    convention: Convention,
) -> Frame:
    """``camera`` has the size that it describes. The scale of ``depth`` multiplies the convention's."""
    convention, own, colour_camera = _cameras(
        camera, colour_camera, convention, (depth or colour).size, colour.size
    )
    if depth is not None:
        scale = depth.coding.scale * convention.depth_scale
        if not is_depth_scale(scale):
            raise DataError(f"{depth.blob.name}: {scale:g} stored units in a metre is no scale of depth")
        rays = own if convention.depth_kind == "ray" else None
        depth = DepthRef(depth.blob, depth.size, scaled(depth.coding, scale), depth.masks, rays)
    return Frame(name, colour, depth, own, colour_camera, own, as_pose(convention.poses(pose)), convention)


def is_depth_scale(units_in_a_metre: float) -> bool:
    return 1e-6 <= units_in_a_metre <= 1e12


@lru_cache
def scaled(coding: DepthCoding, scale: float) -> DepthCoding:
    return replace(coding, scale=scale)


@lru_cache
def _cameras(
    camera: Camera, colour_camera: Camera | None, convention: Convention, depth: Size, colour: Size
) -> tuple[Convention, Camera, Camera]:
    """The convention completed, and the cameras of depth and colour. Most scenes' frames share them."""
    size = convention.intrinsics_size or camera.size
    signs = math.copysign(1, camera.fx), math.copysign(1, camera.fy)
    convention = replace(convention, intrinsics_size=size, focal_signs=signs)
    camera = _pinhole(replace(camera, size=size), convention)
    colour_camera = _pinhole(colour_camera, convention) if colour_camera else camera
    return convention, camera.resized(depth), colour_camera.resized(colour)


def _pinhole(camera: Camera, convention: Convention) -> Camera:
    shift = convention.pixel_centre
    return Camera(abs(camera.fx), abs(camera.fy), camera.cx - shift, camera.cy - shift, camera.size)
