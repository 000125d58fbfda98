"""Chooses which of the waiting samples make up the next sequence.

The aims, in order of priority, are to stay within the budget, to include each mandatory source, to use old
samples first, and to fill the sequence.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

from dali_mm.core.step import Item, Shape
from dali_mm.geometry.camera import Size
from dali_mm.plan.packing.subset_sums import fill

MAX_WAIT = 64
"""A sample is used within this many steps, unless the mandatory sources leave no room for it."""

_LONG_SHARE = 1 / 3
"""A sample that takes more than this share of a sequence counts as long."""
_SLACK = 0.002
"""The fraction of a sequence that may stay empty so that older samples can go first."""


@dataclass(slots=True, eq=False)  # One is made for each row, and a frozen one is slower to make.
class WaitingSample:
    """A sample that is laid out and waits to be packed. Its views are not framed yet."""

    item: Item
    since: int
    """The step in which the sample was drawn."""
    tokens: int
    """The sample's length without its views."""
    has_views: bool
    shape: Shape | None
    """The Shape that the sample's fixed views require. It is None for a scene, or if there are no views."""
    images: int = 0
    pixels: int = 0
    encoding: int = 0
    """The work of encoding the sample's pictures and videos, in tokens."""


@dataclass(frozen=True, slots=True)
class Pack:
    """The samples chosen for one sequence, with their total length and the Shape of their views, if any."""

    shape: Shape | None
    samples: tuple[WaitingSample, ...]
    tokens: int

    @classmethod
    def of(cls, samples: Sequence[WaitingSample]) -> "Pack":
        """Returns the pack of samples that have no views."""
        return cls(None, tuple(samples), sum(sample.tokens for sample in samples))


class ChosenStep(NamedTuple):
    """The samples of each sequence of a step, and the Shape of their views, if any."""

    shape: Shape | None
    sequences: Sequence[Sequence[WaitingSample]]

    @property
    def samples(self) -> list[WaitingSample]:
        """The samples of all sequences."""
        return [sample for samples in self.sequences for sample in samples]


@dataclass(frozen=True, slots=True)
class Budget:
    """The limits that the samples of one sequence must stay within."""

    max_tokens: int
    max_sample_tokens: int
    view_tokens: Callable[[Size], int]
    max_images: int | None = None
    pixels_left: int | None = None
    """The pixels that are left of the limit for the whole batch."""
    takes_long_first: bool = False
    """Whether a sequence takes the long samples that fit before it is filled with others. Short samples would
    fill it just as well, but then too few of them would be left for the gaps beside the long ones."""

    def cost(self, sample: WaitingSample, shape: Shape | None) -> int:
        """Returns the sample's length in a step of this Shape, or more than the budget if it cannot fit."""
        if self.pixels_left is not None and sample.pixels > self.pixels_left:
            return self.max_tokens + 1
        if not sample.has_views:
            return sample.tokens
        if shape is None or sample.shape not in (None, shape):
            return self.max_tokens + 1
        tokens = sample.tokens + shape.views * self.view_tokens(shape.size)
        return tokens if tokens <= self.max_sample_tokens else self.max_tokens + 1

    def is_long(self, sample: WaitingSample) -> bool:
        """Returns whether the sample is one that ``takes_long_first`` applies to."""
        return sample.tokens > _LONG_SHARE * self.max_tokens and not sample.has_views

    def is_full(self, tokens: int) -> bool:
        """Returns whether a sequence of that length is so nearly full that no fuller one need be sought."""
        return tokens >= self.max_tokens - int(self.max_tokens * _SLACK)


