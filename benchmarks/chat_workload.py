"""Conversations for Qwen2-VL: who loads them, and the check that they all deliver the same."""

from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

from benchmarks import chat_loaders, contenders, floor, inputs
from benchmarks.contenders import LEAN
from benchmarks.measuring import Delivery, require

ROWS = 3000


class Conversations:
    """Each row has one of ``files``, if there are any. Of a video it takes ``frames`` frames."""

    usual, rivals = "processor", ("best",)

    def __init__(
        self,
        stem: Path,
        model: str,
        files: list[str] = (),
        *,
        exchanges: int = 1,
        max_pixels: int = 1_003_520,
        frames: int = 0,
        max_tokens: int = 8192,
    ):
        medium = "video" if frames else "image" if files else ""
        self.rows = inputs.write_rows(stem.with_suffix(".jsonl"), ROWS // exchanges, exchanges, medium, files)
        self.model, self.files, self.max_pixels, self.frames = model, files, max_pixels, frames
        self.has_floor, self.has_jpegs = medium == "image", medium == "image" and files[0].endswith(".jpg")
        limits = {"min_pixels": chat_loaders.MIN_PIXELS, "max_pixels": max_pixels}
        self.recipe = {
            "format": "transformers",
            "tokenizer": model,
            "packing": {"max_tokens": max_tokens},
            "sources": [{"kind": "conversations", "path": str(self.rows)}],
        } | ({"videos": limits | {"frames": frames}} if frames else {"images": limits})
        self.samples = 0

    def deliveries(self, name: str, seed: int, cores: int, device: str | None = None) -> Iterator[Delivery]:
        if name in contenders.OURS:
            yield from contenders.ours(name, self.recipe | {"seed": seed}, LEAN, cores, device)
        elif name == "floor":
            size = chat_loaders.smart_resize(*Image.open(self.files[0]).size, max_pixels=self.max_pixels)
            yield from contenders.rival(floor.Decodes([(file,) for file in self.files], size), cores)
        elif name == "in-process":
            yield from contenders.rival(self._rival("best"), 0)
        else:
            yield from contenders.rival(self._rival(name), cores, device, chat_loaders.on_the_card)

    def check(self) -> dict:
        """Compares a first batch, whose number of samples the rivals' batches then have."""
        batch, lines = (
            contenders.first_batch("dali-mm", self.recipe, LEAN),
            self.rows.read_text().splitlines(),
        )
        found = {"samples": len(batch.samples)}
        for name in (self.usual, *self.rivals, *["nvjpeg"] * self.is_plain_jpeg):
            theirs = self._rival(name).batch(lines[sample.row] for sample in batch.samples)
            tokens = torch.cat([batch.input_ids, batch.labels])
            differences = {"ids and labels": (not torch.equal(theirs["tokens"], tokens), 0)}
            if self.files:
                pixels = (theirs if name == self.usual else chat_loaders.on_the_card(theirs, "cpu"))["pixels"]
                off = (batch["pixel_values_videos" if self.frames else "pixel_values"] - pixels).abs().mean()
                differences["colour, in levels"] = (
                    255 * chat_loaders.STD.mean() * off,
                    1 if name == self.usual else 3,
                )
            found[name] = require(name, differences)
        return found

    @property
    def is_plain_jpeg(self) -> bool:
        return (
            self.has_jpegs
            and Image.open(self.files[0]).mode == "RGB"
            and Image.open(self.files[0]).getexif().get(274) == 1
        )

    def _rival(self, name: str) -> chat_loaders.Chats:
        return chat_loaders.Chats(name, self.model, self.rows, self.samples, self.max_pixels, self.frames)
