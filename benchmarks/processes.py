"""What the training process spends on a sample beside the helper, and what forks gain on all cores."""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
from nvidia.dali import backend

from benchmarks.contenders import LEAN, loader_of
from benchmarks.measuring import forked, hardware
from benchmarks.workloads import TITLES, Workloads, add_input_options
from dali_mm.runtime import supply

WORKLOADS = ("text", "long-text", "jpeg-224", "jpeg-640", "small-scenes", "scenes")
ROUNDS, SECONDS = 3, 2.5
WITHOUT_THE_GIL = [
    (torch.Tensor, "copy_"),
    (torch.Tensor, "to"),
    (backend.Pipeline, "Run"),
    (backend.Pipeline, "ShareOutputs"),
]


def per_unit(loader, take: Callable, clock: Callable[[], float], warm_up: float) -> float:
    """Returns the seconds of that clock for a sample, or for a view of a scene."""
    marks = []
    for seconds in (warm_up, SECONDS):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            take(loader)
        marks.append((clock(), loader.stats()["views"] or loader.stats()["samples"]))
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def own_seconds(name: str, recipe: dict) -> float:
    """The CPU time of ``next`` and of the thread that receives, without DALI's runs and torch's copies."""
    supply.BUSY_SECONDS, total = 0, [0.0]

    def counted(function: Callable, sign: int) -> Callable:
        def call(*arguments, **named):
            started, result = time.thread_time(), function(*arguments, **named)
            total[0] += sign * (time.thread_time() - started)
            return result

        return call

    def clock() -> float:
        (thread,) = (one for one in threading.enumerate() if one.name == "dali-mm render")
        return total[0] + time.clock_gettime(time.pthread_getcpuclockid(thread.ident))

    for owner, attribute in WITHOUT_THE_GIL:
        setattr(owner, attribute, counted(getattr(owner, attribute), -1))
    with loader_of(name, recipe, LEAN, 1) as loader:
        next(loader)
        return per_unit(loader, counted(next, 1), clock, 1)


def rate(recipe: dict, forks: bool) -> float:
    os.environ["DALI_MM_PROCESSES"] = str(int(forks))
    with loader_of("uint8", recipe, LEAN) as loader:
        return 1 / per_unit(loader, next, time.perf_counter, 2 * supply.WATCHED_SECONDS)


def cell(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    options = parser.parse_args()
    titles = "Workload", "Host kernels, ms", "DALI's operators, ms", "A second", "Over threads alone"
    print(f"{hardware()}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as scratch:
        workloads = Workloads(Path(scratch), options)
        for name in WORKLOADS:
            with redirect_stdout(sys.stderr):
                recipe = workloads.open(name).recipe
            cells = [
                cell([1000 * forked(own_seconds, who, recipe) for _ in range(ROUNDS)])
                for who in ("dali-mm", "dali-ops")
            ]
            rates = [(forked(rate, recipe, True), forked(rate, recipe, False)) for _ in range(ROUNDS)]
            cells += f"{statistics.median(one for one, _ in rates):,.0f}", cell([a / b for a, b in rates])
            print(f"| {TITLES[name]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
