"""Fill and tokens a second of the packers, on one core. Run: python -m benchmarks.packers

Mixes of made-up rows are planned without pixels. Token stores go through the whole Loader. The last lines
give the speed at which the batches of a finite run are counted.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from dali_mm import Loader
from dali_mm.demo.extras import write_store
from tests.support.files import llava, photo, write_rows
from tests.support.plans import MIXES, length, longest_wait, plan, recon, recon_then_und, tiled_vqa

STORE_ROWS, CAPTION = 20_000, 128
COUNTED_ROWS = 20_000
COUNTED_PACKINGS = (
    {"max_tokens": 16384},
    {"max_tokens": 4096, "max_images": 18},
    {"max_tokens": 2048},
    {"max_tokens": 4096, "strategy": "padded"},
    {"max_tokens": 4096, "max_images": 4},
)


def planned(sources: dict, steps: int, room: int, **settings) -> dict:
    started = time.perf_counter()
    found = plan(sources, steps, **settings)
    seconds, tokens = time.perf_counter() - started, sum(map(length, found))
    return {
        "fill": tokens / (steps * room),
        "tokens_per_second": tokens / seconds,
        "wait": longest_wait(found),
    }


def from_store(codes: int, batches: int, format_: dict, packing: dict) -> dict:
    random = np.random.default_rng(0)
    mask = np.arange(CAPTION) < random.integers(8, CAPTION, (STORE_ROWS, 1))
    fields = {
        "txt_input_ids": random.integers(3, 32000, mask.shape, np.int32) * mask,
        "txt_attention_mask": mask,
        "img_input_ids": random.integers(0, 16384, (STORE_ROWS, codes), np.int16),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_store(Path(folder), fields)
        format_ = {"name": "tokens", "img_token_shift": 32001, **format_}
        recipe = {
            "tokenizer": "bytes",
            "format": format_,
            "packing": packing,
            "sources": [{"kind": "tokens", "path": folder}],
        }
        with Loader(recipe, device="cpu", num_threads=1) as loader:
            next(loader)
            started = time.perf_counter()
            real = sum(int(batch.attention_mask.count_nonzero()) for batch in islice(loader, batches))
            return {
                "fill": loader.stats()["fill"],
                "tokens_per_second": real / (time.perf_counter() - started),
            }


def counted(rows: int, packing: dict) -> dict:
    """Rows a second for the first count of a run's batches, and for another seed from the cached sizes."""
    random, rates = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, DALI_MM_CACHE=folder):
        (pictures := Path(folder, "pictures")).mkdir()
        for number in range(16):
            photo((640 - 14 * number, 480), number).save(pictures / f"{number}.jpg")
        chats = [
            llava(
                "What?", "a" * round(min(1000, length)), image=[f"pictures/{n}.jpg" for n in numbers[:count]]
            )
            for length, numbers, count in zip(
                1 + random.lognormal(4.6, 1, rows),
                random.integers(16, size=(rows, 2)),
                random.choice(3, rows, p=(1 / 6, 2 / 3, 1 / 6)),
                strict=True,
            )
        ]
        sources = [{"kind": "conversations", "path": write_rows(Path(folder, "rows.jsonl"), chats)}]
        recipe = {"format": {"name": "transformers", "family": "qwen2_vl"}, "packing": packing, "epochs": 1}
        for seed, name in enumerate(("first", "cached")):
            with Loader(recipe | {"sources": sources, "seed": seed}, device="cpu", num_threads=1) as loader:
                started = time.perf_counter()
                len(loader)
                rates[name] = rows / (time.perf_counter() - started)
    return rates


def results(steps: int) -> Iterator[tuple[str, dict]]:
    alone = {"scenes alone": {"scans": (recon(), {})}, "questions alone": {"qa": (recon_then_und(), {})}}
    for name, sources in (MIXES | alone).items():
        yield f"g2vlm: {name}", planned(sources, steps, 36864)
    for strategy in ("tight", "balanced"):
        settings = {"format": "nanovlm", "images": {}, "packing": {"rows": 2, "strategy": strategy}}
        yield f"nanovlm: {strategy}", planned({"vqa": (tiled_vqa(), {})}, steps, 2 * 4096, **settings)
    for codes in (1024, 256):
        yield f"store of {codes} codes: stacked", from_store(codes, steps // 10, {}, {"rows": 64})
        yield (
            f"store of {codes} codes: packed",
            from_store(codes, steps // 10, {"pack": True}, {"rows": 8, "max_tokens": 8192}),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="100 steps each, and not 3,000")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(1)
    report = {}
    for name, found in results(100 if options.quick else 3000):
        report[name] = found
        if not options.json:
            wait = f", longest wait {found['wait']}" if "wait" in found else ""
            rate = found["tokens_per_second"] / 1e6
            print(f"{name:30} fill {found['fill']:6.1%}, {rate:5.1f} M tokens/s{wait}")
    if options.json:
        print(json.dumps(report))
    elif not options.quick:
        for packing in COUNTED_PACKINGS:
            rates = counted(COUNTED_ROWS, packing)
            print(
                f"counting with {packing}: {rates['first']:,.0f} rows/s, then {rates['cached']:,.0f} cached"
            )


if __name__ == "__main__":
    main()
