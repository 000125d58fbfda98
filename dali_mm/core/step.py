"""A step: the small frozen plan of one batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dali_mm.core.render import Render
from dali_mm.core.sample import Sample, SampleId, Skip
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


@dataclass(frozen=True, slots=True)
class Segment:
    """Token ids, or a grid of slots between the two ``ids`` that open and close it."""

    ids: tuple[int, ...] = ()
    grid: Grid | None = None
    encoder: Literal["views", "pictures"] | None = None
    renders: tuple[Render, ...] = ()
    labels: tuple[int, ...] = ()
    """What text predicts from its first slot on, or a grid from its closing slot."""
    attention: Literal["causal", "full"] = "causal"
    split: int | None = None
    """Neighbours with the same number attend as one segment, in the mode of the first."""
    gap: int = 0
    """Positions left unused after the segment."""
    condition: bool = False
    """Whether conditioning dropout may remove it."""

    @property
    def length(self) -> int:
        return len(self.ids) + (self.grid.slots if self.grid else 0)


@dataclass(frozen=True, slots=True)
class Item:
    """A sample laid out. ``position`` counts the rows that its rank drew from its source before it."""

    id: SampleId
    position: int
    sample: Sample
    segments: tuple[Segment, ...]

    @property
    def tokens(self) -> int:
        return sum(segment.length for segment in self.segments)

    @property
    def renders(self) -> Iterator[Render]:
        return (render for segment in self.segments for render in segment.renders)


@dataclass(frozen=True, slots=True)
class Position:
    """All that the planner needs to go on."""

    step: int
    cursors: tuple[tuple[int, int], ...]
    """For each source: rows drawn, and how many of them were usable."""
    waiting: tuple[tuple[int, int, int], ...] = ()
    """Oldest first: the source's index, the row's position in its stream, and the step that drew it."""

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

    @property
    def renders(self) -> list[Render]:
        return [render for item in self.items for render in item.renders]
