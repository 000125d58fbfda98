"""Refuses a feature that the installed transformers is too old for."""

from importlib import metadata

from packaging.version import Version

from dali_mm.errors import RecipeError


def require_transformers(oldest: str, feature: str, consequence: str) -> None:
    """Raises ``RecipeError`` if the installed transformers is older than ``oldest``.

    The version is read from the package's metadata, since importing transformers takes seconds.
    """
    installed = metadata.version("transformers")
    if Version(installed).release < Version(oldest).release:
        raise RecipeError(
            f"{feature} needs transformers {oldest} or newer, but {installed} is installed; {consequence}"
        )
