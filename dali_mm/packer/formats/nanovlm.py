"""``format: nanovlm``: packed rows padded on the left, with tiles or patches, and shifted labels."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.core.format import Capacity, Format
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.recipe import Count, Length, Recipe
from dali_mm.core.render import UNIT, Filter, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.seeds import Key
from dali_mm.core.step import Segment, Shape, Step
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.packer.left_padded import left_padded
from dali_mm.packer.sequence import IGNORED, joined, text_segments
from dali_mm.packer.tiles import budget_size, tiled_size
from dali_mm.sources import contents
from dali_mm.text.chat import Chat, Piece
from dali_mm.text.chatml import bare_chatml
from dali_mm.text.tokenizer import CONTROL_TOKENS, Tokenizer

_MOST_TILES = 8
_DEFAULTS = {"max_images": 18, "max_sample_images": 4}
_DEFAULT_TOKENS = 4096
_SOFT_FROM = 0.6
"""From this part of a thumbnail's side, a linear filter is nearer to resizing twice than a cubic one."""


class NanoVLMOptions(Options):
    name: str
    arrangement: Literal["tiles", "patches"] = "tiles"
    """Tiles with a thumbnail, or a budget of patches."""
    tile: Annotated[int, Field(ge=1, le=2048)] = 512
    """A tile's side."""
    max_side: Count = 2048
    """A picture's longest side."""
    always_max_side: bool = True
    """Enlarges smaller pictures to that."""
    tokens_per_tile: Length = 64
    """Slots for each."""
    thumbnail: bool = True
    """Puts the whole picture before its tiles."""
    patch: Annotated[int, Field(ge=1, le=512)] = 48
    """A patch's side."""
    patch_budget: Annotated[int, Field(ge=1, le=2**14)] = 280
    """Patches for each picture."""
    always_image: bool = False
    """A row without a picture gets a blank tile without loss."""

    @model_validator(mode="after")
    def _tiles_have_tokens(self) -> Self:
        if self.max_side % self.tile or self.max_side > _MOST_TILES * self.tile:
            raise ValueError(
                f"max_side must be 1 to {_MOST_TILES} times the tile of {self.tile}, not {self.max_side}"
            )
        has_tiles = self.arrangement == "tiles"
        self._only_with(
            has_tiles, "arrangement 'tiles'", "tile", "max_side", "always_max_side", "tokens_per_tile"
        )
        return self._only_with(not has_tiles, "arrangement 'patches'", "patch", "patch_budget")


