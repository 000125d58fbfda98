"""Decodes images with DALI on the CPU, and finds the files that its decoder refuses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.render.jobs import Job, Refusals
from dali_mm.render.runner import Runner, decoded

FAILURES = (RuntimeError, ValueError)
"""The exceptions that DALI raises when a batch fails."""


class Decoder(Runner):
    """A single-threaded DALI pipeline that decodes a window of each image on the CPU."""

    def __init__(self) -> None:
        super().__init__(lambda source: [decoded(source, "cpu", window=True)], 1)

    def decode(self, jobs: Sequence[Job], starts: ArrayLike, ends: ArrayLike) -> list[NDArray[np.uint8]]:
        """Returns each job's image as RGB, from its (row, column) in ``starts`` to that in ``ends``.

        The arrays are views of DALI's memory, not copies.
        """
        window = {"start": np.array(starts, np.int32), "end": np.array(ends, np.int32)}
        (batch,) = self.run({"encoded": [job.encoded for job in jobs], **window})
        return [np.asarray(batch[index]) for index in range(len(jobs))]

    def refusals(self, jobs: Sequence[Job]) -> Refusals:
        """Returns an error for each Render whose image file the decoder refuses.

        One bad file fails a whole batch, and DALI often does not name it, so each file is decoded alone.
        """
        refused = {}
        for job in jobs:
            try:
                self.decode([job], [(0, 0)], [job.render.image.size[::-1]])
            except FAILURES:
                name = job.render.image.blob.name
                refused[job.render] = DataError(f"{name}: the decoder refuses it", Reason.BAD_FILE)
        return refused
