"""What a layout tells about a scene's folder."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import DepthCoding
from dali_mm.errors import Reason
from dali_mm.geometry.camera import Camera, Size


@dataclass(frozen=True, slots=True)
class Listing:
    """A scene's whole frames in order, and by frame number why others are not. Arrays, to stay small."""

    numbers: NDArray[np.int64]
    colours: NDArray[np.bytes_]
    """Paths from the scene's folder."""
    depths: NDArray[np.bytes_]
    poses: NDArray[np.float32]
    """[frames, 4, 4]"""
    left_out: dict[int, tuple[Reason, str]]


@dataclass(frozen=True, slots=True)
class Layout:
    dataset: str
    """The first part of a view's name, which G2VLM's loss reads."""
    telltale: re.Pattern[str]
    """Matches a name in the folder of such a scene."""
    coding: DepthCoding
    list_frames: Callable[[Path], Listing]
    depth_camera: Callable[[Path, Size], Camera]
    colour_camera: Callable[[Path, Size], Camera | None] = lambda folder, size: None
    """None where colour shares the depth camera's field of view."""
