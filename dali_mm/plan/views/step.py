"""Turns a planned step into a framed one, by choosing each scene's frames and the crop of each frame."""

from collections.abc import Callable

from dali_mm.core.format import Format, LayoutContext
from dali_mm.core.jitter import Jitter
from dali_mm.core.sample import Skip
from dali_mm.core.segments import ViewsPlaceholder, split_samples
from dali_mm.core.step import FramedStep, Item, PlannedStep, Shape
from dali_mm.errors import DataError
from dali_mm.plan.views.colour import draw_shared_jitter
from dali_mm.plan.views.questions import with_spare_frames
from dali_mm.plan.views.sample import Faults, ViewPlanner
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.view_settings import ViewSettings
from dali_mm.util.seeds import draws

_FILLER_ATTEMPTS = 1000


class Framer:
    """Chooses and crops the views of planned steps. It has no mutable state, so any thread may call it.

    Args:
        recipe: The run's recipe.
        format_: The run's format.
        rank: The rank, which seeds the jitter that a step's views share.
        step_to_repeat: A function that plans the real samples that a filler repeats, given the step's number
            and the number of the attempt. It is None if fillers are blank.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        format_: Format,
        rank: int,
        step_to_repeat: Callable[[int, int], PlannedStep] | None = None,
    ) -> None:
        self._recipe, self._format, self._rank, self._step_to_repeat = recipe, format_, rank, step_to_repeat
        self._settings = recipe.view_settings

    def frame(self, step: PlannedStep, faults: Faults) -> FramedStep:
        """Frames the step without using any of the renders in ``faults``, whose files are known to be bad.

        A scene's bad frame is replaced by a spare one, and any other sample with a fault leaves the step. The
        result does not depend on the order in which the faults were found.
        """
        items, lost = self._framed_items(step, faults)
        if items or not step.needs_batch or self._step_to_repeat is None:
            return FramedStep(step, step.shape, items, lost)
        cause = ""
        for attempt in range(_FILLER_ATTEMPTS):
            try:
                candidate = self._step_to_repeat(step.number, attempt)
            except DataError as error:
                cause = str(error)
                continue
            repeated, failures = self._framed_items(candidate, faults)
            if len(repeated) == len(candidate.items):
                return FramedStep(step, candidate.shape, (), lost, repeated)
            cause = str(failures[-1])
        raise DataError(
            f"fillers: {_FILLER_ATTEMPTS} random draws gave no usable sample for a filler to repeat. "
            f"The last problem: {cause}"
        )

    def _framed_items(self, step: PlannedStep, faults: Faults) -> tuple[tuple[Item, ...], tuple[Skip, ...]]:
        """Returns the usable samples with their views, and the samples and views that were lost."""
        items, lost = [], []
        for item in step.items:
            bad_frames: list[DataError] = []
            failure = None
            try:
                item = self._without_faults(item, step, faults, bad_frames)
            except DataError as error:
                failure = error
            lost += [
                Skip(item.id.source, item.id.row, fault.reason, str(fault), "view") for fault in bad_frames
            ]
            if failure is None:
                items.append(item)
            else:
                lost.append(Skip(item.id.source, item.id.row, failure.reason, str(failure)))
        return tuple(items), tuple(lost)

    def _without_faults(
        self, item: Item, step: PlannedStep, faults: Faults, bad_frames: list[DataError]
    ) -> Item:
        """Returns the item with its views, and with spares for bad frames. Raises a fault that has none."""
        while True:
            framed = item
            if step.shape and item.awaits_views:
                framed = self._with_views(item, step.shape, step.number, faults, bad_frames)
            own = {one.image: faults[one] for one in framed.renders if one in faults} if faults else {}
            if not own:
                return framed
            sample = with_spare_frames(item.sample, own)
            bad_frames += own.values()
            runs = split_samples(
                self._format.lay_out(sample, LayoutContext(self._recipe.seed, item.id, item.scale))
            )
            form = [(segment.length, segment.labels) for segment in item.segments]
            run = next((run for run in runs if [(one.length, one.labels) for one in run] == form), None)
            if run is None:
                raise next(iter(own.values()))
            item = item._replace(sample=sample, segments=tuple(run))

    def _with_views(
        self,
        item: Item,
        shape: Shape,
        step: int,
        faults: Faults,
        bad_frames: list[DataError],
    ) -> Item:
        """Returns the item with framed views in place of its placeholder. Adds to ``bad_frames``."""
        geometry, settings = item.sample.geometry, self._settings[item.id.source]
        assert geometry is not None
        shared_jitter = self._shared_jitter(settings, step)
        planner = ViewPlanner(self._recipe, self._format, settings, shape, shared_jitter)
        views = self._format.view_segments(planner.plan(item.id, geometry, faults, bad_frames))
        index = item.segments.index(ViewsPlaceholder())
        return item._replace(segments=(*item.segments[:index], *views, *item.segments[index + 1 :]))

    def _shared_jitter(self, settings: ViewSettings, step: int) -> Jitter | None:
        """Returns the jitter that a step's views share if their sources have the same colour settings."""
        random = draws(self._recipe.seed, "colour", self._rank, step)
        return draw_shared_jitter(settings.colour, random, blurs_last=settings.blurs_last)
