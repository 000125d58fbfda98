"""Turns a frame that was taken through a lens into the frame of a pinhole camera."""

from dataclasses import replace
from functools import lru_cache

from dali_mm.core.scene import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.undistortion import widest_undistortion

NOTABLE_DISTORTION = 0.1
"""A lens that moves no point by so many pixels counts as a pinhole."""

_largest_shift = lru_cache(4096)(Lens.largest_shift)


def undistorted(frame: Frame) -> Frame:
    """Returns the frame with pinhole cameras, and with references that undistort its files as they are read.

    Raises ``DataError`` if the lens does not suit the frame's intrinsics.
    """
    if frame.lens is None:
        return frame
    if _largest_shift(frame.lens, frame.camera) < NOTABLE_DISTORTION:
        return replace(frame, lens=None)
    try:
        planned = widest_undistortion(frame.camera, frame.lens)
    except DataError as error:
        raise DataError(f"{frame.colour.blob.name}: {error}", error.reason) from None
    of_colour = replace(planned, source=frame.colour_camera)
    of_depth = replace(planned, source=frame.depth_camera)
    depth = frame.depth and replace(
        frame.depth, undistortion=of_depth, rays=frame.depth.rays and of_depth.camera, valid_square=None
    )
    return replace(
        frame,
        colour=replace(frame.colour, undistortion=of_colour),
        depth=depth,
        rasters=tuple(replace(raster, undistortion=of_depth) for raster in frame.rasters),
        camera=planned.camera,
        colour_camera=of_colour.camera,
        depth_camera=of_depth.camera,
        lens=None,
    )
