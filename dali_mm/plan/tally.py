"""Sums up a step for the error budget and the statistics, so that the training thread visits no sample."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dali_mm.core.notice import Notice
from dali_mm.core.position import Position
from dali_mm.core.sample import SampleId, Skip
from dali_mm.core.scene import Scene
from dali_mm.core.step import FramedStep
from dali_mm.plan.mixture import amount_of


@dataclass(slots=True)
class SourceTally:
    """What one source has given to a step."""

    samples: int = 0
    tokens: int = 0
    amount: int = 0
    """How much the samples count towards the source's share."""
    outcomes: int = 0
    """The views of its scenes, and its other samples."""


class Tally(NamedTuple):
    """The counts of a finished step. They leave out the samples that a filler repeats."""

    number: int
    after: Position
    gives_batch: bool
    skips: tuple[Skip, ...]
    lost: tuple[Skip, ...]
    """Those of the skips that came after planning."""
    sources: dict[str, SourceTally]
    remarks: list[tuple[SampleId, tuple[Notice, ...], bool]]
    """The samples that have notices, or that lack labels despite a turn to learn from, and which of these."""
    shrunk: int
    pictures: int
    views: int
    longest: int
    """The tokens of the longest sample."""


def tally_of(step: FramedStep, weigh_by: str) -> Tally:
    """Returns the tally of a step. ``weigh_by`` is the unit of the sources' shares."""
    sources: dict[str, SourceTally] = defaultdict(SourceTally)
    remarks, lengths = [], [item.tokens for item in step.items]
    for item, tokens in zip(step.items, lengths, strict=True):
        source = sources[item.id.source]
        source.samples += 1
        source.tokens += tokens
        source.amount += amount_of(item, tokens, weigh_by)
        source.outcomes += step.shape.views if step.shape and isinstance(item.sample.geometry, Scene) else 1
        has_labels = any(segment.labels for segment in item.segments)
        lacks_labels = not has_labels and any(turn.loss for turn in item.sample.turns)
        if item.notices or lacks_labels:
            remarks.append((item.id, item.notices, lacks_labels))
    renders = step.renders if step.items else []
    pictures = sum(render.patches is not None for render in renders)
    return Tally(
        number=step.planned.number,
        after=step.planned.after,
        gives_batch=step.gives_batch,
        skips=step.skips,
        lost=step.lost,
        sources=dict(sources),
        remarks=remarks,
        shrunk=sum(item.is_shrunk for item in step.items),
        pictures=pictures,
        views=len(renders) - pictures,
        longest=max(lengths, default=0),
    )
