"""The family of every other model, which learns its tokens and its pixels from the model's own processor."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product
from typing import Any

import numpy as np
import torch

from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import Integers, TokenKind, as_array
from dali_mm.core.render import LEVELS, PICTURES, Patches, Render
from dali_mm.core.segments import PictureSegment, Segment, TextSegment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import DataError, Error, Reason, RecipeError
from dali_mm.formats.common.sequence import indexes_in_samples, joined, length_of
from dali_mm.formats.common.video_frames import ProcessorSampler, spread
from dali_mm.formats.transformers.family import VIDEOS, Family, SegmentLists, segments_in
from dali_mm.formats.transformers.glm4v import Glm4v
from dali_mm.formats.transformers.learnt_sizes import largest_resize, with_area, within_limits
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.model_work import pixels_per_token
from dali_mm.formats.transformers.processor_calls import Frames, Medium, Part, Plan, ProcessorCalls
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.pieces import Piece
from dali_mm.text.row_text import spellings_pattern

_CACHED_PLANS = 4096
_SMALL, _LARGE = Medium(Size(64, 128)), Medium(Size(1500, 1000))
_SHORT_VIDEO, _LONGER_VIDEO = (Medium(_SMALL.size, Frames(tuple(range(n)), n, n / 2)) for n in (2, 4))
_BLANK_LEVEL, _CPU = 128, torch.device("cpu")


@dataclass(frozen=True, slots=True)
class LearntSegment(PictureSegment):
    """A picture or a video. It has a render for each of its plan's resizes and each of its frames."""

    plan: Any = None
    pixels_per_token: int = 0

    @property
    def encoded_pixels(self) -> tuple[int, int]:
        """Follows from the tokens, since the renders may be larger than what the encoder gets."""
        pixels, frames = self.length * self.pixels_per_token, self.plan.medium.frames
        return pixels, pixels // len(frames.indexes) if frames else pixels

    @property
    def images(self) -> int:
        """1 for a picture, and 0 for a video."""
        return int(self.plan.medium.frames is None)


