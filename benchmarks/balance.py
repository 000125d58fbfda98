"""How much more work the slowest rank has than the mean. Run: python -m benchmarks.balance

Ranks never communicate, so each is planned by itself, from made-up rows. Work is counted by the rates of
Qwen2.5-VL-3B. With --model, a released model's rates are compared with its step times instead.
"""

import argparse
import json
import math
import time
from functools import cache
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
from dali_mm.plan.packing.lengths import padded_work
from dali_mm.plan.row_sizes import SIZE, RowSizes, measure_row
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


@cache
def sizes_of(mix: str) -> RowSizes:
    rows = Rows(MIXES[mix], ROWS)
    items = planner({"rows": (rows, {})}, **FORMAT, packing={"max_tokens": TOKENS}).items
    records = [
        record for index in range(ROWS) for record in measure_row(items, "rows", rows, index, index).records
    ]
    return RowSizes("rows", ROWS, [np.array(records, SIZE)])


def ours(mix: str, rank: int, packing: dict):
    """The source's name seeds its order, so each rank draws as if the rows were many more."""
    sources = {f"rows {rank}": (Rows(MIXES[mix], ROWS), {})}
    plans = planner(sources, 0, 2, **FORMAT, packing={"max_tokens": TOKENS} | packing)
    plans._pool.sizes = dict.fromkeys(sources, sizes_of(mix))
    for _, sequences in plans._chosen(Position.start(1), None):
        yield [sample for samples in sequences for sample in samples]
        plans._pool.end_step()


def windows(mix: str, rank: int, pack):
    random = Random(rank)
    while True:
        samples = []
        while sum(sample.tokens for sample in samples) < WINDOW * TOKENS:
            samples += sizes_of(mix).samples(random.randrange(ROWS), 0)
        bags = pack([sample.tokens for sample in samples])
        random.shuffle(bags)
        yield from ([samples[index] for index in bag] for bag in bags)


def first_fit(mix: str, rank: int):
    """Keeps eight sequences open, and gives the oldest when a sample fits into none."""
    random, bags = Random(rank), []
    while True:
        for sample in sizes_of(mix).samples(random.randrange(ROWS), 0):
            bag = next(
                (bag for bag in bags if sample.tokens + sum(one.tokens for one in bag) <= TOKENS), None
            )
            bags.append([sample]) if bag is None else bag.append(sample)
        if len(bags) > WINDOW:
            yield bags.pop(0)


PACKERS = {
    "dali-mm": lambda mix, rank: ours(mix, rank, {}),
    "dali-mm, work: null": lambda mix, rank: ours(mix, rank, {"work": None}),
    "first fit": first_fit,
    "nanoVLM": lambda mix, rank: windows(
        mix, rank, lambda lengths: balanced_bags(lengths, [0] * len(lengths), TOKENS, None, SPARE_BAGS)
    ),
    "padded": lambda mix, rank: ours(mix, rank, {"strategy": "padded"}),
    "padded, work: null": lambda mix, rank: ours(mix, rank, {"strategy": "padded", "work": None}),
}


def simulate(mix: str, packer: str, steps: int, worlds: tuple[int, ...]) -> dict:
    work = planner({"rows": (Rows(MIXES[mix]), {})}, **FORMAT).items._work
    table, tokens, wait, seconds = np.zeros((max(worlds), steps)), 0, 0, 0.0
    sizes_of(mix)
    for rank, works in enumerate(table):
        started = time.process_time()
        batches = list(islice(PACKERS[packer](mix, rank), steps))
        seconds += time.process_time() - started
        for step, batch in enumerate(batches):
            packed = sum(work.of_tokens(sample.tokens) + sample.encoding for sample in batch)
            works[step] = padded_work(work, batch) if "padded" in packer else packed
            tokens += sum(sample.tokens for sample in batch)
            wait = max(wait, *(step - sample.since for sample in batch))
    found = {world: round(np.mean([*map(excess, table.reshape(-1, world, steps))]), 4) for world in worlds}
    found |= {
        "fill": round(tokens / table.size / TOKENS, 4),
        "ms for a step": round(1e3 * seconds / table.size, 2),
    }
    return found | ({} if packer in ("first fit", "nanoVLM") else {"wait": wait})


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
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--worlds", type=int, nargs="+", default=WORLDS)
    parser.add_argument("--packers", nargs="+", default=list(PACKERS), choices=list(PACKERS))
    parser.add_argument("--only", default="", help="a part of the names of the mixes to simulate")
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()
    if options.model:
        check_rates(options.model)
        return
    for mix in (mix for mix in MIXES if options.only in mix):
        for packer in options.packers:
            found = simulate(mix, packer, options.steps, tuple(options.worlds))
            print(json.dumps({"mix": mix, "packer": packer} | found), flush=True)


if __name__ == "__main__":
    main()