class NanoVLM(Format):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._options = options = NanoVLMOptions.parse(dict(recipe.format), "format")
        self.refuses = (
            "packing.attention",
            "dropout.text",
            "dropout.images",
            "images.size",
            "images.max_pixels",
        )
        self.ignores = ("views", "colour", "outputs.omit", "videos", "images.min_pixels")
        contents(recipe, taken=("conversations",))
        if tokenizer.usual.end is None:
            raise RecipeError("tokenizer: it has no end token, which nanoVLM pads with")
        self._pad, self._is_tiled = tokenizer.usual.end, options.arrangement == "tiles"
        self.patches = Patches(options.tile, 1, 1) if self._is_tiled else Patches(options.patch, 1, 1, True)

        self._pixel_type = pixel_type(recipe.outputs)
        self._slot = tokenizer.add_control("<|image|>")  # The order of adding gives nanoVLM's own ids.
        self._global = tokenizer.add_control("<|global_image|>") if options.thumbnail else None
        places = product(range(_MOST_TILES), repeat=2)
        self._places = {(i, j): tokenizer.add_control(f"<row_{i + 1}_col_{j + 1}>") for i, j in places}
        for token in CONTROL_TOKENS[:2]:
            tokenizer.add_control(token)
        self._chat = Chat(tokenizer, bare_chatml, labels_line_break=True)

        self._blank = (Segment(self._picture_ids(1, 1), encoder="pictures"), Segment((self._pad,)))
        reserved = sum(segment.length for segment in self._blank) * options.always_image
        unset = {key: value for key, value in _DEFAULTS.items() if getattr(recipe.packing, key) is None}
        self.limits = Capacity.of(recipe.packing.model_copy(update=unset), _DEFAULT_TOKENS, reserved=reserved)
        self._length, self.facts = self.limits.row + reserved, options.model_dump(exclude={"name"})

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        """Labels lie on their own tokens until ``collate`` shifts them. The last segment is the separator."""
        pieces = self._chat.pieces(sample.turns)
        is_numbered = sum(isinstance(piece.value, ImageRef) for piece in pieces) > 1
        parts: list[Piece | Segment] = []
        for piece in pieces:
            if isinstance(piece.value, Clip):
                raise DataError("format 'nanovlm' takes no video", Reason.UNSUPPORTED)
            if isinstance(piece.value, ImageRef):
                number = sum(isinstance(part, Segment) for part in parts)
                parts += [
                    *[Piece(f"<image: {number}>", False)] * is_numbered,
                    self._picture(piece.value, allowance),
                ]
            else:
                parts.append(piece)
        return (*text_segments(self._chat, parts), Segment((self._pad,)))

    def waits_for_pixels(self, step: Step) -> bool:
        return not self._is_tiled

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        rows = [[item.segments for item in own] for _, own in groupby(step.items, lambda item: item.row)]
        if self._options.always_image and pixels.pictures is None:
            rows[0].append(self._blank)
        return self._entries(rows, pixels.pictures, device)

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        return self._entries([[self._blank]], None, device)

    def _picture(self, image: ImageRef, allowance: float) -> Segment:
        options, side = self._options, self.patches.side
        if self._is_tiled:
            most = max(1, int(options.max_side // side * allowance**0.5))
            size = tiled_size(image.size, side, most * side, always_max_side=options.always_max_side)
        else:
            size = budget_size(image.size, side, max(1, int(options.patch_budget * allowance)))
        renders, rows, columns = [self._render(image, size, "cubic")], size.height // side, size.width // side
        if self._is_tiled and options.thumbnail and rows * columns > 1:
            is_soft = min(image.size) >= _SOFT_FROM * side
            renders.insert(0, self._render(image, Size(side, side), "linear" if is_soft else "cubic"))
        return Segment(self._picture_ids(rows, columns), encoder="pictures", renders=tuple(renders))

    def _render(self, image: ImageRef, size: Size, filter_: Filter) -> Render:
        return Render(image, ViewMap.whole(image.size, size), filter_, UNIT, patches=self.patches)

    def _picture_ids(self, rows: int, columns: int) -> tuple[int, ...]:
        if not self._is_tiled:
            return (self._slot,) * (rows * columns)
        markers = [self._places[place] for place in product(range(rows), range(columns))]
        if self._global is not None:
            markers = [self._global, *markers * (len(markers) > 1)]
        return tuple(
            id_ for marker in markers for id_ in (marker, *[self._slot] * self._options.tokens_per_tile)
        )

    def _entries(
        self, rows: Sequence[Sequence[Sequence[Segment]]], made: torch.Tensor | None, device: torch.device
    ) -> dict[str, Any]:
        arrays, borders = [], [[sum(segment.length for segment in sample) for sample in row] for row in rows]
        for row, lengths in zip(rows, borders, strict=True):
            segments = [segment for sample in row for segment in sample]
            labels = joined([segment.labels or (IGNORED,) * segment.length for segment in segments])
            labels, mask, ends = np.roll(labels, -1), np.ones_like(labels), np.cumsum(lengths) - 1
            labels[ends], mask[ends] = IGNORED, 0
            arrays.append(
                {"input_ids": joined([s.ids for s in segments]), "labels": labels, "attention_mask": mask}
            )
        batch: dict[str, Any] = {
            key: tensor.to(device)
            for key, tensor in left_padded(arrays, borders, self._length, self._pad).items()
        }
        pictures = [[s for sample in row for s in sample if s.encoder] for row in rows]
        found = self._pictures([segment for row in pictures for segment in row], made, device)
        pairs = [[next(found) for _ in row] for row in pictures]
        batch["images"] = [[image for image, _ in row] for row in pairs]
        if not self._is_tiled:
            batch["model_patch_positions"] = [[positions for _, positions in row] for row in pairs]
        return batch

    def _pictures(
        self, segments: Sequence[Segment], made: torch.Tensor | None, device: torch.device
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each picture's tiles; or its patches and their (x, y), filled up to the budget. A blank is 0."""
        side, budget = self.patches.side, self._options.patch_budget
        sizes = [[render.view.size for render in s.renders] or [Size(side, side)] for s in segments]
        counts = [sum(width * height for width, height in own) // side**2 for own in sizes]
        rows = (
            torch.zeros(sum(counts), self.patches.row_length, dtype=self._pixel_type)
            if made is None
            else made
        )
        for own, ((width, _), *_) in zip(rows.to(device).split(counts), sizes, strict=True):
            if self._is_tiled:
                yield own.view(-1, 3, side, side), None
                continue
            order, short = torch.arange(len(own), device=device), (0, 0, 0, budget - len(own))
            positions = torch.stack([order % (width // side), order // (width // side)], dim=1)
            yield torch.nn.functional.pad(own, short), torch.nn.functional.pad(positions, short, value=-1)
