"""Decodes the image of some jobs on the host, no larger than they need, and resizes it for each of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.jitter import Adjust
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media import jpeg
from dali_mm.media.jpeg_body import decode_checked
from dali_mm.media.jpeg_scan import only_scan
from dali_mm.render.decoder import Decoder
from dali_mm.render.host.jpeg_reduced import bytes_needed, decode_reduced
from dali_mm.render.host.reduction import promising_eighths, tolerance
from dali_mm.render.host.resample import LOBES, resampled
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
        if header and (reduced := self._reduced(jobs, header, views)):
            pixels, views = reduced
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

    def _reduced(
        self, jobs: Sequence[Job], header: jpeg.PlainHeader, views: Sequence[ViewMap]
    ) -> tuple[NDArray[np.uint8], list[ViewMap]] | None:
        """Returns a reduced image that is faithful to the JPEG, and the same views of it, or else None."""
        data, filter_ = jobs[0].data.data, min([job.render.filter for job in jobs], key=LOBES.__getitem__)
        eighths = promising_eighths(header, len(data), views, filter_)
        # Compressing a view again would amplify a small difference in its pixels.
        if eighths == 8 or any(kind == Adjust.JPEG for job in jobs for kind, _ in job.jitter):
            return None
        if not (scan := only_scan(data, header)):
            return None
        allowed = tolerance(scan, eighths, views, filter_)
        buffer = self._scratch(bytes_needed(data, scan, header.size, eighths))
        if (pixels := decode_reduced(data, scan, header.size, eighths, allowed, buffer)) is None:
            return None
        by = eighths / 8  # A last row or column may stand for fewer pixels, so the sizes do not give this.
        return pixels, [
            replace(one, left=one.left * by, top=one.top * by, right=one.right * by, bottom=one.bottom * by)
            for one in views
        ]

    def _scratch(self, size: int) -> NDArray[np.uint8]:
        buffer = self._buffer if len(self._buffer) >= size else np.empty(size, np.uint8)
        self._buffer = buffer if size <= _MAX_KEPT_BYTES else self._buffer
        return buffer
