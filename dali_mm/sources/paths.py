"""The paths of one source in a recipe."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dali_mm.core.options import is_url
from dali_mm.errors import RecipeError
from dali_mm.storage.places import Place, kind_of


@dataclass(frozen=True, slots=True)
class Paths:
    folder: Path
    """The recipe's."""
    where: str
    """The source's place in the recipe, for errors."""

    def existing(self, key: str, path: Any) -> Path:
        """A file or folder on this machine."""
        if not isinstance(path, Path):
            raise RecipeError(f"{self.where}.{key}: must be a local file or folder here, not {path!r:.80}")
        for spelling in (str(path), str(path).replace("\\", "/")):
            full = self.folder / os.path.expanduser(spelling)
            if os.path.exists(full):
                return full.resolve() if ".." in full.parts else full
        raise RecipeError(f"{self.where}.{key}: no such file or folder: {full}{_if_pattern(path)}")

    def anywhere(self, key: str, path: Any) -> Place:
        """The same, or a URL."""
        if not is_url(path):
            return self.existing(key, path)
        if kind_of(path) is None:
            raise RecipeError(f"{self.where}.{key}: nothing is at {path}{_if_pattern(path)}")
        return str(path)

    def media_roots(self, media_root: Place | None, rows: Any) -> tuple[Place, ...]:
        """Where the paths inside rows start: ``media_root``, or else beside the rows or the recipe."""
        if media_root is not None:
            return (media_root if is_url(media_root) else self.existing("media_root", media_root),)
        if not isinstance(rows, Place):
            return (self.folder,)
        rows = self.anywhere("path", rows)
        beside = rows if kind_of(rows) == "directory" else os.path.dirname(rows)
        return tuple(dict.fromkeys([beside if is_url(beside) else Path(beside), self.folder]))


def _if_pattern(path: object) -> str:
    return "; patterns are not expanded, so name the files' folder" * bool(set("{*") & set(str(path)))
