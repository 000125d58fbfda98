"""A recipe's file, in YAML or JSON."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_mm.core.limits import Limit
from dali_mm.core.nesting import parse_json, parse_yaml
from dali_mm.errors import DataError, RecipeError

RECIPE_NAME = "recipe.yaml"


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
