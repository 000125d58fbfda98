"""Makes the first resize of jobs while they are read, for lenses and for frames too large to keep."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.turns import QuarterTurn
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.reduction import reduced_image
from dali_mm.render.host.resample import interleaved, resampled
from dali_mm.render.host.undistortion import plain_view, undistorted_view
from dali_mm.render.jobs import Job


def resized_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Returns the jobs of one image after their first resizes, and without any lens distortion."""
    (pixels, scale), resized, results = _pixels(jobs), {}, []
    for job in jobs:
        render, first = job.render, job.first_view
        if (key := (first, render.filter)) not in resized:
            if undistortion := render.image.undistortion:
                resized[key] = undistorted_view(
                    pixels, undistortion, first, render.filter, job.source_size, scale
                )
            else:
                resized[key] = interleaved(resampled(pixels, first, render.filter))
        size = first.turned_size
        image = replace(render.image, size=size, undistortion=None, crop=None, turn=QuarterTurn.NONE)
        render = replace(render, image=image, view=ViewMap.whole(size, render.view.turned_size))
        results.append(
            replace(job, render=render, data=resized[key], orientation=1, decode=None, header=None)
        )
    return results


def _pixels(jobs: Sequence[Job]) -> tuple[NDArray[np.uint8], float]:
    """Returns the RGB pixels of the jobs' image and their scale, which only a view through a lens lowers."""
    job = jobs[0]
    if job.header and not job.header.is_grey and (undistortion := job.render.image.undistortion):
        views = [plain_view(undistortion, one.first_view, job.source_size) for one in jobs]
        if reduced := reduced_image(job.data.data, job.header, [one.render for one in jobs], views):
            return reduced
    return np.ascontiguousarray(job.decode()) if job.decode else job.data, 1
