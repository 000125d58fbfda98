"""What decides dali-mm's speed on a machine larger than this one. Each figure is a ratio within this run."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path

import deflate
import fsspec
import psutil
import torch
from fsspec.implementations.local import LocalFileSystem
from measuring import Delivery, forked, hardware, measure
from numba.core.dispatcher import Dispatcher
from nvidia.dali import Pipeline
from workloads import Scenes, ours

from dali_mm import Loader, Recipe
from dali_mm.demo.dataset import write_dataset
from dali_mm.inspection.opening import opened
from dali_mm.preparation.prepare import Preparation
from dali_mm.render.dali.views import ColourGraph, GeometryGraph
from dali_mm.render.runner import Runner
from dali_mm.runtime.reading import Reader
from dali_mm.util.stage_times import StageTimes

LATENCY_SECONDS = 0.05


class Distant(LocalFileSystem):
    """Local files, each read of which takes as long as an object store's."""

    protocol = "distant"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("distant://"))

    def cat_file(self, path, start=None, end=None):
        time.sleep(LATENCY_SECONDS)
        with open(path, "rb", 0) as file:
            return file.read() if end is None else os.pread(file.fileno(), end - start, start)


fsspec.register_implementation("distant", Distant)


def on_cores(recipe: dict, cores: int) -> Iterator[Delivery]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    yield from ours(recipe, cores)


def serial_share(recipe: dict, steps: int) -> dict:
    """At most: the CPU time of Python's threads, less the workers' few calls that release the GIL."""
    released = Counter()

    def timed(function):
        def call(*arguments):
            before = time.thread_time()
            result = function(*arguments)
            released[threading.current_thread()] += time.thread_time() - before
            return result

        return call

    def clocks() -> Counter:
        seconds = Counter(all=time.process_time())
        for thread in threading.enumerate():
            own = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
            seconds[thread.name] += own - released[thread] * thread.name.endswith(("reader", "worker"))
        return seconds

    with Loader(recipe, device="cpu", num_threads=2) as loader:
        next(loader)  # A kernel must be compiled before what it calls is replaced.
        for module in [module for name, module in sys.modules.items() if name.startswith("dali_mm.")]:
            for name, value in [*vars(module).items()]:
                if isinstance(value, Dispatcher) and value.targetoptions.get("nogil"):
                    setattr(module, name, timed(value))
        for owner, name in ((Pipeline, "share_outputs"), (os, "pread"), (deflate, "zlib_decompress")):
            setattr(owner, name, timed(getattr(owner, name)))
        sum(1 for _ in islice(loader, 4))
        before = clocks()
        frames = sum(len(batch.packed_depths) for batch in islice(loader, steps))
        used = clocks() - before
    total = used.pop("all")
    return {"share": used.total() / total} | {f"{name}, ms": 1000 * s / frames for name, s in used.items()}


def waiting_share(recipe: dict, steps: int) -> float:
    """Training sleeps, as it does while it waits for its GPU, for half as long again as a batch takes."""
    with Loader(recipe, device="cpu") as loader:
        next(loader)
        started = time.perf_counter()
        sum(1 for _ in islice(loader, 10))
        step = 1.5 * (time.perf_counter() - started) / 10
        time.sleep(3 * step)
        before = loader.stats()["wait_seconds"]
        for _ in islice(loader, steps):
            time.sleep(step)
        return (loader.stats()["wait_seconds"] - before) / (steps * step)


def host_half(recipe: dict, depth: str) -> Iterator[Delivery]:
    """All that the host does for a GPU: plan, read, feed and collate. The graph only looks at its inputs."""
    schedule = opened(Recipe.load(recipe), 1)
    graphs = ColourGraph("cpu", schedule.recipe.colour, True, decodes=True), GeometryGraph("cpu", depth=depth)
    reader = Reader(
        partial(schedule.steps, schedule.start),
        schedule.framer,
        schedule.placement.threads,
        accept_truncated=False,
        recipient="graph",
        times=StageTimes(),
    )

    def inputs_alone(source):
        nodes = []
        for graph in graphs:
            graph(lambda *how: nodes.append(source(*how)) or nodes[-1])
        return [node.shape() for node in nodes]

    runner, memory = Runner(inputs_alone, 1), torch.zeros(1)
    for files in reader.steps:
        reader.finish(files)
        jobs = files.jobs
        runner.run({"encoded": [job.data for job in jobs]} | graphs[0].inputs(jobs) | graphs[1].inputs(jobs))
        width, height = files.step.shape.size
        planes, points = (
            memory.expand(len(jobs), *shape) for shape in ((3, height, width), (height, width, 3))
        )
        pixels = {"views": planes, "depth": planes[:, 0], "mask": planes[:, 0], "points": points}
        schedule.batch(files.step, pixels)
        yield Delivery(len(jobs), 0)