def pack(
    waiting: Sequence[WaitingSample],
    budget: Budget,
    mandatory: Collection[str],
    shapes: Sequence[Shape],
    step: int,
) -> Pack | None:
    """Returns the samples of the next sequence, or None if it cannot hold one of each mandatory source.

    Args:
        waiting: The samples to choose from, oldest first. They include a sample of each mandatory source.
        budget: The limits of the sequence.
        mandatory: The names of the sources that must each have a sample in the sequence.
        shapes: The Shape that was drawn for the step, followed by the smaller ones to fall back on.
        step: The number of the step, which gives the age of each sample.
    """
    cheapest_by_shape: dict[Shape | None, list[WaitingSample]] = {}

    def cheapest(shape: Shape | None) -> list[WaitingSample]:
        """Returns the shortest sample of each mandatory source, which leaves the most room for the search."""
        if shape not in cheapest_by_shape:
            cheapest_by_shape[shape] = [
                min(
                    (sample for sample in waiting if sample.item.id.source == source),
                    key=lambda sample: budget.cost(sample, shape),
                )
                for source in mandatory
            ]
        return cheapest_by_shape[shape]

    def room_beside(samples: Sequence[WaitingSample], shape: Shape | None) -> int:
        return budget.max_tokens - sum([budget.cost(sample, shape) for sample in samples])

    has_views = True in [sample.has_views for sample in waiting]
    candidates = (
        _anchors_and_shapes(waiting, shapes, step) if has_views or shapes else zip(waiting, repeat(None))
    )
    for anchor, shape in candidates:
        samples = [
            anchor,
            *(sample for sample in cheapest(shape) if sample.item.id.source != anchor.item.id.source),
        ]
        image_room = budget.max_images
        if image_room is not None:
            image_room -= sum(sample.images for sample in samples)
        pixel_room = math.inf
        if budget.pixels_left is not None:
            pixel_room = budget.pixels_left - sum(sample.pixels for sample in samples)
        room = room_beside(samples, shape)
        if min(room, image_room or 0, pixel_room) < 0:
            continue
        if budget.takes_long_first:
            least = _LONG_SHARE * budget.max_tokens
            long_samples = [
                sample for sample in waiting if least < sample.tokens <= room and not sample.has_views
            ]
            for sample in sorted(long_samples, key=lambda sample: -sample.tokens):
                fits = sample.tokens <= room and sample.pixels <= pixel_room and sample not in samples
                if fits and (image_room is None or sample.images <= image_room):
                    samples.append(sample)
                    room, pixel_room = room - sample.tokens, pixel_room - sample.pixels
                    image_room = None if image_room is None else image_room - sample.images
        others = [sample for sample in waiting if sample not in samples]
        if shapes and shape not in shapes and room_beside(cheapest(shapes[-1]), shapes[-1]) >= 0:
            # Scenes wait for a step with a drawn Shape. Otherwise a few samples with fixed views would
            # decide the Shape of every scene.
            others = [sample for sample in others if sample.shape or not sample.has_views]
        # Samples that fit a step of any Shape go last, so that they are kept for filling gaps.
        if has_views:
            others.sort(key=lambda sample: sample.shape is None)
        if has_views or budget.pixels_left is not None:
            costs = [budget.cost(sample, shape) for sample in others]
        else:
            costs = [sample.tokens for sample in others]
        images = [sample.images for sample in others]
        for index in fill(costs, room, int(budget.max_tokens * _SLACK), images, image_room):
            if others[index].pixels <= pixel_room:
                samples.append(others[index])
                pixel_room -= others[index].pixels
        tokens = budget.max_tokens - room_beside(samples, shape)
        return Pack(shape if any(sample.has_views for sample in samples) else None, tuple(samples), tokens)
    return None


def _anchors_and_shapes(
    waiting: Sequence[WaitingSample], shapes: Sequence[Shape], step: int
) -> Iterator[tuple[WaitingSample, Shape | None]]:
    """Yields pairs of a sample to build the sequence around and a Shape, best first.

    A Shape that is smaller than the drawn one makes this rank's Shape differ from that of the other ranks. It
    is therefore used only when nothing else works, or when some sample would wait longer than ``MAX_WAIT``
    unless the oldest sample leaves in every step from now on.
    """
    is_urgent = any(step - sample.since + index >= MAX_WAIT - 1 for index, sample in enumerate(waiting))
    wanted_shapes = dict.fromkeys(sample.shape or shapes[0] for sample in waiting if sample.has_views)
    fallbacks_by_round = (shapes,) if is_urgent else ((), shapes)
    for fallbacks in fallbacks_by_round:
        for anchor in waiting:
            anchor_shapes = [anchor.shape or shapes[0]] if anchor.has_views else []
            candidates = anchor_shapes if anchor.shape else [*anchor_shapes, *wanted_shapes, *fallbacks]
            yield from ((anchor, shape) for shape in candidates or (None,))
