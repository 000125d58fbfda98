"""How much more work the slowest rank has than the mean. Run: python -m benchmarks.balance

Ranks never communicate, so each is planned by itself, from made-up rows. Work is counted by the rates of
Qwen2.5-VL-3B, or for G2VLM's mixes by its own. With --model, a released model's rates are compared with its
step times instead.
"""

import argparse
import copy
import json
import math
import time
from functools import cache, partial
from itertools import islice
from random import Random

import numpy as np
from PIL import Image

from dali_mm import Collator
from dali_mm.core.media import ImageRef
from dali_mm.core.position import Position
from dali_mm.geometry.camera import Size
from dali_mm.inspection.imbalance import excess
from dali_mm.plan.packing.knapsack import SPARE_BAGS, balanced_bags
from dali_mm.plan.row_sizes import SIZE, RowSizes, measure_row
from tests.support import plans
from tests.support.files import llava
from tests.support.plans import PICTURE, Rows, chat, planner

TOKENS, ROWS, WINDOW = 8192, 20_000, 8
WORLDS = (8, 64, 512)
FORMAT = {"format": {"name": "transformers", "family": "qwen2_vl", "always_image": False}, "images": {}}


def row(random: Random, counts: dict[int, float], side: tuple[int, int], words: float, spread: float):
    (count,) = random.choices(list(counts), counts.values())
    sizes = [Size(random.randint(*side), random.randint(*side)) for _ in range(count)]
    length = min(5000, 60 + round(random.lognormvariate(math.log(words), spread)))
    return chat([ImageRef(PICTURE.blob, size) for size in sizes], length)


MIXES = {
    "text, pictures and sets of four": lambda random: row(random, {0: 4, 1: 5, 4: 1}, (400, 900), 250, 0.8),
    "captions": lambda random: row(random, {1: 1}, (200, 700), 30, 0.6),
    "heavy-tailed text": lambda random: row(random, {0: 1}, (1, 1), 400, 1.3),
    "documents and chat": lambda random: row(random, {0: 6, 1: 3, 2: 1}, (900, 1000), 300, 1.0),
}
SCENE_MIXES = {f"G2VLM: {name}": sources for name, sources in plans.MIXES.items()}


def measured(name: str, rows: Rows, **settings) -> RowSizes:
    items = planner({name: (rows, {})}, **settings).items
    records = [
        record for index in range(ROWS) for record in measure_row(items, name, rows, index, index).records
    ]
    return RowSizes(name, ROWS, [np.array(records, SIZE)])


@cache
def sizes_of(mix: str, room: int) -> RowSizes:
    return measured("rows", Rows(MIXES[mix], ROWS), **FORMAT, packing={"max_tokens": room})


def planned(own, sizes: dict[str, RowSizes]):
    own._pool.sizes = sizes
    for shape, sequences in own._chosen(Position.start(len(sizes)), None):
        yield shape, [sample for samples in sequences for sample in samples]
        own._pool.end_step()


def ours(mix: str, rank: int, room: int, **packing):
    """Each rank has a seed of its own, and so draws as if the rows were many more."""
    sources = {"rows": (Rows(MIXES[mix], ROWS), {})}
    own = planner(sources, 0, 2, seed=rank, **FORMAT, packing={"max_tokens": room} | packing)
    return (batch for _, batch in planned(own, dict.fromkeys(sources, sizes_of(mix, room))))


def nanovlm(mix: str, rank: int, room: int):
    random = Random(rank)
    while True:
        samples = []
        while sum(sample.tokens for sample in samples) < WINDOW * room:
            samples += sizes_of(mix, room).samples(random.randrange(ROWS), 0)
        lengths = [sample.tokens for sample in samples]
        bags = balanced_bags(lengths, [0] * len(lengths), room, None, SPARE_BAGS)
        random.shuffle(bags)
        yield from ([samples[index] for index in bag] for bag in bags)


def first_fit(mix: str, rank: int, room: int):
    """Keeps eight sequences open, and gives the oldest when a sample fits into none."""
    random, bags = Random(rank), []
    while True:
        for sample in sizes_of(mix, room).samples(random.randrange(ROWS), 0):
            bag = next((bag for bag in bags if sample.tokens + sum(one.tokens for one in bag) <= room), None)
            bags.append([sample]) if bag is None else bag.append(sample)
        if len(bags) > WINDOW:
            yield bags.pop(0)


PACKERS = {
    "dali-mm": ours,
    "dali-mm, work: null": partial(ours, work=None),
    "first fit": first_fit,
    "nanoVLM": nanovlm,
    "padded": partial(ours, strategy="padded"),
    "padded, work: null": partial(ours, strategy="padded", work=None),
}
SCENE_PACKINGS = {"dali-mm": {}, "dali-mm, work: null": {"work": None}}


