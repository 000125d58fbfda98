"""Chooses which of a scene's frames become its views. Frames are given by index among the usable frames."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from random import Random

from dali_mm.core.scene import Frames
from dali_mm.geometry.poses import rank_by_pose
from dali_mm.recipe.views import FrameOptions

_GLOBAL_ABOVE_VIEWS = 16
_GLOBAL_CHANCE = 0.1


def window(frames: int, views: int, anchor: int, reach_per_view: int = FrameOptions().reach) -> range:
    """Returns the indexes of the frames near the anchor, in a scene that has ``frames`` frames.

    Near either end of the scene, the window is shifted so that it keeps its length.
    """
    reach = reach_per_view * views
    last = min(frames - 1, max(0, anchor - reach) + 2 * reach)
    return range(max(0, last - 2 * reach), last + 1)


def strata(indexes: range, views: int, anchor: int) -> list[range]:
    """Cuts ``indexes`` into ``views`` nearly equal runs, and returns those that do not hold the anchor.

    The longer runs come first.
    """
    run_length, longer_runs = divmod(len(indexes), views)
    cuts = [indexes.start + index * run_length + min(index, longer_runs) for index in range(views + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts) if not start <= anchor < stop]


def choose_frames(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Returns the indexes of ``views`` frames, drawn by the sampler that ``options`` names.

    The sampler ``covisibility`` needs more than the frames, and has a module of its own.
    """
    return _SAMPLERS[options.sampler](frames, views, options, random)


def spare_frames(frames: int, chosen: Sequence[int], random: Random) -> Iterator[int]:
    """Yields the indexes of frames that can replace bad ones, without end.

    The unused frames between the first and the last chosen frame come first. The other unused frames follow,
    nearest first. After those, any frame may come again.
    """
    used, first, last = set(chosen), min(chosen), max(chosen)
    unused = [index for index in random.sample(range(frames), frames) if index not in used]
    yield from sorted(unused, key=lambda index: max(first - index, index - last, 0))
    while True:
        yield from random.sample(range(frames), frames)


def _global(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws from the whole scene. A scene with too few frames gives each one before it repeats any."""
    indexes = range(len(frames))
    chosen = random.sample(indexes, min(views, len(indexes)))
    return _shuffled(chosen + random.choices(indexes, k=views - len(chosen)), random)


def _window(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws an anchor, and the other frames from the window around it."""
    if len(frames) < views:
        return _global(frames, views, options, random)
    anchor = random.randrange(len(frames))
    others = [index for index in window(len(frames), views, anchor, options.reach) if index != anchor]
    return _shuffled([anchor, *random.sample(others, views - 1)], random)


def _stratified(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws an anchor, and one frame from each other stratum of the window around it."""
    if len(frames) < views:
        return _global(frames, views, options, random)
    anchor = random.randrange(len(frames))
    runs = strata(window(len(frames), views, anchor, options.reach), views, anchor)
    return _shuffled([anchor, *(random.choice(run) for run in runs)], random)


def _mixed(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Uses the window or the stratified sampler at random, and for many views sometimes the global one."""
    if views > _GLOBAL_ABOVE_VIEWS and random.random() < _GLOBAL_CHANCE:
        return _global(frames, views, options, random)
    return random.choice((_window, _stratified))(frames, views, options, random)


def _nearby(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws an anchor, and the other frames from those just before and after it."""
    anchor, reach = random.randrange(len(frames)), options.pool_size or _pool_size_for(views, options)
    pool = range(max(0, anchor - reach), min(len(frames), anchor + reach))
    if not options.replacement and len(pool) < views:
        start = max(0, min(anchor - views // 2, len(frames) - views))
        pool = range(start, min(len(frames), start + views))
    return _from_pool(anchor, pool, views, options, random)


def _ranked(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws an anchor, and the other frames from those nearest to it in pose."""
    anchor = random.randrange(len(frames))
    pool = _nearest(frames, anchor, options.pool_size or _pool_size_for(views, options), views, options)
    return _from_pool(anchor, pool, views, options, random)


def _pose_rank(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws like ``_ranked``, but from a pool twice as large, which ``pool_size`` only limits."""
    pool_size = min(_pool_size_for(2 * views, options), options.pool_size or len(frames))
    pool = _nearest(frames, random.randrange(len(frames)), pool_size, views, options)
    return _from_pool(pool[0], pool, views, options, random)


def _sequence(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Draws the steps between the views, and then a first frame from which those steps fit into the scene."""
    if len(frames) < views:
        chosen = sorted(_global(frames, views, options, random))
    else:
        steps = _steps(len(frames) - 1, views - 1, options, random)
        chosen = list(accumulate(steps, initial=random.randrange(len(frames) - sum(steps))))
    return chosen if random.random() < options.in_order else _shuffled(chosen, random)


def _even(frames: Frames, views: int, options: FrameOptions, random: Random) -> list[int]:
    """Takes frames at even steps from the first to the last. A single view is the middle frame."""
    last = len(frames) - 1
    return [step * last // (views - 1) for step in range(views)] if views > 1 else [last // 2]


def _steps(room: int, count: int, options: FrameOptions, random: Random) -> list[int]:
    """Returns ``count`` steps from the range ``options.stride``, shortened so that they fit in ``room``."""
    longest_even = room // max(1, count)
    least, most = min(options.stride[0], longest_even), options.stride[1]
    if random.random() < options.even_stride:
        return [random.randint(least, min(most, longest_even))] * count
    steps: list[int] = []
    for steps_after in reversed(range(count)):
        steps.append(random.randint(least, min(most, room - sum(steps) - least * steps_after)))
    return _shuffled(steps, random)  # Otherwise the shortened steps would always come last.


def _nearest(frames: Frames, anchor: int, pool_size: int, views: int, options: FrameOptions) -> list[int]:
    """Returns the frames nearest to the anchor in pose. Without replacement, there is one for each view."""
    size = pool_size if options.replacement else max(pool_size, views)
    nearest: list[int] = rank_by_pose(frames.poses, anchor)[:size].tolist()
    return nearest


def _from_pool(
    anchor: int, pool: Sequence[int], views: int, options: FrameOptions, random: Random
) -> list[int]:
    """Returns the anchor, and then frames that are drawn from the pool."""
    if options.replacement:
        return [anchor, *random.choices(pool, k=views - 1)]
    others = [index for index in pool if index != anchor]
    chosen = [anchor, *random.sample(others, min(views - 1, len(others)))]
    return chosen + random.choices(chosen, k=views - len(chosen))


def _pool_size_for(views: int, options: FrameOptions) -> int:
    return max(1, math.floor(views * options.pool_ratio))


def _shuffled(indexes: list[int], random: Random) -> list[int]:
    random.shuffle(indexes)
    return indexes


_SAMPLERS: dict[str, Callable[[Frames, int, FrameOptions, Random], list[int]]] = {
    "mixed": _mixed,
    "global": _global,
    "window": _window,
    "stratified": _stratified,
    "nearby": _nearby,
    "ranked": _ranked,
    "pose_rank": _pose_rank,
    "sequence": _sequence,
    "even": _even,
}
