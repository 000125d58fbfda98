"""The position of a run in its data. A saved state holds a position, and restoring it replays nothing."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class OpenEnd(Enum):
    """The end of a run whose number of batches a position does not hold."""

    AS_FROM_THE_START = auto()
    """The run is endless, or it ends where a count from its start says."""
    BEING_COUNTED = auto()
    """The run was resumed across a change, and is being counted again. No saved state has this end."""


class KnownEnd(NamedTuple):
    """The end of a run that was resumed across a change, and has been counted again."""

    step: int
    """The step before which all ranks end."""
    packs_long_first: bool = True
    """States before version 3 counted this end with a packer that did not take long samples first."""


class Span(NamedTuple):
    """The rows of a source that one rank of a given world size draws, from draw ``start`` up to ``stop``."""

    source: int
    rank: int
    world_size: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        """The number of draws in the span."""
        return self.stop - self.start


class History(NamedTuple):
    """What a run keeps of the changes to one source that it has been resumed across."""

    earlier_sizes: tuple[tuple[int, int], ...] = ()
    """For each time that rows were appended, the number of passes begun by then and the number of rows before
    it. Those passes keep the order that they had, and end with the appended rows."""
    mixed_share: float = 1.0
    """In a finite run, the share of the source's draws that was left when the mix of sources last changed."""


@dataclass(frozen=True, slots=True)
class Position:
    """Everything that the planner needs in order to continue."""

    step: int
    cursors: tuple[tuple[int, int], ...]
    """For each source, the number of rows drawn and how many of them were usable."""
    waiting: tuple[tuple[int, ...], ...] = ()
    """The samples that wait for a step. Each is given as its source, its draw index and the step for which
    it was drawn. If its row gives several samples, its index among them follows."""
    backlog: tuple[Span, ...] = ()
    """The rows that this rank took over when the world size changed. They are drawn before all others."""
    end: OpenEnd | KnownEnd = OpenEnd.AS_FROM_THE_START
    bags: tuple[int, ...] = ()
    """If the first waiting samples are already divided, the size of each of their sequences."""
    histories: tuple[History, ...] = ()
    """The history of each source, or none if the run has never changed."""
    first_epoch: int = 0
    """The number of epochs that earlier loops over a finite run have given. It seeds this loop's order."""
    credits: tuple[float, ...] = ()
    """If weights change or count tokens, how much each source has been given less than its share."""
    recent_work: tuple[float, float] = (0.0, 0.0)
    """The work and the tokens of this rank's sequences so far, of which older ones count for less."""
    window: tuple[tuple[int, ...], ...] = ()
    """The steps that are chosen already, and that have the first waiting samples in turn. Each is given as
    the views, the width and the height of its Shape, or three zeros, and then the size of each sequence."""

    def history(self, source: int) -> History:
        """Returns the history of the source with that index."""
        return self.histories[source] if self.histories else History()

    @classmethod
    def start(cls, sources: int, first_epoch: int = 0) -> "Position":
        """Returns the position at the start of a run with this number of sources."""
        return cls(0, ((0, 0),) * sources, first_epoch=first_epoch)
