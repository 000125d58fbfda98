"""dali-mm and its rivals on the same files and cores, in interleaved rounds.

A contender's clock starts at a batch that it delivers, so start-up and compiling are left out for all alike.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.contenders import OURS
from benchmarks.measuring import hardware, measure
from benchmarks.workloads import TITLES, Workload, Workloads, add_input_options

RATIOS = {
    "Over the usual loader": ("dali-mm", "usual"),
    "Over the best rival": ("uint8", "fastest"),
    "The same, from a helper": ("helper", "fastest"),
    "Share of the floor's rate": ("uint8", "floor"),
}
SECONDS = {"jpeg-224": 8.0}
"""Here dali-mm causes a full garbage collection every few seconds, which a shorter round could miss."""


def run(workload: Workload, cores: int, rounds: int, seconds: float) -> dict:
    """Returns each contender's measurements, and the ratios of the rates of each round."""
    rivals = [*workload.rivals, *["in-process"] * (cores == 1)]
    names = ["dali-mm", "uint8", "helper", workload.usual, *rivals, workload.has_floor and "floor"]
    found = defaultdict(list)
    for seed in range(rounds):
        for name in filter(None, names):
            producers = 1 if name in (*OURS, "energon") else cores
            found[name].append(
                measure(workload.deliveries(name, seed, cores), producers, 0.7 * seconds, seconds)
            )
    rates = {name: [one["frames_per_second"] for one in own] for name, own in found.items()}
    best = max(rivals, key=lambda name: statistics.median(rates[name]))
    rates["fastest"] = rates[best]
    rates["usual"] = rates.get(workload.usual)
    return {
        "contenders": {
            name: {key: statistics.median(one[key] for one in own) for key in own[0]}
            for name, own in found.items()
        },
        "ratios": {
            title: sorted(one / other for one, other in zip(rates[ours], rates[theirs], strict=True))
            for title, (ours, theirs) in RATIOS.items()
            if rates.get(theirs)
        },
        "differences": workload.differences,
    }


def table_row(name: str, report: dict) -> str:
    cells = [TITLES[name], f"{report['contenders']['dali-mm']['frames_per_second']:,.1f}"]
    for title in RATIOS:
        ratios = report["ratios"].get(title)
        cells.append(
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})" if ratios else ""
        )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(TITLES)}"
    )
    add_input_options(parser)
    parser.add_argument("--cores", type=int, default=1, choices=range(1, len(available) + 1), metavar="N")
    parser.add_argument("--quick", action="store_true", help="one short round, and not three")
    parser.add_argument("--json", type=Path, help="also write all measurements into this file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - TITLES.keys():
        parser.error(f"there is no workload {min(unknown)!r}")
    os.sched_setaffinity(0, available[: options.cores])
    print(f"{hardware()}\n\n| Workload | dali-mm, a second | {' | '.join(RATIOS)} |")
    print("|---" * 6 + "|")
    reports = {}
    with tempfile.TemporaryDirectory() as scratch:
        workloads = Workloads(Path(scratch), options)
        for name in options.workloads or TITLES:
            with redirect_stdout(sys.stderr):  # Rivals print as they please.
                rounds = (1, 0.7) if options.quick else (3, SECONDS.get(name, 2.0))
                reports[name] = run(workloads.open(name), options.cores, *rounds)
            print(table_row(name, reports[name]), flush=True)
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware(), "workloads": reports}, indent=1))


if __name__ == "__main__":
    main()
