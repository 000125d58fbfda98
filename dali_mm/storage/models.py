"""The small files of a model's folder, on disk or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, RecipeError
from dali_mm.storage.files import read_text
from dali_mm.util.parsing import parse_json


def locate_model(key: str, name: str, folder: Path) -> str:
    """The folder that ``name`` is below ``folder``, or else ``name`` itself, for the hub."""
    local = folder / os.path.expanduser(name)
    if os.path.isdir(local):
        return str(local)
    if name.startswith(("/", ".", "~")) or name.endswith("/"):
        raise RecipeError(f"{key}: no such folder: {local}")
    return name


def read_model_text(place: str, name: str) -> str | None:
    path = os.path.join(place, name) if os.path.isdir(place) else _download(place, name)
    try:
        return read_text(path) if path and os.path.exists(path) else None
    except DataError as error:
        raise RecipeError(str(error)) from None


def read_model_json(place: str, name: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    text = read_model_text(place, name)
    try:
        found = {} if text is None else parse_json(text, f"{place}/{name}")
    except DataError as error:
        raise RecipeError(str(error)) from None
    if not isinstance(found, dict):
        raise RecipeError(f"{place}/{name}: it holds no JSON object")
    return found


def _download(model: str, name: str) -> str | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return str(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise RecipeError(f"{model}: cannot fetch {name}: {error}") from error
