"""Lays samples out with the format, and checks them against the limits on a single sample."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from random import Random

from dali_mm.core.format import Format, LayoutContext
from dali_mm.core.notice import BOX_CUT_OFF, Notice
from dali_mm.core.sample import ObjectName, Region, Sample, SampleId
from dali_mm.core.segments import Segment, split_samples
from dali_mm.core.step import Item
from dali_mm.errors import DataError, Reason
from dali_mm.plan.augmentation import cropped, jittered
from dali_mm.plan.packing.choice import WaitingSample
from dali_mm.plan.views.checks import ViewChecks
from dali_mm.plan.views.questions import with_chosen_frames
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.coordinates import is_conversation, stale_coordinates
from dali_mm.text.row_text import row_strings, spellings_pattern
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import draws

_LONG_TEXT, _TEXT_PIECE = 500_000, 20_000
_MIN_SCALE = 1e-6
_HALVINGS = 10
_NO_TURNS = Sample(())


class ItemBuilder:
    """Turns samples into items that are ready to pack. It has no mutable state, so any thread may call it."""

    def __init__(self, recipe: ResolvedRecipe, format_: Format) -> None:
        self._recipe, self._format, self._capacity = recipe, format_, format_.capacity
        named_sources = zip(recipe.source_names, recipe.sources, strict=True)
        mandatory = {name for name, source in named_sources if source.mandatory}
        # Without packing, each mandatory source has a sequence in every step, and they share its pixels.
        self._sources_sharing_pixels = set() if self._capacity.is_packed else mandatory
        self._max_turns, self._work = Limit.TURNS.maximum, format_.work
        self._views = ViewChecks(recipe, format_)
        self._control_spellings = spellings_pattern(
            format_.tokenizer.specials.keys() - format_.tokens_in_text
        )

    def build(self, sample: Sample, id_: SampleId, draw_index: int = 0, step: int = 0) -> WaitingSample:
        """Lays out a sample that is drawn in ``step``. Raises ``DataError`` if the sample cannot be used.

        If the format makes several samples of it, this returns the last usable one.
        """
        samples, _ = self.build_all(sample, id_, draw_index, step)
        return samples[-1]

    def build_all(
        self,
        sample: Sample,
        id_: SampleId,
        draw_index: int = 0,
        step: int = 0,
        generators: list[Random] | None = None,
    ) -> tuple[list[WaitingSample], list[DataError]]:
        """Returns the samples that the format makes of a row, and an error for each that is over a limit.

        Most rows give one sample. Raises ``DataError`` if none can be used. The random generators that the
        format asks for are appended to ``generators``.
        """
        if sample.redraw:
            sample = sample.redraw(draws(self._recipe.seed, "row", *id_))
        generators = [] if generators is None else generators
        if sample.named_scene:
            generators.append(draws(self._recipe.seed, "frames", *id_))
            sample = with_chosen_frames(sample, generators[-1], is_evaluation=self._recipe.mode == "eval")
        settings = self._recipe.view_settings.get(id_.source)
        if not (pictures := settings and settings.pictures):
            return self._build(sample, id_, draw_index, step, generators)
        build = partial(self._build, id_=id_, draw_index=draw_index, step=step, generators=generators)
        if pictures.colour:
            random = draws(self._recipe.seed, "picture colour", *id_)
            blurs_last = bool(getattr(self._recipe.augmentations.picture_colour, "jpeg", 0))
            sample = jittered(sample, pictures.colour, random, blurs_last=blurs_last)
        if pictures.crop != (1, 1):
            generators.append(draws(self._recipe.seed, "crop", *id_))
            # A model that crops again may not see a box, and another may refuse the crop's shape.
            with suppress(DataError):
                samples, errors = build(cropped(sample, pictures.crop, generators[-1]))
                if not (errors or any(notice.topic == BOX_CUT_OFF for notice in samples[-1].item.notices)):
                    return samples, errors
        return build(sample)

    def _build(
        self, sample: Sample, id_: SampleId, draw_index: int, step: int, generators: list[Random]
    ) -> tuple[list[WaitingSample], list[DataError]]:
        self._check_support(sample)
        notices = (*sample.notices, *self._check_text(sample))
        items_by_scale: dict[float, list[Item]] = {}

        def lay_out(scale: float) -> list[Item]:
            if scale not in items_by_scale:
                context = LayoutContext(self._recipe.seed, id_, scale, [], generators)
                items_by_scale[scale] = self._lay_out(sample, context, draw_index, notices)
            return items_by_scale[scale]

        samples, errors = [], []
        for item in (items := lay_out(1.0)):
            try:
                samples.append(self._fitted(item, lay_out, step))
            except DataError as error:
                if item.part is None:
                    raise
                cause = f"sample {item.part + 1} of the row's {len(items)}: {error}"
                errors.append(DataError(cause, error.reason))
        if not samples:
            raise errors[0]
        return samples, errors

    def _fitted(self, item: Item, lay_out: Callable[[float], list[Item]], step: int) -> WaitingSample:
        """Returns a sample at a scale that is within the limits. Raises ``DataError`` if there is none."""
        recipe, capacity, part = self._recipe, self._capacity, item.part or 0
        geometry, room = item.sample.geometry if item.awaits_views else None, capacity.max_sample_tokens
        if shape := self._views.fixed_shape(item.id, geometry):
            room -= shape.views * self._format.view_tokens(shape.size)
        excess = self._excess(item, room)
        if excess and capacity.shrinks:
            item = shrink(lambda scale: lay_out(scale)[part], lambda shrunk: not self._excess(shrunk, room))
            excess = self._excess(item, room)
        if excess:
            raise DataError(excess, Reason.TOO_LONG)
        tokens = item.tokens
        # A sequence could take any number of empty samples, so packing it would never end.
        if not tokens and geometry is None and capacity.is_packed:
            raise DataError(f"format {recipe.format.name!r} laid the sample out without any token")
        images = sum([segment.images for segment in item.segments])
        if capacity.max_sample_images is not None and images > capacity.max_sample_images:
            message = f"the sample has {images} images; the limit is {capacity.max_sample_images}"
            raise DataError(message, Reason.TOO_MANY_IMAGES)
        if geometry is not None:
            item = item._replace(notices=(*item.notices, *self._views.check(item.id, geometry)))
        pixels = item.pixels if capacity.max_pixels else 0
        encoding = self._work.of_encoding(item.segments) if self._work else 0
        return WaitingSample(item, step, tokens, geometry is not None, shape, images, pixels, encoding)

    def _check_support(self, sample: Sample) -> None:
        """Raises ``DataError`` if the sample holds something that the format would leave out."""
        if sample.is_prompt_only and not self._format.takes_prompts:
            raise sample.missing_answer()
        if not self._format.takes_tools_and_regions and (feature := _tool_or_region_feature(sample)):
            cause = f"the row has {feature}, which format {self._recipe.format.name!r} cannot write"
            raise DataError(cause, Reason.UNSUPPORTED)

    def _check_text(self, sample: Sample) -> list[Notice]:
        """Checks the text against the limits, and reports a control token that a conversation spells."""
        if len(sample.turns) > self._max_turns:
            Limit.TURNS.check(len(sample.turns), "the sample", "turns")
        strings = row_strings(sample.turns, sample.tools)
        if not strings:
            return []
        Limit.CHARACTERS.check(characters := sum(map(len, strings)), "the sample", "characters")
        if characters > _LONG_TEXT and self._format.keeps_whole_text and not self._format.takes_prompts:
            self._check_start_of_text(sample)
        spelling = self._control_spellings.search("\0".join(strings))
        if spelling is None or sample.turns[0].role is None:
            return []
        message = (
            f"The row's text spells the control token {spelling[0]!r:.60}, which is encoded as plain text."
        )
        return [
            Notice("spelt-out control token", f"{message} {self._format.advice_on_spelt_tokens}".rstrip())
        ]

    def _check_start_of_text(self, sample: Sample) -> None:
        """Raises ``DataError`` if the start of the text has too many tokens. All of it could take a GB."""
        limit, tokens = self._capacity.max_sample_tokens, 0
        # Templates may drop earlier reasoning.
        parts = (part for turn in sample.turns for part in turn.parts if isinstance(part, str))
        for text in (part.rpartition("</think>")[2] for part in parts):
            for start in range(0, len(text), _TEXT_PIECE):
                tokens += len(self._format.tokenizer.encode(text[start : start + _TEXT_PIECE]))
                if tokens > 2 * limit + _TEXT_PIECE:
                    cause = f"the sample has more than {tokens // 2} tokens; the limit is {limit}"
                    raise DataError(cause, Reason.TOO_LONG)

    def _lay_out(
        self, sample: Sample, context: LayoutContext, draw_index: int, notices: tuple[Notice, ...]
    ) -> list[Item]:
        """Returns an item for each of the samples that the format makes of a row."""
        id_, scale = context.sample_id, context.scale
        runs = split_samples(self._format.lay_out(sample, context))
        notices += (*dict.fromkeys(context.notices), *self._check_coordinates(sample, runs[-1]))
        items = []
        for part, run in enumerate(runs):
            kept, own_part = self._still_needed(sample, run), part if len(runs) > 1 else None
            items.append(Item(id_, draw_index, kept, tuple(run), scale, 0, notices, own_part))
        return items

    def _still_needed(self, sample: Sample, segments: Sequence[Segment]) -> Sample:
        """Drops the turns if nothing reads them again. Objects that wait cause full garbage collections."""
        if not (self._format.collates_turns or sample.left_out or sample.geometry is not None):
            for segment in segments:
                if segment.labels:  # Without any, the statistics ask whether a turn should have had some.
                    return Sample((), fields=sample.fields) if sample.fields else _NO_TURNS
        return sample

    def _check_coordinates(self, sample: Sample, segments: Sequence[Segment]) -> Iterable[Notice]:
        """Reports coordinates in a conversation's text that the format keeps despite a resize."""
        is_rewritten = sample.coordinates is not None and self._format.takes_tools_and_regions
        if is_rewritten or sample.coordinates not in (None, "pixels"):
            return ()
        resized = [
            render.image.size
            for segment in segments
            for render in segment.renders
            if render.view.size != render.image.size
        ]
        return stale_coordinates(sample, resized) if resized and is_conversation(sample) else ()

    def _excess(self, item: Item, room: int) -> str | None:
        """Returns a message that says which limit the item exceeds, or None if it exceeds none.

        ``room`` is the number of tokens that the sample's views leave free.
        """
        capacity = self._capacity
        if_shrunk = " even when shrunk" if item.is_shrunk else ""
        if item.tokens > room:
            length = item.tokens + capacity.max_sample_tokens - room
            return (
                f"the sample has {length} {capacity.unit}{if_shrunk}; "
                f"the limit is {capacity.max_sample_tokens}"
            )
        if capacity.max_pixels:
            max_pixels = capacity.max_pixels
            if item.id.source in self._sources_sharing_pixels:
                max_pixels //= len(self._sources_sharing_pixels)
            if item.pixels > max_pixels:
                return f"the sample has {item.pixels} pixels{if_shrunk}; the limit is {max_pixels}"
        return None


def _tool_or_region_feature(sample: Sample) -> str | None:
    """Names the first thing in the sample that only some formats can write, or returns None."""
    if sample.tools:
        return "tools"
    for turn in sample.turns:
        if turn.tool_calls:
            return "tool calls"
        if turn.reasoning:
            return "reasoning"
        for part in turn.parts:
            if isinstance(part, (Region, ObjectName)):
                return "`objects`"
    return None


def shrink(lay_out: Callable[[float], Item], fits: Callable[[Item], bool]) -> Item:
    """Returns the item at about the largest scale that fits, or at the smallest scale if none fits.

    ``lay_out`` lays the sample out at a scale between 0 and 1. The scale is found by bisecting its logarithm.
    """
    low, high = _MIN_SCALE, 1.0
    best = lay_out(low)
    if not fits(best):
        return best
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        item = lay_out(middle)
        if fits(item):
            low, best = middle, item
        else:
            high = middle
    return best
