"""Scenes and their posed frames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.depth import DepthRef
from dali_mm.core.media import ImageRef
from dali_mm.core.raster import SKY, RasterRef
from dali_mm.geometry.camera import Camera, Floats, Pose
from dali_mm.geometry.conventions import Convention
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.turns import QuarterTurn, turn_size
from dali_mm.recipe.view_settings import ViewSettings


@dataclass(frozen=True, slots=True)
class Frame:
    """One frame of a scene, with its pose.

    Crops are planned in ``camera``. The colour image is then mapped through ``colour_camera``, and the depth
    map through ``depth_camera``.
    """

    name: str
    colour: ImageRef
    depth: DepthRef | None
    camera: Camera
    colour_camera: Camera
    depth_camera: Camera
    pose: Pose
    convention: Convention = Convention()  # noqa: RUF009
    """The conventions with which the frame's files were read, so that a check can try others."""
    rasters: tuple[RasterRef, ...] = ()
    turn: QuarterTurn = QuarterTurn.NONE
    """The rotation that makes the frame upright. The files, the cameras and the pose are as stored."""
    lens: Lens | None = None
    """The distortion that the frame's pixels have and its cameras ignore. It is None once it is removed."""

    @property
    def picture(self) -> ImageRef:
        """The upright colour image."""
        return replace(self.colour, size=turn_size(self.colour.size, self.turn), turn=self.turn)

    def raster(self, name: str) -> RasterRef | None:
        """Returns the raster of this name, or None. A sky mask may also come from the frame's depth map."""
        for raster in self.rasters:
            if raster.name == name:
                return raster
        if name == SKY and self.depth and self.depth.marks_sky:
            return RasterRef(SKY, self.depth.blob, sky_of=self.depth)
        return None


class FrameLabel(NamedTuple):
    """The two ways in which a user can name a frame of a scene."""

    number: int
    colour: str
    """The path of the colour file. Only its last parts are significant."""


class SceneFacts(NamedTuple):
    """What is known about a scene as a whole."""

    is_metric: bool = False
    """Whether depth and poses are known to be in metres."""
    is_synthetic: bool = False
    has_poses: bool = True
    """If not, the frames are unrelated single views, and each has the identity as its pose."""
    is_ordered: bool = True
    """Whether the frames are in time order, as in a video."""
    has_intrinsics: bool = True
    """If not, each frame has a typical camera in place of its own. Only frames without poses may."""


@dataclass(frozen=True, slots=True, eq=False)
class Covisibility:
    """For each pair (i, j) of a scene's usable frames, the share of frame i's pixels that frame j sees."""

    matrix: NDArray[Any]
    """A square matrix, often a memory map, which may also cover frames that are not used."""
    indexes: NDArray[np.intp]
    """The row and column of ``matrix`` for each usable frame."""

    def row(self, frame: int) -> Floats:
        """Returns the entries (frame, j) for all usable frames j."""
        return np.asarray(self.matrix[self.indexes[frame]][self.indexes], np.float64)

    def column(self, frame: int) -> Floats:
        """Returns the entries (i, frame) for all usable frames i."""
        return np.asarray(self.matrix[self.indexes, self.indexes[frame]], np.float64)


class Frames(Protocol):
    """The usable frames of a scene, in order. Each is built on demand, since a scene can have thousands."""

    @property
    def poses(self) -> Floats:
        """The camera-to-world poses of all frames, with the shape [frames, 4, 4]."""

    def label(self, index: int, /) -> FrameLabel:
        """Returns a frame's number and colour path, without reading any file."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Frame:
        """Returns a frame. Raises ``DataError`` if a file header that it has to read is damaged."""


@dataclass(frozen=True, slots=True)
class Scene:
    """The frames from which views are chosen.

    The views are chosen only once the scene is in a step, whose ``Shape`` gives their number and size.
    """

    frames: Frames
    name: str = ""
    frames_without_depth: int = 0
    distortion: float = 0.0
    """The largest distance, in pixels, between the scene's real lenses and the pinhole cameras that replace
    them."""
    facts: SceneFacts = SceneFacts()  # noqa: RUF009
    covisibility: Callable[[], Covisibility | None] = field(default=lambda: None, compare=False)
    """Reads the scene's covisibility, or returns None if it has none. A damaged file raises ``DataError``."""
    is_video: bool = False
    """Whether the colour of the frames lies in one video file, and so is cheapest to read in order."""


@dataclass(frozen=True, slots=True)
class Views:
    """The frames that a question is about, in order. The same turn also holds their pictures."""

    frames: tuple[Frame, ...]
    facts: SceneFacts = SceneFacts(is_metric=True)  # noqa: RUF009
    spares: tuple[Iterable[Frame], ...] = field(default=(), compare=False)
    """If a sampler has chosen the frames, those that can replace each of them, best first."""


class NamedScene(NamedTuple):
    """The scene that a conversation is about. Only its name is known until it has been looked up."""

    name: str
    scene: Scene | None = None
    settings: ViewSettings | None = None
    frame_rate: float | None = None
    """If set, the chosen frames become a video of this rate rather than pictures."""
