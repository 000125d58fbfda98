"""The batches of VG-LLM and Spatial-MLLM. Both are a Qwen2.5-VL with a VGGT that sees the same frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from random import Random

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.sample import Part, Sample, Turn
from dali_mm.core.segments import Segment, ViewSegment
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.formats.common.video_frames import FrameSampler, spread
from dali_mm.formats.common.visuals import Visuals
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.options import SecondEncoderOptions
from dali_mm.formats.transformers.qwen2_5_vl import Qwen25VL
from dali_mm.formats.transformers.spatial.encoder import SecondEncoder
from dali_mm.formats.transformers.spatial.groups import Group
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.sections import OutputOptions

_PATCH, _PATCHES_ACROSS = 14, 37


@dataclass(frozen=True, slots=True)
class _Visuals(Visuals):
    """Samples a video as both trainers do: from its first frame to its last, counted by frames."""

    def indexes(self, clip: Clip, random: Random, scale: float) -> tuple[list[int], int]:
        """Returns the indexes of the frames, and how many there would be at the scale 1."""
        videos = self._with(clip.overrides).videos
        sampler, (least, most) = FrameSampler(videos), videos.frames
        full_count = sampler.count(clip, random)
        if videos.fps:
            full_count = min(max(round(clip.duration * videos.fps), least), most, len(clip.times))
        count = sampler.reduced(full_count, math.sqrt(scale))
        if videos.sampling == "random":
            return sampler.choose(clip, count, random), full_count
        return spread(range(len(clip.times)), count, ends_on_last=True), full_count

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        indexes, full_count = self.indexes(clip, random, scale)
        return self.frame_renders(clip, indexes, full_count, scale), clip.times[indexes].tolist()


@dataclass(frozen=True, slots=True)
class _CutFromViews(_Visuals):
    """Makes each picture the top left part of its view that holds whole tokens."""

    def picture(self, image: ImageRef, scale: float) -> Render:
        view = _vggt_view(image.size, max(self.patches.merge, round(_PATCHES_ACROSS * math.sqrt(scale))))
        size = Size(*(side - side % self.block for side in view.size))
        if not size.height:
            raise DataError(f"{image.blob.name}: {image.size} is too wide for a view", Reason.BAD_FILE)
        right = view.right * size.width / view.size.width
        bottom = view.top + (view.bottom - view.top) * size.height / view.size.height
        return replace(self._render(image, size), view=ViewMap(0, view.top, right, bottom, size))


@dataclass(frozen=True, slots=True)
class _AtOneRate(_Visuals):
    """Tells the model that every video has four frames a second, as Spatial-MLLM's training does."""

    def seconds_per_group(self, clip: Clip, count: int) -> float:
        return self.patches.frames / 4


def _vggt_view(source: Size, columns: int) -> ViewMap:
    """Returns VGGT's view with so many patches across. Of a portrait, it keeps the middle square."""
    width = columns * _PATCH
    height = max(1, round(source.height * (width / source.width) / _PATCH)) * _PATCH
    top, kept, step = max(0, height - width) // 2, min(width, height), source.height / height
    return ViewMap(0, top * step, source.width, (top + kept) * step, Size(width, kept))


class _Trainer(SecondEncoder):
    is_any_batch_fine = False
    visuals_type: type[_Visuals]

    def __init__(self, options: SecondEncoderOptions, family: Family, outputs: OutputOptions) -> None:
        super().__init__(options, family, outputs)
        if not isinstance(family, Qwen25VL):
            raise RecipeError(
                f"format.second_encoder.style: {options.style} is a qwen2_5_vl, not a {family.name}"
            )
        settings = {field.name: getattr(family.visuals, field.name) for field in fields(Visuals)}
        self._visuals = family.visuals = self.visuals_type(**settings)

    def with_groups(self, batch: Batch, groups: Sequence[Group], device: torch.device) -> Batch:
        del batch["mm_token_type_ids"]  # These models predate it.
        return super().with_groups(batch, groups, device)


class VGLLM(_Trainer):
    """The style ``vg_llm``."""

    visuals_type = _CutFromViews

    def __init__(self, options: SecondEncoderOptions, family: Family, outputs: OutputOptions) -> None:
        super().__init__(options, family, outputs)
        recipe = family.recipe
        for key in (
            *(f"images.{key}" for key in recipe.images.model_fields_set),
            *(f"videos.{key}" for key in recipe.videos.model_fields_set if key.endswith("pixels")),
        ):
            raise RecipeError(f"{key}: the style vg_llm gives every picture the size of VGGT's views")

    def turns(self, turns: Sequence[Turn], context: LayoutContext) -> Sequence[Turn]:
        """Returns the turns with pictures in place of videos, and no line break after a first picture."""
        random = context.random()

        def parts_of(turn: Turn, is_first: bool) -> Iterator[Part]:
            follows_picture = False
            for part in turn.parts:
                if isinstance(part, Clip):
                    yield from map(part.frame, self._visuals.indexes(part, random, 1)[0])
                else:
                    yield part.removeprefix("\n") if isinstance(part, str) and follows_picture else part
                follows_picture = is_first and isinstance(part, ImageRef | Clip)

        first = next((turn for turn in turns if turn.role == "user"), None)
        return [replace(turn, parts=tuple(parts_of(turn, turn is first))) for turn in turns]

    def with_views(self, segments: Sequence[Segment], sample: Sample) -> list[Segment]:
        """Returns the segments with their views, which the model takes as one tensor."""
        segments = super().with_views(segments, sample)
        sizes = {
            view.size for segment in segments if type(segment) is ViewSegment for view in segment.renders
        }
        if len(sizes) > 1:
            raise DataError("VG-LLM needs the pictures of a sample to have one shape", Reason.UNSUPPORTED)
        return segments

    def view_of(self, renders: Sequence[Render]) -> ViewMap:
        """Returns the view from which a picture has been cut."""
        view, source = renders[0].view, renders[0].image.size
        return _vggt_view(source, round(view.size.width * source.width / view.right / _PATCH))

    def with_groups(self, batch: Batch, groups: Sequence[Group], device: torch.device) -> Batch:
        """Adds ``images_vggt``, which has a tensor for each sequence."""
        by_sequence: list[list[torch.Tensor]] = [[] for _ in batch["input_ids"]]
        for group in groups:
            by_sequence[group.views[0].sequence].append(group.tensors[VIEWS])
        none = torch.empty(0, 3, _PATCH, _PATCH, device=device)
        batch["images_vggt"] = [torch.cat(own) if own[1:] else own[0] if own else none for own in by_sequence]
        return super().with_groups(batch, groups, device)


class SpatialMLLM(_Trainer):
    """The style ``spatial_mllm``."""

    visuals_type = _AtOneRate

    def with_groups(self, batch: Batch, groups: Sequence[Group], device: torch.device) -> Batch:
        """Adds ``image_tchw`` and ``video_tchw``, in which a picture fills all frames of its patches."""
        for views, tensors in groups:
            images = tensors[VIEWS]
            if not (views[0].render and views[0].segment.renders[0].is_video_frame):
                images = images.repeat_interleave(self._visuals.patches.frames, 0)
            batch.setdefault("video_tchw" if views[0].is_of_video else "image_tchw", []).append(images)
        return super().with_groups(batch, groups, device)


STYLES = {"beside": SecondEncoder, "keyword": SecondEncoder, "vg_llm": VGLLM, "spatial_mllm": SpatialMLLM}
"""The classes of ``format.second_encoder.style``."""
