"""G2VLM's data configuration, and its translation into the sources of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, model_validator
from typing_extensions import Self

from dali_mm.compat.g2vlm.groups import DATASET_REGISTRY, GroupEntry
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import Options, unknown
from dali_mm.recipe.sections import Count, ImageOptions
from dali_mm.recipe.sources import SourceEntry

DATASET_INFO: dict[str, dict[str, dict[str, Any]]] = {kind: {} for kind in DATASET_REGISTRY}
"""The paths of each dataset. The training script fills in ``DATASET_INFO[kind][name]``."""

VIEW_WIDTHS = {14: 518, 16: 512}
"""G2VLM's view width in pixels for each patch size. DINOv2 has patches of 14 pixels, and DINOv3 of 16."""


@dataclass
class DataConfig:
    """G2VLM's data configuration. Only ``grouped_datasets`` and ``dino_patch_size`` have an effect.

    None of G2VLM's three kinds of dataset enables dropout. Pass all arguments after the fourth by name,
    because ``max_latent_size`` is the fifth in G2VLM's class and the last in this one.
    """

    grouped_datasets: Mapping[str, Mapping[str, Any]]
    text_cond_dropout_prob: float = 0.1
    vit_cond_dropout_prob: float = 0.4
    dino_cond_dropout_prob: float = 0.4
    vit_patch_size: int = 14
    dino_patch_size: int = 14
    vit_max_num_patch_per_side: int = 70
    dino_max_num_patch_per_side: int = 37
    max_latent_size: int = 32


class _FrameSampler(Options):
    max_num_frames: int = -1
    """The maximum number of frames that are taken from a video. If it is not above 0, `min_num_frames` is
    used."""
    min_num_frames: Count = 8
    """The minimum number of frames that are taken from a video."""
    sample: Literal["rand", "middle"] = "rand"
    """`rand` takes a random frame from each equal period of a video, and `middle` takes evenly spaced
    frames."""


class _VitTransform(Options):
    image_size_h: Count
    """The height to which pictures are resized, in pixels."""
    image_size_w: Count
    """The width to which pictures are resized, in pixels."""
    image_stride: Literal[14] = 14
    """The patch size in pixels. Only 14 is supported."""
    max_pixels: Count = ImageOptions().max_pixels
    """The maximum area of a resized picture, in pixels."""


class GroupConfig(Options):
    """One entry of G2VLM's ``grouped_datasets``, which becomes one source of the recipe."""

    dataset_names: Annotated[tuple[str, ...], Field(min_length=1)]
    """The datasets of the group, by their names in ``DATASET_INFO``."""
    num_used_data: tuple[NonNegativeInt, ...]
    """The number of rows to use from each dataset. For ``recon_then_und``, it is the number of Parquet
    files."""
    is_mandatory: bool = False
    """Whether every pack is planned with a sample of this group."""
    weight: Annotated[float, Field(ge=0)] = 0
    """The group's share of the samples is proportional to its weight."""
    holdout: Any = None
    """The ``holdout`` of the group's source, which is validated there. G2VLM itself does not have this
    key."""
    resume_data_status: bool = True
    """Whether the group resumes from ``data_status``. If not, it starts again at its first row."""
    shuffle_lines: bool = False
    """Whether ``num_used_data`` takes a random subset of a dataset's rows instead of the first rows."""
    shuffle_seed: int = 0
    """The seed of the random subset that ``shuffle_lines`` takes."""
    frame_sampler_args: _FrameSampler = _FrameSampler()
    """How frames are taken from videos. Only the group ``vlm_sft`` uses this key."""
    vit_image_transform_args: _VitTransform | None = None
    """The size of the group's pictures."""
    dino_image_transform_args: dict[str, Any] | None = None
    """This key is accepted, but has no effect."""

    @model_validator(mode="after")
    def _lists_are_parallel(self) -> Self:
        if len(self.dataset_names) != len(self.num_used_data):
            raise ValueError("dataset_names and num_used_data must be equally long")
        return self

    def source(self, kind: str) -> SourceEntry:
        """Returns the entry of a recipe's ``sources`` for this group."""
        transform = self.vit_image_transform_args
        images = None
        if transform:
            size = (transform.image_size_h, transform.image_size_w)
            images = {"size": size, "max_pixels": transform.max_pixels}
        keys = {
            "name": kind,
            "kind": f"g2vlm {kind}",
            "path": ".",
            "weight": self.weight,
            "mandatory": self.is_mandatory,
            "holdout": self.holdout,
            "datasets": [
                _dataset_options(kind, *pair)
                for pair in zip(self.dataset_names, self.num_used_data, strict=True)
            ],
            "shuffle_seed": self.shuffle_seed if self.shuffle_lines else None,
            "images": images,
        }
        return GroupEntry.parse(keys, f"grouped_datasets.{kind}")

    def videos(self) -> dict[str, Any]:
        """Returns the recipe's ``videos`` section for this group's ``frame_sampler_args``."""
        sampler = self.frame_sampler_args
        max_frames = sampler.max_num_frames if sampler.max_num_frames > 0 else sampler.min_num_frames
        sampling = "random" if sampler.sample == "rand" else "even"
        return {
            "fps": None,
            "frames": (min(sampler.min_num_frames, max_frames), max_frames),
            "sampling": sampling,
        }


def used_groups(config: DataConfig) -> dict[str, GroupConfig]:
    """Validates the configuration, and returns the groups that have a weight or are mandatory, by kind."""
    if config.vit_patch_size != 14:
        raise RecipeError(
            f"vit_patch_size: only 14 is supported, not {config.vit_patch_size}; if this was meant for "
            "max_latent_size, pass DataConfig's arguments by name"
        )
    if config.dino_patch_size not in VIEW_WIDTHS:
        raise RecipeError(f"dino_patch_size: must be 14 or 16, not {config.dino_patch_size}")
    groups = {}
    for kind, entry in config.grouped_datasets.items():
        if kind not in DATASET_REGISTRY:
            raise RecipeError(f"grouped_datasets: {unknown('kind', kind, DATASET_REGISTRY)}")
        groups[kind] = GroupConfig.parse(entry, f"grouped_datasets.{kind}")
    if not any(group.weight for group in groups.values()):
        raise RecipeError("grouped_datasets: some group needs a weight above 0")
    return {kind: group for kind, group in groups.items() if group.weight or group.is_mandatory}


def _dataset_options(kind: str, name: str, num_used: int) -> dict[str, Any]:
    info = DATASET_INFO.get(kind, {}).get(name)
    if info is None:
        raise RecipeError(
            f"DATASET_INFO[{kind!r}] has no {name!r}; add its paths before building the dataset"
        )
    return {"name": name, "used": num_used, "depth_scale": info.get("depth_scale")} | {
        key: info.get(key) or None for key in ("data_dir", "jsonl_path", "parquet_info_path")
    }
