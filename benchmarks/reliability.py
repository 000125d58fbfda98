"""What damaged files cost, and whether a long run grows. Run as ``python -m benchmarks.reliability``."""

import argparse
import json
import logging
import shutil
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil

from dali_mm import Loader
from dali_mm.demo.dataset import write_dataset
from tests.support import faulty
from tests.support.files import llava, photo, write_rows, write_scene


def frames_per_second(recipe: dict, render: str, seconds: float) -> float:
    with Loader(recipe, device="cpu", render=render) as loader:
        sum(1 for _ in islice(loader, 3))
        before, started = loader.stats(), time.perf_counter()
        while time.perf_counter() - started < seconds:
            next(loader)
        took, after = time.perf_counter() - started, loader.stats()
    return sum(after[key] - before[key] for key in ("views", "pictures")) / took


def damage_costs(folder: Path, quick: bool) -> dict:
    """Throughput with 5% of the files damaged, over that of the clean files."""
    write_dataset(folder / "clean", *((1, 20) if quick else (4, 40)))
    states = {"damaged": faulty.HOST_SEES, "refused by the decoder": ["undecodable"]}
    for state, kinds in states.items():
        shutil.copytree(folder / "clean/scenes", folder / state / "scenes")
        for part in ["color", "depth"][: len(kinds)]:
            faulty.damage([[*(folder / state).glob(f"scenes/*/{part}/*")]], 0, kinds)[0].unlink()
    names = sorted(str(path.relative_to(folder / "clean")) for path in folder.glob("clean/scenes/*/color/*"))
    rows = write_rows(folder / "rows.jsonl", [llava("?", "!", image=name) for name in names])

    def recipe(kind: str, state: str) -> dict:
        own = (
            {"path": folder / state / "scenes"}
            if kind == "scenes"
            else {"path": rows, "media_root": folder / state}
        )
        return {
            "tokenizer": "bytes",
            "packing": {"max_tokens": 18800},
            "views": {"count": 8, "aspect": 0.85},
            "sources": [{"kind": kind, **own}],
        }

    found = {}
    for kind in ("scenes", "conversations"):
        for render in ("host",) if quick else ("host", "dali"):
            rounds = [
                {
                    state: frames_per_second(recipe(kind, state), render, 0.3 if quick else 5)
                    for state in ("clean", *states)
                }
                for _ in range(1 if quick else 3)
            ]
            shares = {
                state: statistics.median(one[state] / one["clean"] for one in rounds) for state in states
            }
            found[f"{kind}, render={render}"] = {state: round(share, 2) for state, share in shares.items()}
    return found


def soak(folder: Path, render: str, steps: int) -> dict:
    """Resident MiB, threads and open files after each quarter of the steps."""
    folder.mkdir()
    for row in range(200):
        photo((32 + row * 37 % 700, 32 + row * 91 % 500), row).save(folder / f"{row}.jpg")
    rows = write_rows(folder / "rows.jsonl", [llava("?", "!", image=f"{row}.jpg") for row in range(210)])
    sources = [
        {"kind": "conversations", "path": rows},
        {"kind": "scenes", "path": write_scene(folder / "room")},
    ]
    recipe = {
        "tokenizer": "bytes",
        "packing": {"max_tokens": 256},
        "images": {"max_pixels": 40_000},
        "sources": sources,
    }
    process, found = psutil.Process(), {"mib": [], "threads": [], "files": []}
    with Loader(recipe | {"views": {"size": 56, "count": [1, 4]}}, device="cpu", render=render) as loader:
        for _ in range(4):
            sum(1 for _ in islice(loader, steps // 4))
            time.sleep(0.3)  # Until the threads have run ahead, and rest.
            for key, value in zip(
                found,
                (process.memory_info().rss >> 20, process.num_threads(), process.num_fds()),
                strict=True,
            ):
                found[key].append(value)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round")
    quick = parser.parse_args().quick
    logging.getLogger("dali_mm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        report = {
            f"soak, render={render}": soak(Path(scratch, render), render, 200 if quick else 20_000)
            for render in ("host", "dali")
        }
        report |= damage_costs(Path(scratch), quick)
    for name, found in report.items():
        print(f"{name}: {json.dumps(found)}")


if __name__ == "__main__":
    main()
