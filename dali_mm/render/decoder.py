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

Corners = Sequence[Sequence[int]]

FAILURES = (RuntimeError, ValueError, DataError)
"""The exceptions that DALI raises when a batch fails, and the one for a ruined JPEG."""


class Decoder(Runner):
    """A single-threaded DALI pipeline that decodes a window of each image on the CPU."""

    def __init__(self) -> None:
        super().__init__(lambda source: [decoded(source, "cpu", window=True)], 1)

    def decode(self, jobs: Sequence[Job], starts: Corners, ends: Corners) -> list[NDArray[np.uint8]]:
        """Returns each job's image as RGB, from its (row, column) in ``starts`` to that in ``ends``.

        The JPEG of a picture is decoded by libjpeg-turbo directly, which is as fast as through DALI and tells
        whether its body is ruined. That would be slower for a view, of which DALI decodes only the window.
        The arrays from DALI are views of its memory, not copies.
        """
        windows: dict[int, NDArray[np.uint8]] = {}
        for index, (job, (top, left), (bottom, right)) in enumerate(zip(jobs, starts, ends, strict=True)):
            if (pixels := _decoded_without_dali(job)) is not None:
                windows[index] = np.ascontiguousarray(pixels[top:bottom, left:right])
        if rest := [index for index in range(len(jobs)) if index not in windows]:
            inputs = {
                "encoded": [jobs[index].data for index in rest],
                "start": np.array([starts[index] for index in rest], np.int32),
                "end": np.array([ends[index] for index in rest], np.int32),
            }
            (batch,) = self.run(inputs)
            windows |= {index: np.asarray(batch[position]) for position, index in enumerate(rest)}
        return [windows[index] for index in range(len(jobs))]

    def refusals(self, jobs: Sequence[Job]) -> Refusals:
        """Returns an error for each Render whose image file the decoder refuses.

        One bad file fails a whole batch, and DALI often does not name it, so each file is decoded alone.
        """
        refused = {}
        for job in jobs:
            try:
                self.decode([job], [(0, 0)], [job.source_size[::-1]])
            except DataError as error:
                refused[job.render] = DataError(str(error), error.reason)
            except FAILURES:
                refused[job.render] = DataError(f"{_name(job)}: the decoder refuses it", Reason.BAD_FILE)
        return refused


def _decoded_without_dali(job: Job) -> NDArray[np.uint8] | None:
    if job.is_decoded:
        return job.data
    if job.decode:
        return job.decode()
    return decode_checked(_name(job), job.data.data) if is_checked(job) else None


def is_checked(job: Job) -> bool:
    """Returns whether the CPU renderers check the body of the job's JPEG. They do for pictures, not views."""
    return job.render.geometry is None


def check_pictures(jobs: Sequence[Job], threads: int) -> None:
    """Raises ``DataError`` for a ruined JPEG that ``Decoder.decode`` would refuse."""
    files = (job for job in jobs if is_checked(job) and not job.is_decoded)
    jobs_by_file = {id(job.data): job for job in files if is_jpeg(job.data.data)}
    with Workers(threads, "worker") as pool:
        list(pool.in_order(lambda job: check_body(_name(job), job.data.data), jobs_by_file.values()))


def _name(job: Job) -> str:
    return job.render.image.blob.name
