"""The DALI graph that brings the source images of a run to the device, for the graphs that render them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_mm.render.dali.operators import on_device
from dali_mm.render.jobs import Job, black_jpeg
from dali_mm.render.runner import Inputs, decoded

_ONE_PIXEL = np.zeros((1, 1, 3), np.uint8)


@dataclass(frozen=True, slots=True)
class ImageGraph:
    """The graph that gives each job its image, as uint8 HWC.

    An image that several jobs use, such as for tiles and a thumbnail, is decoded or uploaded once. All inputs
    have one batch size, so a tiny image stands in for each repeat.
    """

    device: str
    decodes: bool
    """Whether the jobs hold files. Otherwise they hold pixels that the host has decoded."""

    def __call__(self, source: Inputs) -> list[Any]:
        """Builds the operators, and returns a list that holds the node of the images."""
        if self.decodes:
            images = decoded(source, self.device)
        else:
            images = fn.reshape(on_device(source, self.device)("pixels", types.UINT8, 3), layout="HWC")
        return [fn.permute_batch(images, indices=source("first_use", types.INT32, 0))]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns the arrays to feed to the graph for these jobs, by input name."""
        index_of_image: dict[int, int] = {}
        first_uses = [index_of_image.setdefault(id(job.data), index) for index, job in enumerate(jobs)]
        name, stand_in = ("encoded", black_jpeg()) if self.decodes else ("pixels", _ONE_PIXEL)
        images = [job.data if first_uses[index] == index else stand_in for index, job in enumerate(jobs)]
        return {name: images, "first_use": np.array(first_uses, np.int32)}
