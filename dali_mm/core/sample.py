"""What a source makes of a row: turns of text, tokens, pictures, clips and scenes, without pixels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Clip, DepthRef, ImageRef
from dali_mm.errors import Reason
from dali_mm.geometry.camera import Camera, Floats, Pose
from dali_mm.geometry.conventions import Convention
from dali_mm.recipe.sections import ImageOptions

Role = Literal["system", "user", "assistant", "tool"]

WINDOW_BLOCKS = 8
"""How many of a source's blocks are shuffled together, and so how many it should keep at hand."""


class SampleId(NamedTuple):
    """Where a sample came from. ``copy`` tells apart the passes of a source with ``repeat``."""

    source: str
    epoch: int
    row: int
    copy: int = 0


@dataclass(frozen=True, slots=True)
class Frame:
    """One posed frame. Crops are planned in ``camera``; each image is mapped through its own."""

    name: str
    colour: ImageRef
    depth: DepthRef | None
    camera: Camera
    colour_camera: Camera
    depth_camera: Camera
    pose: Pose
    convention: Convention = Convention()  # noqa: RUF009
    """How its files were read, so that a check can try other readings."""


class Frames(Protocol):
    """The usable frames of a scene, in order. Each is built on demand, since a scene has thousands."""

    @property
    def poses(self) -> Floats:
        """[frames, 4, 4]"""

    def __len__(self) -> int: ...

    def __getitem__(self, place: int, /) -> Frame:
        """Raises ``DataError`` if it needs the headers of the frame's files, and one is bad."""


@dataclass(frozen=True, slots=True)
class Scene:
    """Frames to choose from. A scene waits unframed and takes its step's Shape."""

    frames: Frames
    name: str = ""
    frames_without_depth: int = 0
    distortion: float = 0.0
    """The most pixels by which its lenses differ from the pinhole cameras that stand for them."""


@dataclass(frozen=True, slots=True)
class Views:
    """Frames that the row itself has chosen: all are used, in order, square and centred."""

    frames: tuple[Frame, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """Ids that were made beforehand, and for each whether it is real and whether it is an image's code."""

    ids: NDArray[np.integer[Any]]
    mask: NDArray[np.bool_] | None = None
    """None if all are real."""
    modality: NDArray[np.integer[Any]] | int = 0
    """0 for text, 1 for an image, -1 for neither."""
    sample_ids: NDArray[np.integer[Any]] | Literal["documents"] | None = None
    """Where it is several samples: each token's, or that each start token opens one."""
    is_sequence: bool = False
    """Whether it is a whole stored sequence, in which an all-false mask was never written."""


Part = str | Tokens | ImageRef | Clip | Scene | Views


@dataclass(frozen=True, slots=True)
class Turn:
    """One speaker's parts. Without a role they stand bare, outside any chat template."""

    role: Role | None
    parts: tuple[Part, ...]
    loss: bool = False
    listed: int = 0
    """How many of its first parts are a row's list of images that had no placeholders."""


@dataclass(frozen=True, slots=True)
class Skip:
    """Something left out: a sample, a frame that was to be a view, or a frame in a scene's listing."""

    source: str
    row: int
    reason: Reason
    message: str
    scope: Literal["sample", "view", "listing"] = "sample"

    def __str__(self) -> str:
        return f"source {self.source!r}, row {self.row}: {self.message}"


@dataclass(frozen=True, slots=True)
class Sample:
    """A row's content. ``left_out`` tells of frames or elements that it lists and cannot use."""

    turns: tuple[Turn, ...]
    left_out: tuple[tuple[Reason, str], ...] = ()
    images: ImageOptions | None = None
    """Stands in for the recipe's, where a source has settings of its own."""
    fields: Mapping[str, Any] | None = None
    """Labels and other values that pass through to the batch."""
    redraw: "Callable[[Random], Sample] | None" = None
    """For a row that differs from epoch to epoch: gives the sample that stands in for this one."""

    @property
    def geometry(self) -> Scene | Views | None:
        for turn in self.turns:
            for part in turn.parts:
                if isinstance(part, (Scene, Views)):
                    return part
        return None


class Source(ABC):
    """Rows by number."""

    blocks: Sequence[int]
    """The lengths of the runs of rows that are cheap to read together."""
    fingerprint: str
    """Changes with the rows, and not with the place where they lie."""
    unframed: Sample | None = None
    """If every row is a Scene: what such a row holds beside it, which all of them have in common."""
    strays: Sequence[Path] = ()
    """Folders beside its own that look like data, and that it does not read."""
    is_indexed = False
    """Whether ``sample`` reads no file."""
    has_transform = False
    """Whether a user's function changes its rows. The fingerprint misses that, so nothing is cached."""
    reads_whole_blocks = False
    """Whether reading a row costs as much as reading its block, as with Parquet's row groups."""

    def __len__(self) -> int:
        return sum(self.blocks)

    def row_at(self, place: int) -> int:
        """The row that stands at a place below its length."""
        return place

    def scene_names(self) -> Sequence[str] | None:
        """The scene of each row, or None if rows have no scenes. A damaged row has an empty name."""
        return None

    @abstractmethod
    def sample(self, row: int) -> Sample:
        """Raises ``DataError`` for a row that cannot be used. Several threads may call it at once."""
