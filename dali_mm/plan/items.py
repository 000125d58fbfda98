"""From a row to an Item: laid out when it is drawn, framed once it has a step."""

from dataclasses import replace
from functools import partial

from dali_mm.core.format import Format
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import Sample, SampleId, Skip, Source, Views
from dali_mm.core.seeds import digest, draws
from dali_mm.core.step import Item, Segment, Shape, Step
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.plan.colour import draw_shared_jitter
from dali_mm.plan.dropout import drop_conditions
from dali_mm.plan.packing import Waiting
from dali_mm.plan.shrink import shrink
from dali_mm.plan.views import Faults, ViewPlanner


class Items:
    """Holds no state, so any thread may call it."""

    def __init__(self, recipe: Recipe, format_: Format, rank: int) -> None:
        self._recipe, self._format, self._rank = recipe, format_, rank

    def lay_out(self, source: Source, id_: SampleId, index: int, step: int) -> Waiting:
        recipe, limits, sample = self._recipe, self._format.limits, source.sample(id_.row)
        geometry, square = sample.geometry, Size(recipe.views.size, recipe.views.size)
        shape = Shape(len(geometry.frames), square) if isinstance(geometry, Views) else None
        views = shape.views * self._format.view_tokens(square) if shape else 0
        item = Item(id_, index, sample, self._segments(sample, id_, 1.0))
        if item.tokens + views > limits.sample and recipe.packing.too_long == "shrink":
            shrunk = shrink(partial(self._segments, sample, id_), limits.sample - views)
            item = replace(item, segments=shrunk, is_shrunk=True)
        if item.tokens + views > limits.sample:
            length = f"{item.tokens + views} {limits.unit}{' even when shrunk' * item.is_shrunk}"
            raise DataError(f"it has {length}; the limit is {limits.sample}", Reason.TOO_LONG)
        if geometry is not None:
            ViewPlanner(recipe, self._format.view_normalisation, Shape(1, square), ()).check(id_, geometry)
        return Waiting(item, step, item.tokens, geometry is not None, shape)

    def _segments(self, sample: Sample, id_: SampleId, allowance: float) -> tuple[Segment, ...]:
        seed, dropout = self._recipe.seed, self._recipe.dropout
        segments = self._format.lay_out(sample, digest(seed, "lay out", *id_), allowance)
        if dropout.text or dropout.images:
            return tuple(drop_conditions(segments, dropout, draws(seed, "dropout", *id_)))
        return segments

    def frame(self, step: Step, faults: Faults) -> Step:
        """The step with its views framed, and without the Renders in ``faults``.

        A scene's bad frame gives way to a spare; any other sample with a fault leaves the step. The result
        does not depend on the order in which faults were found.
        """
        items, skips = [], list(step.skips)
        shared = draw_shared_jitter(
            self._recipe.colour, draws(self._recipe.seed, "colour", self._rank, step.number)
        )
        for item in step.items:
            lost: list[DataError] = []
            failure = None
            try:
                if step.shape and (geometry := item.sample.geometry):
                    planner = ViewPlanner(self._recipe, self._format.view_normalisation, step.shape, shared)
                    views = self._format.view_segments(planner.plan(item.id, geometry, faults, lost))
                    item = replace(item, segments=_with_views(item.segments, views))
                failure = next((faults[r] for r in item.renders if r in faults), None) if faults else None
            except DataError as error:
                failure = error
            skips += [Skip(item.id.source, item.id.row, e.reason, str(e), "view") for e in lost]
            if failure is None:
                items.append(item)
            else:
                skips.append(Skip(item.id.source, item.id.row, failure.reason, str(failure)))
        return replace(step, items=tuple(items), skips=tuple(skips))


def _with_views(segments: tuple[Segment, ...], views: tuple[Segment, ...]) -> tuple[Segment, ...]:
    at = next(index for index, segment in enumerate(segments) if segment.encoder == "views")
    return (*segments[:at], *views, *segments[at + 1 :])
