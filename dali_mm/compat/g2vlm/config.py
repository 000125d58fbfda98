"""G2VLM's configuration, and the sources of the recipe that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, model_validator
from typing_extensions import Self

from dali_mm.compat.g2vlm.groups import DATASET_REGISTRY
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import Options, unknown
from dali_mm.recipe.sections import Count, ImageOptions

DATASET_INFO: dict[str, dict[str, dict[str, Any]]] = {kind: {} for kind in DATASET_REGISTRY}
"""Where each dataset lies: ``DATASET_INFO[kind][name]`` is for the script to fill in."""

VIEW_WIDTHS = {14: 518, 16: 512}
"""G2VLM's width of a view for each patch size, those of DINOv2 and DINOv3."""


@dataclass
class DataConfig:
    """G2VLM's data configuration, of which ``grouped_datasets`` and ``dino_patch_size`` have an effect.

    None of G2VLM's three kinds of dataset enables dropout. Pass all arguments after the fourth by name:
    ``max_latent_size`` is the fifth in G2VLM's class and the last in this one.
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
    min_num_frames: Count = 8
    sample: Literal["rand", "middle"] = "rand"


class _VitTransform(Options):
    image_size_h: Count
    image_size_w: Count
    image_stride: Literal[14] = 14
    max_pixels: Count = ImageOptions().max_pixels


class GroupConfig(Options):
    dataset_names: Annotated[tuple[str, ...], Field(min_length=1)]
    num_used_data: tuple[NonNegativeInt, ...]
    is_mandatory: bool = False
    weight: Annotated[float, Field(ge=0)] = 0
    holdout: Any = None
    """Not among G2VLM's keys. It is a source's ``holdout``, and is checked as that."""
    resume_data_status: bool = True
    shuffle_lines: bool = False
    shuffle_seed: int = 0
    frame_sampler_args: _FrameSampler = _FrameSampler()
    vit_image_transform_args: _VitTransform | None = None
    dino_image_transform_args: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _lists_are_parallel(self) -> Self:
        if len(self.dataset_names) != len(self.num_used_data):
            raise ValueError("dataset_names and num_used_data must be equally long")
        return self

    def source(self, kind: str) -> dict[str, Any]:
        vit = self.vit_image_transform_args
        return {
            "name": kind,
            "kind": f"g2vlm {kind}",
            "path": ".",
            "weight": self.weight,
            "mandatory": self.is_mandatory,
            "holdout": self.holdout,
            "datasets": [
                _dataset(kind, *pair) for pair in zip(self.dataset_names, self.num_used_data, strict=True)
            ],
            "shuffle_seed": self.shuffle_seed if self.shuffle_lines else None,
            "images": vit and {"size": (vit.image_size_h, vit.image_size_w), "max_pixels": vit.max_pixels},
        }

    def videos(self) -> dict[str, Any]:
        sampler = self.frame_sampler_args
        most = sampler.max_num_frames if sampler.max_num_frames > 0 else sampler.min_num_frames
        sampling = "random" if sampler.sample == "rand" else "even"
        return {"fps": None, "frames": (min(sampler.min_num_frames, most), most), "sampling": sampling}


def used_groups(config: DataConfig) -> dict[str, GroupConfig]:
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


def _dataset(kind: str, name: str, used: int) -> dict[str, Any]:
    info = DATASET_INFO.get(kind, {}).get(name)
    if info is None:
        raise RecipeError(
            f"DATASET_INFO[{kind!r}] has no {name!r}; add its paths before building the dataset"
        )
    return {"name": name, "used": used, "depth_scale": info.get("depth_scale")} | {
        key: info.get(key) or None for key in ("data_dir", "jsonl_path", "parquet_info_path")
    }
