"""Decodes the image of some jobs on the host, no larger than they need, and resizes it for each of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dali_mm.media import jpeg
from dali_mm.media.jpeg_body import decode_checked
from dali_mm.render.decoder import Decoder
from dali_mm.render.host.reduction import reduced_image
from dali_mm.render.host.resample import resampled
from dali_mm.render.jobs import Job

_MAX_KEPT_BYTES = 1 << 27


class HostDecoder(Decoder):
    """The decoder of one worker thread."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer = np.empty(0, np.uint8)  # Fresh pages for each image would cost a third of its decoding.

    def first_views(self, jobs: Sequence[Job]) -> list[NDArray[np.uint8]]:
        """Returns the planes [3, H, W] of each job's first resize. The jobs share one image."""
        views = [job.first_view for job in jobs]
        job, pixels = jobs[0], None
        header = None if job.is_decoded or job.decode else job.header or jpeg.plain_header(job.data.data)
        renders = [one.render for one in jobs]
        if header and (reduced := reduced_image(job.data.data, header, renders, views, self._scratch)):
            pixels, by = reduced  # A last row or column may stand for fewer pixels, so sizes give no scale.
            views = [
                replace(
                    one, left=one.left * by, top=one.top * by, right=one.right * by, bottom=one.bottom * by
                )
                for one in views
            ]
        elif header:
            buffer = self._scratch(math.prod(header.size) * (1 if header.is_grey else 3))
            name = job.render.image.blob.name
            pixels = decode_checked(name, job.data.data, is_grey=header.is_grey, buffer=buffer)
        if pixels is None:
            pixels = self.decode(job)
        if len(jobs) == 1:
            return [resampled(pixels, views[0], job.render.filter)]
        resizes = [(view, job.render.filter) for job, view in zip(jobs, views, strict=True)]
        planes = {resize: resampled(pixels, *resize) for resize in set(resizes)}
        return [planes[resize] for resize in resizes]

    def close(self) -> None:
        """Frees the pipeline and the buffer."""
        super().close()
        self._buffer = np.empty(0, np.uint8)

    def _scratch(self, size: int) -> NDArray[np.uint8]:
        buffer = self._buffer if len(self._buffer) >= size else np.empty(size, np.uint8)
        self._buffer = buffer if size <= _MAX_KEPT_BYTES else self._buffer
        return buffer[:size]
