"""Which of a scene's frames become its views. All numbers are places in the list of usable frames."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from random import Random

from dali_mm.core.sample import Frames
from dali_mm.geometry.poses import rank_by_pose
from dali_mm.recipe.sections import ViewOptions

_REACH_PER_VIEW = 30
_GLOBAL_ABOVE_VIEWS = 16
_GLOBAL_CHANCE = 0.1


def window(frames: int, views: int, anchor: int) -> range:
    """The places within reach of the anchor. At a scene's ends the window slides rather than shrinks."""
    reach = _REACH_PER_VIEW * views
    last = min(frames - 1, max(0, anchor - reach) + 2 * reach)
    return range(max(0, last - 2 * reach), last + 1)


def strata(places: range, views: int, anchor: int) -> list[range]:
    """``places`` cut into ``views`` runs, the longer ones first, without the run that holds the anchor."""
    each, extra = divmod(len(places), views)
    cuts = [places.start + index * each + min(index, extra) for index in range(views + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts) if not start <= anchor < stop]


def choose_frames(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    return _SAMPLERS[options.sampler](frames, views, options, random)


def spare_frames(frames: int, chosen: Sequence[int], random: Random) -> Iterator[int]:
    """Stand-ins for bad frames: unused ones among the chosen, then beyond them, and last any frame again."""
    used, first, last = set(chosen), min(chosen), max(chosen)
    unused = [place for place in random.sample(range(frames), frames) if place not in used]
    yield from sorted(unused, key=lambda place: max(first - place, place - last, 0))
    while True:
        yield from random.sample(range(frames), frames)


def _global(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    """A scene with too few frames gives each of them before it gives any twice."""
    places = range(len(frames))
    chosen = random.sample(places, min(views, len(places)))
    return _shuffled(chosen + random.choices(places, k=views - len(chosen)), random)


def _window(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    if len(frames) < views:
        return _global(frames, views, options, random)
    anchor = random.randrange(len(frames))
    others = [place for place in window(len(frames), views, anchor) if place != anchor]
    return _shuffled([anchor, *random.sample(others, views - 1)], random)


def _stratified(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    if len(frames) < views:
        return _global(frames, views, options, random)
    anchor = random.randrange(len(frames))
    runs = strata(window(len(frames), views, anchor), views, anchor)
    return _shuffled([anchor, *(random.choice(run) for run in runs)], random)


def _mixed(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    if views > _GLOBAL_ABOVE_VIEWS and random.random() < _GLOBAL_CHANCE:
        return _global(frames, views, options, random)
    return random.choice((_window, _stratified))(frames, views, options, random)


def _nearby(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    anchor, reach = random.randrange(len(frames)), options.pool_size or _scaled(views, options)
    pool = range(max(0, anchor - reach), min(len(frames), anchor + reach))
    return [anchor, *random.choices(pool, k=views - 1)]


def _ranked(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    anchor = random.randrange(len(frames))
    pool = rank_by_pose(frames.poses, anchor)[: options.pool_size or _scaled(views, options)].tolist()
    return [anchor, *random.choices(pool, k=views - 1)]


def _pose_rank(frames: Frames, views: int, options: ViewOptions, random: Random) -> list[int]:
    size = min(_scaled(2 * views, options), options.pool_size or len(frames))
    pool = rank_by_pose(frames.poses, random.randrange(len(frames)))[:size].tolist()
    return [pool[0], *random.choices(pool, k=views - 1)]


def _scaled(views: int, options: ViewOptions) -> int:
    return max(1, math.floor(views * options.pool_ratio))


def _shuffled(places: list[int], random: Random) -> list[int]:
    random.shuffle(places)
    return places


_SAMPLERS: dict[str, Callable[[Frames, int, ViewOptions, Random], list[int]]] = {
    "mixed": _mixed,
    "global": _global,
    "window": _window,
    "stratified": _stratified,
    "nearby": _nearby,
    "ranked": _ranked,
    "pose_rank": _pose_rank,
}
