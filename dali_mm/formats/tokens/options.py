"""The recipe keys of ``format: tokens``, and the crops that they describe."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, model_validator
from typing_extensions import Self

from dali_mm.core.format import FormatOptions
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.render import UNIT, Render
from dali_mm.packer.squares import Squares
from dali_mm.recipe.options import Options
from dali_mm.recipe.sections import MAX_TOKENS, Chance, Count, Side

_PREFIX = "You are a highly intelligent multimodal AI with the ability to analyze and generate images."


class Crop(Options):
    size: Side = 256
    """The picture's shorter side is resized to this many pixels, and a square of that side is cut out."""
    crop: Literal["centre", "random"] = "centre"
    """Where the square lies along the picture's longer side."""
    flip: Chance = 0.0
    """The probability that the square is mirrored from left to right."""

    in_evaluation: ClassVar = {"crop": "centre", "flip": 0.0}

    @property
    def squares(self) -> Squares:
        return Squares(self.size, "linear", UNIT, self.size)

    def renders(self, images: Sequence[ImageRef], random: Random, output: str) -> Iterator[Render]:
        """All of the images get the same crop and the same flip."""
        along, is_mirrored = random.random(), random.random() < self.flip

        def offset(spare: int) -> int:
            return int(along * (spare + 1)) if self.crop == "random" else round(spare / 2)

        return (self.squares.render(image, offset, mirrored=is_mirrored, output=output) for image in images)


class ClipCrop(Crop):
    frames: Annotated[int, Field(ge=1, le=4096)] = 16
    """A random window of this many frames is taken from each video."""
    stride: Count = 1
    """The frames of the window lie this many frames apart."""

    def window(self, clip: Clip, random: Random) -> list[ImageRef]:
        """A short video is taken at a smaller stride, and repeats its last frame if that is not enough."""
        total = len(clip.times)
        stride = max(1, min(self.stride, (total - 1) // max(1, self.frames - 1)))
        first = random.randrange(max(1, total - (self.frames - 1) * stride))
        return [clip.frame(min(first + step * stride, total - 1)) for step in range(self.frames)]


class TokensOptions(FormatOptions):
    img_token_shift: NonNegativeInt = 0
    """This number is added to each of an image's codes."""
    pack: bool = False
    """Packs several samples into each sequence."""
    ragged: bool = False
    """Gives lists of sequences without padding, in place of stacked tensors."""
    remove_padding: bool = False
    """Removes the padding between a caption and its image's codes."""
    prefix: str | tuple[int, ...] = _PREFIX
    """With `remove_padding`, this text or these ids go before the caption."""
    image_marker: str | tuple[int, ...] = "<image>"
    """With `remove_padding`, this text or these ids go between the caption and the codes."""
    text_length: Annotated[int, Field(ge=3, le=MAX_TOKENS)] = 128
    """Raw text is cut or padded to this many tokens."""
    image_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """The number of tokens that are kept free for the codes of a raw picture or video. By default they fill
    the sequence up to `max_tokens`, and without that key there are none."""
    labels: bool = False
    """Gives the batch key `label` even if the recipe has no raw pictures."""
    image: Crop | None = None
    """How raw pictures are cropped. They reach the batch as `img`."""
    second_view: Crop | None = None
    """A second crop of each raw picture, which reaches the batch as `cond_img`."""
    video: ClipCrop | None = None
    """How raw videos are cropped. They reach the batch as `video`."""
    bos_id: int | None = None
    """The id of the start token. By default it is the tokenizer's."""
    eos_id: int | None = None
    """The id of the end token. By default it is the tokenizer's."""
    pad_id: int | None = None
    """The id of the padding token. By default it is the tokenizer's."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.second_view and not self.image:
            raise ValueError("second_view needs image")
        if self.pack and (self.image or self.video) and self.image_length is None:
            raise ValueError("pack needs image_length, the number of tokens of a raw picture or video")
        return self._only_with(self.remove_padding, "remove_padding", "prefix", "image_marker")
