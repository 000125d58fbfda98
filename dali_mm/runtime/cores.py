"""Finds the number of CPU cores that one rank may use."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from dali_mm.runtime.ranks import has_process_group, int_from_environment

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores_of_rank() -> int:
    """Returns this process's share of the cores that it may run on, and of its container's CPU quota."""
    cores, ranks = len(os.sched_getaffinity(0)), _ranks_on_host()
    share = cores // ranks
    # torchrun under srun is one task, whose cores its ranks share.
    if "SLURM_CPUS_PER_TASK" in os.environ and ranks == _slurm_tasks():
        share = min(cores, int_from_environment("SLURM_CPUS_PER_TASK", cores))
    return max(1, math.ceil(min(share, _quota() / ranks)))


def _ranks_on_host() -> int:
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if (ranks := int_from_environment(name, 0)) > 0:
            return ranks
    if (tasks := _slurm_tasks()) > 1:
        return tasks
    # Lightning and torch.multiprocessing.spawn do not say, but they start a rank for each card at most.
    world = (
        torch.distributed.get_world_size() if has_process_group() else int_from_environment("WORLD_SIZE", 1)
    )
    return max(1, min(world, torch.cuda.device_count() or world)) if world > 1 else 1


def _slurm_tasks() -> int:
    """Returns the most tasks that srun has on one node, from a list such as ``8(x2),4``, or else 0."""
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return max(map(int, counts), default=0)


def _quota() -> float:
    """Returns the cores' worth of time that the process's control group and those above it allow."""
    quota, lines = math.inf, ["0::/"]
    with suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
                text = " ".join((_CGROUPS / controllers / folder / file).read_text() for file in files)
                allowed, period = map(int, text.split())
                quota = min(quota, allowed / period if allowed > 0 else math.inf)
    return quota
