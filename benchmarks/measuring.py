"""Times a stream of batches in a process of its own, forked after the imports that all contenders share."""

import contextlib
import multiprocessing
import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMORY_INTERVAL = 0.2
FORK = multiprocessing.get_context("fork")


class Delivery(NamedTuple):
    frames: int
    tokens: int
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


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    return sum(sum(one.cpu_times()[:2]) for one in family())


def rates(batches: Iterator[Delivery], producers: int, warm_up: float, seconds: float) -> dict:
    """Sums over producers, each timed between two of its own batches, so that none has one half made."""
    called, began, first, last, counted, warm = time.perf_counter(), {}, {}, {}, defaultdict(list), None
    for batch in batches:
        last[batch.producer] = now = time.perf_counter()
        if batch.producer in first:
            counted[batch.producer].append(batch)
        elif now - began.setdefault(batch.producer, now) >= warm_up:
            first[batch.producer], warm = now, (now, cpu_seconds())
        if sum(len(counted[p]) >= 2 and last[p] - first[p] >= seconds for p in first) == producers:
            frames, tokens = (
                sum(sum(one[field] for one in counted[p]) / (last[p] - first[p]) for p in first)
                for field in (0, 1)
            )
            return {
                "frames_per_second": frames,
                "tokens_per_second": tokens,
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
        with contextlib.suppress(psutil.Error):
            if (resident := sum(one.memory_info().rss for one in family())) > 1.02 * height:
                height, peak = resident, max(peak, sum(one.memory_full_info().pss for one in family()))
    return finish(process, receiver) | {"peak_memory_mib": peak / 2**20}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"
