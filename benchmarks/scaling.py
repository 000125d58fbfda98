"""What decides dali-mm's speed on a machine larger than this one. Each figure is a ratio within this run."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path

import fsspec
import psutil
import torch
from fsspec.implementations.local import LocalFileSystem

from benchmarks import contenders
from benchmarks.measuring import Delivery, forked, hardware, measure
from benchmarks.scene_workload import Scenes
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


def ours(recipe: dict, threads: int) -> Iterator[Delivery]:
    return contenders.ours("dali-mm", recipe, {}, threads)


def on_cores(recipe: dict, cores: int) -> Iterator[Delivery]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    yield from ours(recipe, cores)


def host_half(recipe: dict, depth: str) -> Iterator[Delivery]:
    """All that the host does for a GPU: plan, read, feed and collate. The graph only looks at its inputs."""
    schedule = opened(Recipe.load(recipe), 1)
    graphs = ColourGraph("cpu", schedule.recipe.colour, True, decodes=True), GeometryGraph("cpu", depth=depth)
    reader = Reader(
        partial(schedule.steps, schedule.start),
        schedule.framer,
        schedule.placement.threads,
        recipe=schedule.recipe,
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
        yield Delivery(len(jobs))


def growth(recipe: dict, steps: int) -> tuple[float, float]:
    """CPU milliseconds a sample over the last steps, and the MiB that are resident after them."""
    with Loader(recipe, device="cpu") as loader:
        sum(1 for _ in islice(loader, steps // 2))
        before = time.process_time()
        samples = sum(len(batch.samples) for batch in islice(loader, steps // 2))
        return 1000 * (time.process_time() - before) / samples, psutil.Process().memory_info().rss / 2**20


def run(scratch: Path, quick: bool) -> dict:
    forked(write_dataset, scratch, *((1, 12) if quick else (4, 48)))
    scenes, cores = Scenes(scratch / "scenes", scratch, 518), min(8, len(os.sched_getaffinity(0)))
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
    }
    found = [
        {name: measure(stream(), 1, seconds / 2, seconds) for name, stream in streams.items()}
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
        return {
            "tokenizer": "bytes",
            "images": {"size": 224},
            "packing": {"max_tokens": 2048},
            "sources": sources,
        }

    few, many = (with_rows(count * steps) for count in (1000, 10_000))
    base, more_rows, more_steps = (
        forked(growth, *one) for one in ((few, 2 * steps), (many, 2 * steps), (few, 20 * steps))
    )
    cpu = {name: median(name, "cpu_ms_per_frame") for name in ("png", "tiff")}
    return {
        "two threads against one": median("two") / median("one"),
        "host CPU ms a frame": cpu,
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
