"""A format of your own that packs text, pictures, videos and posed views into one sequence.

Run it on the demo's data:

    dali-mm --import examples/spatial_format.py run examples/spatial_format.yaml
"""

import torch

import dali_mm
from dali_mm.formats import (
    Capacity,
    Clip,
    Format,
    ImageRef,
    PictureSegment,
    Scene,
    TextSegment,
    Views,
    ViewSegment,
    ViewsPlaceholder,
    resized,
    video_frames,
    view_cameras,
)

SIDE, PATCH = 224, 56
"""A picture or a video frame is a square of 4 x 4 tokens."""


@dali_mm.register_format("spatial")
class Spatial(Format):
    """Gives each patch of a picture, a frame or a view one token."""

    source_kinds = ("conversations", "scene_qa", "scenes")
    uses = ("tokenizer", "packing.max_tokens", "views", "colour", "videos")
    view_patch = 28

    def __init__(self, recipe, tokenizer):
        super().__init__(recipe, tokenizer)
        self.capacity = Capacity.of(recipe.packing, default_tokens=4096)
        self.picture_id, self.view_id = map(tokenizer.add_control, ("<picture>", "<view>"))

    def lay_out(self, sample, context):
        """Returns a segment for each part. The views of a scene are chosen once it has a step."""
        segments, random = [], context.random()
        for turn in sample.turns:
            for part in turn.parts:
                if isinstance(part, Scene | Views):
                    segments.append(ViewsPlaceholder())
                elif isinstance(part, ImageRef):
                    segments.append(self.picture(part))
                elif isinstance(part, Clip):
                    for seconds, frame in video_frames(part, self.recipe.videos, random):
                        segments += [
                            TextSegment(self.tokenizer.encode(f"{seconds:.1f}s")),
                            self.picture(frame),
                        ]
                else:
                    ids = self.tokenizer.encode(part)
                    segments.append(TextSegment(ids, ids if turn.loss else ()))
        return segments

    def picture(self, image):
        """Returns the segment of a picture or a frame."""
        render = resized(image, SIDE, SIDE, patch=PATCH)
        return PictureSegment((self.picture_id,) * (SIDE // PATCH) ** 2, (render,))

    def view_tokens(self, size):
        """Tells the planner how much room a view takes."""
        return size.width * size.height // self.view_patch**2

    def view_segments(self, views):
        """Returns what replaces a sample's placeholder."""
        return [ViewSegment(tuple(views), (self.view_id,) * (len(views) * self.view_tokens(views[0].size)))]

    def collate(self, sequences, pixels, device):
        """Returns the tokens, with the pixels of any pictures and the pixels and cameras of any views."""
        ids, labels, sample_ids, renders = [], [], [], []
        for number, sample in enumerate(sequences[0]):
            for segment in sample.segments:
                ids += segment.ids
                labels += segment.labels or [-100] * segment.length
                sample_ids += [number] * segment.length
                renders += segment.renders
        batch = {"input_ids": [ids], "labels": [labels], "sample_ids": [sample_ids], **pixels}
        if "views" in pixels:
            batch["poses"], batch["intrinsics"] = view_cameras(renders)
        return {key: torch.as_tensor(value, device=device) for key, value in batch.items()}
