"""The plan of one batch, before and after its views are framed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dali_mm.core.notice import Notice
from dali_mm.core.position import Position
from dali_mm.core.render import Render
from dali_mm.core.sample import Sample, SampleId, Skip
from dali_mm.core.segments import Segment, ViewsPlaceholder
from dali_mm.geometry.camera import Size


class Shape(NamedTuple):
    """The number of views that each scene of a step has, and their size."""

    views: int
    size: Size


class Item(NamedTuple):
    """A sample that a format has laid out as segments."""

    id: SampleId
    draw_index: int
    """The sample's index in the concatenation of its source's shuffled passes. Saved states hold it."""
    sample: Sample
    segments: tuple[Segment, ...]
    scale: float = 1.0
    """The share of their usual tokens that the sample's pictures were given to fit."""
    sequence: int = 0
    """The number of the batch's sequence that the sample is packed into."""
    notices: tuple[Notice, ...] = ()
    """The sample's own notices, and those that the format added when it laid the sample out."""
    part: int | None = None
    """The sample's index among the samples of its row, or None if the row gives only one."""

    @property
    def is_shrunk(self) -> bool:
        """Whether the pictures have been made smaller."""
        return self.scale < 1

    @property
    def awaits_views(self) -> bool:
        """Whether the sample gets views in the Shape of its step."""
        return ViewsPlaceholder in map(type, self.segments)

    @property
    def tokens(self) -> int:
        """The number of tokens in all segments."""
        return sum([segment.length for segment in self.segments])

    @property
    def renders(self) -> list[Render]:
        """The renders of all segments, in order."""
        return [render for segment in self.segments for render in segment.renders]

    @property
    def pixels(self) -> int:
        """The number of output pixels in all renders."""
        return sum(render.size.width * render.size.height for render in self.renders)


Sequences = Sequence[Sequence[Item]]
"""The samples of a batch, grouped by the sequence that they are packed into."""


@dataclass(frozen=True, slots=True)
class PlannedStep:
    """The samples that the planner has chosen for one batch. Scenes do not have their views yet."""

    number: int
    shape: Shape | None
    items: tuple[Item, ...]
    skips: tuple[Skip, ...]
    """The records of what was skipped while the step was planned."""
    after: Position
    """The position from which the planner makes the next step."""
    needs_batch: bool = False
    """Whether the step must give a batch even if it has no sample. That batch is a filler."""


@dataclass(frozen=True, slots=True)
class FramedStep:
    """A planned step with its views framed, and without the samples whose files turned out to be bad."""

    planned: PlannedStep
    shape: Shape | None
    items: tuple[Item, ...]
    lost: tuple[Skip, ...] = ()
    """The samples and views that were lost after planning."""
    repeated: tuple[Item, ...] = ()
    """The real samples that a filler repeats. They do not count as trained on."""

    @property
    def skips(self) -> tuple[Skip, ...]:
        """The records of everything that was skipped, during planning and after it."""
        return self.planned.skips + self.lost

    @property
    def gives_batch(self) -> bool:
        """Whether the step gives a batch, which may be a filler."""
        return bool(self.items) or self.planned.needs_batch

    @property
    def shown(self) -> tuple[Item, ...]:
        """The samples whose tokens and pixels are in the batch."""
        return self.items or self.repeated

    @property
    def sequences(self) -> Sequences:
        """The samples in the batch, grouped by sequence."""
        return [list(items) for _, items in groupby(self.shown, lambda item: item.sequence)]

    @property
    def renders(self) -> list[Render]:
        """The renders of all samples in the batch, in order."""
        return [render for item in self.shown for segment in item.segments for render in segment.renders]
