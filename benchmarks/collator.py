"""Times ``dali_mm.Collator`` against TRL's collator, on the same rows of a ``datasets.Dataset``.

Run it with ``python -m benchmarks.collator``. Each figure is the CPU time of all processes for one row, with
one ``DataLoader`` worker whose allocator is tuned.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import datasets
import torch
import transformers
from transformers import Qwen2VLProcessor  # noqa: F401 - The forks share this slow import.
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from benchmarks import inputs
from benchmarks.measuring import Delivery, forked, hardware, keep_pages, rates, require
from dali_mm.collator import Collator

PICTURES = {
    "JPEG of 224 x 224": ((224, 224), "jpg"),
    "JPEG of 640 x 480": ((640, 480), "jpg"),
    "JPEG of 1920 x 1080": ((1920, 1080), "jpg"),
    "JPEG of 12 MP": ((4000, 3000), "jpg"),
    "PNG of 1280 x 720": ((1280, 720), "png"),
}
CONTENDERS = ("TRL", "dali-mm, undecoded", "dali-mm, Pillow images", "dali-mm, undecoded and learnt")
BATCH = 8


def dataset_of(files: list[str], *, decodes: bool) -> datasets.Dataset:
    text = cycle(inputs.words())
    turns = (("user", 15), ("assistant", 40))
    rows = [
        {
            "messages": [{"role": role, "content": " ".join(islice(text, length))} for role, length in turns],
            # Equal files would be decoded only once for a batch.
            "images": [{"bytes": Path(file).read_bytes() + bytes(number), "path": None}],
        }
        for number, file in zip(range(4 * BATCH), cycle(files))
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image(decode=decodes)])


def batches(name: str, model: str, files: list[str]) -> Iterator[dict]:
    torch.set_num_threads(1)
    if name == "TRL":
        processor = transformers.AutoProcessor.from_pretrained(model)
        collate = DataCollatorForVisionLanguageModeling(processor)
    else:
        collate = Collator(model, num_threads=1, format={"family": "learnt"} if "learnt" in name else {})
    dataset = dataset_of(files, decodes="undecoded" not in name)
    order = cycle(range(len(dataset)))
    options = {"sampler": order, "collate_fn": collate, "num_workers": 1, "worker_init_fn": keep_pages}
    yield from torch.utils.data.DataLoader(dataset, BATCH, **options)


def check(model: str, files: list[str]) -> None:
    theirs, *ours = (next(batches(name, model, files)) for name in CONTENDERS)
    for batch in ours:
        ids = [one["input_ids"][one["attention_mask"] == 1] for one in (batch, theirs)]
        off = (batch["pixel_values"] - theirs["pixel_values"]).abs().mean()
        require("TRL", {"ids": (not torch.equal(*ids), 0), "colour, in levels": (255 * 0.28 * off, 1)})


def milliseconds(name: str, model: str, files: list[str], seconds: float) -> float:
    deliveries = (Delivery(BATCH) for _ in batches(name, model, files))
    return rates(deliveries, 1, seconds / 3, seconds)["cpu_ms_per_frame"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="A released tokenizer. By default one is trained.")
    parser.add_argument("--model", help="A released model, instead of Qwen2-VL's processor.")
    parser.add_argument("--photo", type=Path, help="A photo, instead of views of a demo room.")
    parser.add_argument("--only", default="", help="A part of the titles of the pictures to time.")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print(hardware())
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or forked(inputs.write_model, Path(folder, "model"), arguments.tokenizer)
        for title, (size, form) in PICTURES.items():
            if arguments.only not in title:
                continue
            files = forked(inputs.write_pictures, Path(folder, title), size, form, arguments.photo)
            forked(check, model, files)
            times = {name: forked(milliseconds, name, model, files, arguments.seconds) for name in CONTENDERS}
            ratios = {name: round(times["TRL"] / time, 2) for name, time in times.items() if name != "TRL"}
            print(json.dumps({"pictures": title, "TRL's ms": round(times["TRL"], 1)} | ratios), flush=True)


if __name__ == "__main__":
    main()
