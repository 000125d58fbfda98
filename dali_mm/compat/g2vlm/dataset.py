"""A replacement for G2VLM's ``PackedDataset``, built on a ``Loader``."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from dali_mm.compat.g2vlm.attention import with_dense_masks
from dali_mm.compat.g2vlm.config import VIEW_WIDTHS, DataConfig, used_groups
from dali_mm.compat.g2vlm.status import adapted_state, check_ranks, data_indexes, resume_point
from dali_mm.compat.g2vlm.tokens import ScriptTokenizer
from dali_mm.errors import Error, RecipeError
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources.open import open_sources, resolve


class PackedDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Replaces G2VLM's ``PackedDataset``. It is an endless stream of packs, each of which is a whole batch.

    Packs are filled to ``max_num_tokens``, so ``expected_num_tokens`` is ignored, as are ``num_workers``,
    ``prefer_buffer_before``, ``max_buffer_size`` and ``interpolate_pos``. ``local_rank`` is the global rank.

    Each iteration starts at ``data_status``. That is either this rank's status, or the list of all ranks'
    statuses. The list may come from a run with another world size.

    G2VLM's class lacks the last two arguments. ``views`` takes the keys of a recipe's ``views``, such as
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
        self._groups = groups = used_groups(data_config)
        self._adds_dense_masks = not use_flex and groups.keys() != {"vlm_sft"}
        patch = data_config.dino_patch_size
        self._recipe = Recipe.load(
            {
                "seed": 42,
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
        open_sources(resolve(self._recipe))  # This makes a wrong path fail now, and not at the first batch.
        statuses = data_status if isinstance(data_status, Sequence) else [data_status]
        points = [resume_point(status or {}, groups) for status in statuses]
        self._resume_points = [point for point in points if point]
        check_ranks([point.state for point in self._resume_points], local_rank, world_size)
        self._has_started = False

    def set_epoch(self, seed: int) -> None:
        """Sets the seed of later iterations.

        If an iteration has already run, a new seed also discards ``data_status`` and starts the data again.
        """
        if self._has_started and seed != self._recipe.seed:
            self._resume_points = []
        self._recipe = self._recipe.model_copy(update={"seed": int(seed)})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.packs()

    def packs(self, **loader_arguments: Any) -> Generator[dict[str, Any], None, None]:
        """Yields the packs of a new ``Loader``, to which the keyword arguments are passed."""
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
            if self._resume_points:
                new_state = loader.state_dict()
                loader.load_state_dict(
                    [adapted_state(point, self._groups, new_state) for point in self._resume_points]
                )
            saved_groups = (
                point.groups_seen for point in self._resume_points if point.state.rank == self.local_rank
            )
            is_same_world = all(point.state.world_size == self.world_size for point in self._resume_points)
            groups_seen = set(next(saved_groups, ()) if is_same_world else ())
            for batch in loader:
                groups_seen.update(sample.source for sample in batch.samples)
                indexes = data_indexes(loader.state_dict(), groups_seen)
                entries = [entry | {"data_indexes": indexes} for entry in batch["batch_data_indexes"]]
                if batch.is_filler:
                    # A filler's sample is a repeat, which must not enter the script's data_status.
                    entries = []
                pack = batch.to_dict() | {"batch_data_indexes": entries}
                yield with_dense_masks(pack) if self._adds_dense_masks else pack