def by_world(table, worlds: tuple[int, ...]) -> dict:
    steps = table.shape[1]
    return {world: round(np.mean([*map(excess, table.reshape(-1, world, steps))]), 4) for world in worlds}


def summary(table, worlds: tuple[int, ...], fill: float, seconds: float) -> dict:
    return by_world(table, worlds) | {
        "fill": round(fill / table.size, 4),
        "ms for a step": round(1e3 * seconds / table.size, 2),
    }


def qwen_work():
    return planner({"rows": (Rows(MIXES["captions"]), {})}, **FORMAT).items._work


def simulate(mix: str, packer: str, steps: int, worlds: tuple[int, ...], room: int) -> dict:
    work, table, tokens, wait, seconds = qwen_work(), np.zeros((max(worlds), steps)), 0, 0, 0.0
    sizes_of(mix, room)
    for rank, works in enumerate(table):
        started = time.process_time()
        batches = list(islice(PACKERS[packer](mix, rank, room), steps))
        seconds += time.process_time() - started
        for step, batch in enumerate(batches):
            language = work.of_lengths([sample.tokens for sample in batch], are_padded="padded" in packer)
            works[step] = language + sum(sample.encoding for sample in batch)
            tokens += sum(sample.tokens for sample in batch)
            wait = max(wait, *(step - sample.since for sample in batch))
    found = summary(table, worlds, tokens / room, seconds)
    return found | ({} if packer in ("first fit", "nanoVLM") else {"wait": wait})


@cache
def scene_sources(mix: str) -> tuple[dict, dict[str, RowSizes]]:
    sources = {name: (copy.copy(rows), keys) for name, (rows, keys) in SCENE_MIXES[mix].items()}
    for rows, _ in sources.values():
        rows.blocks = [ROWS]
    return sources, {name: measured(name, rows) for name, (rows, _) in sources.items()}


def simulate_scenes(mix: str, packing: dict, steps: int, worlds: tuple[int, ...]) -> dict:
    (sources, sizes), table = scene_sources(mix), np.zeros((max(worlds), steps))
    work, fill, wait, seconds = planner(sources).items._work, 0.0, 0, 0.0
    for rank, works in enumerate(table):
        own, started = planner(sources, rank, len(table), packing=packing), time.process_time()
        batches = list(islice(planned(own, sizes), steps))
        seconds += time.process_time() - started
        for step, (shape, batch) in enumerate(batches):
            lengths = {sample: own._budget.cost(sample, shape) for sample in batch}
            views = work.of_views(shape.views * math.prod(shape.size)) if shape else 0
            works[step] = sum(
                work.of_tokens(tokens) + one.encoding + one.has_views * views
                for one, tokens in lengths.items()
            )
            fill += sum(lengths.values()) / own._budget.max_tokens
            wait = max(wait, *(step - sample.since for sample in batch))
    return summary(table, worlds, fill, seconds) | {"wait": wait}


def check_rates(name: str) -> None:
    """Times forward and backward passes on batches of equal length, from text alone to mostly pictures."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
    picture, found = Image.new("RGB", (512, 512)), []
    collate = Collator(name, format={"image_processor": {"do_image_splitting": False}})
    for pictures, words in ((0, 20), (0, 400), (0, 800), (1, 330), (1, 730), (2, 260), (3, 190)):
        batch = collate([llava("?", "word " * words, image=[picture] * pictures)])
        started = time.process_time()
        model(**batch).loss.backward()
        seconds, (item,), work = (
            time.process_time() - started,
            batch._origin.step.items,
            batch._origin.format.work,
        )
        found.append((seconds, item.tokens, work.of_tokens(item.tokens) + work.of_encoding(item.segments)))
    seconds, *estimates = np.array(found[1:]).T  # The first pass allocates the gradients.
    for title, estimate in zip(("tokens", "work"), estimates, strict=True):
        errors = estimate * (seconds / estimate).mean() / seconds - 1
        print(f"step times predicted by {title} are off by {errors.min():+.1%} to {errors.max():+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--worlds", type=int, nargs="+", default=WORLDS)
    parser.add_argument("--packers", nargs="+", default=[*PACKERS], choices=PACKERS)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of a sequence, except in G2VLM's mixes")
    parser.add_argument("--only", default="", help="a part of the names of the mixes to simulate")
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()
    if options.model:
        check_rates(options.model)
        return
    extent = options.steps, tuple(options.worlds)
    for mix in (mix for mix in MIXES | SCENE_MIXES if options.only in mix):
        for packer in options.packers:
            if mix in SCENE_MIXES:
                if packer not in SCENE_PACKINGS:
                    continue
                found = simulate_scenes(mix, SCENE_PACKINGS[packer], *extent)
            else:
                found = simulate(mix, packer, *extent, options.tokens)
            print(json.dumps({"mix": mix, "packer": packer} | found), flush=True)


if __name__ == "__main__":
    main()
