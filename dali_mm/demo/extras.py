"""Writes the demo rooms in the row formats that the nanoVLM, markup and UniDisc recipes read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.text.tokenizer import ByteTokenizer

_CODES_PER_SIDE = 16
_CAPTION_LENGTH = 64


def write_extras(folder: Path, captioned_rooms: Sequence[tuple[list[str], str]]) -> None:
    """Writes ``rated.jsonl``, ``captions.jsonl``, ``markup.jsonl`` and a token store into ``folder``.

    ``captioned_rooms`` holds, for each room, the paths of its colour images and its caption.
    """
    pictures = [(path, caption) for paths, caption in captioned_rooms for path in paths]
    turns = [{"user": "What is here?", "assistant": caption} for _, caption in pictures]
    rated_rows = (
        {"images": [path], "texts": [turn], "relevance_ratings": [4]}
        for (path, _), turn in zip(pictures, turns, strict=True)
    )
    write_lines(folder / "rated.jsonl", rated_rows)
    write_lines(folder / "captions.jsonl", ({"image": path, "text": caption} for path, caption in pictures))
    elements = [({"path": path}, caption) for path, caption in pictures[::4]]
    elements += [
        ({"path": "<sep>".join(paths), "file_type": "fv"}, caption) for paths, caption in captioned_rooms
    ]
    prompt = "<noloss_start>What is here?<noloss_end> "
    write_lines(
        folder / "markup.jsonl",
        (
            {"text": f"<img_start>{json.dumps(element)}<img_end>{prompt}{caption}"}
            for element, caption in elements
        ),
    )

    tokenizer = ByteTokenizer()
    text_ids = np.zeros((len(pictures), _CAPTION_LENGTH), np.int32)
    start, end, *_ = tokenizer.controls
    for row, (_, caption) in zip(text_ids, pictures, strict=True):
        ids = [start, *tokenizer.encode(caption)[: _CAPTION_LENGTH - 2], end]
        row[: len(ids)] = ids
    codes = np.array([_image_codes(folder / path) for path, _ in pictures])
    write_store(
        folder / "store",
        {"txt_input_ids": text_ids, "txt_attention_mask": text_ids > 0, "img_input_ids": codes},
    )


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes the rows as a JSON Lines file."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_store(folder: Path, fields: Mapping[str, NDArray[Any]]) -> None:
    """Writes the arrays as a token store, in TensorDict's memmap layout."""
    folder.mkdir(exist_ok=True)
    meta: dict[str, Any] = {"device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
    for name, values in fields.items():
        values.tofile(folder / f"{name}.memmap")
        meta[name] = {
            "device": "cpu",
            "shape": values.shape,
            "dtype": f"torch.{values.dtype}",
            "is_nested": False,
        }
        meta["shape"] = [len(values)]
    (folder / "meta.json").write_text(json.dumps(meta))


def _image_codes(path: Path) -> NDArray[np.int16]:
    """Returns image codes without a learnt codebook: each grid cell's mean colour, in 4 bits per channel."""
    with Image.open(path) as image:
        image.draft("RGB", (_CODES_PER_SIDE, _CODES_PER_SIDE))
        cells = np.asarray(image.resize((_CODES_PER_SIDE, _CODES_PER_SIDE), Image.Resampling.BOX))
    return np.array((cells >> 4).reshape(-1, 3) @ (256, 16, 1), np.int16)
