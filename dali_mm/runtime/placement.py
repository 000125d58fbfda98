"""Works out a loader's rank, device, renderer and threads from its arguments and torchrun's variables."""

import ctypes
import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed
from torch.utils.data import get_worker_info
from typing_extensions import Self

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.runtime.cores import cores_of_rank
from dali_mm.runtime.ranks import int_from_environment, require_int, resolve_ranks

_RENDERERS = ("auto", "dali", "host")
DEFAULT_RENDERERS = {"cpu": "host", "cuda": "dali"}
_MAX_DEFAULT_THREADS = 32


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a loader runs: its rank in the job, its device, its renderer and its number of threads."""

    rank: int
    world_size: int
    device: torch.device
    render: str
    threads: int
    peers: tuple[int, ...] = ()
    """The processes of the job that build the same loader, with this one. It is empty if they are unknown."""
    group: Any = None
    """A process group that holds every data-parallel rank, or None for the default group."""
    may_fall_back: bool = False
    """Whether the host kernels take over if DALI's operators fail."""

    @classmethod
    def resolve(
        cls,
        device: str | torch.device,
        render: str,
        rank: int | None,
        world_size: int | None,
        threads: int | None,
        group: Any = None,
    ) -> Self:
        """Checks a loader's arguments, and fills in those that are None or ``auto``."""
        ranks = resolve_ranks(rank, world_size, group)
        if threads is None:
            threads = min(cores_of_rank(), _MAX_DEFAULT_THREADS)
        require_int("num_threads", threads, 1)
        if render not in _RENDERERS:
            raise RecipeError(f"render: {unknown('renderer', render, _RENDERERS)}")
        resolved_device = resolve_device(device)
        renderer = DEFAULT_RENDERERS[resolved_device.type] if render == "auto" else render
        place = ranks.rank, ranks.world_size, resolved_device
        return cls(*place, renderer, threads, ranks.peers, ranks.group, may_fall_back=render == "auto")

    @property
    def is_grouped(self) -> bool:
        """Whether there are several data-parallel ranks, and a process group holds them all."""
        return self.world_size > 1 and bool(self.peers)

    def refuse_duplicating_workers(self) -> None:
        """Raises ``RecipeError`` in one of several ``DataLoader`` workers, unless each has its own rank."""
        worker = get_worker_info()
        if worker is None or worker.num_workers == 1:
            return
        processes, remainder = divmod(self.world_size, worker.num_workers)
        if remainder or worker.id not in (self.rank % worker.num_workers, self.rank // processes):
            raise RecipeError(
                f"a loader is being built in each of {worker.num_workers} DataLoader workers, so every batch "
                "would come several times. Iterate over it in the main process, since it has threads of its "
                "own, or give each worker a rank: rank * num_workers + worker.id of world_size * num_workers"
            )

    def gathered(self, value: Any, group: torch.distributed.ProcessGroup | None = None) -> list[Any]:
        """Returns the value of every rank of a process group, which all of them must call this for.

        The default is the loader's own group. Without any process group, the list holds only this value.
        """
        group = group or self.group
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return [value]
        values, device = [value] * torch.distributed.get_world_size(group), self._device_of(group)
        # NCCL would use the current device, which is the first card unless the script has set another.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            torch.distributed.all_gather_object(values, value, group)
        return values

    def max_over_ranks(self, *values: int) -> list[int]:
        """Returns the maximum of each value over all ranks, or the values themselves without a process group.

        All ranks of the group must call this.
        """
        if not self.is_grouped:
            return list(values)
        maxima = torch.tensor(values, device=self._device_of(self.group))
        torch.distributed.all_reduce(maxima, torch.distributed.ReduceOp.MAX, self.group)
        return maxima.tolist()

    def _device_of(self, group: torch.distributed.ProcessGroup | None) -> torch.device:
        """Returns the device for a group's collective operations: the CPU, or else this rank's card."""
        if "cpu" in torch.distributed.get_backend_config(group):
            return torch.device("cpu")
        return self.device if self.device.type == "cuda" else resolve_device("cuda")


def why_no_gpu() -> str:
    """Explains why no CUDA device is available."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible!r}"
    try:
        ctypes.CDLL("libcuda.so.1")
        torch.cuda.init()
    except OSError:
        return "no NVIDIA driver is installed (libcuda.so.1 is not found)"
    except RuntimeError as error:
        return f"CUDA does not start: {str(error).partition('. ')[0]}"
    return "torch finds no usable CUDA device"


@cache
def _warn_of_the_cpu() -> None:
    logging.getLogger("dali_mm").warning(
        "batches are made on the CPU, because %s; pass device='cpu' to silence this warning", why_no_gpu()
    )


def resolve_device(requested: str | torch.device) -> torch.device:
    """Returns the device that a loader's argument names. Without a number, the card is the trainer's."""
    if requested == "auto":
        requested = "cuda" if torch.cuda.is_available() else "cpu"
        if requested == "cpu":
            _warn_of_the_cpu()
    kind, _, number = str(requested).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise RecipeError(f"device: {unknown('device', str(requested), ('auto', 'cpu', 'cuda', 'cuda:0'))}")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RecipeError(f"device: {str(requested)!r} was asked for, but {why_no_gpu()}")
    count = torch.cuda.device_count()
    # A card other than the first is current only if the trainer has chosen it. A launcher that shows each
    # process only its own card still numbers LOCAL_RANK across the host.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = int(number) if number else chosen or int_from_environment("LOCAL_RANK", 0) % count
    if index >= count:
        raise RecipeError(f"device: there is no {str(requested)!r}; torch finds {count} CUDA devices")
    return torch.device("cuda", index)
