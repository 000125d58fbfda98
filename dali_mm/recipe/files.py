"""A recipe's file, in YAML or JSON."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, RecipeError
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json, parse_yaml

RECIPE_NAME = "recipe.yaml"


def recipe_file_at(place: "str | os.PathLike[str]") -> Path:
    if re.match(r"\w\w+:/", os.fspath(place)):  # As a Path, a URL has lost a slash.
        raise RecipeError(f"{place}: a recipe must be a local file; copy it here. Its sources may be URLs")
    path = Path(os.path.expanduser(place))
    if path.is_dir() and not (path := path / RECIPE_NAME).exists():
        raise RecipeError(f"{path.parent}: holds no {RECIPE_NAME}; `dali-mm init` writes one")
    return path


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")  # Reading it again as YAML names the key.
    return dict(pairs)


def read_recipe_file(path: Path) -> Any:
    try:
        Limit.ROW_BYTES.check(path.stat().st_size, path, "bytes")
        data = path.read_bytes()
        with suppress(DataError):  # JSON first: YAML refuses the tabs that may indent it.
            return parse_json(data, path, object_pairs_hook=_without_repeats)
        return parse_yaml(data, path)
    except OSError as error:
        raise RecipeError(f"{path}: cannot read the recipe: {error.strerror}") from None
    except DataError as error:
        raise RecipeError(str(error)) from None
