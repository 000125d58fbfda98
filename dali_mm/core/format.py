"""The base class of batch formats, which is all that the planner and the loader know of a format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch

from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import SequenceReadback, TokenKind, ViewReadback, as_array
from dali_mm.core.render import IMAGENET, Patches, Render
from dali_mm.core.sample import Sample, SampleId
from dali_mm.core.segments import IGNORED, PictureSegment, Segment
from dali_mm.core.step import Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.core.work import Work
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.recipe.options import Options
from dali_mm.recipe.resolved import ResolvedRecipe, without_augmentation
from dali_mm.recipe.sections import PackingOptions, WorkOptions
from dali_mm.recipe.usage import has_effect
from dali_mm.util.seeds import draws


class FormatOptions(Options):
    """The keys that stand beside a format's name in a recipe. Add yours as fields of a subclass."""

    name: str


@dataclass(frozen=True, slots=True)
class Capacity:
    """How much a batch can hold. The planner never exceeds any of these limits."""

    max_tokens: int
    """The maximum length of a sequence."""
    max_sample_tokens: int
    """The maximum length of a sample."""
    sequences: int = 1
    """The number of sequences in a batch."""
    unit: str = "tokens"
    """The unit of those lengths, as error messages name it."""
    max_images: int | None = None
    """The maximum number of pictures in a sequence, however many tiles or patches each has."""
    max_sample_images: int | None = None
    """The maximum number of pictures in a sample."""
    max_pixels: int | None = None
    """The maximum number of pixels in all pictures and video frames of a batch."""
    is_packed: bool = True
    """Whether a sequence may hold several samples."""
    groups_by_length: bool = False
    """Whether the samples of an unpacked batch are chosen to be of similar length."""
    max_padded_tokens: int | None = None
    """The maximum number of tokens in a batch that is grouped by length, including its padding."""
    reserved: int = 0
    """The tokens that the format may add to a sequence. ``max_tokens`` already leaves room for them."""
    blank_tokens: tuple[int, int] = (0, 0)
    """The tokens that the format may add to a sequence without pictures, and to one with pictures.

    The planner leaves room for them only in such a sequence, and never skips a sample for their sake.
    """
    multiple: int = 1
    """The format pads each sequence to a multiple of this length."""
    shrinks: bool = False
    """Whether a sample that is over a limit is laid out again with smaller pictures."""

    @classmethod
    def of(
        cls,
        packing: PackingOptions,
        default_tokens: int,
        *,
        reserved: int = 0,
        is_packed: bool = True,
        can_shrink: bool = False,
    ) -> "Capacity":
        """Returns the limits that a recipe's ``packing`` section sets.

        Args:
            packing: The recipe's ``packing`` section.
            default_tokens: The length of a sequence if the recipe does not set ``max_tokens``.
            reserved: The tokens of each sequence that the format keeps for itself.
            is_packed: Whether a sequence may hold several samples.
            can_shrink: Whether the trainer takes smaller pictures, so that ``too_long`` is ``shrink`` by
                default.
        """
        max_tokens = (packing.max_tokens or default_tokens) - reserved
        image_limits = [
            limit for limit in (packing.max_sample_images, packing.max_images) if limit is not None
        ]
        return cls(
            max_tokens=max_tokens,
            max_sample_tokens=min(packing.max_sample_tokens or max_tokens, max_tokens),
            sequences=packing.rows,
            max_images=packing.max_images,
            max_sample_images=min(image_limits, default=None),
            max_pixels=packing.max_pixels,
            is_packed=is_packed and packing.strategy != "padded",
            groups_by_length=packing.strategy == "padded",
            reserved=reserved,
            shrinks=packing.too_long == "shrink" if "too_long" in packing.model_fields_set else can_shrink,
        )


