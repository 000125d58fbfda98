"""Compares the keys that a recipe sets with the keys that its format declares."""

from collections.abc import Collection, Iterator

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import is_off_default, unknown
from dali_mm.recipe.recipe import Recipe

_SECTIONS = ("packing", "views", "images", "videos", "colour", "dropout", "outputs")
"""The sections whose keys a format may or may not honour. The loader itself applies all other keys."""


def check_usage(recipe: Recipe, uses: Collection[str], ignores: Collection[str]) -> list[str]:
    """Refuses every key that the recipe sets and its format does not use.

    Returns the entries of ``ignores`` that the recipe sets, which are only reported.
    """
    _check_declared(recipe.format.name, uses)
    ignored_sections = []
    for key in _keys_that_are_set(recipe):
        if _covering_entry(key, uses):
            continue
        if (section := _covering_entry(key, ignores)) is None:
            raise RecipeError(
                f"{key}: format {recipe.format.name!r} has no use for it, so remove it (a format of your own "
                "must list the key in `uses`)"
            )
        if section not in ignored_sections:
            ignored_sections.append(section)
    return ignored_sections


def has_effect(key: str, uses: Collection[str]) -> bool:
    """Returns whether a dotted key, or a part of it, can change the batches of a format."""
    if key.partition(".")[0] not in (*_SECTIONS, "tokenizer"):
        return True
    return _covering_entry(key, uses) is not None or any(used_key.startswith(f"{key}.") for used_key in uses)


def _check_declared(format_name: str, uses: Collection[str]) -> None:
    """Raises ``RecipeError`` if an entry of ``uses`` is not a key or section of a recipe."""
    if isinstance(uses, str):
        raise RecipeError(f"format {format_name!r}: `uses` must be a tuple of keys, not the string {uses!r}")
    known = ["tokenizer", *_SECTIONS]
    for section in _SECTIONS:
        known += [f"{section}.{key}" for key in type(Recipe.model_fields[section].default).model_fields]
    for entry in uses:
        if entry not in known and not entry.startswith("outputs.omit."):
            raise RecipeError(f"format {format_name!r}: `uses` has an {unknown('recipe key', entry, known)}")


def _covering_entry(key: str, declared: Collection[str]) -> str | None:
    """Returns the entry of ``declared`` that is the key itself or a section that contains it, or None."""
    return next((entry for entry in declared if key == entry or key.startswith(f"{entry}.")), None)


def _keys_that_are_set(recipe: Recipe) -> Iterator[str]:
    """Yields the dotted keys that differ from their defaults. Each omitted output counts as a key."""
    if is_off_default(recipe, "tokenizer"):
        yield "tokenizer"
    for name in _SECTIONS:
        section = getattr(recipe, name)
        if section is None:
            continue  # Turning a section off asks nothing of the format.
        for key in type(section).model_fields:
            if (name, key) == ("outputs", "omit"):
                yield from (f"outputs.omit.{output}" for output in recipe.outputs.omit)
            elif is_off_default(section, key):
                yield f"{name}.{key}"
