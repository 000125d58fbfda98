"""Small synthetic steps that use every operator of a graph, and the comparison of two renderers on them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.jitter import Adjust, Jitter
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.render import IMAGENET, VIEWS, Canvas, Geometry, Patches, Render
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.turns import QuarterTurn
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import EncodedDepth, read_depth
from dali_mm.media.encoding import encode, encode_tiff
from dali_mm.media.jpeg import is_jpeg
from dali_mm.media.jpeg_body import decode_checked
from dali_mm.recipe.view_settings import Augmentations
from dali_mm.recipe.views import ColourOptions
from dali_mm.render.dali.program import depth_input
from dali_mm.render.dali.views import DepthInput
from dali_mm.render.jobs import Job, by_output

TOLERANCES = {"colour_levels": 1.0, "picture_levels": 1.0, "depth": 0.0, "masks": 0.0, "points_mm_per_m": 0.1}
"""The largest allowed difference between the two renderers, for each measure of ``differences``."""

_SOURCE, _VIEW = Size(208, 144), Size(96, 64)
_POSE = as_pose(np.array([[0.6, 0, 0.8, 1], [0, 1, 0, -2], [-0.8, 0, 0.6, 0.5], [0, 0, 0, 1]]))


class Trial(NamedTuple):
    """A way through the graphs, which is tried before a step first takes it."""

    patches: Patches | None
    """How pictures are cut, or None for views."""
    depth: DepthInput | None
    has_tiff: bool
    """Whether some colour is in another kind of file than JPEG, which another library decodes."""

    def jobs(self, augmentations: Augmentations) -> list[Job]:
        """Returns jobs that come as files and as pixels, with each of the augmentations."""
        if self.patches:
            return _picture_jobs(self, self.patches, augmentations.picture_colour)
        return _view_jobs(self, augmentations.colour)


def trials_for(jobs: Sequence[Job]) -> list[Trial]:
    """Returns the way that each output of a step takes."""
    return [
        Trial(
            own[0].render.patches and replace(own[0].render.patches, frames=1),
            depth_input(own) if name == VIEWS else None,
            not all(job.is_decoded or is_jpeg(job.data.data) for job in own),
        )
        for name, own in by_output(jobs).items()
    ]


def decoded_in_full(job: Job) -> Job:
    """Returns the job for the host, whose reduced decode would use up a part of the tolerance."""
    pixels = None if job.is_decoded else decode_checked("a trial", job.data.data)
    return job if pixels is None else replace(job, data=pixels)


def differences(host: Pixels, other: Pixels, levels_per_unit: float) -> dict[str, float]:
    """Returns how far two renderings of a step differ, by each measure that applies to it.

    Colour is compared by its mean difference in 8-bit levels, in the worst view. Pictures are compared
    likewise, in the worst eighth of their patches. Depth and masks are compared by their largest difference,
    and points by their largest difference in millimetres per metre from the origin.
    """
    found = {}
    for name, expected in host.items():
        expected = expected.float()
        error = (expected - other[name].cpu().float()).abs().nan_to_num(torch.inf)
        if name == VIEWS:
            found["colour_levels"] = levels_per_unit * float(error.flatten(1).mean(1).max())
        elif name == "points":
            found["points_mm_per_m"] = 1000 * float(
                (error.amax(-1) / expected.norm(dim=-1).clamp(min=1)).max()
            )
        elif name in ("depth", "mask"):
            found["masks" if name == "mask" else name] = float(error.max())
        else:
            worst = max(float(part.mean()) for part in error.chunk(8))
            found["picture_levels"] = max(levels_per_unit * worst, found.get("picture_levels", 0))
    return found


def _images(has_tiff: bool) -> list[NDArray[np.uint8]]:
    """Returns a picture as a JPEG, as pixels, as that very JPEG again, and as a TIFF or as another JPEG."""
    pixels = _texture()
    jpeg = encode(Image.fromarray(pixels), "JPEG", quality=90)
    last = encode_tiff(pixels) if has_tiff else encode(Image.fromarray(pixels).convert("L"), "JPEG")
    first = np.frombuffer(jpeg, np.uint8)
    return [first, pixels[::-1].copy(), first, np.frombuffer(last, np.uint8)]


@cache
def _texture() -> NDArray[np.uint8]:
    colours = np.random.default_rng(0).integers(16, 240, (9, 13, 3), np.uint8)
    return np.array(Image.fromarray(colours).resize(_SOURCE, Image.Resampling.BICUBIC))


def _picture_jobs(trial: Trial, patches: Patches, colour: ColourOptions | None) -> list[Job]:
    block = patches.side * patches.merge
    size = Size(*(block * -(-side // block) for side in _VIEW))
    plain = Render(
        ImageRef(Blob("a trial"), _SOURCE), ViewMap.whole(_SOURCE, size), "cubic", IMAGENET, patches=patches
    )
    inner = ViewMap(10.5, 7.25, 190, 130, Size(max(1, size.width - 9), max(1, size.height - 14)))
    upright = Size(_SOURCE.height, _SOURCE.width)
    renders = [
        plain,
        replace(plain, filter="lanczos", via=Size(150, 100)),
        replace(plain, filter="linear", view=inner, canvas=Canvas(size, 4, 6, (122, 116, 4))),
        replace(plain, image=ImageRef(Blob("a trial"), upright), view=ViewMap.whole(upright, size)),
    ]
    renders = [replace(one, jitter=jitter) for one, jitter in zip(renders, _jitters(colour), strict=True)]
    cases = zip(renders, _images(trial.has_tiff), (1, 1, 1, 5), strict=True)
    return [Job(render, data, None, orientation=orientation) for render, data, orientation in cases]


def _view_jobs(trial: Trial, colour: ColourOptions | None) -> list[Job]:
    stored = 20 * _texture()[..., 0].astype(np.uint16) * (_texture()[..., 1] > 60)
    file = encode_tiff(stored.astype(np.float32) + 0.25 if trial.depth == "float" else stored)
    depth = DepthRef(Blob("a trial", file), _SOURCE, DepthCoding(far=4))
    jobs = []
    for number, (data, jitter) in enumerate(zip(_images(trial.has_tiff), _jitters(colour), strict=True)):
        view = ViewMap(3.3 + number, 5.1, 201.7, 139.2 - number, _VIEW)
        turned = replace(view, size=Size(_VIEW.height, _VIEW.width), turn=QuarterTurn.of(1))
        colour_view = turned if number == 1 else view
        geometry = Geometry(depth, view, Camera(90, 91, 47.5, 30, _VIEW), _POSE, source_size=_SOURCE)
        image = ImageRef(Blob("a trial"), _SOURCE)
        render = Render(
            image, colour_view, "cubic" if number % 2 else "lanczos", IMAGENET, jitter, geometry, output=VIEWS
        )
        encoded = EncodedDepth(np.frombuffer(file, np.uint8), view)
        jobs.append(Job(render, data, encoded if trial.depth == "encoded" else read_depth(depth, view)))
    return jobs


def _jitters(colour: ColourOptions | None) -> list[Jitter]:
    """Returns four jitters that together use each adjustment that the graph has."""
    if colour is None:
        return [()] * 4
    gamma = [(Adjust.GAMMA, 1.2)] * (colour.gamma != (1, 1))
    blur, jpeg = [(Adjust.BLUR, 0.8)] * bool(colour.blur), [(Adjust.JPEG, 95)] * bool(colour.jpeg)
    return [
        (
            *gamma,
            (Adjust.SATURATION, 0.7),
            (Adjust.CONTRAST, 0.8),
            (Adjust.HUE, 0.06),
            (Adjust.BRIGHTNESS, 1.1),
        ),
        ((Adjust.HUE, -0.2), (Adjust.CONTRAST, 1.15), (Adjust.SATURATION, 1.2)),
        tuple(blur),
        ((Adjust.GREY, 0.0), *jpeg),
    ]