def growth(recipe: dict, steps: int) -> tuple[float, float]:
    """CPU milliseconds a sample over the last steps, and the MiB that are resident after them."""
    with Loader(recipe, device="cpu") as loader:
        sum(1 for _ in islice(loader, steps // 2))
        before = time.process_time()
        samples = sum(len(batch.samples) for batch in islice(loader, steps // 2))
        return 1000 * (time.process_time() - before) / samples, psutil.Process().memory_info().rss / 2**20


def run(scratch: Path, quick: bool) -> dict:
    forked(write_dataset, scratch, *((1, 12) if quick else (4, 48)))
    scenes, cores = Scenes(scratch / "scenes", scratch, quick), min(8, len(os.sched_getaffinity(0)))
    raw, (rounds, seconds, steps) = scenes.recipe, (1, 1.0, 10) if quick else (3, 4.0, 60)

    @cache
    def prepared(depth: str, protocol: str = "") -> dict:
        (file := scratch / "raw.json").write_text(json.dumps(raw))
        forked(Preparation(scratch / depth, depth=depth).run, file)
        return raw | {"sources": [{"kind": "scenes", "path": f"{protocol}{scratch / depth}/scenes"}]}

    streams = {
        "one": lambda: on_cores(raw, 1),
        "two": lambda: on_cores(raw, 2),
        "local": lambda: ours(prepared("keep"), cores),
        "distant": lambda: ours(prepared("keep", "distant://"), cores),
        "png": lambda: host_half(raw, "short"),
        "tiff": lambda: host_half(prepared("tiff"), "encoded"),
        "g2vlm": lambda: scenes.deliveries("g2vlm", 0, cores),
    }
    found = [
        {
            name: measure(stream(), *((cores, 0) if name == "g2vlm" else (1, seconds / 2)), seconds)
            for name, stream in streams.items()
        }
        for _ in range(rounds)
    ]

    def median(name: str, key: str = "frames_per_second") -> float:
        return statistics.median(one[name][key] for one in found)

    def with_rows(count: int) -> dict:
        rows = json.loads((scratch / "conversations.json").read_text())
        (path := scratch / f"{count}.jsonl").write_text(
            "".join(json.dumps(rows[n % len(rows)]) + "\n" for n in range(count))
        )
        sources = [{"kind": "conversations", "path": str(path)}]
        return {"images": {"size": 224}, "packing": {"max_tokens": 2048}, "sources": sources}

    few, many = (with_rows(count * steps) for count in (1000, 10_000))
    base, more_rows, more_steps = (
        forked(growth, *one) for one in ((few, 2 * steps), (many, 2 * steps), (few, 20 * steps))
    )
    cpu = {name: median(name, "cpu_ms_per_frame") for name in ("png", "tiff", "g2vlm")}
    return {
        "two threads against one": median("two") / median("one"),
        "work under the GIL or on one thread": forked(serial_share, raw, steps),
        "time in next() over the training step": forked(waiting_share, raw, steps),
        "host CPU ms a frame": cpu,
        "g2vlm's CPU time over the host's half": {name: cpu["g2vlm"] / cpu[name] for name in ("png", "tiff")},
        "first batch, seconds": median("two", "first_batch_seconds"),
        "throughput at 50 ms a read, over local": median("distant") / median("local"),
        "ten times the rows": {"time": more_rows[0] / base[0], "memory": more_rows[1] / base[1]},
        "ten times the steps": {"time": more_steps[0] / base[0], "memory": more_steps[1] / base[1]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        report = json.dumps(run(Path(scratch), quick) | {"hardware": hardware()})
    print(json.dumps(json.loads(report, parse_float=lambda text: float(f"{float(text):.3g}")), indent=1))


if __name__ == "__main__":
    main()
