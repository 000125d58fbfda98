"""A scene's folder, opened: its usable frames and their cameras."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.core.media import Blob, DepthCoding, DepthRef, ImageRef
from dali_mm.core.sample import Frame, Sample, Scene, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.sources.geometry_options import GeometryOptions
from dali_mm.sources.posed import posed_frame, scaled
from dali_mm.sources.scenes.folder import Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import UNSTATED, Listing

_Header = TypeVar("_Header")

TASK = "Reconstruct the 3D scene."

_VOTES = 3
_TRIES = 32


@dataclass(frozen=True, slots=True)
class FolderFrames:
    """The frames of ``listing`` at the indexes ``kept``."""

    name: str
    folder: Path
    listing: Listing
    kept: NDArray[np.intp]
    convention: Convention
    coding: DepthCoding
    upright: bool
    camera: Camera | None
    """None if each frame has its own, and so perhaps its own size, which its header then tells."""
    colour_camera: Camera | None
    colour_size: Size
    depth_size: Size

    @classmethod
    def open(cls, folder: Folder, layout: Layout, options: GeometryOptions, upright: bool = False) -> Self:
        path, form, listing = folder.path, layout.coding.form, layout.list_frames(folder)
        if not len(listing.numbers):
            causes = sorted(listing.left_out.values(), key=lambda cause: cause[0] is Reason.UNPAIRED)
            reason, cause = causes[0] if causes else (Reason.BAD_ROW, "it holds none")
            raise DataError(
                f"{path}: no usable frame: {cause}", reason if reason.is_damage else Reason.BAD_ROW
            )
        colour_size = _usual(path, listing.colours, lambda blob: probe(blob, upright=upright).size)
        depth_size, is_float = colour_size, False
        if len(depths := listing.depths[listing.depths != b""]):
            depth_size, is_float = _usual(path, depths, lambda blob: probe_depth(blob, form))
        usual = replace(layout.convention, depth_scale=layout.float_scale) if is_float else layout.convention
        camera = layout.camera(folder, depth_size) or (
            listing.camera(0) if len(listing.cameras) == 1 else None
        )
        if camera is None and not len(listing.cameras):
            raise DataError(f"{path}: no file gives its intrinsics; set `intrinsics: [fx, fy, cx, cy]`")
        return cls(
            name=layout.dataset,
            folder=path,
            listing=listing,
            kept=np.arange(len(listing.numbers)),
            convention=options.convention(usual),
            coding=options.coding(layout.coding),
            upright=upright,
            camera=camera,
            colour_camera=layout.colour_camera(folder, colour_size),
            colour_size=colour_size,
            depth_size=depth_size,
        )

    @property
    def poses(self) -> Floats:
        return self.convention.poses(self.listing.poses[self.kept].astype(np.float64))

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, place: int) -> Frame:
        listing, index = self.listing, int(self.kept[place])
        file = _blob(self.folder, listing.colours[index])
        colour = (
            ImageRef(file, self.colour_size, self.upright)
            if self.camera
            else probe(file, upright=self.upright)
        )
        depth = None
        if listing.depths[index]:
            file = _blob(self.folder, listing.depths[index])
            size = self.depth_size if self.camera else probe_depth(file, self.coding.form).size
            masks = tuple(_blob(self.folder, name) for name in listing.masks[index].tolist() if name)
            depth = DepthRef(file, size, scaled(self.coding, float(listing.depth_scales[index])), masks)
        camera = self.camera or listing.camera(index)
        if camera.size == UNSTATED:
            camera = replace(camera, size=self.depth_size if self.camera else (depth or colour).size)
        if self.colour_camera is None:
            _expect_one_shape(colour, depth, self.convention.intrinsics_size or camera.size)
        name, pose = f"{self.name}/{listing.numbers[index]}", listing.poses[index]
        return posed_frame(name, colour, depth, camera, self.colour_camera, pose, self.convention)

    def sample(self, left_out: tuple[tuple[Reason, str], ...]) -> Sample:
        without_depth = int(np.count_nonzero(self.listing.depths[self.kept] == b""))
        scene = Scene(self, self.name, without_depth, self.listing.distortion)
        return Sample((Turn(None, (TASK, scene)),), left_out)


def _expect_one_shape(colour: ImageRef, depth: DepthRef | None, described: Size) -> None:
    """Images may be scaled, and a little squeezed. One that is lying while its camera stands is turned."""
    for image in (colour, depth or colour):
        width, height = image.size
        if (width - height) * (described.width - described.height) < 0:
            raise DataError(
                f"{image.blob.name} is {image.size}, but its camera describes {described}. "
                "Posed images are read as stored; if the camera is that of the image as EXIF turns it, "
                "set `upright: true`",
                Reason.BAD_FILE,
            )


def _usual(folder: Path, names: NDArray[np.bytes_], header: Callable[[Blob], _Header]) -> _Header:
    """What a scene's headers say, by a vote, so that one odd or damaged file does not decide it."""
    votes: Counter[_Header] = Counter()
    errors = []
    for index in np.unique(np.linspace(0, len(names) - 1, _TRIES).astype(int)).tolist():
        try:
            votes[header(_blob(folder, names[index]))] += 1
        except DataError as error:
            errors.append(error)
        if votes and max(votes.values()) == _VOTES:
            break
    if not votes:
        raise errors[0]
    return votes.most_common(1)[0][0]


def _blob(folder: Path, name: bytes) -> Blob:
    return Blob(os.path.join(folder, os.fsdecode(name)))
