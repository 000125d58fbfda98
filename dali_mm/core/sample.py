"""Samples and their sources.

A sample holds turns of text, tokens, pictures, clips and scenes, but no pixels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.scene import NamedScene, Scene, Views
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.sections import ImageOptions

Role = Literal["system", "user", "assistant", "tool"]
"""The speaker of a turn in a conversation."""

CoordinateUnit = Literal["pixels", "thousandths", "fractions"]
"""What the numbers of a box or a point count: pixels of the original picture, or parts of its sides."""

WINDOW_BLOCKS = 8
"""The number of a source's blocks that are shuffled together, and that the source should therefore cache."""


class SampleId(NamedTuple):
    """Identifies where a sample came from. ``copy`` tells apart the passes over a source with ``repeat``."""

    source: str
    epoch: int
    row: int
    copy: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """Pre-tokenised ids, with a padding mask and the modality of each token."""

    ids: NDArray[np.integer[Any]]
    mask: NDArray[np.bool_] | None = None
    """True for real tokens and False for padding. It is None if all tokens are real."""
    modality: NDArray[np.integer[Any]] | int = 0
    """The modality of each token, or of all: 0 for text, 1 for an image's code and -1 for neither."""
    sample_ids: NDArray[np.integer[Any]] | Literal["documents"] | None = None
    """If the ids hold several samples, the sample of each token. ``"documents"`` means that each start token
    begins a new sample."""
    is_sequence: bool = False
    """Whether the ids are a whole stored sequence. An all-false mask then means that the mask was never
    written."""


@dataclass(frozen=True, slots=True)
class ObjectName:
    """The name of an object that the conversation locates in a picture. A format writes it in its own way."""

    text: str


@dataclass(frozen=True, slots=True)
class Region:
    """A box or a point in one of the sample's pictures. A format writes it in its model's convention."""

    at: tuple[float, ...]
    """(x, y) for a point and (left, top, right, bottom) for a box, in fractions of the width and height of
    the upright picture. The picture's edges are at 0 and 1."""
    picture: int = 0
    """The index of the picture in ``Sample.pictures``."""


Part = str | Tokens | ImageRef | Clip | Scene | Views | ObjectName | Region
"""One piece of a turn."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool by the assistant."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """One speaker's turn in a conversation. If ``role`` is None, no chat template is applied to the parts."""

    role: Role | None
    parts: tuple[Part, ...]
    loss: bool = False
    reasoning: str = ""
    """What the assistant thinks before it answers, if the row gives that apart from the answer."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that the assistant makes after its words."""
    tool_name: str | None = None
    """In a tool's turn, the name of the tool whose result this is, if it is known."""
    tool_call_id: str | None = None
    """In a tool's turn, the id of the call that this is the result of, if it is known."""


@dataclass(frozen=True, slots=True)
class Skip:
    """A record of a skipped sample, of a frame that was to be a view, or of a frame in a scene's listing."""

    source: str
    row: int
    reason: Reason
    message: str
    scope: Literal["sample", "view", "listing"] = "sample"

    def __str__(self) -> str:
        return f"source {self.source!r}, row {self.row}: {self.message}"


@dataclass(frozen=True, slots=True)
class Sample:
    """The content of a row. ``left_out`` reports the frames or elements of the row that cannot be used."""

    turns: tuple[Turn, ...]
    left_out: tuple[tuple[Reason, str], ...] = ()
    images: ImageOptions | None = None
    """The source's own image settings, if it has any. They replace the recipe's ``images`` section."""
    fields: Mapping[str, Any] | None = None
    """Labels and other values that pass through to the batch."""
    redraw: "Callable[[Random], Sample] | None" = None
    """If the row differs from epoch to epoch, a function that draws the sample to use instead of this one."""
    notices: tuple[Notice, ...] = ()
    """What the row holds that is not used as its author may expect."""
    tools: tuple[Mapping[str, Any], ...] = ()
    """The tools that the assistant may call, each as ``{"type": "function", "function": {"name": ...}}``."""
    is_prompt_only: bool = False
    """Whether the sample is a conversation without an answer to train on. It can only serve generation."""
    coordinates: CoordinateUnit | None = None
    """The unit of the coordinates that the text itself holds, if the recipe gives it."""
    location: str = ""
    """For a prompt-only sample, the file that holds its row, which an error can then name."""
    named_scene: NamedScene | None = None
    """The scene whose frames are still to be chosen, and put at the placeholder ``<scene>``."""

    def missing_answer(self) -> DataError:
        """Returns the error for a prompt-only sample that is used for training."""
        where = f"{self.location}: " if self.location else ""
        clues = f" ({', '.join(notice.topic for notice in self.notices):.200})" if self.notices else ""
        return DataError(f"{where}the conversation has no answer{clues}")

    @property
    def pictures(self) -> list[ImageRef]:
        """The pictures among the parts of all turns, in order. Frames of videos and scenes do not count."""
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageRef)]

    @property
    def geometry(self) -> Scene | Views | None:
        """The sample's first ``Scene`` or ``Views`` part, or None if it has neither."""
        for turn in self.turns:
            for part in turn.parts:
                if isinstance(part, (Scene, Views)):
                    return part
        return None


class Source(ABC):
    """A dataset whose rows are read by number and turned into samples."""

    blocks: Sequence[int]
    """The lengths of the blocks, which are runs of consecutive rows that are cheap to read together."""
    fingerprint: str
    """A digest that changes when the rows change, but not when they move to another location."""
    contents = 0
    """A digest of more of the rows than the fingerprint covers, which notices another order. 0 is unknown."""
    has_shared_keys = False
    """Whether ``shared_keys`` can return anything."""
    holds_scenes = False
    """Whether every row is one ``Scene``, whose frames are still to be chosen."""
    notices: Sequence[Notice] = ()
    """What was noticed about the source's files when it was opened."""
    is_indexed = False
    """Whether ``sample`` works without reading any file."""
    has_transform = False
    """Whether a user's function changes the rows. The fingerprint does not cover that, so nothing is
    cached."""
    reads_whole_blocks = False
    """Whether reading a row costs as much as reading its block, as with Parquet's row groups."""

    def __len__(self) -> int:
        return sum(self.blocks)

    @property
    def can_be_cached(self) -> bool:
        """Whether the fingerprint stands for the rows, so that what is derived from them may be cached."""
        return bool(self.fingerprint) and not self.has_transform

    def row_at(self, index: int) -> int:
        """Returns the row number for an index below ``len(self)``. The two differ in a subset of the rows."""
        return index

    def earlier_fingerprints(self, rows: int) -> Iterable[str]:
        """Returns the fingerprints that the source may have had when it held only its first ``rows`` rows.

        A resumed run uses them to recognise that rows were appended.
        """
        return ()

    def shared_keys(self, row: int) -> Sequence[str]:
        """Returns names for whatever a row may share with others, such as pictures. It opens none of them."""
        return ()

    def scene_names(self) -> Sequence[str] | None:
        """Returns each row's scene name, or None if rows have no scenes. A damaged row has an empty name."""
        return None

    @abstractmethod
    def sample(self, row: int) -> Sample:
        """Returns the sample of a row, or raises ``DataError`` if the row cannot be used.

        Several threads may call this method at once.
        """
