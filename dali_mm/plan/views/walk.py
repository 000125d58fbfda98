"""The sampler ``covisibility``, which is MapAnything's random walk over the frames that overlap."""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from dali_mm.core.scene import Covisibility
from dali_mm.recipe.views import FrameOptions

_STARTS = 4
"""The number of first frames that are tried before a walk with too few frames is accepted."""


def neighbours(covisibility: Covisibility, frame: int, threshold: float) -> list[int]:
    """Returns the other frames that overlap a frame.

    The overlap is the mean of both directions, relative to the share of the frame's pixels that have depth.
    """
    shared = (covisibility.row(frame) + covisibility.column(frame)) / 2
    overlaps = shared / (shared[frame] + 1e-8) > threshold
    overlaps[frame] = False
    return np.flatnonzero(overlaps).tolist()


def choose_overlapping(
    covisibility: Covisibility, views: int, options: FrameOptions, random: Random
) -> list[int]:
    """Returns the indexes of ``views`` frames, each of which overlaps an earlier one.

    A scene that has no more frames than views is used whole, whether or not its frames overlap.
    """
    frames = len(covisibility.indexes)
    if frames <= views:
        chosen = random.sample(range(frames), frames)
    else:
        chosen = _longest_walk(covisibility, views, options.min_covisibility, random)
    if len(chosen) < views and options.replacement:
        return random.choices(chosen, k=views)
    return chosen + random.choices(chosen, k=views - len(chosen))


def overlapping_spares(
    covisibility: Covisibility, chosen: Sequence[int], options: FrameOptions, random: Random
) -> Iterator[int]:
    """Yields frames that can replace bad ones.

    The unused frames that overlap the most chosen frames come first, and the chosen frames come last.
    """
    used = sorted(set(chosen))
    counts = Counter(
        other for frame in used for other in neighbours(covisibility, frame, options.min_covisibility)
    )
    unused = sorted(counts.keys() - used)
    random.shuffle(unused)
    yield from sorted(unused, key=lambda frame: -counts[frame])
    yield from random.choices(used, k=4 * len(chosen))


def _longest_walk(covisibility: Covisibility, views: int, threshold: float, random: Random) -> list[int]:
    """Returns the first walk that reaches ``views`` frames, or else the longest of a few."""
    unreached = list(range(len(covisibility.indexes)))
    longest: list[int] = []
    for _ in range(_STARTS):
        walk = _walk(covisibility, random.choice(unreached), views, threshold, random)
        longest = max(longest, walk, key=len)
        if len(walk) == views:
            break
        unreached = sorted(set(unreached) - set(walk))
        if not unreached:
            break
    return longest


def _walk(covisibility: Covisibility, start: int, views: int, threshold: float, random: Random) -> list[int]:
    """Steps to a random unvisited neighbour, and goes back one frame at a dead end."""
    walk, path, visited = [start], [start], {start}
    while path and len(walk) < views:
        unvisited = [frame for frame in neighbours(covisibility, path[-1], threshold) if frame not in visited]
        if unvisited:
            frame = random.choice(unvisited)
            walk.append(frame)
            path.append(frame)
            visited.add(frame)
        else:
            path.pop()
    return walk
