"""The scenes of a step, stacked in the form from which every style makes its batch."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.pixels import Pixels
from dali_mm.core.render import VIEWS
from dali_mm.core.sample import SampleId
from dali_mm.core.scene import SceneFacts
from dali_mm.formats.views.rays import along_rays
from dali_mm.geometry.camera import Floats
from dali_mm.render.host.buffers import BufferPool


class SceneLabel(NamedTuple):
    """What is known about one scene of a batch without its pixels."""

    id: SampleId | None
    """The scene's sample, or None in a blank filler."""
    names: list[str]
    """``dataset/scene/frame`` for each view."""
    facts: SceneFacts
    has_depth: bool


@dataclass(frozen=True, slots=True)
class StackedScenes:
    """B scenes of S views each."""

    labels: list[SceneLabel]
    pixels: Pixels
    """The renderer's tensors, each with the leading axes [B, S]."""
    poses: Floats
    """The camera-to-world poses [B, S, 4, 4], before any scaling."""
    intrinsics: torch.Tensor
    pool: BufferPool
    scales: torch.Tensor | None = None
    """What each scene's lengths were divided by, or None if the scenes are not normalised."""
    is_normalised: torch.Tensor | None = None

    @property
    def device(self) -> torch.device:
        """The device of all tensors."""
        return self.intrinsics.device

    @property
    def rasters(self) -> dict[str, torch.Tensor]:
        """The masks, labels and normals that the renderer has made beside colour and depth."""
        usual = (VIEWS, "depth", "mask", "points")
        return {name: tensor for name, tensor in self.pixels.items() if name not in usual}

    @property
    def flags(self) -> dict[str, torch.Tensor]:
        """The entries [B] that ``scene_flags`` adds. A scene that has been scaled is no longer metric."""
        is_metric = self.booleans([label.facts.is_metric for label in self.labels])
        is_normalised = torch.zeros_like(is_metric) if self.is_normalised is None else self.is_normalised
        return {
            "is_metric": is_metric & ~is_normalised,
            "has_depth": self.booleans([label.has_depth for label in self.labels]),
            "has_poses": self.booleans([label.facts.has_poses for label in self.labels]),
            "has_intrinsics": self.booleans([label.facts.has_intrinsics for label in self.labels]),
            "is_normalised": is_normalised,
        }

    def booleans(self, values: object) -> torch.Tensor:
        """Returns a list of booleans, or a list of such lists, as a tensor on the batch's device."""
        return torch.tensor(values, dtype=torch.bool, device=self.device)

    def cameras(self, matrices: NDArray[np.floating[Any]]) -> torch.Tensor:
        """Returns poses, or their inverses, as float32 with translations that are scaled like the depth."""
        cameras = torch.from_numpy(matrices.astype(np.float32)).to(self.device)
        if self.scales is not None:
            cameras[..., :3, 3] /= self.scales.view(-1, 1, 1)
        return cameras

    def normalised(self) -> "StackedScenes":
        """Returns each scene divided by the mean distance of its valid points, if it has any."""
        pixels, mask = dict(self.pixels), self.pixels["mask"]
        distances = torch.linalg.vector_norm(pixels["points"], dim=-1).mul_(mask)
        # Each pixel row is summed first, and those sums are accumulated in float64. The result of a single
        # sum over one long axis would depend on torch's thread count.
        totals = distances.sum(-1).flatten(1).double().cumsum(1)[:, -1]
        counts = mask.flatten(1).sum(1)
        scales = torch.where(counts > 0, totals / counts, 1).float()
        if "depth" in pixels:
            pixels["depth"] = pixels["depth"] / scales.view(-1, 1, 1, 1)
        pixels["points"] = pixels["points"] / scales.view(-1, 1, 1, 1, 1)
        return replace(self, pixels=pixels, scales=scales, is_normalised=counts > 0)

    def points(self, depth: torch.Tensor, poses: torch.Tensor | None = None) -> torch.Tensor:
        """Unprojects depth [B, S, H, W] into points [B, S, H, W, 3], by default in each camera's frame."""
        return self._along_rays(poses, depth.flatten(0, 1))

    def directions(self) -> torch.Tensor:
        """Returns each pixel's unit ray [B, S, H, W, 3] in its camera's frame."""
        return self._along_rays(None, None)

    def ray_map(self, poses: torch.Tensor) -> torch.Tensor:
        """Returns each pixel's origin and direction [B, S, H, W, 6].

        As in CUT3R, the direction includes the camera's translation. Its models are trained on that.
        """
        return self._along_rays(poses, None, has_origins=True)

    def ray_lengths(self) -> torch.Tensor:
        """Returns the length [B, S, H, W] of each pixel's ray at a z of 1."""
        x, y = self._image_plane()
        return ((x * x)[..., None, :] + (y * y + 1)[..., None]).sqrt_()

    def _along_rays(
        self, poses: torch.Tensor | None, depth: torch.Tensor | None, has_origins: bool = False
    ) -> torch.Tensor:
        x, y = (one.flatten(0, 1) for one in self._image_plane())
        poses = (
            torch.eye(4, device=self.device).expand(len(x), 4, 4) if poses is None else poses.flatten(0, 1)
        )
        vectors = along_rays(x, y, poses, depth, self.pool, has_origins=has_origins)
        return vectors.view(*self.intrinsics.shape[:2], *vectors.shape[1:])

    def _image_plane(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the x [B, S, W] of each pixel column and the y [B, S, H] of each row, at a z of 1."""
        height, width = self.pixels[VIEWS].shape[-2:]
        k = self.intrinsics[..., None]
        x = (torch.arange(width, device=self.device) - k[..., 0, 2, :]) / k[..., 0, 0, :]
        y = (torch.arange(height, device=self.device) - k[..., 1, 2, :]) / k[..., 1, 1, :]
        return x, y
