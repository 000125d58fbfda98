"""Draws the scenes of a source in proportion to their numbers of frames."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Source
from dali_mm.errors import DataError
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sources import SourceEntry
from dali_mm.storage.cache import cached_array
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_CACHED_FROM_SCENES = 200
_SCENES_RECOUNTED = 16
"""This many scenes are counted on every start, so that the cache is not used for data that has changed."""


class SceneWeights:
    """Maps the draws of each pass over a source to scenes, by systematic sampling.

    A pass keeps its length of one draw for each scene. The frames of all scenes are laid end to end, and the
    draws are spaced evenly along them from a random offset. In each pass, a scene is therefore drawn its
    expected number of times, rounded up or down. The map needs no state in a checkpoint.

    Args:
        source: A source whose rows are scenes. They are counted at the first draw.
        key: The values that seed the offsets.
        identity: Tells this source apart from all others in the cache of counts.
    """

    def __init__(self, source: Source, key: tuple[object, ...], identity: str) -> None:
        self._source, self._key, self._identity = source, key, identity

    def scene_at(self, pass_: int, draw: int) -> tuple[int, int]:
        """Returns the index of the scene that a draw gives, and how many lower draws of the pass give it."""
        starts, draws = self._starts, len(self._source)
        total = int(starts[-1])
        offset = digest(*self._key, pass_) % total
        scene = int(starts.searchsorted((draw * total + offset) // draws, side="right")) - 1
        first_draw = -((offset - int(starts[scene]) * draws) // total)
        return scene, draw - first_draw

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        """The number of frames before each scene, followed by the total."""
        counts, source = self._counts, self._source
        if len(source) < _CACHED_FROM_SCENES or not source.can_be_cached:
            frames = next(counts())
        else:
            recounted = [*map(self._count, range(0, len(source), len(source) // _SCENES_RECOUNTED))]
            frames = cached_array(self._identity, (source.fingerprint, recounted), np.int64, counts)
        # A damaged scene gets a typical weight, so that it is drawn and its damage is reported.
        typical = int(np.median(frames[frames > 0])) if frames.any() else 1
        return np.cumsum([0, *np.where(frames > 0, frames, typical)], dtype=np.int64)

    def _counts(self) -> Iterator[NDArray[np.int64]]:
        scenes = len(self._source)
        is_shown = scenes >= _CACHED_FROM_SCENES
        with progress_bar(shown=is_shown) as progress, Workers(FETCHERS, "fetcher") as fetchers:
            counts = fetchers.in_order(self._count, range(scenes))
            frames = list(progress.track(counts, scenes, description="Counting each scene's frames"))
        yield np.array(frames, np.int64)

    def _count(self, index: int) -> int:
        try:
            scene = self._source.sample(self._source.row_at(index)).geometry
        except DataError:
            return 0
        return len(scene.frames) if scene else 0


def weights_by_frames(
    recipe: ResolvedRecipe, name: str, entry: SourceEntry, source: Source
) -> SceneWeights | None:
    """Returns the weights of a source that has ``scene_weights: frames``, and None for any other source."""
    if not recipe.view_settings[name].is_weighted_by_frames:
        return None
    identity = f"frame counts of {entry!r} in {recipe.folder}"
    return SceneWeights(source, (recipe.seed, "scene weights", name), identity)
