"""A step: the small frozen plan of one batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dali_mm.core.render import Encoder, Render
from dali_mm.core.sample import Sample, SampleId, Skip, Tokens
from dali_mm.geometry.camera import Size


class Shape(NamedTuple):
    """How many views each scene of a step has, and their size."""

    views: int
    size: Size


class Grid(NamedTuple):
    """Token slots along time, down and across."""

    frames: int
    rows: int
    columns: int

    @property
    def slots(self) -> int:
        return self.frames * self.rows * self.columns


class ClipStart(NamedTuple):
    """A clip may take several segments. The first tells the grid of the whole, and a grid frame's seconds."""

    grid: Grid
    seconds: float


@dataclass(frozen=True, slots=True)
class Segment:
    """Token ids, or a grid of slots between the two ``ids`` that open and close it."""

    ids: tuple[int, ...] = ()
    grid: Grid | None = None
    encoder: Encoder | None = None
    renders: tuple[Render, ...] = ()
    labels: tuple[int, ...] = ()
    """The labels of text from its first slot on, or of a grid's closing slot."""
    attention: Literal["causal", "full"] = "causal"
    split: int | None = None
    """Neighbours with the same number attend as one segment, in the mode of the first."""
    gap: int = 0
    """Positions left unused after the segment."""
    condition: bool = False
    """Whether conditioning dropout may remove it."""
    ticks: tuple[int, ...] = ()
    """The position in time of each frame of the grid, if not its number."""
    opens_clip: ClipStart | None = None
    tokens: Tokens | None = None
    """Slots as arrays, for rows that were never Python numbers."""

    @property
    def length(self) -> int:
        return len(self.ids) + (self.grid.slots if self.grid else len(self.tokens.ids) if self.tokens else 0)


class Item(NamedTuple):
    """A sample laid out. ``place`` is its index in its source's shuffled passes, laid end to end."""

    id: SampleId
    place: int
    sample: Sample
    segments: tuple[Segment, ...]
    is_shrunk: bool = False
    row: int = 0
    """The packed row of its batch."""

    @property
    def tokens(self) -> int:
        return sum([segment.length for segment in self.segments])

    @property
    def renders(self) -> Iterator[Render]:
        return (render for segment in self.segments for render in segment.renders)

    @property
    def pixels(self) -> int:
        return sum(render.view.size.width * render.view.size.height for render in self.renders)


class Span(NamedTuple):
    """The rows of a source that a rank of some world size would draw from position ``start`` to ``stop``."""

    source: int
    rank: int
    world_size: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, slots=True)
class Position:
    """All that the planner needs to go on."""

    step: int
    cursors: tuple[tuple[int, int], ...]
    """For each source: rows drawn, and how many of them were usable."""
    waiting: tuple[tuple[int, int, int], ...] = ()
    """Oldest first: the source's number, the row's index, and the step that drew it."""
    backlog: tuple[Span, ...] = ()
    """Rows taken over when the world size changed, which come before any other."""
    end: int | None = None
    """The step before which all ranks end, if a change of the world size has moved it."""
    bags: tuple[int, ...] = ()
    """If the waiting rows are already packed: the length of each run of them that makes a packed row."""

    @classmethod
    def start(cls, sources: int) -> "Position":
        return cls(0, ((0, 0),) * sources)


@dataclass(frozen=True, slots=True)
class Step:
    """Items for one batch, what was left out on the way to them, and the planner's state afterwards."""

    number: int
    shape: Shape | None
    items: tuple[Item, ...]
    skips: tuple[Skip, ...]
    after: Position
    is_owed: bool = False
    """Whether it gives a batch even if it has no item: a filler."""
    repeated: tuple[Item, ...] = ()
    """The real samples that a filler repeats. They do not count as trained on."""

    @property
    def shown(self) -> tuple[Item, ...]:
        """The samples whose tokens and pixels are in its batch."""
        return self.items or self.repeated

    @property
    def renders(self) -> list[Render]:
        return [render for item in self.shown for render in item.renders]
