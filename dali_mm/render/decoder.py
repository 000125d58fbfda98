"""DALI's decoder on the CPU, and finding the files that it refuses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.render.jobs import Job, Refusals
from dali_mm.render.runner import Runner, decoded

FAILURES = (RuntimeError, ValueError)


class Decoder(Runner):
    def __init__(self) -> None:
        super().__init__(lambda source: [decoded(source, "cpu", window=True)], 1)

    def decode(self, jobs: Sequence[Job], starts: ArrayLike, ends: ArrayLike) -> list[NDArray[np.uint8]]:
        """Each image from its (row, column) in ``starts`` to that in ``ends``, in DALI's own memory."""
        window = {"start": np.array(starts, np.int32), "end": np.array(ends, np.int32)}
        (batch,) = self.run({"encoded": [job.encoded for job in jobs], **window})
        return [np.asarray(batch[index]) for index in range(len(jobs))]

    def refusals(self, jobs: Sequence[Job]) -> Refusals:
        """One bad file fails a whole batch, often unnamed. This tries each file alone."""
        refused = {}
        for job in jobs:
            try:
                self.decode([job], [(0, 0)], [job.render.image.size[::-1]])
            except FAILURES:
                name = job.render.image.blob.name
                refused[job.render] = DataError(f"{name}: the decoder refuses it", Reason.BAD_FILE)
        return refused
