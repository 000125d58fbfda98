"""What a layout tells about a scene's folder."""

from collections.abc import Callable
from dataclasses import dataclass

from dali_mm.core.media import DepthCoding
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.folder import Folder
from dali_mm.sources.scenes.listing import Listing


@dataclass(frozen=True, slots=True)
class Layout:
    dataset: str
    """The first part of a view's name, which G2VLM's loss reads."""
    fits: Callable[[Folder], object]
    """Whether a folder is such a scene, judged by names alone."""
    list_frames: Callable[[Folder], Listing]
    camera: Callable[[Folder, Size], Camera | None] = lambda folder, size: None
    """That of all frames, given their depth's size (without depth, colour's). None if the listing tells."""
    colour_camera: Callable[[Folder, Size], Camera | None] = lambda folder, size: None
    """None where colour shares that camera's field of view."""
    convention: Convention = Convention()  # noqa: RUF009
    coding: DepthCoding = DepthCoding()  # noqa: RUF009
    float_scale: float = 1.0
    """Stands in for the convention's ``depth_scale`` where depth is stored as floats."""
    of_split: Callable[[str], "Layout | None"] = lambda split: None
    """For a dataset whose own files list each split's frames: the layout that reads only those."""


def usual_camera(camera: Camera, size: Size) -> Camera | None:
    """A dataset's published camera, which also describes scaled images, but not those of another shape."""
    expected_height = size.width * camera.size.height / camera.size.width
    return camera if abs(expected_height - size.height) <= 1 else None
