"""A format for a model that dali-mm does not know, which reads raw patches in the manner of Fuyu.

The model has no image encoder. Each 30 x 30 patch of a picture is one token, and a line-break token ends each
row of patches. Packing, resume, both renderers and previews come from dali-mm:

    dali-mm --import examples/fuyu_format.py preview examples/fuyu_format.yaml
"""

import math

import torch
from pydantic import Field

import dali_mm
from dali_mm.formats import Capacity, Format, FormatOptions, ImageRef, PictureSegment, TextSegment, resized

PATCH = 30
IGNORED = -100


class FuyuOptions(FormatOptions):
    max_side: int = Field(360, ge=PATCH)
    """A picture with a longer side than this is scaled down."""


@dali_mm.register_format("fuyu")
class Fuyu(Format):
    options_type = FuyuOptions
    uses = ("tokenizer", "packing.max_tokens", "packing.rows", "packing.strategy")

    def __init__(self, recipe, tokenizer):
        super().__init__(recipe, tokenizer)
        self.capacity = Capacity.of(recipe.packing, default_tokens=2048)
        self.patch_id = tokenizer.add_control("<|patch|>")
        self.line_break_id = tokenizer.add_control("<|line_break|>")
        self.turn_end_id = tokenizer.add_control("<|turn_end|>")

    def lay_out(self, sample, context):
        segments = []
        for turn in sample.turns:
            for part in turn.parts:
                if isinstance(part, str):
                    segments.append(self.text(self.tokenizer.encode(part), turn.loss))
                elif isinstance(part, ImageRef):
                    segments.append(self.picture(part))
                else:
                    raise dali_mm.DataError("the model reads only text and pictures")
            segments.append(self.text((self.turn_end_id,), turn.loss))
        return segments

    def text(self, ids, has_loss):
        return TextSegment(ids, labels=ids if has_loss else ())

    def picture(self, image):
        scale = min(1, self.options.max_side / max(image.size))
        columns, rows = (math.ceil(side * scale / PATCH) for side in image.size)
        ids = ((self.patch_id,) * columns + (self.line_break_id,)) * rows
        render = resized(image, columns * PATCH, rows * PATCH, patch=PATCH, mean=[0.5] * 3, std=[0.5] * 3)
        return PictureSegment(ids, (render,))

    def collate(self, sequences, pixels, device):
        shape = len(sequences), self.capacity.max_tokens
        ids, labels = torch.zeros(shape, dtype=torch.long), torch.full(shape, IGNORED)
        positions, sample_ids = torch.zeros(shape, dtype=torch.long), torch.full(shape, -1)
        for sequence, samples in enumerate(sequences):
            offset = 0
            for number, sample in enumerate(samples):
                first = offset
                for segment in sample.segments:
                    ids[sequence, offset : offset + segment.length] = torch.tensor(segment.ids)
                    labels[sequence, offset : offset + len(segment.labels)] = torch.tensor(segment.labels)
                    offset += segment.length
                labels[sequence, first] = IGNORED  # The sample before it must not learn to predict this one.
                positions[sequence, first:offset] = torch.arange(offset - first)
                sample_ids[sequence, first:offset] = number
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions, "sample_ids": sample_ids}
        if "pixel_values" in pixels:
            batch["pixel_values"] = pixels["pixel_values"]
        return {key: tensor.to(device) for key, tensor in batch.items()}
