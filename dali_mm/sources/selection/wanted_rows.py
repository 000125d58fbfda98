"""Narrows the sources of a recipe to the rows that training, or evaluation, may see."""

from collections.abc import Sequence

import numpy as np

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.selection.frame_tuples import FrameTuples, eval_frames
from dali_mm.sources.selection.holdout import Holdout
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.places import PlaceSet
from dali_mm.sources.selection.subset import Limited, OnlyRows, RowNumbers, WithoutRows
from dali_mm.sources.tokens.unpaired import Unpaired

_MAX_DIGITS_OF_A_COMMON_NAME = 6


def wanted_rows(opened: Sequence[tuple[Source, SourceOptions, Paths]], is_evaluation: bool) -> list[Source]:
    """Returns each source's held-out rows for evaluation, or else its other rows, up to its ``limit``."""
    holdouts = [Holdout(source, options, paths.where) for source, options, paths in opened]
    tuples = [eval_frames(*one) for one in opened]
    own_rows = {
        holdout: np.unique(named.scene_rows) if named else holdout.own_rows
        for holdout, named in zip(holdouts, tuples, strict=True)
        if (named or holdout.options.holdout) and not isinstance(holdout.source, Unpaired)
    }
    places = {one: [*one.places_at(rows)] for one, rows in own_rows.items() if one.options.holdout_groups}
    return [
        _limited(_side(holdout, named, own_rows.get(holdout), places, is_evaluation), holdout.options)
        for holdout, named in zip(holdouts, tuples, strict=True)
    ]


def _side(
    holdout: Holdout,
    tuples: FrameTuples | None,
    own_rows: RowNumbers | None,
    places: dict[Holdout, list[str]],
    is_evaluation: bool,
) -> Source:
    source, options = holdout.source, holdout.options
    side = OnlyRows if is_evaluation else WithoutRows
    if isinstance(source, Unpaired) and options.holdout:
        return source.with_parts(lambda part: side(part, Holdout(part, options, holdout.where).own_rows))
    if tuples and is_evaluation:
        return tuples
    rows = own = np.empty(0, np.int64) if own_rows is None else own_rows
    if options.holdout_groups and any(places.values()):
        held = PlaceSet(
            place for other in places for place in places[other] if _carries(place, other, holdout)
        )
        rows = np.union1d(own, holdout.rows_of_places(held))
    if len(rows) == len(source) and not is_evaluation:
        if options.weight or options.mandatory:
            raise RecipeError(
                f"{holdout.where}: every scene shows a place that a `holdout` or `eval_frames` keeps for "
                'validation. If the source is only for that, load it with mode="eval" or give it `weight: 0`'
            )
        return source
    if len(rows) > len(own):
        message = f"{len(rows) - len(own):,} more rows are held out, since validation shows their places."
        source.notices = (*source.notices, Notice("places that are held out", message))
    return side(source, rows) if len(rows) else source


def _carries(place: str, holder: Holdout, other: Holdout) -> bool:
    """Returns whether a place's name means the same in another source. Many datasets number their scenes."""
    is_common = place.isdigit() and len(place) <= _MAX_DIGITS_OF_A_COMMON_NAME
    are_folders = holder.source.holds_scenes and other.source.holds_scenes
    return holder is other or not (is_common and are_folders and holder.options.path != other.options.path)


def _limited(source: Source, options: SourceOptions) -> Source:
    if options.limit is None or options.limit >= len(source):
        return source
    return Limited(source, options.limit, options.subset == "random")
