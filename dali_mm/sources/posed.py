"""A frame as its files state it, brought to our one convention."""

import math
from dataclasses import replace

from dali_mm.core.media import DepthRef, ImageRef
from dali_mm.core.sample import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Floats, as_pose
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
    size = convention.intrinsics_size or camera.size
    signs = math.copysign(1, camera.fx), math.copysign(1, camera.fy)
    convention = replace(convention, intrinsics_size=size, focal_signs=signs)
    camera = _pinhole(replace(camera, size=size), convention)
    own = camera.resized((depth or colour).size)
    if depth is not None:
        coding = replace(depth.coding, scale=depth.coding.scale * convention.depth_scale)
        if not 1e-6 <= coding.scale <= 1e12:
            raise DataError(
                f"{depth.blob.name}: {coding.scale:g} stored units in a metre is no scale of depth"
            )
        depth = replace(depth, coding=coding, rays=own if convention.depth_kind == "ray" else None)
    return Frame(
        name=name,
        colour=colour,
        depth=depth,
        camera=own,
        colour_camera=(_pinhole(colour_camera, convention) if colour_camera else camera).resized(colour.size),
        depth_camera=own,
        pose=as_pose(convention.poses(pose)),
        convention=convention,
    )


def _pinhole(camera: Camera, convention: Convention) -> Camera:
    shift = convention.pixel_centre
    return Camera(abs(camera.fx), abs(camera.fy), camera.cx - shift, camera.cy - shift, camera.size)
