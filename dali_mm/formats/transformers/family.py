"""The interface that a model family implements for ``format: transformers``."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from random import Random
from typing import Any, ClassVar

import torch

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import Integers
from dali_mm.core.render import Patches
from dali_mm.core.segments import Segment
from dali_mm.core.tokenizer import Template, Tokenizer
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.recipe.recipe import Recipe
from dali_mm.text.chat import Piece


class Family(ABC):
    """Handles everything in which models differ: their markers, picture sizes, positions and batch keys.

    The format itself runs the chat template, packs the samples, and makes the labels and the boundaries
    between samples.
    """

    model_names: ClassVar[tuple[str, ...]]
    """The values of ``model_type`` and ``processor_class`` by which a model's files name this family."""
    media_markers: Mapping[str, str]
    """The text that the chat template writes for an ``image`` and for a ``video``."""
    structural_tokens: Collection[str]
    """The control tokens that mark turns and media. A user's text may never stand for one of them."""
    default_template: Template
    """The chat template for a model that has none."""
    padding_id: int
    """The id that pads the shorter sequences of a batch."""
    blank_picture: Segment
    """The smallest picture that the model takes. It has no renders, and its pixels are zeros."""
    patches: Patches
    """How pictures are cut into patches."""

    @abstractmethod
    def __init__(self, files: ModelFiles, recipe: Recipe, tokenizer: Tokenizer, options: Any) -> None:
        """Reads the model's settings. ``options`` holds the keys of the recipe's ``format`` section."""

    @abstractmethod
    def resume_key(self) -> dict[str, Any]:
        """Returns the settings that a saved state must agree with."""

    @abstractmethod
    def picture(self, image: ImageRef, scale: float) -> Segment:
        """Returns the segment of a picture, with about ``scale`` times its usual number of tokens."""

    @abstractmethod
    def video(self, clip: Clip, random: Random, scale: float) -> Iterable[Piece | Segment]:
        """Returns the segments of a video, and any pieces of text that go between its frames."""

    @abstractmethod
    def token_entries(self, samples: Sequence[Sequence[Segment]], sequences: int) -> dict[str, Integers]:
        """Returns ``input_ids``, the positions and any other entry that has a value for each token.

        The samples are concatenated, and together they fill ``sequences`` sequences of equal length.
        """

    @abstractmethod
    def pixel_entries(
        self, segments: Sequence[Segment], pixels: Pixels, device: torch.device
    ) -> dict[str, Any]:
        """Returns the batch entries for the pictures and videos among the segments."""

    @abstractmethod
    def read_tokens(
        self, batch: Mapping[str, Any], sequence: int
    ) -> tuple[Integers, Integers, dict[str, Integers]]:
        """Returns each token's ``TokenKind``, its index in its sample and its positions, for a preview."""

    @abstractmethod
    def read_pixels(self, batch: Mapping[str, Any], output: str) -> list[torch.Tensor]:
        """Reads one output's pixels back for a preview, without any blank pictures."""
