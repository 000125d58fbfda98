"""Turns a ``Loader`` and a rival's dataset into the same stream of deliveries."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.measuring import Delivery, keep_pages
from dali_mm import Loader
from dali_mm.runtime import supply

LEAN = {"outputs": {"pixels": "uint8"}}
OURS = ("dali-mm", "uint8", "helper", "dali-ops")
"""dali-mm as it comes, with the rivals' lean outputs, with those from a helper process, and with DALI's
graph."""


def loader_of(
    name: str, recipe: dict, lean: dict, threads: int | None = None, device: str | None = None
) -> Loader:
    if name == "helper":
        supply.BUSY_SECONDS = 0
    recipe = recipe | {"on_error": "raise"} | (lean if name in ("uint8", "helper") else {})
    render = "dali" if name == "dali-ops" else "host"
    return Loader(recipe, device=device or "cpu", render=render, num_threads=threads)


def first_batch(name: str, recipe: dict, lean: dict):
    with loader_of(name, recipe, lean) as loader:
        return next(loader)


def ours(*arguments) -> Iterator[Delivery]:
    with loader_of(*arguments) as loader:
        for batch in loader:
            yield Delivery(len(batch.get("packed_depths", batch.samples)))


def rival(
    dataset, workers: int, device: str | None = None, finish: Callable | None = None
) -> Iterator[Delivery]:
    """Runs a ``DataLoader`` out of order, so that no worker waits. ``finish`` takes a batch to the device.

    Without workers, the dataset runs in this process, and pays nothing for transport.
    """
    if not workers:
        keep_pages()
        torch.set_num_threads(1)
    batches = torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        worker_init_fn=keep_pages,
        pin_memory=device == "cuda",
        in_order=False,
    )
    for batch in batches:
        if device:
            finish(batch, device)
            if device == "cuda":
                torch.cuda.current_stream().synchronize()
        yield Delivery(batch.get("frames") or len(batch["packed_depths"]), batch["worker"])
