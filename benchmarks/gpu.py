"""Checks the GPU's pixels against the CPU's, and measures dali-mm and its rivals up to tensors on the card.

Without a card it rehearses the same steps on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.contenders import OURS
from benchmarks.measuring import Delivery, forked, hardware, rates
from benchmarks.workloads import TITLES, Workloads, add_input_options

NAMES = {
    "dali-ops": 'dali-mm, render="dali"',
    "dali-mm": 'dali-mm, render="host"',
    "best": "DataLoader",
    "nvjpeg": "DataLoader and nvJPEG",
}
WORKLOADS = ("scenes", "prepared", "jpeg-1296", "png")
STEP_SECONDS = 0.2
FIGURES = {
    "frames_per_second": "Frames/s",
    "cpu_ms_per_frame": "CPU ms a frame",
    "peak_card_mib": "Card, MiB",
    "step_loss_percent": "Step is longer by, %",
}


def contest(batches: Iterator[Delivery], producers: int, device: str, steps: int) -> dict:
    """Runs in a fork of its own, so that its memory on the card is all that the card gains."""
    side, is_card = (4096, True) if device == "cuda" else (256, False)
    weights, used = torch.rand(side, side, device=device), [0]

    def step(products: int) -> float:
        started = time.perf_counter()
        for _ in range(products):
            result = weights @ weights
        result[0, 0].item()
        return time.perf_counter() - started

    def watched() -> Iterator[Delivery]:
        for batch in batches:
            used.append(free - torch.cuda.mem_get_info()[0] if is_card else 0)
            yield batch

    products = max(1, round(10 * STEP_SECONDS / min(step(10) for _ in range(3))))
    alone = sum(step(products) for _ in range(steps))
    free, stream = torch.cuda.mem_get_info()[0] if is_card else 0, watched()
    found = rates(stream, producers, steps / 8, steps / 4)
    for _ in range(2):  # In the first round, dali-mm moves to its helper process.
        started = time.perf_counter()
        for _ in range(steps + 2):
            next(stream)
            step(products)
        beside = (time.perf_counter() - started) * steps / (steps + 2)
    return found | {"peak_card_mib": max(used) / 2**20, "step_loss_percent": 100 * (beside / alone - 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_options(parser)
    parser.add_argument(
        "--out", type=Path, default=Path(os.environ.get("OUT", ".")), help="where gpu.md and gpu.json go"
    )
    parser.add_argument(
        "--quick", action="store_true", help="one workload and few steps, only to see that it runs"
    )
    options = parser.parse_args()
    # Unlike is_available(), counting the cards leaves forks able to use CUDA.
    device, cores = "cuda" if torch.cuda.device_count() else "cpu", min(16, len(os.sched_getaffinity(0)))
    doctor = subprocess.run(
        [sys.executable, "-m", "dali_mm.cli", "doctor", "--json"], stdout=subprocess.PIPE, check=False
    )
    report = {
        "hardware": hardware(),
        "device": device,
        "parity": json.loads(doctor.stdout or "{}"),
        "workloads": {},
    }
    has_failed = bool(doctor.returncode)
    lines = [
        f"{hardware()}, and {report['parity'].get('gpu') or 'no GPU'}.",
        f"The parity check {'FAILED' if has_failed else 'passed'}.\n",
        f"| Workload | Loader | {' | '.join(FIGURES.values())} |\n{'|---' * (2 + len(FIGURES))}|",
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        workloads = Workloads(Path(scratch), options)
        for name in WORKLOADS[:1] if options.quick else WORKLOADS:
            workload, results = workloads.open(name), report["workloads"].setdefault(name, {})
            for who in (who for who in NAMES if who != "nvjpeg" or workload.has_jpegs):
                if name == "prepared" and who not in OURS:  # The rivals read the raw scenes.
                    continue
                batches, producers = workload.deliveries(who, 0, cores, device), 1 if who in OURS else cores
                try:
                    results[who] = forked(contest, batches, producers, device, 1 if options.quick else 8)
                    cells = [f"{results[who][key]:,.1f}" for key in FIGURES]
                except SystemExit:  # One contender's failure should not cost the others' figures.
                    results[who], cells, has_failed = None, ["FAILED"] * len(FIGURES), True
                lines.append(f"| {TITLES[name]} | {NAMES[who]} | {' | '.join(cells)} |")
                (options.out / "gpu.md").write_text("\n".join(lines) + "\n")
                (options.out / "gpu.json").write_text(json.dumps(report, indent=1))
    print(*lines, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
