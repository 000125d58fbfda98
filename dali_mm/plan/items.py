"""From a row to an Item: laid out when it is drawn, framed once it has a step."""

from dataclasses import replace
from functools import partial

from dali_mm.core.format import Format
from dali_mm.core.limits import Limit
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import Sample, SampleId, Skip, Views
from dali_mm.core.seeds import draws
from dali_mm.core.step import Item, Segment, Shape, Step
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.plan.colour import draw_shared_jitter
from dali_mm.plan.dropout import drop_conditions
from dali_mm.plan.packing import Waiting
from dali_mm.plan.shrink import shrink
from dali_mm.plan.views import Faults, ViewPlanner
from dali_mm.sources import source_options
from dali_mm.sources.geometry_options import GeometryOptions


class Items:
    """Holds no state, so any thread may call it."""

    def __init__(self, recipe: Recipe, format_: Format, rank: int) -> None:
        self._recipe, self._format, self._rank = recipe, format_, rank
        named = zip(recipe.source_names, recipe.sources, strict=True)
        self._sharing = {name for name, source in named if source.mandatory and not format_.limits.is_packed}
        self._datasets = {
            name: options.dataset
            for name, options in zip(recipe.source_names, source_options(recipe), strict=True)
            if isinstance(options, GeometryOptions)
        }
        self._most_turns = Limit.TURNS.most
        self._square = Size(recipe.views.size, recipe.views.size)

    def lay_out(self, sample: Sample, id_: SampleId, index: int, step: int) -> Waiting:
        """Laid out within the limits. Raises ``DataError`` if it cannot be."""
        recipe, limits = self._recipe, self._format.limits
        if sample.redraw:
            sample = sample.redraw(draws(recipe.seed, "row", *id_))
        if len(sample.turns) > self._most_turns:
            Limit.TURNS.check(len(sample.turns), "the sample", "turns")
        characters = sum([len(part) for turn in sample.turns for part in turn.parts if isinstance(part, str)])
        if characters:
            Limit.CHARACTERS.check(characters, "the sample", "characters")
        geometry, square = sample.geometry, self._square
        shape = Shape(len(geometry.frames), square) if isinstance(geometry, Views) else None
        room = limits.sample - (shape.views * self._format.view_tokens(square) if shape else 0)
        item = Item(id_, index, sample, self._segments(sample, id_, 1.0))
        excess = self._excess(item, room)
        if excess and recipe.packing.too_long == "shrink":
            item = shrink(partial(self._shrunk, item), lambda item: not self._excess(item, room))
            excess = self._excess(item, room)
        if excess:
            raise DataError(excess, Reason.TOO_LONG)
        images = [segment.encoder for segment in item.segments].count("pictures")
        if limits.sample_images is not None and images > limits.sample_images:
            raise DataError(
                f"it has {images} images; the limit is {limits.sample_images}", Reason.TOO_MANY_IMAGES
            )
        if geometry is not None:
            ViewPlanner(recipe, self._format.view_normalisation, Shape(1, square), ()).check(id_, geometry)
        pixels = item.pixels if limits.pixels else 0
        return Waiting(item, step, item.tokens, geometry is not None, shape, images, pixels)

    def _excess(self, item: Item, room: int) -> str | None:
        limits, state = self._format.limits, " even when shrunk" * item.is_shrunk
        if item.tokens > room:
            slots = item.tokens + limits.sample - room
            return f"it has {slots} {limits.unit}{state}; the limit is {limits.sample}"
        if limits.pixels:
            # Mandatory sources that need a row each must always fit beside one another.
            most = limits.pixels // (len(self._sharing) if item.id.source in self._sharing else 1)
            return f"it has {item.pixels} pixels{state}; the limit is {most}" if item.pixels > most else None
        return None

    def _shrunk(self, item: Item, allowance: float) -> Item:
        return item._replace(segments=self._segments(item.sample, item.id, allowance), is_shrunk=True)

    def _segments(self, sample: Sample, id_: SampleId, allowance: float) -> tuple[Segment, ...]:
        seed, dropout = self._recipe.seed, self._recipe.dropout
        segments = self._format.lay_out(sample, (seed, "lay out", *id_), allowance)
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
                    normalisation, dataset = (
                        self._format.view_normalisation,
                        self._datasets.get(item.id.source),
                    )
                    planner = ViewPlanner(self._recipe, normalisation, step.shape, shared, dataset)
                    views = self._format.view_segments(planner.plan(item.id, geometry, faults, lost))
                    item = item._replace(segments=_with_views(item.segments, views))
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