@dataclass(frozen=True, slots=True)
class LayoutContext:
    """What a format needs, in addition to the sample, to lay the sample out the same way every time."""

    seed: int
    sample_id: SampleId
    scale: float = 1.0
    """The share of their usual tokens that pictures and videos should get. It is below 1 only while
    ``packing.too_long: shrink`` searches for a size that fits."""
    notices: list[Notice] = field(default_factory=list)
    """A format appends to this list whatever it cannot use of a sample that it still lays out."""
    generators: list[Random] = field(default_factory=list)
    """The generators that ``random`` has returned, which tell whether the layout depends on chance."""

    def random(self, *key: object, purpose: str = "lay out") -> Random:
        """Returns a generator that depends only on the seed, the sample, its epoch and the arguments."""
        self.generators.append(draws(self.seed, purpose, *self.sample_id, *key))
        return self.generators[-1]


class Format(ABC):
    """Turns samples into the batches of one trainer.

    A subclass sets ``source_kinds``, ``uses`` and ``capacity``, and implements ``lay_out`` and ``collate``.
    Those two must depend only on their arguments and the recipe, since several threads call them and a
    resumed run calls them again.
    """

    options_type: ClassVar[type[FormatOptions]] = FormatOptions
    """The format's own recipe keys. Their values are in ``self.options``."""
    source_kinds: ClassVar[tuple[str, ...]] = ("conversations",)
    """The built-in kinds of source whose samples the format can lay out."""
    uses: tuple[str, ...] = ()
    """The recipe keys and sections that the format honours, such as ``packing.max_tokens`` or ``images``.

    A recipe that sets any other key of ``tokenizer``, ``packing``, ``views``, ``images``, ``videos``,
    ``colour``, ``dropout`` or ``outputs`` is refused, unless that key is in ``ignores``.
    """
    ignores: tuple[str, ...] = ()
    """The keys and sections that only cause a warning, so that several formats can share one recipe."""
    dataset_names: Mapping[str, str] = {}
    """The trainer's own spellings of datasets' names, by the names in lower case and without punctuation."""
    structure = ""
    """A text that spells the special tokens with which the format marks turns and media."""
    is_blank_filler_safe = True
    """Whether the trainer's loss is finite on a blank filler. If not, fillers repeat a sample by default."""
    capacity: Capacity
    """How much a batch can hold."""
    computes_with_pixels = True
    """Whether ``collate`` reads or copies pixel values. If not, it runs while they are still being
    written."""
    keeps_whole_text = False
    """Whether all text of a row becomes tokens. A text that is far too long is then refused by its start."""
    collates_turns = True
    """Whether ``collate`` may read a sample's turns. If not, most samples drop them after their layout."""
    has_blank_filler = False
    """Whether the format implements ``blank_filler``. If not, its fillers repeat a real sample."""
    takes_tools_and_regions = False
    """Whether ``lay_out`` writes tools, tool calls, reasoning, regions and names of objects. If not, a sample
    that has any of them is skipped as unsupported."""
    takes_prompts = False
    """Whether the batches are prompts for generation, so that a conversation needs no answer."""
    tokens_in_text: Collection[str] = ()
    """The control tokens that a row's text may spell. The spelling of any other is reported."""
    advice_on_spelt_tokens = ""
    """What the report of such a spelling says that the user can do."""
    pixel_path = "renderer"
    """Whether the renderer makes the pixels, makes only their ``resizes``, or decodes for a ``processor``."""
    model_work = WorkOptions()
    """The rates of the model's work. If ``uses`` covers ``packing.work``, ranks are balanced by them."""
    view_patch = 14
    """The width and height of a view are multiples of this number of pixels."""
    view_normalisation = IMAGENET
    """The normalisation that is applied to the pixels of views."""
    view_rasters: tuple[str, ...] = ()
    """The names of the rasters, such as ``sky_mask``, that ``collate`` gets with the pixels of views."""
    mixes_single_views = False
    """Whether a scene without poses may give unrelated frames. If not, all its views show one frame."""

    @property
    def needs_tokenizer(self) -> bool:
        """Whether batches hold ids that the recipe's tokenizer decides."""
        return "tokenizer" in self.uses

    @property
    def work(self) -> Work | None:
        """The rates by which ranks are given equal work, or None if they are not."""
        is_used = has_effect("packing.work", self.uses)
        return Work.of(self.recipe.packing.work, self.model_work) if is_used else None

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        options = self.options_type.parse(dict(recipe.format), "format")
        self.options: Any = without_augmentation(options) if recipe.mode == "eval" else options
        self.recipe, self.tokenizer = recipe, tokenizer
        self.notices: list[Notice] = []
        """What the format has to report about the recipe or the model."""

    @abstractmethod
    def lay_out(self, sample: Sample, context: LayoutContext) -> Sequence[Segment]:
        """Returns the sample's segments, without reading any pixel. Raise ``DataError`` to skip it."""

    @abstractmethod
    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the entries of a batch.

        Args:
            sequences: For each sequence, its samples. Each has the ``segments`` that ``lay_out`` returned.
            pixels: The rendered pictures of all those segments in order, by the name of their output.
            device: Where the batch's tensors must be.
        """

    def reads_pixels(self, pixels: Pixels) -> bool:
        """Returns whether ``collate`` has to wait until these pixels hold their values."""
        return self.computes_with_pixels and bool(pixels)

    def train_on_several_ranks(self) -> None:
        """Is called before any sample is laid out, if other ranks train the same model on other batches.

        DDP and FSDP then need every batch to run the same parts of the model. By default it does nothing.
        """
        return

    def resume_key(self) -> Mapping[str, Any]:
        """Returns the settings that a saved state must agree with. By default they are the options."""
        settings: dict[str, Any] = self.options.model_dump(mode="json", exclude={"name"})
        return settings

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch without samples or loss that still makes a model run each of its encoders.

        ``examples`` holds one sample of each source.
        """
        raise NotImplementedError

    def scene_text_tokens(self) -> int:
        """Returns the number of tokens that a scene's sample has beside its views."""
        return 0

    def view_tokens(self, size: Size) -> int:
        """Returns the number of tokens that one view adds. Formats that read scenes implement it."""
        raise RecipeError(f"format {self.options.name!r} reads scenes, so it must implement view_tokens")

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """Returns the segments that replace a ``ViewsPlaceholder``. Formats that read scenes implement it."""
        raise RecipeError(f"format {self.options.name!r} reads scenes, so it must implement view_segments")

    def plain_pipeline_patches(self) -> Patches | None:
        """Returns the patches of the format's pictures for ``build_pipeline``, or None if it has none.

        Raises ``RecipeError`` if the pictures can differ in size, since DALI's own iterator needs one shape.
        """
        raise RecipeError(
            f"format: the pictures of format {self.options.name!r} differ in size, and a plain pipeline "
            "needs them all to have one size"
        )

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads a batch's tokens back for a preview.

        By default it reads ``input_ids``, and whichever of ``labels``, ``position_ids``, ``sample_ids`` and
        ``attention_mask`` the batch has. Each must have one row for each sequence.
        """
        segments = [segment for items in sequences for item in items for segment in item.segments]
        picture_ids = [
            id_ for segment in segments if isinstance(segment, PictureSegment) for id_ in set(segment.ids)
        ]
        readbacks = []
        for index in range(len(batch.get("input_ids", ()))):
            arrays = {key: as_array(batch[key][index]) for key in _USUAL_KEYS if batch.get(key) is not None}
            ids = arrays["input_ids"]
            is_real = arrays.get("attention_mask", np.ones_like(ids)).astype(np.int64)
            samples = arrays.get("sample_ids", is_real - 1)
            kinds = np.where(np.isin(ids, picture_ids), TokenKind.PICTURE, TokenKind.TEXT)
            kinds[samples < 0] = TokenKind.PADDING
            loss = arrays.get("labels", np.full_like(ids, IGNORED)) != IGNORED
            positions = {"position": arrays["position_ids"]} if "position_ids" in arrays else {}
            readbacks.append(SequenceReadback(ids, kinds, loss, samples, np.zeros_like(ids), positions))
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Reads one output of ``collate``'s pixels back for a preview, in order and without any blanks.

        By default it reads the batch's entry of the same name.
        """
        return [batch[output]] if output in batch else []

    def read_views(self, batch: Mapping[str, Any]) -> Iterable[ViewReadback]:
        """Reads a batch's views back for a preview. Returns none if the recipe omits one of their tensors."""
        return ()


_USUAL_KEYS = ("input_ids", "attention_mask", "labels", "sample_ids", "position_ids")
