"""How much longer a training step of 90 ms that is bound by Python takes beside a loader."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks import contenders, inputs, spatial
from benchmarks.measuring import Delivery, forked, hardware
from benchmarks.workloads import TITLES, Workloads, add_input_options
from dali_mm import Loader

STEP_SECONDS = 0.09
STEPS_IN_A_ROUND, ROUNDS = 2, 40
COUNTED_ROWS = 200_000
ONES = torch.ones(8)
STEPS = {
    "small torch calls": lambda: (ONES.add(1), sum(range(60))),
    "pure Python": lambda: sum(range(120)),
}
"""A call of torch releases the GIL for a moment, and pure Python holds it until it is asked."""


def timed(step: Callable, batches: Iterator | None) -> tuple[float, float, int]:
    """Returns a step's seconds, those in which its thread did not run, and its samples."""
    started, used, samples = time.perf_counter(), time.thread_time(), 0
    for _ in range(STEPS_IN_A_ROUND):
        samples += next(batches).frames if batches else 0
        step()
    seconds = time.perf_counter() - started
    return tuple(one / STEPS_IN_A_ROUND for one in (seconds, seconds - (time.thread_time() - used), samples))


@contextmanager
def other_processes_suspended() -> Iterator[None]:
    """A count, or a worker that is behind, would otherwise also slow the step that is meant to be alone."""
    others = psutil.Process().children(recursive=True)
    for other in others:
        with suppress(psutil.NoSuchProcess):
            other.suspend()
    yield
    for other in others:
        with suppress(psutil.NoSuchProcess):
            other.resume()


def losses(batches: Generator, work: Callable, rounds: int) -> dict:
    torch.set_num_threads(1)

    def repeated(count: int) -> None:
        for _ in range(count):
            work()

    count = int(3000 * STEP_SECONDS / min(timed(partial(repeated, 3000), None)[0] for _ in range(3)))
    step, found = partial(repeated, count), []
    for _ in range(12):
        timed(step, batches)
    for _ in range(rounds):
        with other_processes_suspended():
            alone = timed(step, None)[0]
        seconds, stalled, samples = timed(step, batches)
        found.append((seconds / alone - 1, stalled / alone, 1000 * stalled / samples))
    batches.close()
    longer, stalled, milliseconds = map(statistics.median, zip(*found, strict=True))
    return {"samples": samples, "longer": longer, "stalled": stalled, "milliseconds": milliseconds}


def counting(recipe: dict) -> Iterator[Delivery]:
    with Loader(recipe, device="cpu", num_threads=1, rank=0, world_size=2) as loader:
        yield from (Delivery(len(batch.samples)) for batch in loader)


def questions(workloads: Workloads) -> Callable[[], Iterator[Delivery]]:
    """Two questions a step, each with 8 frames as pictures and as views. It counts the views."""
    rows = spatial.write_questions(workloads.scratch / "questions.jsonl", workloads.rooms)
    arguments = workloads.model, rows, workloads.rooms, spatial.Workload(8, 50_176, has_depth=True)

    def stream() -> Iterator[Delivery]:
        yield from (Delivery(batch["samples"] * len(batch["images"])) for batch in spatial.ours(*arguments))

    return stream


def with_transform(recipe: dict) -> dict:
    return recipe | {"sources": [source | {"transform": lambda row: row} for source in recipe["sources"]]}


def on_threads(stream: Callable[[], Iterator[Delivery]]) -> Iterator[Delivery]:
    os.environ["DALI_MM_PROCESSES"] = "0"
    yield from stream()


def busy_process() -> Iterator[Delivery]:
    """Loads nothing, and so shows what the machine's cores take from each other."""
    with subprocess.Popen([sys.executable, "-c", "while True: sum(range(1000))"]) as process:
        try:
            while True:
                yield Delivery(1)
        finally:
            process.kill()


def print_row(title: str, who: str, stream: Callable[[], Iterator[Delivery]], rounds: int) -> None:
    found = [forked(losses, stream(), work, rounds) for work in STEPS.values()]
    cells = (
        f"{one['longer']:+.1%}, stalled {one['stalled']:.1%} ({one['milliseconds']:.2f} ms)" for one in found
    )
    print(f"| {title} | {found[0]['samples']:.0f} | {who} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument("--quick", action="store_true", help="one workload and two rounds")
    options = parser.parse_args()
    print(f"{hardware()}\n\n| Workload | Samples | Beside | {' | '.join(STEPS)} |\n{'|---' * 5}|")
    rounds = 2 if options.quick else ROUNDS
    print_row("None", "a busy process", busy_process, rounds)
    with tempfile.TemporaryDirectory() as scratch:
        workloads = Workloads(Path(scratch), options)
        for name in ["jpeg-640"] if options.quick else ["text", "jpeg-224", "jpeg-640", "small-scenes"]:
            with redirect_stdout(sys.stderr):
                workload = workloads.open(name)
            streams = {who: partial(workload.deliveries, who, 0, 1) for who in ("dali-mm", "best")}
            if name == "jpeg-224":  # On the CPU, the operators keep up only with a few small pictures.
                small = workload.recipe | {"packing": {"max_tokens": 2048}}
                streams["dali-mm, DALI's operators"] = partial(
                    contenders.ours, "dali-ops", small, contenders.LEAN, 1, None
                )
                streams["dali-mm, on threads"] = partial(on_threads, streams["dali-mm"])
                streams["dali-mm, with a transform"] = partial(
                    contenders.ours, "dali-mm", with_transform(workload.recipe), contenders.LEAN, 1, None
                )
            if name == "jpeg-640":
                rows = inputs.write_rows(
                    Path(scratch, "many.jsonl"), COUNTED_ROWS, 1, "image", workload.files
                )
                finite = {
                    "tokenizer": "bytes",
                    "epochs": 1,
                    "sources": [{"kind": "conversations", "path": str(rows)}],
                }
                streams["dali-mm, counting"] = partial(counting, workload.recipe | finite)
                streams["dali-mm, counting with a transform"] = partial(
                    counting, with_transform(workload.recipe | finite)
                )
            for who, stream in streams.items():
                print_row(TITLES[name], who, stream, rounds)
        if not options.quick:
            print_row("Questions about scenes", "dali-mm", questions(workloads), rounds)


if __name__ == "__main__":
    main()
