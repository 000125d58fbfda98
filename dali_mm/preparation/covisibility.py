"""Computes and stores the covisibility matrices that a recipe's samplers need."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Source
from dali_mm.core.scene import Covisibility, Scene
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.media.depth import whole_points
from dali_mm.plan.views.walk import neighbours
from dali_mm.preparation.all_rows import with_all_rows
from dali_mm.preparation.overlap import Overlaps, SharedPoints, SmallDepth, small_depth
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.view_settings import ViewSettings
from dali_mm.runtime.placement import Placement
from dali_mm.sources.open import lent_scenes, open_sources, resolve
from dali_mm.sources.scenes.covisibility import find_covisibility, store_covisibility
from dali_mm.util.progress import progress_bar
from dali_mm.util.threads import Workers


@dataclass(slots=True)
class CovisibilityReport:
    """What this rank did for one source."""

    name: str
    folder: Path
    computed: int = 0
    kept: int = 0
    """The number of scenes that already had a matrix."""
    frames: int = 0
    isolated_frames: int = 0
    """The number of frames, among those of the computed scenes, that overlap no other frame."""
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CovisibilityJob:
    """The settings of one ``dali-mm covisibility`` command."""

    side: int
    tolerance: float
    overwrite: bool
    threads: int | None

    def run(self, recipe: Recipe) -> list[CovisibilityReport]:
        """Computes this rank's share of the missing matrices, for each source whose sampler needs them."""
        recipe = resolve(recipe)
        placement = Placement.resolve("cpu", "host", None, None, self.threads)
        sources = [
            (name, source, one.view_settings[name])
            for one in filter(None, (recipe, lent_scenes(recipe)[0]))
            for name, source in open_sources(with_all_rows(one)).items()
            if source.holds_scenes and one.view_settings[name].views.sampler == "covisibility"
        ]
        if not sources:
            raise RecipeError(
                "views.sampler: no source of scenes has the sampler 'covisibility', so no matrix is needed"
            )
        with Workers(placement.threads, "worker") as workers:
            return [self._source(*source, placement, workers) for source in sources]

    def _source(
        self, name: str, source: Source, settings: ViewSettings, placement: Placement, workers: Workers
    ) -> CovisibilityReport:
        report = CovisibilityReport(name, settings.covisibility_folder)
        rows = range(placement.rank, len(source), placement.world_size)
        with progress_bar() as progress:
            for row in progress.track(rows, description=f"Comparing the frames of {name}"):
                try:
                    scene = source.sample(row).geometry
                    assert isinstance(scene, Scene)
                    if self._has_matrix(scene, report.folder):
                        report.kept += 1
                    elif scene.facts.has_poses:
                        self._compute(scene, settings.views.min_covisibility, workers, report)
                except DataError as error:
                    report.problems.append(str(error))
        return report

    def _has_matrix(self, scene: Scene, folder: Path) -> bool:
        """Returns whether the scene has a matrix to keep. A damaged or outdated one of ours is replaced."""
        if scene.covisibility() is not None:
            return True
        with suppress(DataError):
            return not self.overwrite and find_covisibility(scene, folder) is not None
        return False

    def _compute(self, scene: Scene, threshold: float, workers: Workers, report: CovisibilityReport) -> None:
        frames = range(len(scene.frames))
        depths = list(workers.in_order(partial(self._depth, scene, report), frames))
        if all(depth is None for depth in depths):
            raise DataError(f"{scene.name}: no frame has valid depth, so its overlaps cannot be measured")
        maps = [depth if isinstance(depth, SmallDepth) else None for depth in depths]
        ids = [None if isinstance(depth, SmallDepth) else depth for depth in depths]
        if any(maps):
            matrix = np.column_stack(list(workers.in_order(Overlaps(maps, self.tolerance).column, frames)))
        else:
            matrix = np.array(list(workers.in_order(SharedPoints(ids).row, frames)))
        store_covisibility(scene, report.folder, matrix)
        covisibility = Covisibility(matrix, np.arange(len(frames)))
        report.computed += 1
        report.frames += len(frames)
        report.isolated_frames += sum(not neighbours(covisibility, frame, threshold) for frame in frames)

    def _depth(
        self, scene: Scene, report: CovisibilityReport, index: int
    ) -> SmallDepth | NDArray[np.uint32] | None:
        """Returns a frame's depth map, or the ids of its points if its depth is sparse."""
        try:
            frame = scene.frames[index]
            if frame.depth and frame.depth.coding.form == "points":
                return np.array(whole_points(frame.depth)["id"])
            return small_depth(frame, self.side) if frame.depth else None
        except DataError as error:
            if error.reason is not Reason.NO_DEPTH:
                report.problems.append(str(error))
            return None
