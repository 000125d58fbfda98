"""``PackedDataset``"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from dali_mm.compat.g2vlm.attention import with_dense_masks
from dali_mm.compat.g2vlm.config import VIEW_WIDTHS, DataConfig, used_groups
from dali_mm.compat.g2vlm.status import check_ranks, data_indexes, resume_point
from dali_mm.compat.g2vlm.tokens import ScriptTokenizer
from dali_mm.errors import Error, RecipeError
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources import open_sources


class PackedDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """An endless stream of packs. Each iteration starts at ``data_status``.

    Packs are filled to ``max_num_tokens``, so ``expected_num_tokens`` is ignored, as are ``num_workers``,
    ``prefer_buffer_before``, ``max_buffer_size`` and ``interpolate_pos``. ``local_rank`` is the global rank.
    ``data_status`` is this rank's, or the list of all ranks', which may be of another world size.

    Two arguments are not among G2VLM's. ``views`` takes the keys of a recipe's ``views``, such as
    ``{"size": 224, "count": [2, 8]}``. With ``mode="eval"``, each iteration gives the rows of the groups'
    ``holdout`` once, or all rows if no group has one, and then ends.
    """

    def __init__(
        self,
        data_config: DataConfig,
        tokenizer: Any,
        special_tokens: Mapping[str, int],
        local_rank: int,
        world_size: int,
        num_workers: int,
        expected_num_tokens: int = 32768,
        max_num_tokens_per_sample: int = 16384,
        max_num_tokens: int = 36864,
        prefer_buffer_before: int = 16384,
        max_buffer_size: int = 50,
        interpolate_pos: bool = False,
        use_flex: bool = False,
        data_status: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        *,
        views: Mapping[str, Any] | None = None,
        mode: Literal["train", "eval"] = "train",
    ) -> None:
        if mode not in ("train", "eval"):
            raise RecipeError(f"mode: must be 'train' or 'eval', not {mode!r}")
        if mode == "eval" and data_status:
            raise RecipeError("data_status: validation always starts at its first row, so pass None")
        self._mode = mode
        self.data_config, self.tokenizer, self.use_flex = data_config, tokenizer, use_flex
        self.local_rank, self.world_size, self.num_workers = local_rank, world_size, num_workers
        groups = used_groups(data_config)
        self._adds_dense_masks = not use_flex and groups.keys() != {"vlm_sft"}
        patch = data_config.dino_patch_size
        self._recipe = Recipe.load(
            {
                "seed": 42,
                "fillers": "repeat",  # G2VLM's loss is NaN on views without valid depth.
                "format": {"name": "g2vlm", "patch": patch},
                "views": {"size": VIEW_WIDTHS[patch], **(views or {})},
                "tokenizer": ScriptTokenizer(tokenizer, special_tokens),
                "packing": {
                    "max_tokens": max_num_tokens,
                    "max_sample_tokens": max_num_tokens_per_sample,
                    "attention": "flex" if use_flex or self._adds_dense_masks else "dense",
                },
                "videos": groups["vlm_sft"].videos() if "vlm_sft" in groups else {},
                "sources": [group.source(kind) for kind, group in groups.items()],
            }
        )
        open_sources(self._recipe)  # A wrong path fails here, and not at the first batch.
        statuses = data_status if isinstance(data_status, Sequence) else [data_status]
        self._points = [point for status in statuses if (point := resume_point(status or {}, groups))]
        check_ranks([state for state, _ in self._points], local_rank, world_size)
        self._has_started = False

    def set_epoch(self, seed: int) -> None:
        """Seeds later iterations. Once one has run, a new seed starts the data again."""
        if self._has_started and seed != self._recipe.seed:
            self._points = []
        self._recipe = self._recipe.model_copy(update={"seed": int(seed)})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.packs()

    def packs(self, **loader_arguments: Any) -> Generator[dict[str, Any], None, None]:
        if torch.utils.data.get_worker_info() is not None:
            raise Error(
                "worker processes cannot use CUDA, so torch's DataLoader needs num_workers=0; for workers "
                "that are threads, use `from dali_mm.compat.g2vlm import DataLoader`"
            )
        self._has_started = True
        with Loader(
            self._recipe,
            mode=self._mode,
            rank=self.local_rank,
            world_size=self.world_size,
            **loader_arguments,
        ) as loader:
            if self._points:
                loader.load_state_dict([state for state, _ in self._points])
            own = (seen for state, seen in self._points if state["rank"] == self.local_rank)
            is_same_world = all(state["world_size"] == self.world_size for state, _ in self._points)
            seen = set(next(own, ()) if is_same_world else ())
            for batch in loader:
                seen.update(sample.source for sample in batch.samples)
                indexes = data_indexes(loader.state_dict(), seen)
                entries = [entry | {"data_indexes": indexes} for entry in batch["batch_data_indexes"]]
                if batch.is_filler:
                    entries = []  # Its sample is a repeat, which must not enter the script's status.
                pack = batch.to_dict() | {"batch_data_indexes": entries}
                yield with_dense_masks(pack) if self._adds_dense_masks else pack
