"""A recipe's file, in YAML or JSON."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dali_mm.errors import RecipeError


class _StrictYaml(yaml.SafeLoader):
    """Refuses a key given twice, of which plain YAML silently keeps the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
                seen.add(key.value)
        return node


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")  # Reading it again as YAML names the key.
    return dict(pairs)


def read_recipe_file(path: Path) -> Any:
    try:
        data = path.read_bytes()
        with suppress(ValueError):  # JSON first: YAML refuses the tabs that may indent it.
            return json.loads(data, object_pairs_hook=_without_repeats)
        return yaml.load(data, _StrictYaml)
    except OSError as error:
        raise RecipeError(f"{path}: cannot read the recipe: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RecipeError(f"{path}: not valid YAML: {error}") from None
