"""Reading and decoding the same files with the fastest decoders at hand, and nothing else."""

import time
import timeit
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import torch
from measuring import Delivery

from dali_mm.media import png

REPORT_SECONDS = 0.1
BUFFER = np.empty(2**27, np.uint8)
DECODERS = (
    lambda data: simplejpeg.decode_jpeg(data, buffer=BUFFER),
    lambda data: png.decode_grey16("depth", data) if png.is_plain_grey16(data) else None,
    lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED),
)


def fastest(path: str):
    data, times = Path(path).read_bytes(), {}
    for decoder in DECODERS:
        with suppress(ValueError):
            if decoder(data) is not None:
                times[decoder] = min(timeit.repeat(partial(decoder, data), number=2, repeat=3))
    return min(times, key=times.get)


class Decodes(torch.utils.data.IterableDataset):
    """``groups`` holds the files of each frame."""

    def __init__(self, groups: list[tuple[str, ...]]):
        self.groups = groups

    def __iter__(self) -> Iterator[Delivery]:
        cv2.setNumThreads(1)
        worker, decoders = torch.utils.data.get_worker_info().id, [*map(fastest, self.groups[0])]
        count, since = 0, time.perf_counter()
        for paths in cycle(self.groups):
            for decoder, path in zip(decoders, paths, strict=True):
                decoder(Path(path).read_bytes())
            count += 1
            if time.perf_counter() - since > REPORT_SECONDS:
                yield Delivery(count, 0, worker)
                count, since = 0, time.perf_counter()


def deliveries(groups: list[tuple[str, ...]], workers: int) -> Iterator[Delivery]:
    yield from torch.utils.data.DataLoader(
        Decodes(groups), batch_size=None, num_workers=workers, in_order=False
    )
