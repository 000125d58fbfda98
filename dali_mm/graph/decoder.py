"""DALI's decoder on the CPU, and finding the files that it refuses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.graph.jobs import Job, UndecodableError
from dali_mm.graph.runner import Runner, decoded


class Decoder(Runner):
    def __init__(self, threads: int) -> None:
        super().__init__(lambda: [decoded("cpu")], threads)

    def decode(self, jobs: Sequence[Job]) -> list[NDArray[np.uint8]]:
        """[h, w, 3] each, in DALI's own memory."""
        (batch,) = self.run({"encoded": [job.encoded for job in jobs]})
        images = [np.asarray(batch[index]) for index in range(len(jobs))]
        for job, image in zip(jobs, images, strict=True):
            if image.shape != (job.render.image.size.height, job.render.image.size.width, 3):
                raise RuntimeError(f"decoded to the shape {image.shape}")
        return images

    @contextmanager
    def blame(self, jobs: Sequence[Job]) -> Iterator[None]:
        """One bad file fails a whole batch, often unnamed. After a failure, this tries each file alone."""
        try:
            yield
        except (RuntimeError, ValueError):
            faults = {}
            for job in jobs:
                try:
                    self.decode([job])
                except (RuntimeError, ValueError):
                    name = job.render.image.blob.name
                    faults[job.render] = DataError(f"{name}: the decoder refuses it", Reason.BAD_FILE)
            if faults:
                raise UndecodableError(faults) from None
            raise
