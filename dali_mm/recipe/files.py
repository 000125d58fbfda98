"""Finds and reads recipe files, which are YAML or JSON."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, RecipeError
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json, parse_yaml

RECIPE_NAME = "recipe.yaml"
"""The name of the recipe file inside a folder."""

# The recipes of shards of versions 1 and 2 start so. They mean the byte tokenizer if they name none.
_HEADING_OF_OLDER_SHARDS = b"# Written by `dali-mm prepare`.\n"


def recipe_file_at(location: "str | os.PathLike[str]") -> Path:
    """Returns the path of a local recipe file, given either the file or the folder that holds it."""
    if re.match(r"\w\w+:/", os.fspath(location)):  # A URL that was made a Path has only one slash.
        raise RecipeError(
            f"{location}: a recipe must be a local file; copy it to this machine. Its sources may be URLs"
        )
    path = Path(os.path.expanduser(location))
    if path.is_dir():
        path = path / RECIPE_NAME
        if not path.exists():
            raise RecipeError(f"{path.parent}: this folder holds no {RECIPE_NAME}; `dali-mm init` writes one")
    return path


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def read_recipe_file(path: Path) -> Any:
    """Returns the parsed content of a recipe file. Raises ``RecipeError`` if it cannot be read or parsed."""
    try:
        Limit.ROW_BYTES.check(path.stat().st_size, path, "bytes")
        data = path.read_bytes()
        if path.suffix.lower() == ".json":
            return parse_json(data, path, object_pairs_hook=_refuse_repeated_keys)
        document = parse_yaml(data, path)
        if data.startswith(_HEADING_OF_OLDER_SHARDS) and isinstance(document, dict):
            document.setdefault("tokenizer", "bytes")
        return document
    except OSError as error:
        raise RecipeError(f"{path}: cannot read the recipe: {error.strerror}") from None
    except DataError as error:
        raise RecipeError(str(error)) from None
