"""Works out which share of the rows a process reads, and which processes it trains with."""

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown

_DATA_DIMENSIONS = (
    *(
        "dp",
        "dp_replicate",
        "dp_shard",
        "data_parallel",
        "data",
        "batch",
        "ddp",
        "fsdp",
        "replicate",
        "shard",
    ),
)
"""The names that trainers give to the dimensions of a mesh along which the batches differ."""
_PIPELINE_DIMENSIONS = ("pp", "pipeline_parallel")
_MODEL_DIMENSIONS = ("tp", "tensor_parallel", "cp", "context_parallel", "sp", *_PIPELINE_DIMENSIONS)
"""The names of those along which the processes share one batch."""


@dataclass(frozen=True, slots=True)
class Ranks:
    """A loader's data-parallel rank, and the processes that build the same loader."""

    rank: int
    world_size: int
    peers: tuple[int, ...] = ()
    """The numbers of those processes in the job, with this one. It is empty if they are not known."""
    group: Any = None
    """A process group that holds every data-parallel rank, or None for the default group."""


def has_process_group() -> bool:
    """Returns whether the default process group can be used. A forked worker must not use its parent's."""
    return dist.is_available() and dist.is_initialized() and get_worker_info() is None


def resolve_ranks(rank: int | None, world_size: int | None, group: Any = None) -> Ranks:
    """Returns the ranks that a loader's arguments give.

    They default to those of the default process group, or else to ``RANK`` and ``WORLD_SIZE``.
    """
    if group is not None:
        if (rank, world_size) != (None, None):
            raise RecipeError("group: it gives the rank and the world size, so do not pass those as well")
        if isinstance(group, dist.ProcessGroup):
            return Ranks(group.rank(), group.size(), tuple(dist.get_process_group_ranks(group)), group)
        return _of_mesh(group)
    has_group = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if has_group else int_from_environment("WORLD_SIZE", 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None:
        if not has_group and "RANK" not in os.environ:
            raise RecipeError(
                f"rank: needed with a world_size of {world_size}; pass rank or set the RANK variable"
            )
        rank = dist.get_rank() if has_group else int_from_environment("RANK", 0)
    require_int("world_size", world_size, 1)
    require_int("rank", rank, 0)
    if rank >= world_size:
        raise RecipeError(f"rank: must be below the world_size of {world_size}, not {rank}")
    matches_group = has_process_group() and (rank, world_size) == (dist.get_rank(), dist.get_world_size())
    return Ranks(rank, world_size, tuple(range(world_size)) if matches_group else ())


def _of_mesh(mesh: Any) -> Ranks:
    if not hasattr(mesh, "mesh_dim_names"):
        raise RecipeError(f"group: must be a DeviceMesh or a process group of this process, not {mesh!r:.60}")
    names = mesh.mesh_dim_names or ("dp",)
    if len(names) != mesh.ndim:
        raise RecipeError("group: the mesh's dimensions have no names, so pass its data-parallel group")
    if (place := mesh.get_coordinate()) is None:
        raise RecipeError("group: this process is not in the mesh")
    rank, world_size, data_axes = 0, 1, []
    for axis, name in enumerate(names):
        if name in _DATA_DIMENSIONS:
            rank, world_size = rank * mesh.size(axis) + place[axis], world_size * mesh.size(axis)
            data_axes.append(axis)
        elif name not in _MODEL_DIMENSIONS and mesh.size(axis) > 1:
            cause = unknown("dimension", name, (*_DATA_DIMENSIONS, *_MODEL_DIMENSIONS))
            raise RecipeError(f"group: {cause}. Pass the data-parallel group, as in mesh.get_group(name)")
    # Some stages of a pipeline may build no loader, so only those of this stage are waited for.
    stage = tuple(
        at if name in _PIPELINE_DIMENSIONS else slice(None) for name, at in zip(names, place, strict=True)
    )
    group = mesh.get_group(data_axes[0]) if len(data_axes) == 1 else None
    return Ranks(rank, world_size, tuple(mesh.mesh[stage].flatten().tolist()), group)


def require_int(name: str, value: object, least: int) -> None:
    """Raises a ``RecipeError`` that names the argument unless ``value`` is an integer from ``least`` up."""
    if not isinstance(value, int) or value < least:
        raise RecipeError(f"{name}: must be a whole number from {least} up, not {value!r}")


def int_from_environment(name: str, default: int) -> int:
    """Returns the whole number in an environment variable, or the default if it is not set."""
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise RecipeError(f"{name}: must be a whole number, not {os.environ[name]!r}") from None