class LearntFamily(Family):
    """The renderers decode and resize, and the processor does the rest while a batch is collated."""

    name = "learnt"
    model_names = ()
    takes_levels = True
    takes_borders = False
    patches = Patches(side=1, merge=1, frames=1)

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        self.processor = processor = self.load_processor()
        self._refuse_unused_keys()
        self.media_markers = markers = processor.media_markers()
        self.takes_video = "video" in markers
        try:
            if "image" not in markers:
                raise RecipeError("its chat template writes no token for a picture")
            self._calls = ProcessorCalls(processor, markers, _SMALL)
        except RecipeError as error:
            raise RecipeError(f"format: {files.location} cannot be fed, because {error}") from error
        if recipe.packing.pad_to and self._calls.follows_text:
            raise RecipeError(f"packing.pad_to: the processor of {files.location} pads some entries itself")
        self.start_id = next(iter(self._calls.ids_before), None)
        if self.takes_video:
            self._frames = ProcessorSampler.of(processor.video_processor, recipe.videos)
        self._plans = lru_cache(_CACHED_PLANS)(self._calls.plans)
        self._pixel_type, self._pixels_per_token = pixel_type(recipe.outputs), pixels_per_token(files)
        self._refusals: dict[str, str] = {}
        self._usable_devices: dict[torch.device, bool] = {}
        self._plans_jointly = self._needs_equal_videos = False
        self._mixes_media = True
        self.blank_picture: LearntSegment = self._blank(_SMALL)
        ids = {*self.blank_picture.ids, *self._blank(_LARGE).ids}
        self.structural_tokens = {token for token, id_ in tokenizer.specials.items() if id_ in ids} | set(
            re.findall(spellings_pattern(tokenizer.specials), f"{self.chat_template} {markers}")
        )

    @property
    def keeps_samples_apart(self) -> bool:
        """False, since nothing is known of the model's attention."""
        return False

    @property
    def why_not_packed(self) -> str | None:
        """Says what the model has that a packed batch of this family cannot give it."""
        if self._plans_jointly or self._calls.follows_text:
            return "its processor treats all pictures of a sequence as those of one sample"
        return "it has positions on several axes" if self.files.has_own_positions else None

    @property
    def pixel_path(self) -> str:
        """Says whether the processor also resizes."""
        return (
            "processor"
            if self.blank_picture.plan.is_whole and self._blank(_LARGE).plan.is_whole
            else "resizes"
        )

    @property
    def grey_level(self) -> float:
        """One grey level after the processor's normalisation."""
        settings = self.processor.image_settings
        deviation = np.max(settings.get("image_std") or 1) if settings.get("do_normalize") else 1
        return float(
            (settings.get("rescale_factor") or 1 / 255 if settings.get("do_rescale") else 1) / deviation
        )

    def check(self, compare: Callable[[str], None]) -> None:
        """Settles on the fastest way that gives the processor's inputs.

        What only some rows need is refused when such a row comes.
        """
        ways = list(product(sorted({False, self._calls.lends_resizes}, reverse=True), (False, True)))

        def fault(way: tuple[bool, bool], case: str) -> Error | None:
            if way != (self._calls.lends_resizes, self._plans_jointly):
                self._calls.lends_resizes, self._plans_jointly = way
                self._plans.cache_clear()
                self.blank_picture = self._blank(_SMALL)
            try:
                compare(case)
            except Error as error:
                return error
            return None

        if all(several := fault(way, "a picture") or fault(way, "several pictures") for way in ways):
            self._refusals["several pictures"] = f"the row has several pictures: {several}"
            if all(one := fault(way, "a picture") for way in ways):
                raise RecipeError(str(one)) from one
        if error := self._batching_fault(_SMALL, _LARGE):
            raise RecipeError(f"format: {self.files.location} cannot be fed, because its processor {error}")
        if self.takes_video:
            self._check_video(lambda: fault((self._calls.lends_resizes, self._plans_jointly), "a video"))
        sizes = {largest_resize(self._blank(one).plan) for one in (_LARGE, Medium(Size(150, 100)))}
        if self.recipe.images.model_fields_set and len(sizes) == 1:
            raise RecipeError(
                f"images: the processor of {self.files.location} gives small and large pictures one size, so "
                "remove this section; its own settings go under format.image_processor"
            )

    def _check_video(self, fault: Callable[[], Error | None]) -> None:
        if error := fault():
            self._calls.nests_videos = True
            if fault():
                self._refusals["a video"] = f"the row has a video: {error}"
                return
        self._needs_equal_videos = bool(self._batching_fault(_SHORT_VIDEO, _LONGER_VIDEO))
        least, most = self._frames.options.frames
        if self._needs_equal_videos and least != most:
            self._refusals["a video"] = (
                "the model's videos must be equally long, so set videos.frames to one number"
            )
        video = self._blank(_SHORT_VIDEO)
        entries = self.media_entries([[TextSegment((0, 0)), video]], {}, _CPU)
        if self.files.model_name not in Glm4v.model_names and any("video" in key for key in entries):
            self.blank_video = video
        if not self._batching_fault(_SMALL, _SHORT_VIDEO):
            picture, both = (
                self.media_entries([[TextSegment((0, 0)), one] for one in media], {}, _CPU)
                for media in ([self.blank_picture], [self.blank_picture, video])
            )
            self._mixes_media = _pixel_count(both) > _pixel_count(picture)
        else:
            self._mixes_media = False

    def train_on_several_ranks(self) -> None:
        """Refuses videos if a batch cannot have a blank one beside its pictures."""
        if self.files.model_name in Glm4v.model_names:
            self._refusals["a video"] = "on several ranks, this model's videos need transformers 5.27"

    def require_video(self) -> None:
        """Raises ``DataError`` unless the model takes videos as this family gives them."""
        super().require_video()
        self._require("a video")

    def resume_key(self) -> dict[str, Any]:
        """Returns the numbers of tokens of two pictures, and the sampling of videos."""
        return {
            "tokens of a picture": [self.blank_picture.length, self._blank(_LARGE).length],
            "videos": self._frames.options.model_dump() if self.takes_video else None,
        }

    def parts(self, pieces: Sequence[Piece], context: LayoutContext) -> list[Piece | Segment]:
        """Returns the conversation's parts, and any token that the processor ends a text with."""
        return [*super().parts(pieces, context), *(Piece(id_, False) for id_ in self._calls.ids_after)]

    def media_parts(
        self, media: Mapping[int, ImageRef | Clip], context: LayoutContext
    ) -> Iterable[Iterable[Piece | Segment]]:
        """Yields the segment of each picture and video, with the text that the processor puts around it."""
        if sum(isinstance(one, ImageRef) for one in media.values()) > 1:
            self._require("several pictures")
        told = [
            self._told_of_video(one, index, context)
            if isinstance(one, Clip)
            else self._told(one, context.scale)
            for index, one in media.items()
        ]
        for one, plan in zip(media.values(), self._planned(told), strict=True):
            images = [one] if isinstance(one, ImageRef) else [*map(one.frame, plan.medium.frames.indexes)]  # type: ignore[union-attr]
            output = VIDEOS if plan.medium.frames else PICTURES
            renders = tuple(
                Render(
                    image,
                    ViewMap.whole(image.size, size),
                    filter_,
                    LEVELS,
                    patches=self.patches,
                    output=output,
                )
                for size, filter_ in plan.resizes
                for image in images
            )
            yield plan.tokens.around(LearntSegment(plan.tokens.ids, renders, plan, self._pixels_per_token))

    def picture_size(self, image: ImageRef, scale: float) -> Size:
        """Returns the largest size to which the whole picture is resized."""
        return largest_resize(*self._planned([self._told(image, scale)]))

    def token_entries(self, samples: SegmentLists, sequences: int) -> dict[str, Integers]:
        """Returns ``input_ids``, the processor's token types, and positions that restart in each sample."""
        parts = [
            part for sample in samples for part in sample if isinstance(part, TextSegment | LearntSegment)
        ]
        entries = {
            "input_ids": joined([part.ids for part in parts]),
            "position_ids": indexes_in_samples([*map(length_of, samples)]),
        }
        for key in self.blank_picture.plan.token_types:
            types = (
                bytes(one.length) if isinstance(one, TextSegment) else one.plan.token_types[key]
                for one in parts
            )
            entries[key] = np.frombuffer(b"".join(types), np.uint8).astype(np.int64)
        return {key: values.reshape(sequences, -1) for key, values in entries.items()}

    def media_entries(self, sequences: SegmentLists, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns what the processor makes of the resized pixels."""
        segments = segments_in(sequences, LearntSegment)
        if not segments:
            return {}
        if not self._mixes_media and len({segment.images for segment in segments}) > 1:
            raise RecipeError(
                f"sources: with this version of transformers, the processor of {self.files.location} takes "
                "no batch with both pictures and videos. Train on them apart, or use a newer version"
            )
        if device.type != "cpu" and not self._runs_on(device):
            device = _CPU
        rendered = {}
        for output, values in pixels.items():
            sizes = [render.size for part in segments for render in part.renders if render.output == output]
            parts = zip(values.split([*map(math.prod, sizes)]), sizes, strict=True)
            rendered[output] = iter([part.view(*size[::-1], 3).permute(2, 0, 1) for part, size in parts])

        def part_of(segment: Segment) -> Part:
            if not isinstance(segment, LearntSegment):
                return segment.length
            shapes = [segment.plan.medium.shape(size) for size, _ in segment.plan.resizes]
            if not segment.renders:
                return segment.plan, [
                    torch.full(one, _BLANK_LEVEL, dtype=torch.uint8, device=device) for one in shapes
                ]
            images, frames = rendered[segment.renders[0].output], len(segment.renders) // len(shapes)
            return segment.plan, [
                torch.stack([*islice(images, frames)]).to(device).reshape(one).contiguous() for one in shapes
            ]

        side = "left" if self.options.generate else "right"
        entries = self._calls.media_entries([[*map(part_of, one)] for one in sequences], side)
        return {
            key: value.to(self._pixel_type) if "pixel_values" in key and value.is_floating_point() else value
            for key, value in entries.items()
        }

    def copies_pixels(self, sequences: int) -> bool:
        """Returns True, since the processor computes with them."""
        return True

    def token_kinds(self, batch: Mapping[str, Any], sequence: int) -> Integers:
        """Tells the kind of each token by its id."""
        ids, blanks = as_array(batch["input_ids"][sequence]), (self.blank_picture, self.blank_video)
        is_slot = [ids == _slot(blank.ids) for blank in blanks if isinstance(blank, LearntSegment)]
        return np.select(is_slot, [TokenKind.PICTURE, TokenKind.VIDEO][: len(is_slot)], TokenKind.TEXT)

    def read_media(self, batch: Any, sequences: SegmentLists, output: str) -> list[torch.Tensor]:
        """Returns the pixels that the processor was given, since only it knows how it has arranged them."""
        return [batch._origin.pixels[output]]

    def plain_pipeline_patches(self) -> Patches:
        """Raises ``RecipeError``, since pictures differ in size."""
        raise RecipeError(
            "format: a plain pipeline cannot give the pictures of a model whose family is learnt"
        )

    def processor_inputs(self, messages: list[dict[str, Any]], size: Size) -> Mapping[str, Any]:
        """Returns what the processor makes of the conversation, at the sizes that the recipe allows."""
        for part in messages[0]["content"]:
            if picture := part.get("image"):
                part["image"] = picture.resize(
                    within_limits(Medium(Size(*picture.size)), self.recipe, None).size
                )
        return self.processor.inputs(messages)

    def _told(self, image: ImageRef, scale: float) -> Medium:
        """Returns what the processor is told of a picture that is to get ``scale`` times its usual tokens."""
        medium = within_limits(Medium(image.size), self.recipe, image.overrides)
        if scale == 1:
            return medium
        return with_area(
            medium, scale * min(map(math.prod, (medium.size, largest_resize(*self._planned([medium])))))
        )

    def _told_of_video(self, clip: Clip, index: int, context: LayoutContext) -> Medium:
        indexes = self._frames.indexes(clip, context.random(index))
        if self._needs_equal_videos:
            indexes = spread(indexes, self._frames.options.frames[1])
        else:
            indexes = self._frames.thinned(indexes, context.scale)
        medium = Medium(clip.size, Frames(tuple(indexes), len(clip.times), clip.duration))
        return within_limits(medium, self.recipe, clip.overrides)

    def _planned(self, media: Sequence[Medium]) -> Sequence[Plan]:
        try:
            if self._plans_jointly and media:
                return self._plans(tuple(media))
            return [self._plans((medium,))[0] for medium in media]
        except Exception as error:  # Each processor refuses some sizes, in its own way.
            sizes = ", ".join(str(medium.size) for medium in media)
            raise DataError(f"the model's processor refuses {sizes}: {error}", Reason.UNSUPPORTED) from error

    def _blank(self, medium: Medium) -> LearntSegment:
        (plan,) = self._plans((medium,))
        return LearntSegment(plan.tokens.ids, (), plan)

    def _batching_fault(self, *media: Medium, device: torch.device = _CPU) -> str | None:
        try:
            self.media_entries([[TextSegment((0, 0)), self._blank(one)] for one in media], {}, device)
        except Exception as error:  # noqa: BLE001 - Each processor fails in its own way.
            return f"cannot put pictures of different sizes into one batch: {error}"
        return None

    def _runs_on(self, device: torch.device) -> bool:
        """Returns whether the processor can compute on a GPU, which some that use NumPy cannot."""
        if device not in self._usable_devices:
            self._usable_devices[device] = True  # For the trial itself.
            self._usable_devices[device] = not self._batching_fault(_SMALL, _LARGE, device=device)
        return self._usable_devices[device]

    def _require(self, case: str) -> None:
        if cause := self._refusals.get(case):
            raise DataError(cause, Reason.UNSUPPORTED)

    def _refuse_unused_keys(self) -> None:
        if self.recipe.outputs.pixels == "uint8":
            raise RecipeError(
                "outputs.pixels: this model's processor normalises its pixels, so they are not uint8"
            )
        if self.options.tokens_per_second:
            raise RecipeError("format.tokens_per_second: only Qwen2.5-VL has a use for it, so remove it")
        for key in self.options.image_processor.keys() - self.processor.hf.image_processor.to_dict().keys():
            raise RecipeError(f"format.image_processor: the model's image processor has no setting {key!r}")


def _slot(ids: Sequence[int]) -> int:
    """Returns the id that the model replaces by a medium's features, which is its most common one."""
    return Counter(ids).most_common(1)[0][0]


def _pixel_count(entries: Mapping[str, Any]) -> int:
    return sum(value.numel() for key, value in entries.items() if "pixel_values" in key)
