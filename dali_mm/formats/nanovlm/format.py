"""Packed sequences that are padded on the left, with tiled or patched pictures and shifted labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import SequenceReadback, TokenKind
from dali_mm.core.render import PICTURES, UNIT, Filter, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.segments import IGNORED, PictureSegment, Segment, TextSegment
from dali_mm.core.step import Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.formats.common.pictures import budget_size, tiled_size
from dali_mm.formats.common.sequence import joined, labels_of, length_of, tokenised
from dali_mm.formats.nanovlm.left_padded import left_padded
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import Count, Length, WorkOptions
from dali_mm.text.chat import Chat
from dali_mm.text.chatml import bare_chatml
from dali_mm.text.pieces import Piece
from dali_mm.text.tokenizer import CONTROL_TOKENS

_MAX_TILES_PER_SIDE = 8
_DEFAULT_LIMITS = {"max_images": 18, "max_sample_images": 4}
_DEFAULT_TOKENS = 4096
_LINEAR_THUMBNAIL_FROM = 0.6
"""nanoVLM resizes a thumbnail twice, whereas this format resizes it once. A linear filter matches nanoVLM
best if the picture's shorter side is at least this fraction of the tile's side."""

_SampleSegments = Sequence[Segment]


class NanoVLMOptions(FormatOptions):
    """The recipe keys of ``format: nanovlm``."""

    arrangement: Literal["tiles", "patches"] = "tiles"
    """With `tiles`, each picture is cut into square tiles. With `patches`, each picture is resized to fit
    into `patch_budget` patches."""
    tile: Annotated[int, Field(ge=1, le=2048)] = 512
    """Each square tile is this many pixels wide and high."""
    max_side: Count = 2048
    """A tiled picture's longer side is resized to at most this many pixels. It must be 1 to 8 times
    `tile`."""
    always_max_side: bool = True
    """Enlarges smaller pictures until their longer side is `max_side`. Otherwise that side is only rounded up
    to whole tiles."""
    tokens_per_tile: Length = 64
    """Each tile takes this many image tokens in the sequence."""
    thumbnail: bool = True
    """Puts a thumbnail of the whole picture before its tiles."""
    patch: Annotated[int, Field(ge=1, le=512)] = 48
    """With `arrangement: patches`, each square patch is this many pixels wide and high."""
    patch_budget: Annotated[int, Field(ge=1, le=2**14)] = 280
    """With `arrangement: patches`, each picture gets at most this many patches."""
    always_image: bool = False
    """Adds a blank picture without loss to any batch that has no picture."""

    @model_validator(mode="after")
    def _keys_suit_the_arrangement(self) -> Self:
        if self.max_side % self.tile or self.max_side > _MAX_TILES_PER_SIDE * self.tile:
            raise ValueError(
                f"max_side must be 1 to {_MAX_TILES_PER_SIDE} times the tile of {self.tile}, "
                f"not {self.max_side}"
            )
        has_tiles = self.arrangement == "tiles"
        self._only_with(
            has_tiles, "arrangement 'tiles'", "tile", "max_side", "always_max_side", "tokens_per_tile"
        )
        return self._only_with(not has_tiles, "arrangement 'patches'", "patch", "patch_budget")


class NanoVLM(Format):
    """Packs conversations into the left-padded sequences that nanoVLM trains on."""

    options_type = NanoVLMOptions
    options: NanoVLMOptions
    keeps_whole_text = True
    collates_turns = False
    source_kinds = ("conversations",)
    # SmolLM2-360M with SigLIP2-B
    model_work = WorkOptions(attention_tokens=11_800, picture_pixels=1090, attention_pixels=1_180_000)
    uses = (
        "tokenizer",
        "packing.max_tokens",
        "packing.max_sample_tokens",
        "packing.max_images",
        "packing.max_sample_images",
        "packing.max_pixels",
        "packing.rows",
        "packing.too_long",
        "packing.strategy",
        "packing.window",
        "packing.spare_bags",
        "packing.work",
        "outputs.pixels",
    )
    ignores = ("views", "colour", "outputs.omit", "videos", "images.min_pixels")
    has_blank_filler = True
    is_blank_filler_safe = False

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        options = self.options
        if tokenizer.standard_ids.end is None:
            raise RecipeError("tokenizer: the tokenizer has no end token, which nanoVLM needs for padding")
        self._pad_id = tokenizer.standard_ids.end
        self._is_tiled = options.arrangement == "tiles"
        if self._is_tiled:
            self._patches = Patches(options.tile, merge=1, frames=1)
        else:
            self._patches = Patches(options.patch, merge=1, frames=1, channels_last=True)
        self.computes_with_pixels = not self._is_tiled  # Patches are padded to their budget.

        # Adding the tokens in this order gives them the ids that they have in nanoVLM.
        self._image_id = tokenizer.add_control("<|image|>")
        self._thumbnail_id = tokenizer.add_control("<|global_image|>") if options.thumbnail else None
        self._tile_ids = {
            (row, column): tokenizer.add_control(f"<row_{row + 1}_col_{column + 1}>")
            for row, column in product(range(_MAX_TILES_PER_SIDE), repeat=2)
        }
        for token in CONTROL_TOKENS[:2]:
            tokenizer.add_control(token)
        self._chat = Chat(tokenizer, bare_chatml, labels_line_break=True)

        self._blank_sample = (PictureSegment(self._picture_ids(1, 1)), TextSegment((self._pad_id,)))
        reserved = length_of(self._blank_sample) if options.always_image else 0
        default_limits = {
            key: value for key, value in _DEFAULT_LIMITS.items() if getattr(recipe.packing, key) is None
        }
        packing = recipe.packing.model_copy(update=default_limits)
        self.capacity = Capacity.of(packing, _DEFAULT_TOKENS, reserved=reserved, can_shrink=True)
        self._padded_length = self.capacity.max_tokens + reserved

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns a conversation's segments, followed by the token that separates it from the next."""
        (pieces,) = self._chat.samples(sample.turns, (), context.notices)
        has_several_pictures = sum(isinstance(piece.value, ImageRef) for piece in pieces) > 1
        parts: list[Piece | Segment] = []
        picture_number = 0
        for piece in pieces:
            if isinstance(piece.value, Clip):
                raise DataError("the row has a video, which format 'nanovlm' cannot take", Reason.UNSUPPORTED)
            if isinstance(piece.value, ImageRef):
                own = piece.value.overrides
                if own and any((own.min_pixels, own.max_pixels, own.height)):
                    message = "the row gives a size for a picture, which format 'nanovlm' cannot follow"
                    context.notices.append(Notice("a part's own size", message))
                if has_several_pictures:
                    parts.append(Piece(f"<image: {picture_number}>", False))
                parts.append(self._picture(piece.value, context.scale))
                picture_number += 1
            else:
                parts.append(piece)
        return [*tokenised(self._chat, parts), TextSegment((self._pad_id,))]

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the left-padded token tensors, and a list of pictures for each sequence."""
        samples = [[item.segments for item in items] for items in sequences]
        if self.options.always_image and PICTURES not in pixels:
            samples[0].append(self._blank_sample)
        return self._entries(samples, pixels.get(PICTURES), device)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch that holds one blank picture and no labels."""
        return self._entries([[self._blank_sample]], None, device)

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's tokens back for a preview, and undoes the shift of the labels."""
        readbacks = []
        for readback in super().read_sequences(batch, sequences=[]):
            readback.kinds[readback.ids == self._image_id] = TokenKind.PICTURE
            readbacks.append(replace(readback, loss=np.roll(readback.loss, 1)))  # The labels are shifted.
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Returns each picture's tiles, or its patches without their padding, for a preview."""
        pictures = [picture for sequence in batch["images"] for picture in sequence]
        if self._is_tiled:
            return pictures
        positions = [picture for sequence in batch["model_patch_positions"] for picture in sequence]
        return [patches[xy[:, 0] >= 0] for patches, xy in zip(pictures, positions, strict=True)]

    def _picture(self, image: ImageRef, scale: float) -> PictureSegment:
        options, side = self.options, self._patches.side
        if self._is_tiled:
            max_tiles = max(1, int(options.max_side // side * scale**0.5))
            size = tiled_size(image.size, side, max_tiles * side, always_max_side=options.always_max_side)
        else:
            size = budget_size(image.size, side, max(1, int(options.patch_budget * scale)))
        rows, columns = size.height // side, size.width // side
        renders = [self._render(image, size, "cubic")]
        if self._is_tiled and options.thumbnail and rows * columns > 1:
            is_large = min(image.size) >= _LINEAR_THUMBNAIL_FROM * side
            renders.insert(0, self._render(image, Size(side, side), "linear" if is_large else "cubic"))
        return PictureSegment(self._picture_ids(rows, columns), tuple(renders))

    def _render(self, image: ImageRef, size: Size, filter_: Filter) -> Render:
        return Render(image, ViewMap.whole(image.size, size), filter_, UNIT, patches=self._patches)

    def _picture_ids(self, rows: int, columns: int) -> tuple[int, ...]:
        if not self._is_tiled:
            return (self._image_id,) * (rows * columns)
        markers = [self._tile_ids[tile] for tile in product(range(rows), range(columns))]
        if self._thumbnail_id is not None:
            # A picture of one tile is its own thumbnail.
            markers = [self._thumbnail_id, *markers] if len(markers) > 1 else [self._thumbnail_id]
        tile = (self._image_id,) * self.options.tokens_per_tile
        return tuple(id_ for marker in markers for id_ in (marker, *tile))

    def _entries(
        self,
        sequences: Sequence[Sequence[_SampleSegments]],
        rendered: torch.Tensor | None,
        device: torch.device,
    ) -> dict[str, Any]:
        arrays, sample_lengths, pictures = [], [], []
        for samples in sequences:
            segments = [
                segment
                for sample in samples
                for segment in sample
                if isinstance(segment, TextSegment | PictureSegment)
            ]
            lengths = [length_of(sample) for sample in samples]
            labels = np.roll(labels_of(segments), -1)
            separators = np.cumsum(lengths) - 1
            mask = np.ones_like(labels)
            labels[separators], mask[separators] = IGNORED, 0
            ids = joined([segment.ids for segment in segments])
            arrays.append({"input_ids": ids, "labels": labels, "attention_mask": mask})
            sample_lengths.append(lengths)
            pictures.append([segment for segment in segments if isinstance(segment, PictureSegment)])
        padded = left_padded(arrays, sample_lengths, self._padded_length, self._pad_id)
        batch: dict[str, Any] = {key: tensor.to(device) for key, tensor in padded.items()}
        tensors = self._picture_tensors(
            [picture for group in pictures for picture in group], rendered, device
        )
        by_sequence = [[next(tensors) for _ in group] for group in pictures]
        batch["images"] = [[values for values, _ in group] for group in by_sequence]
        if not self._is_tiled:
            batch["model_patch_positions"] = [[positions for _, positions in group] for group in by_sequence]
        return batch

    def _picture_tensors(
        self, pictures: Sequence[PictureSegment], rendered: torch.Tensor | None, device: torch.device
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Yields each picture's tiles and None, or its patches and their (x, y) positions.

        Patches and positions are padded to ``patch_budget``. The pixels of a blank picture are zeros.
        """
        side = self._patches.side
        sizes = [
            [render.view.size for render in picture.renders] or [Size(side, side)] for picture in pictures
        ]
        counts = [sum(width * height for width, height in picture) // side**2 for picture in sizes]
        if rendered is None:
            rendered = torch.zeros(
                sum(counts), self._patches.values_per_patch, dtype=pixel_type(self.recipe.outputs)
            )
        for patches, picture_sizes in zip(rendered.to(device).split(counts), sizes, strict=True):
            if self._is_tiled:
                yield patches.view(-1, 3, side, side), None
                continue
            indexes = torch.arange(len(patches), device=device)
            columns = picture_sizes[0].width // side
            positions = torch.stack([indexes % columns, indexes // columns], dim=1)
            padding = (0, 0, 0, self.options.patch_budget - len(patches))
            pad = torch.nn.functional.pad
            yield pad(patches, padding), pad(positions, padding, value=-1)
