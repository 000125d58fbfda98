"""The interface that a model family implements for ``format: transformers``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from random import Random
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch

from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import Integers, TokenKind, as_array
from dali_mm.core.render import Patches
from dali_mm.core.segments import Segment
from dali_mm.core.tokenizer import Template, Tokenizer
from dali_mm.errors import DataError, Reason
from dali_mm.formats.common.sequence import length_of
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.processor import Processor
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.chatml import chatml_template
from dali_mm.text.pieces import Piece

VIDEOS = "videos"
"""The name of the output that holds the frames of videos, if the batch keeps them apart from pictures."""

SegmentLists = Sequence[Sequence[Segment]]
"""The segments of each sample, or of each sequence, of a batch."""
_Kind = TypeVar("_Kind", bound=Segment)


def segments_in(lists: SegmentLists, kind: type[_Kind]) -> list[_Kind]:
    """Returns the segments of one kind, in order."""
    return [segment for segments in lists for segment in segments if isinstance(segment, kind)]


class Family(ABC):
    """Handles everything in which models differ: their markers, picture sizes, positions and batch keys.

    The format itself runs the chat template, packs or pads the samples, and makes the labels and the
    boundaries between samples.
    """

    name: ClassVar[str]
    """The value of ``format.family`` that selects this family."""
    model_names: ClassVar[tuple[str, ...]]
    """The values of ``model_type`` and ``processor_class`` by which a model's files name this family."""
    grounding: ClassVar[str | None] = None
    """The name of the convention in which the model writes boxes and points, or None if it has none."""
    needs_processor: ClassVar[bool] = True
    """Whether the model's processor must be there, and gives the chat template."""
    takes_video: bool = True
    """Whether the model takes videos. If not, a row with a video is skipped as unsupported."""
    media_markers: Mapping[str, str]
    """The text that the chat template writes for an ``image`` and, if the model takes one, a ``video``."""
    structural_tokens: Collection[str]
    """The control tokens that mark turns and media. A user's text may never stand for one of them."""
    chat_template: str | None = None
    """The Jinja source of a chat template that is used even if the tokenizer has one of its own."""
    default_template: Template = staticmethod(chatml_template)
    """The chat template for a model that has none."""
    start_id: int | None = None
    """The id that the processor puts before a conversation whose text does not already start with it."""
    padding_id: int
    """The id that pads the shorter sequences of a batch."""
    blank_picture: Segment
    """The smallest picture that the model takes. It has no renders, and all its pixels are equal."""
    blank_video: Segment | None = None
    """The smallest video, if the model runs its vision tower on videos apart and they cannot be pictures."""
    takes_borders: bool = True
    """Whether a packed batch may hold ``cu_seq_lens_q`` and the other keys that FlashAttention reads.

    Some models hand them to their vision tower too. Without them, the borders follow from the positions,
    which FlashAttention looks at only in a batch of one sequence.
    """
    takes_sample_indexes: ClassVar[bool] = False
    """Whether a packed batch holds ``seq_idx``, for kernels that then take only a batch of one sequence."""
    takes_levels: ClassVar[bool] = False
    """Whether ``media_entries`` takes uint8 pixels, whatever type the batch is to have."""
    patches: Patches
    """How pictures are cut into patches."""

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        """Reads the model's settings. ``options`` holds the keys of the recipe's ``format`` section."""
        self.files, self.recipe, self.options = files, recipe, options
        self.notices: list[Notice] = []

    def report(self, topic: str, message: str) -> None:
        """Adds a notice about the recipe or the model."""
        self.notices.append(Notice(topic, message))

    @classmethod
    def recognises(cls, files: ModelFiles) -> bool:
        """Returns whether the model's files name this family."""
        return files.model_name in cls.model_names

    @property
    def is_listed(self) -> bool:
        """Whether the model is one of this family's own, or else no model is named at all."""
        return self.files.model_name is None or self.recognises(self.files)

    @property
    def keeps_samples_apart(self) -> bool:
        """Whether the model is known not to let the samples of a packed sequence read each other."""
        return self.is_listed and "vision_config" in self.files.config and self.files.has_plain_attention

    @property
    def why_not_packed(self) -> str | None:
        """Says why the model cannot take this family's packed batches at all, or is None."""
        return None

    @property
    def pixel_path(self) -> str:
        """How much of the pixels the renderers make, as ``stats()`` says it."""
        return "renderer"

    @property
    def grey_level(self) -> float | None:
        """One grey level in the batch's pixels, unless the renders' own normalisation gives it."""
        return None

    def check(self, compare: Callable[[str], None]) -> None:
        """Raises ``RecipeError`` unless ``compare`` finds the processor's inputs for the family's cases."""
        compare("a picture")

    def train_on_several_ranks(self) -> None:
        """Is called if every batch must run the vision tower equally often. By default it does nothing."""
        return

    def load_processor(self) -> Processor:
        """Returns the model's processor, and takes its chat template and its start and padding ids."""
        processor = Processor(self.files, self.name, self.options)
        self.chat_template, self.start_id = processor.chat_template, processor.start_id
        self.padding_id = processor.padding_id
        return processor

    @abstractmethod
    def resume_key(self) -> dict[str, Any]:
        """Returns the settings that a saved state must agree with."""

    def parts(self, pieces: Sequence[Piece], context: LayoutContext) -> list[Piece | Segment]:
        """Returns a templated conversation with each picture and video replaced by its segments and text."""
        parts: list[Piece | Segment] = []
        if self.start_id is not None and pieces[0].value != self.start_id:
            parts.append(Piece(self.start_id, False))
        media: dict[int, Any] = {
            index: piece.value for index, piece in enumerate(pieces) if type(piece.value) in (ImageRef, Clip)
        }
        first = 0
        if media:
            for index, its_parts in zip(media, self.media_parts(media, context), strict=True):
                parts += [*pieces[first:index], *its_parts]
                first = index + 1
        return [*parts, *pieces[first:]]

    def media_parts(
        self, media: Mapping[int, ImageRef | Clip], context: LayoutContext
    ) -> Iterable[Iterable[Piece | Segment]]:
        """Yields the parts of each of a sample's media, which are given by their indexes among its pieces."""
        pictures = sum([isinstance(medium, ImageRef) for medium in media.values()])
        for index, medium in media.items():
            if isinstance(medium, ImageRef):
                yield self.picture_parts(medium, context.scale, pictures)
            else:
                yield self.video(medium, context.random(index), context.scale)

    def require_video(self) -> None:
        """Raises ``DataError`` unless the model takes videos."""
        if not self.takes_video:
            raise DataError(f"the row has a video, but {self.files.location} takes none", Reason.UNSUPPORTED)

    def picture_parts(self, image: ImageRef, scale: float, pictures: int) -> Iterable[Piece | Segment]:
        """Returns the segment of a picture, and any pieces of text that the processor puts around it.

        The picture gets about ``scale`` times its usual tokens. Its sample has ``pictures`` pictures in all.
        """
        raise NotImplementedError

    @abstractmethod
    def picture_size(self, image: ImageRef, scale: float) -> Size:
        """Returns the size to which the whole picture is resized, before any cropping, padding or tiling."""

    def video(self, clip: Clip, random: Random, scale: float) -> Iterable[Piece | Segment]:
        """Returns the segments of a video, and any pieces of text that go between its frames."""
        raise NotImplementedError

    @abstractmethod
    def token_entries(self, samples: SegmentLists, sequences: int) -> dict[str, Integers]:
        """Returns ``input_ids``, ``position_ids`` and any other entry of a packed batch's tokens.

        The samples are concatenated, and together they fill ``sequences`` sequences of equal length.
        """

    def padded_entries(
        self,
        samples: SegmentLists,
        side: Literal["left", "right"],
        *,
        has_positions: bool = False,
        multiple: int = 1,
    ) -> dict[str, Integers]:
        """Returns ``input_ids``, ``attention_mask`` and any other entry of a padded batch's tokens.

        Each sample has a sequence of its own, which is padded on ``side`` to the first ``multiple`` that
        holds the longest. As from the processor, there are no positions, so the model computes its own. With
        ``has_positions``, there are those on three axes.
        """
        lengths = np.array([length_of(sample) for sample in samples])
        is_real = np.arange(lengths.max() + -lengths.max() % multiple) < lengths[:, None]
        if side == "left":
            is_real = is_real[:, ::-1]
        entries = {}
        for key, values in self.token_entries(samples, 1).items():
            if key != "position_ids":
                entries[key] = np.full(is_real.shape, self.padding_id if key == "input_ids" else 0, np.int64)
                entries[key][is_real] = values[0]
            elif has_positions:
                entries[key] = np.zeros((3, *is_real.shape), np.int64)
                entries[key][:, is_real] = values[1:, 0]
        return entries | {"attention_mask": is_real.astype(np.int64)}

    @abstractmethod
    def media_entries(self, sequences: SegmentLists, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the batch entries for the pictures and videos among the segments of each sequence."""

    def in_one_call(
        self, sequences: Sequence[SegmentLists], pixels: Pixels, *, is_required: bool
    ) -> tuple[Sequence[SegmentLists], Pixels]:
        """Returns the samples of each sequence and their pixels, in a form that runs the vision tower once.

        Without ``is_required``, they change only if the model could not take them as they are.
        """
        return sequences, pixels

    def copies_pixels(self, sequences: int) -> bool:
        """Returns whether ``media_entries`` may read the pixels of a batch of up to so many sequences.

        Blank pictures are not counted. Putting one between real pictures always copies those.
        """
        return False

    @abstractmethod
    def plain_pipeline_patches(self) -> Patches:
        """Returns the patches of a plain pipeline. Raises ``RecipeError`` if pictures can differ in size."""

    @abstractmethod
    def processor_inputs(self, messages: list[dict[str, Any]], size: Size) -> Mapping[str, Any]:
        """Returns the entries that the model's processor makes of a conversation, or none if it has none.

        The conversation starts with a picture, which this family resizes to ``size``.
        """

    @abstractmethod
    def token_kinds(self, batch: Mapping[str, Any], sequence: int) -> Integers:
        """Returns a new array that tells whether each token is ``TokenKind`` text, picture or video."""

    def read_tokens(
        self, batch: Mapping[str, Any], sequence: int
    ) -> tuple[Integers, Integers, dict[str, Integers]]:
        """Returns each token's ``TokenKind``, its index in its sample and its positions, for a preview.

        The padding of a padded batch has the kind ``PADDING`` and the index -1.
        """
        kinds = self.token_kinds(batch, sequence)
        if "attention_mask" in batch:
            is_real = as_array(batch["attention_mask"][sequence]) == 1
            kinds[~is_real] = TokenKind.PADDING
            return kinds, np.where(is_real, is_real.cumsum() - 1, -1), {}
        positions = as_array(batch["position_ids"][..., sequence, :])
        if positions.ndim == 1:
            return kinds, positions, {"position": positions}
        return kinds, positions[0], dict(zip(("time", "row", "column"), positions[1:], strict=True))

    @abstractmethod
    def read_media(
        self, batch: Mapping[str, Any], sequences: SegmentLists, output: str
    ) -> list[torch.Tensor]:
        """Undoes ``media_entries`` for a preview: returns one output's patches, without blank pictures."""
