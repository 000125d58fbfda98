"""Frames a second and peak memory of dali-mm and of a loader like G2VLM's, on the same files and cores.

Each contender runs in a process of its own, forked after the imports that they share. Its clock starts at
a batch that it delivers, so start-up and compiling are left out for all alike.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import g2vlm_loader
import psutil

from dali_mm import Error, Loader, Recipe
from dali_mm.demo.dataset import write_dataset
from dali_mm.sources import open_sources

FULL = {"packing": {"max_tokens": 36864}, "views": {"size": 518, "count": [2, 24], "aspect": [0.5, 1.2]}}
# A few packs cannot average over shapes, so all are 16 views of the mean aspect.
QUICK = {"packing": {"max_tokens": 18800}, "views": {"size": 518, "count": [8, 8], "aspect": [0.85, 0.85]}}
CONTENDERS = ("dali-mm", "g2vlm", "dali-ops")
MEMORY_INTERVAL = 0.2
WARM_UP_SECONDS = 0.7
FORK = multiprocessing.get_context("fork")


def deliveries(contender: str, recipe: dict, cores: int) -> Iterator[tuple[int, int]]:
    """For each batch: which of the contender's independent producers made it, and its frames."""
    if contender == "g2vlm":
        (source,) = open_sources(Recipe.load(recipe)).values()
        scenes = [source.sample(row).geometry.frames for row in range(len(source))]
        files = [[g2vlm_loader.frame_files(frames[i]) for i in range(len(frames))] for frames in scenes]
        for pack in g2vlm_loader.data_loader(files, recipe, cores):
            yield pack["worker"], len(pack["packed_depths"])
    else:
        render = "host" if contender == "dali-mm" else "dali"
        with Loader(recipe, device="cpu", render=render, num_threads=cores) as loader:
            for batch in loader:
                yield 0, len(batch.packed_depths)


def frames_per_second(
    batches: Iterator[tuple[int, int]], producers: int, warm_up: float, seconds: float
) -> float:
    """The sum over producers, each timed between two of its own batches, so none has one half made."""
    began, first, last, counts = {}, {}, {}, defaultdict(list)
    for producer, count in batches:
        last[producer] = time.perf_counter()
        if producer in first:
            counts[producer].append(count)
        elif last[producer] - began.setdefault(producer, last[producer]) >= warm_up:
            first[producer] = last[producer]
        if sum(len(counts[p]) >= 2 and last[p] - first[p] >= seconds for p in first) == producers:
            return sum(sum(counts[p]) / (last[p] - first[p]) for p in first)
    raise RuntimeError("a contender stopped")


def start(function, *arguments):
    """Runs a function in a fork. Gives the process, and the pipe on which its result arrives."""
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    return process, receiver


def finish(process, receiver):
    try:
        return receiver.recv()
    except EOFError:
        sys.exit("a part of the benchmark failed; its error is above")
    finally:
        process.join()


def measure(contender: str, recipe: dict, cores: int, seconds: float) -> tuple[float, float]:
    """Frames a second, and peak MiB.

    Memory is the proportional set size of all our processes, in which a shared page counts once. Reading it
    stalls them, so it is read only when their resident size, which is free to read, reaches a new height.
    """
    batches = deliveries(contender, recipe, cores)  # Held to the fork's end, which then waits for no worker.
    # The baseline keeps nothing from pack to pack, so one pack warms it. Ours first grow their buffer pools.
    producers, warm_up = (cores, 0) if contender == "g2vlm" else (1, WARM_UP_SECONDS)
    process, receiver = start(frames_per_second, batches, producers, warm_up, seconds)
    height = peak = 0
    while not receiver.poll(MEMORY_INTERVAL):
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            if (resident := sum(one.memory_info().rss for one in family)) > 1.02 * height:
                height, peak = resident, max(peak, sum(one.memory_full_info().pss for one in family))
    return finish(process, receiver), peak / 2**20


def hardware(cores: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{cores} cores of {next(names, platform.machine())}"


def run(scenes: Path, options: argparse.Namespace) -> dict:
    recipe = (QUICK if options.quick else FULL) | {"sources": [{"kind": "scenes", "path": str(scenes)}]}
    open_sources(Recipe.load(recipe))
    rounds, seconds = (1, 2.0) if options.quick else (3, 12.0)
    results = defaultdict(list)
    for round_ in range(rounds):
        for contender in CONTENDERS:
            results[contender].append(measure(contender, recipe | {"seed": round_}, options.cores, seconds))
            print(
                f"round {round_ + 1}: {contender} {results[contender][-1][0]:.1f} frames/s", file=sys.stderr
            )
    rates = {name: [rate for rate, _ in found] for name, found in results.items()}
    medians = {name: statistics.median(found) for name, found in rates.items()}
    return {
        "frames_per_second": medians,
        "frames_per_second_by_round": rates,
        "times_g2vlm": {name: rate / medians["g2vlm"] for name, rate in medians.items()},
        "peak_memory_mib": {name: max(peak for _, peak in found) for name, found in results.items()},
        "scenes": str(options.scenes or "demo rooms at ScanNet's sizes"),
        "hardware": hardware(options.cores),
        "quick": options.quick,
    }


def print_table(report: dict) -> None:
    print(f"{report['scenes']}; {report['hardware']}; no GPU used\n")
    print(f"{'':10}{'frames/s':>10}{'range':>16}{'x g2vlm':>10}{'peak MiB':>10}")
    for name, rate in report["frames_per_second"].items():
        rates = report["frames_per_second_by_round"][name]
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        ratio, peak = report["times_g2vlm"][name], report["peak_memory_mib"][name]
        print(f"{name:10}{rate:10.1f}{spread:>16}{ratio:10.1f}{peak:10.0f}")


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=Path, help="a scenes path, as in a recipe; by default, demo rooms")
    parser.add_argument("--cores", type=int, default=min(len(available), 8), help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="one short round with packs of half the size")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if not 1 <= options.cores <= len(available):
        parser.error(f"--cores must be from 1 to {len(available)}")
    os.sched_setaffinity(0, available[: options.cores])
    with tempfile.TemporaryDirectory() as scratch:
        if options.scenes is None:
            finish(*start(write_dataset, Path(scratch), *((1, 12) if options.quick else (4, 48))))
        try:
            report = run(options.scenes or Path(scratch) / "scenes", options)
        except Error as error:
            sys.exit(f"error: {error}")
    if options.json:
        print(json.dumps(report))
    else:
        print_table(report)


if __name__ == "__main__":
    main()
