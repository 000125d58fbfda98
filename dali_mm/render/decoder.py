"""Decodes images on the CPU, and finds the files that the decoder refuses or that are ruined."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.media.jpeg import is_jpeg
from dali_mm.media.jpeg_body import check_body, decode_checked
from dali_mm.render.jobs import Job, Refusals
from dali_mm.render.runner import Runner, decoded
from dali_mm.util.threads import Workers

FAILURES = (RuntimeError, ValueError, DataError)
"""The exceptions that DALI raises when a batch fails, and the one for a ruined JPEG."""


class Decoder(Runner):
    """Decodes one image at a time on the CPU, with a single-threaded DALI pipeline where it needs one."""

    def __init__(self) -> None:
        super().__init__(lambda source: [decoded(source, "cpu")], 1)

    def decode(self, job: Job) -> NDArray[np.uint8]:
        """Returns the job's image as RGB.

        A JPEG is decoded by libjpeg-turbo directly, which is as fast as through DALI and tells whether its
        body is ruined. An array from DALI is a view of its memory, not a copy.
        """
        if job.is_decoded:
            return job.data
        pixels = job.decode() if job.decode else decode_checked(_name(job), job.data.data)
        return np.asarray(self.run({"encoded": [job.data]})[0][0]) if pixels is None else pixels

    def refusals(self, jobs: Sequence[Job]) -> Refusals:
        """Returns an error for each Render whose image file the decoder refuses.

        One bad file fails a whole batch, and DALI often does not name it, so each file is decoded alone.
        """
        refused = {}
        for job in jobs:
            try:
                self.decode(job)
            except DataError as error:
                refused[job.render] = DataError(str(error), error.reason)
            except FAILURES:
                refused[job.render] = DataError(f"{_name(job)}: the decoder refuses it", Reason.BAD_FILE)
        return refused


def check_jpegs(jobs: Sequence[Job], threads: int) -> None:
    """Raises ``DataError`` for a ruined JPEG that ``Decoder.decode`` would refuse."""
    files = (job for job in jobs if not job.is_decoded)
    jobs_by_file = {id(job.data): job for job in files if is_jpeg(job.data.data)}
    with Workers(threads, "worker") as pool:
        list(pool.in_order(lambda job: check_body(_name(job), job.data.data), jobs_by_file.values()))


def _name(job: Job) -> str:
    return job.render.image.blob.name
