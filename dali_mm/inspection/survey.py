"""Finds the sources at a path, and writes a commented recipe for them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from dali_mm.errors import DataError, RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.inspection.find_rows import rows_at, rows_in
from dali_mm.inspection.find_scenes import described_scenes, known_scenes, why_no_scenes
from dali_mm.inspection.proposal import Proposal
from dali_mm.storage.tree import is_folder

_FORMAT_COMMENTS = {
    "g2vlm": "Other formats are transformers and nanovlm for conversations, and views for scenes.",
    "views": "VGGT's keys. For another trainer: {name: views, style: pi3}, or mapanything, or cut3r.",
    "transformers": "A batch holds the arguments of the model's forward method.",
    "padded": "Set `processor` or `size` to match your model's image input.",
    "tokens": "Set `img_token_shift`. To pack samples, set `pack: true` and packing.max_tokens.",
}
_BYTES_TOKENIZER = (
    "tokenizer: bytes  # Needs no download. To train, name your model's tokenizer or its folder."
)
_MODEL_COMMENTS = {
    "tokenizer": "The model's chat template and its settings for pictures are read from here too.",
    "packing": "Longer samples have their pictures scaled down. Lower max_tokens to save GPU memory.",
}


def survey(path: Path, captions_are_answers: bool = False) -> list[Proposal]:
    """Returns a proposal for each source that is found at a path.

    With ``captions_are_answers``, rows of a picture and a caption are proposed as conversations.
    Raises ``RecipeError`` if the path does not exist, and ``DataError`` if it holds no source.
    """
    if not (path.exists() or is_folder(path)):
        raise RecipeError(f"{path}: no such file or folder")
    path = Path(os.path.abspath(path))
    if not is_folder(path):
        scenes = known_scenes(path)
        return [_for_views(scenes) if scenes else rows_at(path, captions_are_answers)]
    row_sources = list(rows_in(path, captions_are_answers=captions_are_answers)) if path.is_dir() else []
    try:
        scenes = known_scenes(path)
    except DataError as error:  # Such as for a zip of pictures whose download is incomplete.
        if not row_sources:
            raise
        scenes = None
        row_sources[0].doubts.append(f"the search for scenes stopped: {error}")
    if any(proposal.source["kind"] == "scenes" for proposal in row_sources):
        scenes = None  # Rows that name scenes carry more information than the scene folders alone.
    elif (scenes and not scenes.is_ready) or (not scenes and not row_sources):
        guessed = described_scenes(path)
        if guessed and (guessed.is_ready or not scenes):
            scenes = guessed
    if not (scenes or row_sources):
        raise DataError(
            f"{path}: found no rows of a known kind, and no images or video with poses or depth. "
            f"{why_no_scenes(path)}. To read another folder structure, describe it in a source's `layout`"
        )
    if scenes is None:
        return row_sources
    # Only G2VLM's format trains on scenes and text together.
    is_joint = any(proposal.format == scenes.format for proposal in row_sources)
    return [scenes if is_joint else _for_views(scenes), *row_sources]


def _for_views(scenes: Proposal) -> Proposal:
    return replace(scenes, format={"name": "views"})


def recipe_text(proposals: Sequence[Proposal], folder: Path, settings: Mapping[str, Any]) -> str:
    """Returns the YAML of a commented recipe that will be saved in ``folder``.

    The recipe uses the first source's format. Sources that need another format are commented out.
    ``settings`` are the recipe's keys for a model, if the user has named one.
    """
    format_ = proposals[0].format
    kinds = {proposal.source["kind"] for proposal in proposals}
    name = format_["name"]
    lines = [
        "# Next, run `dali-mm check` on this file, then `dali-mm preview` and `dali-mm run`.",
        "seed: 0",
        *(f"{key}: {inline_yaml(value)}  # {_MODEL_COMMENTS[key]}" for key, value in settings.items()),
        *([] if settings or name == "views" else [_BYTES_TOKENIZER]),
        f"format: {inline_yaml(name if len(format_) == 1 else format_)}  # {_FORMAT_COMMENTS[name]}",
        "epochs: null  # The run is endless. Set a number to read each row exactly that many times.",
        "on_error: skip  # Use raise to stop at the first bad row.",
    ]
    if name == "views":
        count = "1" if proposals[0].has_single_views else "[2, 24]"
        lines += [
            "# packing: {max_images: 48}  # The default.",
            f"views: {{size: 518, count: {count}, aspect: [0.5, 1.2]}}",
        ]
    if name == "g2vlm":
        lines += ["# packing: {max_tokens: 36864}  # The default."]
        if kinds & {"scenes", "scene_qa"}:
            lines += ["views: {size: 518, count: [2, 24], aspect: [0.5, 1.2]}"]
        if kinds != {"scenes"}:
            lines += ["images: {min_pixels: 3136, max_pixels: 1003520}"]
    lines += ["sources:"]
    for proposal in proposals:
        prefix = "  "
        if proposal.format != format_:
            lines += [f"  # For `format: {inline_yaml(proposal.format)}`:"]
            prefix = "  # "
        lines += [prefix + line for line in _source_lines(proposal, folder)]
    return "\n".join(lines) + "\n"


def inline_yaml(value: Any) -> str:
    """Returns a value as YAML on one line."""
    plain = json.loads(json.dumps(value._asdict() if isinstance(value, Size) else value, default=str))
    if isinstance(plain, str) and not plain.isprintable():
        return json.dumps(plain)
    text = yaml.safe_dump([plain], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


def _source_lines(proposal: Proposal, folder: Path) -> Iterator[str]:
    for remark in (proposal.summary, *proposal.doubts):
        yield f"# {_one_line(remark[:1].upper() + remark[1:])}"
    for index, (key, value) in enumerate(proposal.source.items()):
        comment = f"  # {_one_line(proposal.comments[key])}" if key in proposal.comments else ""
        if isinstance(value, dict):
            yield f"  {key}:{comment}"
            for name, entry in value.items():
                yield f"    {inline_yaml(name)}: {inline_yaml(_relative(entry, folder))}"
        else:
            yield f"{' ' if index else '-'} {key}: {inline_yaml(_relative(value, folder))}{comment}"


def _relative(value: Any, folder: Path) -> Any:
    """Returns a path below the recipe's folder relative to it, and any other value as it is."""
    is_below = isinstance(value, Path) and value.is_relative_to(folder)
    return value.relative_to(folder) if is_below and str(value.relative_to(folder))[0] != "~" else value


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
