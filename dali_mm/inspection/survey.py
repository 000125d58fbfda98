"""From a path to a commented recipe."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from dali_mm.errors import DataError, RecipeError
from dali_mm.inspection.find_rows import rows_at, rows_in
from dali_mm.inspection.find_scenes import described_scenes, known_scenes
from dali_mm.inspection.found import Found

_FORMAT_COMMENTS = {
    "g2vlm": "Or transformers or nanovlm for conversations, and views for scenes.",
    "padded": "Give `processor` or `size` for your model's pictures.",
    "tokens": "Give `img_token_shift`, and `pack: true` with packing.max_tokens.",
}


def survey(path: Path) -> list[Found]:
    """The sources at a path. Raises if there is none."""
    if not path.exists():
        raise RecipeError(f"{path}: no such file or folder")
    path = Path(os.path.abspath(path))
    scenes = known_scenes(path)
    if not path.is_dir():
        return [scenes or rows_at(path)]
    rows = list(rows_in(path))
    if any(found.source["kind"] == "scenes" for found in rows):
        scenes = None  # Rows that name scenes say more than their folders do.
    elif not (scenes.is_ready if scenes else rows):
        guessed = described_scenes(path)
        scenes = guessed if guessed and (guessed.is_ready or not scenes) else scenes
    if not (scenes or rows):
        raise DataError(
            f"{path}: found no rows of a known kind, and no numbered images with poses; "
            "a source's `layout` can describe any folder"
        )
    return [scenes, *rows] if scenes else rows


def recipe_text(sources: Sequence[Found], folder: Path) -> str:
    """Sources that the first one's format cannot take are left in as comments."""
    format_, kinds = sources[0].format, {found.source["kind"] for found in sources}
    name = format_["name"]
    lines = [
        "# Next: `dali-mm check` on this file, then `dali-mm preview` and `dali-mm run`.",
        "seed: 0",
        "tokenizer: bytes  # Needs no download. To train, name your model's, or its folder.",
        f"format: {flow(name if len(format_) == 1 else format_)}  # {_FORMAT_COMMENTS[name]}",
        "epochs: null  # Endless. A number gives each row exactly that often.",
        "on_error: skip  # Or raise.",
    ]
    if name == "g2vlm":
        lines += ["# packing: {max_tokens: 36864}  # The default. The format views has max_images instead."]
        lines += ["views: {size: 518, count: [2, 24], aspect: [0.5, 1.2]}"] * bool(
            kinds & {"scenes", "scene_qa"}
        )
        lines += ["images: {min_pixels: 3136, max_pixels: 1003520}"] * (kinds != {"scenes"})
    lines += ["sources:"]
    for found in sources:
        is_taken = found.format == format_
        lines += [f"  # For `format: {flow(found.format)}`:"] * (not is_taken)
        lines += [f"  {'' if is_taken else '# '}{line}" for line in _source_lines(found, folder)]
    return "\n".join(lines) + "\n"


def flow(value: Any) -> str:
    """As YAML on one line."""
    plain = json.loads(json.dumps(value, default=str))
    if isinstance(plain, str) and not plain.isprintable():
        return json.dumps(plain)
    text = yaml.safe_dump([plain], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


def _source_lines(found: Found, folder: Path) -> Iterator[str]:
    for remark in (found.summary, *found.doubts):
        yield f"# {_one_line(remark[:1].upper() + remark[1:])}"
    for index, (key, value) in enumerate(found.source.items()):
        comment = f"  # {_one_line(found.comments[key])}" if key in found.comments else ""
        if (
            isinstance(value, Path)
            and value.is_relative_to(folder)
            and not str(value.relative_to(folder)).startswith("~")
        ):
            value = value.relative_to(folder)
        if isinstance(value, dict):
            yield f"  {key}:{comment}"
            yield from (f"    {flow(name)}: {flow(entry)}" for name, entry in value.items())
        else:
            yield f"{' ' if index else '-'} {key}: {flow(value)}{comment}"


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
