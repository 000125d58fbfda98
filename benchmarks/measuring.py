"""Times a stream of batches in a process of its own, forked after the imports that all contenders share."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMORY_INTERVAL = 0.5
FORK = multiprocessing.get_context("fork")


class Delivery(NamedTuple):
    frames: int
    """Its views, or else its samples."""
    producer: int = 0
    """Which of a contender's independent workers made it."""


def start(function, *arguments):
    """Runs a function in a fork. Gives the process, and the pipe on which its result arrives."""
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    return process, receiver


def finish(process, receiver):
    try:
        return receiver.recv()
    except EOFError:
        sys.exit("a part of the benchmark failed; its error is above")
    finally:
        process.join()


def forked(function, *arguments):
    return finish(*start(function, *arguments))


def keep_pages(worker: int = 0) -> None:
    """Has glibc keep freed memory, so that a rival pays for no page faults. It is a ``worker_init_fn``."""
    no_maps, trim_threshold = (-4, 0), (-1, 1 << 30)
    for option in (no_maps, trim_threshold):
        ctypes.CDLL(None).mallopt(*option)


def family() -> list[int]:
    """This process and all of its descendants."""
    parents, found = {}, [os.getpid()]
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    for process in found:
        found += [child for child, parent in parents.items() if parent == process]
    return found


def cpu_seconds() -> float:
    return sum(time.clock_gettime(~process << 3 | 2) for process in family())


def kibibytes(file: str, key: str) -> int:
    texts = (Path(f"/proc/{process}/{file}").read_text() for process in family())
    return sum(int(text.partition(f"\n{key}:")[2].split()[0]) for text in texts)


def rates(batches: Iterator[Delivery], producers: int, warm_up: float, seconds: float) -> dict:
    """Sums over producers, each timed between two of its own batches, so that none has one half made."""
    gc.collect()  # The first full collection in a fork copies its pages, which no later one does.
    called, began, first, last, counted, warm = time.perf_counter(), {}, {}, {}, defaultdict(list), None
    for batch in batches:
        last[batch.producer] = now = time.perf_counter()
        if batch.producer in first:
            counted[batch.producer].append(batch)
        elif now - began.setdefault(batch.producer, now) >= warm_up:
            first[batch.producer], warm = now, (now, cpu_seconds())
        if sum(len(counted[p]) >= 2 and last[p] - first[p] >= seconds for p in first) == producers:
            frames = sum(sum(one.frames for one in counted[p]) / (last[p] - first[p]) for p in first)
            return {
                "frames_per_second": frames,
                "cpu_ms_per_frame": 1000 * (cpu_seconds() - warm[1]) / (now - warm[0]) / frames,
                "first_batch_seconds": min(began.values()) - called,
            }
    raise RuntimeError("a contender stopped")


def measure(batches: Iterator[Delivery], producers: int, warm_up: float, seconds: float) -> dict:
    """``batches`` has not begun, and so does all its work in the fork.

    Memory is the proportional set size of all our processes, in which a shared page counts once. Reading it
    stalls them, so it is read only when their resident size, which is free to read, reaches a new height.
    """
    process, receiver = start(rates, batches, producers, warm_up, seconds)
    height = peak = 0
    while not receiver.poll(MEMORY_INTERVAL):
        with contextlib.suppress(OSError, IndexError):
            if (resident := kibibytes("status", "VmRSS")) > 1.02 * height:
                height, peak = resident, max(peak, kibibytes("smaps_rollup", "Pss"))
    return finish(process, receiver) | {"peak_memory_mib": peak / 1024}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"


def require(name: str, differences: dict[str, tuple[float, float]]) -> dict[str, float]:
    """Each difference comes with the most that it may be."""
    for what, (found, most) in differences.items():
        if not found <= most:
            raise SystemExit(f"{name} does not deliver what dali-mm does: {what} is {found:.3g}, over {most}")
    return {what: float(found) for what, (found, _) in differences.items()}
