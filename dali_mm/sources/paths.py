"""The paths of one source in a recipe."""

import os
from dataclasses import dataclass
from pathlib import Path

from dali_mm.errors import RecipeError


@dataclass(frozen=True, slots=True)
class Paths:
    folder: Path
    """The recipe's."""
    where: str
    """The source's place in the recipe, for errors."""

    def existing(self, key: str, path: Path) -> Path:
        for spelling in (str(path), str(path).replace("\\", "/")):
            full = self.folder / os.path.expanduser(spelling)
            if os.path.exists(full):
                return full.resolve() if ".." in full.parts else full
        raise RecipeError(f"{self.where}.{key}: no such file or folder: {full}")

    def media_roots(self, media_root: Path | None, rows: Path) -> tuple[Path, ...]:
        """Where the paths inside rows start: ``media_root``, or else beside the rows or the recipe."""
        if media_root is not None:
            return (self.existing("media_root", media_root),)
        return tuple(dict.fromkeys([rows if rows.is_dir() else rows.parent, self.folder]))
