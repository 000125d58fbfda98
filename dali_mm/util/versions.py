"""Checks the version of the installed transformers."""

from importlib import metadata

from packaging.version import Version

from dali_mm.errors import RecipeError


def has_transformers(oldest: str) -> bool:
    """Returns whether the installed transformers is at least ``oldest``.

    The version is read from the package's metadata, since importing transformers takes seconds.
    """
    return Version(metadata.version("transformers")).release >= Version(oldest).release


def require_transformers(oldest: str, feature: str, consequence: str) -> None:
    """Raises ``RecipeError`` if the installed transformers is older than ``oldest``."""
    if not has_transformers(oldest):
        raise RecipeError(
            f"{feature} needs transformers {oldest} or newer, but {metadata.version('transformers')} is "
            f"installed; {consequence}"
        )
