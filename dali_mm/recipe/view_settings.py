"""Combines the recipe's ``views`` and ``colour`` sections with the keys that each source sets for itself."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from dali_mm.errors import RecipeError
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sampling import PictureOptions, SamplingOptions, keys_that_are_set, sampling_of
from dali_mm.recipe.sources import Content, SourceOptions
from dali_mm.recipe.views import ColourOptions, ViewOptions
from dali_mm.util.seeds import file_stem


@dataclass(frozen=True, slots=True)
class ViewSettings:
    """How the scenes of one source become views."""

    views: ViewOptions
    colour: ColourOptions | None
    covisibility_folder: Path = Path()
    dataset: str | None = None
    """If set, this replaces the part of each view's name before the first slash."""
    min_frames: int = 1
    is_weighted_by_frames: bool = False
    has_fixed_frames: bool = False
    """Whether each scene is a tuple for evaluation, all of whose frames are used in order."""
    blurs_last: bool = False
    """Whether any source has JPEG artefacts. One graph renders all sources, so all blur at one point."""
    pictures: PictureOptions | None = None
    """How the source's pictures are augmented, with the recipe's ``colour`` merged in, if they are."""


class Augmentations(NamedTuple):
    """The augmentations of a recipe's views and pictures, for which a DALI graph needs operators."""

    colour: ColourOptions | None
    turns: bool
    picture_colour: ColourOptions | None = None


def view_settings(
    recipe: Recipe,
    options: Mapping[str, SourceOptions],
    contents: Mapping[str, Content],
    *,
    is_evaluation: bool,
) -> dict[str, ViewSettings]:
    """Returns the settings of each source by name. Raises ``RecipeError`` for a key that has no effect."""
    settings = {}
    for index, (name, source) in enumerate(options.items()):
        sampling = sampling_of(source)
        views = recipe.views.model_copy(update=keys_that_are_set(sampling.views))
        if not is_evaluation:
            _refuse_unused_keys(recipe, index, sampling, views, contents[name] == "scenes")
        folder = sampling.covisibility_folder or Path("covisibility", file_stem(name))
        settings[name] = ViewSettings(
            views=views,
            colour=None if is_evaluation else _colour(recipe.colour, sampling.colour),
            covisibility_folder=recipe.folder / folder.expanduser(),
            dataset=getattr(source, "dataset", None) if "dataset" in type(source).model_fields else None,
            min_frames=sampling.min_frames,
            is_weighted_by_frames=sampling.scene_weights == "frames" and not is_evaluation,
            has_fixed_frames=sampling.eval_frames is not None and is_evaluation,
            pictures=_pictures(recipe, source),
        )
    has_jpeg = any(source.colour and source.colour.jpeg for source in settings.values())
    return {name: replace(source, blurs_last=has_jpeg) for name, source in settings.items()}


def augmentations_of(settings: Collection[ViewSettings]) -> Augmentations:
    """Returns augmentation settings that cover those of all sources."""
    return Augmentations(
        _widest([source.colour for source in settings]),
        any(source.views.turn_portraits for source in settings),
        _widest([source.pictures.colour for source in settings if source.pictures]),
    )


def _widest(settings: Collection[ColourOptions | None]) -> ColourOptions | None:
    if not (colours := [colour for colour in settings if colour]):
        return None
    widest = {
        "blur": max(colour.blur for colour in colours),
        "jpeg": max(colour.jpeg for colour in colours),
        "gamma": (min(colour.gamma[0] for colour in colours), max(colour.gamma[1] for colour in colours)),
    }
    return colours[0].model_copy(update=widest)


def _pictures(recipe: Recipe, source: SourceOptions) -> PictureOptions | None:
    if not isinstance(source, PictureOptions) or (source.colour is None and source.crop == (1, 1)):
        return None
    colour = _colour(recipe.colour or ColourOptions(), source.colour)
    return PictureOptions.model_construct(colour=colour, crop=source.crop)


def _colour(of_recipe: ColourOptions | None, of_source: ColourOptions | None) -> ColourOptions | None:
    if of_source is None:
        return None
    changes = keys_that_are_set(of_source)
    return (of_recipe or ColourOptions()).model_copy(update=changes) if changes else of_recipe


def _refuse_unused_keys(
    recipe: Recipe, index: int, sampling: SamplingOptions, views: ViewOptions, has_scenes: bool
) -> None:
    where = f"sources[{index}]"
    if not has_scenes:
        for key, default in SamplingOptions():
            if key != "colour" and getattr(sampling, key) != default:
                raise RecipeError(
                    f"{where}.{key}: it applies to sources of kind 'scenes', but this source's rows name "
                    "their own frames"
                )
    if message := views.unused_key(sampling.views.model_fields_set):
        raise RecipeError(f"{where}.views: {message}")
    if sampling.scene_weights == "frames" and recipe.epochs is not None:
        raise RecipeError(
            f"{where}.scene_weights is for endless runs; with `epochs` each scene is used once per epoch"
        )
