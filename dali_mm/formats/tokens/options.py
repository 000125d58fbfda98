"""The recipe keys of ``format: tokens``, and the crops that they describe."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, model_validator
from typing_extensions import Self

from dali_mm.core.format import FormatOptions
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.render import UNIT, Render
from dali_mm.formats.common.squares import Squares
from dali_mm.recipe.options import Options
from dali_mm.recipe.sections import MAX_TOKENS, Chance, Count, Side

_PREFIX = "You are a highly intelligent multimodal AI with the ability to analyze and generate images."


class Crop(Options):
    """The recipe keys that say how a raw picture is resized, cropped to a square and flipped."""

    size: Side = 256
    """The picture's shorter side is resized to this many pixels, and a square of that side is cut out."""
    crop: Literal["centre", "random"] = "centre"
    """The square is cut from the centre of the picture's longer side, or at a random offset along it."""
    flip: Chance = 0.0
    """The square is mirrored from left to right with this probability."""

    in_evaluation: ClassVar = {"crop": "centre", "flip": 0.0}

    @property
    def squares(self) -> Squares:
        """The settings of the square: bilinear resizing, and values from 0 to 1."""
        return Squares(self.size, "linear", UNIT, self.size)

    def renders(self, images: Sequence[ImageRef], random: Random, output: str) -> Iterator[Render]:
        """Returns a render for each image. All of the images get the same crop and the same flip."""
        crop_fraction = random.random()
        is_mirrored = random.random() < self.flip

        def offset(excess: int) -> int:
            return int(crop_fraction * (excess + 1)) if self.crop == "random" else round(excess / 2)

        return (self.squares.render(image, offset, mirrored=is_mirrored, output=output) for image in images)


class ClipCrop(Crop):
    """The recipe keys that say how a window of frames is taken from a raw video and cropped."""

    frames: Annotated[int, Field(ge=1, le=4096)] = 16
    """A random window of this many frames is taken from each video."""
    stride: Count = 1
    """The frames of the window lie this many frames apart."""

    def window(self, clip: Clip, random: Random) -> list[ImageRef]:
        """Returns the frames of a random window of the video.

        A short video is sampled at a smaller stride. If it is still too short, its last frame is repeated.
        """
        total = len(clip.times)
        stride = max(1, min(self.stride, (total - 1) // max(1, self.frames - 1)))
        first = random.randrange(max(1, total - (self.frames - 1) * stride))
        return [clip.frame(min(first + step * stride, total - 1)) for step in range(self.frames)]


class TokensOptions(FormatOptions):
    """The recipe keys of ``format: tokens``."""

    img_token_shift: NonNegativeInt = 0
    """This number is added to each of an image's codes."""
    pack: bool = False
    """Packs several samples, without their padding, into each sequence. It needs `packing.max_tokens`."""
    ragged: bool = False
    """Returns each token key as a list of tensors, one for each sequence and of its own length, instead of
    one padded tensor."""
    remove_padding: bool = False
    """Removes the padding between a caption and its image's codes."""
    prefix: str | tuple[int, ...] = _PREFIX
    """With `remove_padding`, this text or these ids go before the caption."""
    image_marker: str | tuple[int, ...] = "<image>"
    """With `remove_padding`, this text or these ids go between the caption and the codes."""
    text_length: Annotated[int, Field(ge=3, le=MAX_TOKENS)] = 128
    """Raw text is cut or padded to this many tokens."""
    image_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """This many tokens, with the id -1, are reserved for the codes of a raw picture or video. By default they
    fill the sequence up to `packing.max_tokens`, and without that key none are reserved."""
    labels: bool = False
    """Adds the batch key `label` even if the recipe has no raw pictures or videos."""
    image: Crop | None = None
    """These keys set how raw pictures are cropped. The batch holds the pictures as `img`."""
    second_view: Crop | None = None
    """These keys add a second crop of each raw picture, which the batch holds as `cond_img`."""
    video: ClipCrop | None = None
    """These keys set how raw videos are sampled and cropped. The batch holds the frames as `video`."""
    bos_id: int | None = None
    """This id is used as the start token. By default the tokenizer's start token is used."""
    eos_id: int | None = None
    """This id is used as the end token. By default the tokenizer's end token is used."""
    pad_id: int | None = None
    """This id is used for padding. By default the tokenizer's padding token is used, or else the end token,
    or else 0."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.second_view and not self.image:
            raise ValueError("second_view needs image")
        if self.pack and (self.image or self.video) and self.image_length is None:
            raise ValueError("pack needs image_length, the number of tokens of a raw picture or video")
        return self._only_with(self.remove_padding, "remove_padding", "prefix", "image_marker")
