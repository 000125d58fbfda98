"""Reading and decoding the same files with the fastest decoders at hand, and nothing else."""

import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import cv2
import torch
from PIL import Image

from benchmarks.decoders import decoded
from dali_mm.media import png

REPORT_SECONDS = 0.1


class Decodes(torch.utils.data.IterableDataset):
    """``groups`` holds the files of each frame, and ``at_least`` the width and height that a JPEG needs."""

    def __init__(self, groups: list[tuple[str, ...]], at_least: tuple[float, float]):
        self.groups, self.at_least = groups, at_least

    def __iter__(self) -> Iterator[dict]:
        cv2.setNumThreads(1)
        worker, mode = torch.utils.data.get_worker_info().id, Image.open(self.groups[0][0]).mode
        count, since = 0, time.perf_counter()
        for paths in cycle(self.groups):
            for data in (Path(path).read_bytes() for path in paths):
                if png.is_plain_grey16(data):
                    png.decode_grey16("depth", data)
                elif png.is_plain_colour(data):
                    png.decode_plain_colour("colour", data)
                else:
                    decoded(data, self.at_least, mode)
            count += 1
            if time.perf_counter() - since > REPORT_SECONDS:
                yield {"frames": count, "worker": worker}
                count, since = 0, time.perf_counter()
