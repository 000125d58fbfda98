"""Times questions about scenes, with views for a second encoder, against the best loader that we can write.

Run it with ``python -m benchmarks.spatial``. Both sides run in one process on one thread with an allocator
that keeps its pages, and deliver bytes. The rival is told every size and path, and checks nothing. It
runs twice: as exact as dali-mm, and with JPEG decoded at a reduced scale, which moves its pixels further.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

import dali_mm
from benchmarks import inputs
from benchmarks.chat_loaders import BLOCK, MIN_PIXELS, PATCH, Chats, patches, resized
from benchmarks.decoders import decoded
from benchmarks.measuring import Delivery, forked, hardware, keep_pages, rates, require
from dali_mm.demo.dataset import write_dataset

SAMPLES = 2
SCENES, FRAMES = 20, 1500


class Workload(NamedTuple):
    frames: int
    max_pixels: int
    view: tuple[int, int] | None = None
    """The height and width of a view, unless it has those of its picture."""
    has_depth: bool = False


WORKLOADS = {
    "8 frames of 0.3 MP, aligned views": Workload(8, 324_576),
    "8 frames of 0.3 MP, views of 518": Workload(8, 324_576, (392, 518)),
    "8 frames of 0.3 MP, with depth and points": Workload(8, 324_576, has_depth=True),
    "32 frames of 0.05 MP, with depth and points": Workload(32, 50_176, has_depth=True),
    "2 frames of 0.05 MP, aligned views": Workload(2, 50_176),
}


def write_questions(path: Path, scenes: Path) -> Path:
    names, text = sorted(os.listdir(scenes)), cycle(inputs.words())
    rows = [
        {"scene_id": name, "question": " ".join(islice(text, 15)), "answer": " ".join(islice(text, 5))}
        for name in islice(cycle(names), 5000)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def ours(model: str, rows: Path, scenes: Path, workload: Workload) -> Iterator[dict]:
    size = workload.view and dict(zip(("height", "width"), workload.view, strict=True))
    recipe = {
        "tokenizer": model,
        "format": {"name": "transformers", "second_encoder": {"size": size}},
        "shuffle": False,
        "packing": {"max_tokens": 32768, "max_images": SAMPLES * workload.frames},
        "views": {"count": workload.frames},
        "images": {"max_pixels": workload.max_pixels},
        "outputs": {"pixels": "uint8", "omit": [] if workload.has_depth else ["depth", "mask", "points"]},
        "sources": [{"kind": "conversations", "path": rows, "scenes_from": scenes}],
    }
    with dali_mm.Loader(recipe, device="cpu", num_threads=1) as loader:
        for batch in loader:
            yield {"samples": len(batch.samples), "patches": batch.pixel_values, **batch.views[0]}


def rival(
    model: str, rows: Path, scenes: Path, workload: Workload, *, reduces: bool = False
) -> Iterator[dict]:
    chats = Chats("best", model, rows, SAMPLES, workload.max_pixels, 0)
    size = smart_resize(968, 1296, BLOCK, MIN_PIXELS, workload.max_pixels)
    height, width = view_size = workload.view or size
    numbers, count = np.linspace(0, FRAMES - 1, workload.frames, dtype=int), size[0] * size[1] // PATCH**2
    for row in map(json.loads, cycle(chats.lines)):
        folder, pixels = scenes / row["scene_id"], np.empty((len(numbers), count, 3, 2, PATCH**2), np.uint8)
        batch = {"images": torch.empty(len(numbers), 3, height, width, dtype=torch.uint8)}
        depths = np.empty((len(numbers), height, width), np.float32)
        points = np.empty((*depths.shape, 3), np.float32)
        if workload.has_depth:
            (fx, _, cx, _), (_, fy, cy, _) = np.loadtxt(folder / "intrinsic/intrinsic_depth.txt")[:2]
            x = ((np.arange(width) + 0.5) * 640 / width - 0.5 - cx) / fx
            y = ((np.arange(height) + 0.5) * 480 / height - 0.5 - cy) / fy
            x, y = (np.ascontiguousarray(one, np.float32) for one in np.meshgrid(x, y))
        for index, number in enumerate(numbers):
            data = (folder / f"color/{number}.jpg").read_bytes()
            planes = torch.from_numpy(
                decoded(data, max(size, view_size)[::-1] if reduces else (1296, 968))
            ).permute(2, 0, 1)
            picture = resized(planes, size)
            pixels[index] = patches(picture)[:, :, None]
            batch["images"][index] = resized(planes, view_size) if workload.view else picture
            if workload.has_depth:
                stored = cv2.imread(str(folder / f"depth/{number}.png"), cv2.IMREAD_UNCHANGED)
                stored = cv2.resize(stored, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
                z = np.multiply(stored, np.float32(0.001), out=depths[index])
                pose = np.array((folder / f"pose/{number}.txt").read_text().split(), np.float32).reshape(4, 4)
                cv2.transform(cv2.merge([x * z, y * z, z]), pose[:3], points[index])
        question = [{"type": "image"}] * len(numbers) + [{"type": "text", "text": row["question"]}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": row["answer"]}]
        batch |= chats._tokens([turns], count // 4) | {
            "patches": torch.from_numpy(pixels).view(-1, 6 * PATCH**2)
        }
        if workload.has_depth:
            batch |= {
                "depth": torch.from_numpy(depths),
                "mask": depths > 0,
                "points": torch.from_numpy(points),
            }
        yield batch | {"samples": 1}


def check(*arguments) -> float:
    """Returns by how many grey levels the reduced scale moves the views. It also lists every scene once."""
    found, *_ = islice(ours(*arguments), SCENES // SAMPLES)
    expected, reduced = (next(rival(*arguments, reduces=reduces)) for reduces in (False, True))
    limits = {"patches": 1, "images": 1, "depth": 0.02, "points": 0.02}
    differences = {
        key: ((found[key][: len(expected[key])].float() - expected[key]).abs().mean(), most)
        for key, most in limits.items()
        if key in expected
    }
    require("The rival", differences)
    return float((reduced["images"].float() - expected["images"]).abs().mean())


def milliseconds(contender, seconds: float, *arguments) -> float:
    keep_pages()
    deliveries = (Delivery(batch["samples"]) for batch in contender(*arguments))
    return rates(deliveries, 1, seconds / 3, seconds)["cpu_ms_per_frame"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="A released tokenizer. By default one is trained.")
    parser.add_argument("--only", default="", help="A part of the titles of the workloads to time.")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(DALI_MM_CACHE=f"{root}/cache", TOKENIZERS_PARALLELISM="false")
        model = forked(inputs.write_model, Path(root, "model"), options.tokenizer)
        room = forked(write_dataset, Path(root, "demo"), 1, 24).parent / "scenes/room00"
        scenes = inputs.write_long_scenes(Path(root, "scenes"), room, SCENES, FRAMES)
        rows = write_questions(Path(root, "questions.jsonl"), scenes)
        for title, workload in WORKLOADS.items():
            if options.only not in title:
                continue
            arguments, contenders = (
                (model, rows, scenes, workload),
                (ours, rival, partial(rival, reduces=True)),
            )
            levels = forked(check, *arguments)
            own, *others = np.transpose(
                [
                    [forked(milliseconds, one, options.seconds, *arguments) for one in contenders]
                    for _ in range(options.rounds)
                ]
            )
            cells = [f"{np.median(one):.2f} ({one.min():.2f} to {one.max():.2f})" for one in others / own]
            print(f"| {title} | {np.median(own):.0f} | {' | '.join(cells)} | {levels:.1f} |", flush=True)


if __name__ == "__main__":
    main()
