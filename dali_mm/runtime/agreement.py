"""Makes sure that the ranks of a process group build their loaders from the same recipe, seed and data.

The ranks meet in the group's key-value store, not in a collective operation. A collective would hang a job in
which only one rank builds some loader, and would start NCCL before the trainer has chosen its device.
"""

import json
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import PrefixStore, get_rank  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _get_default_store

from dali_mm.errors import RecipeError
from dali_mm.plan.checkpoint.key import ResumeKey, listed
from dali_mm.util.seeds import digest

WAIT_SECONDS = 30.0
"""A rank goes on after this long. A rank that comes later still compares itself with the first."""
_POLL_SECONDS = 0.02


def job_store(subject: str) -> Any:
    """Returns the part of the default process group's store that dali-mm uses for one subject."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # torchrun may keep the store across them.
    return PrefixStore(f"dali_mm/{restarts}/{subject}", _get_default_store())


def require_agreement(key: ResumeKey, mode: str, peers: Sequence[int]) -> None:
    """Raises ``RecipeError`` on every rank if their resume keys differ, and names what differs.

    The loaders of each ``mode`` are compared in the order in which each rank builds them. A process
    waits for its ``peers``, but it compares itself with the first process of the whole job.
    """
    store, rank, world_size = job_store(mode), get_rank(), len(peers)
    meeting = store.add(f"meetings/{rank}", 1)
    while store.add(f"{meeting}/cancelled", 0):
        meeting = store.add(f"meetings/{rank}", 1)
    own = json.dumps([rank, key.run, key.sources])
    first_rank, run, sources = json.loads(store.compare_set(f"{meeting}/first", "", own))
    if differences := key.differences(run, sources):
        places = f"on rank {first_rank}", f"on rank {rank}"
        store.set(f"{meeting}/message", listed([difference.between(*places) for difference in differences]))
        store.add(f"{meeting}/differing", 1)

    arrivals = f"{meeting}/arrived/{min(peers)}"
    arrived, deadline = store.add(arrivals, 1), time.monotonic() + WAIT_SECONDS
    while arrived < world_size and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        arrived = store.add(arrivals, 0)
    if store.add(f"{meeting}/differing", 0):
        raise RecipeError(
            f"the ranks differ, so they would repeat some rows and lose others: "
            f"{store.get(f'{meeting}/message').decode()}. Give all ranks the same recipe, seed and data; the "
            "loader divides the rows among them. A loader that only one rank reads needs world_size=1"
        )
    is_repeat = store.add(f"built/{digest(own):x}", 1) > 1
    if arrived < world_size:
        if is_repeat:  # This rank may have built one loader more than the others, as for a preview.
            store.add(f"{meeting}/cancelled", 1)
        logging.getLogger("dali_mm").warning(
            "only %d of %d ranks have built this loader after %d seconds. This rank reads only its share of "
            "the rows; a loader that is to read them all needs world_size=1",
            *(arrived, world_size, WAIT_SECONDS),
        )
