"""Decodes the image of some jobs on the host, no larger than they need, and resizes it for each of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.jitter import Adjust
from dali_mm.geometry.camera import Size
from dali_mm.media import jpeg
from dali_mm.media.jpeg_body import decode_checked
from dali_mm.render.decoder import Decoder
from dali_mm.render.host.reduction import is_faithful, promising_factor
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
        job, pixels, factor = jobs[0], None, 1
        header = None if job.is_decoded or job.decode else job.header or jpeg.plain_header(job.data.data)
        if header:
            # Compressing a view again would amplify a small difference in its pixels.
            if not any(kind == Adjust.JPEG for one in jobs for kind, _ in one.jitter):
                factor = promising_factor(header, len(job.data), views)
            pixels = self._jpeg(job, header, factor)
            if factor > 1 and not (
                pixels is not None and is_faithful(pixels, factor, header, len(job.data), views)
            ):
                pixels, factor = self._jpeg(job, header, 1), 1
        if pixels is None:
            pixels = self.decode(job)
        if factor > 1:  # A last row or column may stand for fewer pixels, so the sizes do not give the scale.
            views = [
                replace(
                    view,
                    left=view.left / factor,
                    top=view.top / factor,
                    right=view.right / factor,
                    bottom=view.bottom / factor,
                )
                for view in views
            ]
        if len(jobs) == 1:
            return [resampled(pixels, views[0], job.render.filter)]
        resizes = [(view, job.render.filter) for job, view in zip(jobs, views, strict=True)]
        planes = {resize: resampled(pixels, *resize) for resize in set(resizes)}
        return [planes[resize] for resize in resizes]

    def close(self) -> None:
        """Frees the pipeline and the buffer."""
        super().close()
        self._buffer = np.empty(0, np.uint8)

    def _jpeg(self, job: Job, header: jpeg.PlainHeader, factor: int) -> NDArray[np.uint8] | None:
        size = Size(-(-header.size.width // factor), -(-header.size.height // factor))
        buffer, needed = self._buffer, size.width * size.height * (1 if header.is_grey else 3)
        if len(buffer) < needed:
            buffer = np.empty(needed, np.uint8)
            self._buffer = buffer if needed <= _MAX_KEPT_BYTES else self._buffer
        name, reduced = job.render.image.blob.name, size if factor > 1 else None
        return decode_checked(name, job.data.data, reduced, is_grey=header.is_grey, buffer=buffer)
