"""An opened scene folder: its usable frames and their cameras."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.core.depth import DepthCoding, DepthMask, DepthRef, MaskRule, Registration
from dali_mm.core.media import Blob, FrameCache, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.raster import RasterRef
from dali_mm.core.sample import Sample, Turn
from dali_mm.core.scene import Covisibility, Frame, FrameLabel, Scene, SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size, as_pose, pose_matrix
from dali_mm.geometry.conventions import Convention
from dali_mm.geometry.turns import QuarterTurn
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.recipe.rasters import raster_name
from dali_mm.sources.scenes.files.colmap_points import SparseDepth, with_sparse_depth
from dali_mm.sources.scenes.files.file_reader import CachedFile
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import UNKNOWN_SIZE, Listing
from dali_mm.sources.scenes.listing_cache import forget_listing
from dali_mm.sources.scenes.options import FolderOptions, GeometryOptions
from dali_mm.sources.scenes.posed import posed_frame, scaled
from dali_mm.sources.scenes.undistorted import NOTABLE_DISTORTION, undistorted

_Header = TypeVar("_Header")

_TYPICAL_FOCAL = 0.85
"""A typical focal length, as a fraction of the image's longer side."""
_MAX_STRETCH = 1.03
_VOTES_NEEDED = 3
_MAX_FILES_TRIED = 32


@dataclass(frozen=True, slots=True)
class FolderFrames:
    """The frames of a scene folder, built on demand from the entries of ``listing`` at indexes ``kept``."""

    name: str
    folder: Path
    listing: Listing
    kept: NDArray[np.intp]
    convention: Convention
    coding: DepthCoding
    upright: bool
    camera: Camera | None
    """The camera that all frames share, or None if each frame has its own. In that case the frames may differ
    in size, so each frame's size is read from its file's header."""
    colour_camera: Camera | None
    registration: Registration | None
    colour_size: Size
    depth_size: Size
    layout: Layout
    facts: SceneFacts
    undistort: bool
    normal_axes: str | None
    sparse_depth: SparseDepth | None
    frame_cache: FrameCache | None
    reopened: Callable[[], "FolderFrames"] | None
    """Returns the scene as its files are now. It is called if one of them differs from the cache."""

    @classmethod
    def open(
        cls,
        folder: Folder,
        layout: Layout,
        options: GeometryOptions,
        upright: bool = False,
        undistort: bool = False,
    ) -> Self:
        """Lists a scene's frames and reads its cameras and image sizes.

        Raises ``DataError`` if the scene has no usable frame or no intrinsics.
        """
        path, form = folder.path, layout.coding.form
        listing = layout.list_frames(folder)
        if not len(listing.numbers):
            causes = sorted(listing.left_out.values(), key=lambda cause: cause[0] is Reason.UNPAIRED)
            reason, cause = causes[0] if causes else (Reason.BAD_ROW, "the scene has no frames")
            raise DataError(
                f"{path}: no usable frame: {cause}", reason if reason.is_damage else Reason.BAD_ROW
            )
        sparse_depth = None
        if isinstance(options, FolderOptions) and options.sparse_depth:
            listing, sparse_depth = with_sparse_depth(folder, layout, listing)
        file = partial(layout.blob, path)
        frame_cache = None
        if video := listing.video:
            colour_size = video.frame(int(listing.numbers[0])).size
            if isinstance(options, FolderOptions) and options.frame_cache:
                frame_cache = video.cache_in(options.frame_cache, listing.numbers.tolist())
            else:
                listing = replace(listing, notices=listing.notices + video.why_slow())
        else:
            colour_size = _most_common_header(
                listing.colours, lambda name: probe(file(name), upright=upright).size
            )
        depth_size, is_float = colour_size, False
        depths = listing.depths[listing.depths != b""]
        if len(depths):
            depth_size, is_float = _most_common_header(depths, lambda name: probe_depth(file(name), form))
        convention = layout.convention
        if is_float:
            convention = replace(convention, depth_scale=layout.float_scale)
        coding = layout.coding
        if sparse_depth:  # The points are z in the unit of the poses, whatever the depth maps hold.
            options = options.model_copy(update={"depth_scale": None, "depth_kind": None})
            convention, coding = (
                replace(convention, depth_scale=options.pose_scale or 1),
                DepthCoding(form="points"),
            )
        camera = layout.camera(folder, depth_size)
        if camera is None and len(listing.cameras) == 1:
            camera = listing.camera(0)
        if camera is None and not len(listing.cameras) and layout.facts.has_intrinsics:
            advice = "set `intrinsics: [fx, fy, cx, cy]`"
            advice += "" if layout.facts.has_poses else ", or `intrinsics: unknown` if only the depth matters"
            raise DataError(f"{path}: no file gives its intrinsics; {advice}")
        if (lens := listing.lenses[0]) and not listing.distortion:  # The listing did not know the camera.
            first = camera or listing.camera(0)
            first = replace(first, size=depth_size) if first.size == UNKNOWN_SIZE else first
            listing = replace(listing, distortion=lens.largest_shift(first))
        colour_camera, registration = layout.colour_camera(folder, colour_size), None
        if isinstance(colour_camera, Notice):
            layout, colour_camera = replace(layout, notices=(*layout.notices, colour_camera)), None
        if camera and len(depths) and (registration := layout.registration(camera)):
            camera = (colour_camera or registration.colour).resized(depth_size)
            colour_camera, registration = None, registration._replace(colour=camera)
        return cls(
            name=layout.dataset,
            folder=path,
            listing=listing,
            kept=np.arange(len(listing.numbers)),
            convention=options.convention(convention),
            coding=options.coding(coding),
            upright=upright,
            camera=camera,
            colour_camera=colour_camera,
            registration=registration,
            colour_size=colour_size,
            depth_size=depth_size,
            layout=layout,
            sparse_depth=sparse_depth,
            frame_cache=frame_cache,
            undistort=undistort,
            normal_axes=options.normal_axes if isinstance(options, FolderOptions) else None,
            facts=options.facts(layout.facts),
            reopened=cache(lambda: cls.open(Folder(path), layout, options, upright, undistort)),
        )

    @property
    def poses(self) -> Floats:
        """The camera-to-world poses of the kept frames, as [frames, 4, 4]."""
        poses = self.convention.poses(self.listing.poses[self.kept].astype(np.float64))
        return self.registration.colour_poses(poses) if self.registration else poses

    def label(self, index: int) -> FrameLabel:
        """Returns a frame's number and colour path."""
        entry_index = self.kept[index]
        return FrameLabel(
            int(self.listing.numbers[entry_index]), os.fsdecode(self.listing.colours[entry_index])
        )

    def covisibility(self) -> Covisibility | None:
        """Reads the covisibility of the kept frames, or returns None if the scene has none."""
        whole = self.layout.covisibility(self.folder, self.listing)
        return whole and Covisibility(whole.matrix, whole.indexes[self.kept])

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Frame:
        listing, entry_index = self.listing, int(self.kept[index])
        if (cached := listing.cached(entry_index)) and cached.has_changed(self.folder):
            return self._changed_frame(int(listing.numbers[entry_index]), cached)
        colour = self._colour(entry_index)
        depth = self._depth(entry_index, colour)
        if self.facts.has_intrinsics:
            camera = self.camera or listing.camera(entry_index)
        else:
            camera = typical_camera((depth or colour).size)
        colour_camera = self.colour_camera
        if listing.colour_cameras:
            colour_camera = replace(listing.colour_cameras[entry_index], size=colour.size)
        if camera.size == UNKNOWN_SIZE:
            camera = replace(camera, size=self.depth_size if self.camera else (depth or colour).size)
        if colour_camera is None:
            checked_depth = None if self.layout.is_depth_stretched else depth
            _check_shape(colour, checked_depth, camera.size, self.convention.intrinsics_size)
        name = f"{self.name}/{listing.numbers[entry_index]}"
        pose = listing.poses[entry_index]
        axes = self.normal_axes or self.layout.normal_axes or self.convention.axes
        rasters = tuple(
            RasterRef(raster_name(subject, kind), self._blob(paths[entry_index]), axes)
            for (subject, kind), paths in listing.rasters.items()
            if paths[entry_index]
        )
        turn = QuarterTurn.of(int(listing.turns[entry_index]))
        lens = listing.lenses[entry_index]
        colour = self.layout.colour_ref(colour)
        frame = posed_frame(
            name, colour, depth, camera, colour_camera, pose, self.convention, rasters, turn, lens
        )
        if self.registration:
            depth = frame.depth and replace(frame.depth, registration=self.registration)
            frame = replace(
                frame, depth=depth, pose=as_pose(self.registration.colour_poses(pose_matrix(frame.pose)))
            )
        if self.layout.is_depth_stretched:
            frame = replace(frame, camera=frame.colour_camera)
        return undistorted(frame) if self.undistort else frame

    def _changed_frame(self, number: int, cached: CachedFile) -> Frame:
        """Returns a frame whose pose or camera was edited after it had been cached."""
        cached.forget(self.folder)
        forget_listing(self.folder)
        assert self.reopened
        scene = self.reopened()
        (indexes,) = np.nonzero(scene.listing.numbers == number)
        if not len(indexes):
            missing = Reason.MISSING_FILE, f"{self.folder}: frame {number} has no files"
            reason, cause = scene.listing.left_out.get(number, missing)
            raise DataError(cause, reason)
        return replace(scene, name=self.name)[int(indexes[0])]

    def _blob(self, path: bytes) -> Blob:
        return self.layout.blob(self.folder, os.fsdecode(path))

    def _colour(self, entry_index: int) -> ImageRef:
        if video := self.listing.video:
            return replace(video.frame(int(self.listing.numbers[entry_index])), frame_cache=self.frame_cache)
        file = self._blob(self.listing.colours[entry_index])
        if self.camera and not self.listing.colour_cameras:
            return ImageRef(file, self.colour_size, self.upright)
        return probe(file, upright=self.upright)

    def _depth(self, entry_index: int, colour: ImageRef) -> DepthRef | None:
        listing, file, size = self.listing, None, colour.size
        if self.sparse_depth:
            file = self.sparse_depth.blob(entry_index, colour.blob)
        elif listing.depths[entry_index]:
            file = self._blob(listing.depths[entry_index])
            size = self.depth_size if self.camera else probe_depth(file, self.coding.form).size
        if file is None:
            return None
        rules = chain(self.layout.mask_rules, repeat(MaskRule()))
        paths = zip(listing.masks[entry_index].tolist(), rules, strict=False)
        masks = tuple(DepthMask(self._blob(path), rule) for path, rule in paths if path)
        return DepthRef(file, size, scaled(self.coding, float(listing.depth_scales[entry_index])), masks)

    def sample(self, left_out: tuple[tuple[Reason, str], ...]) -> Sample:
        """Returns the scene as a sample. ``left_out`` has a reason and a message for each unusable frame."""
        sparse_depth, kept = self.sparse_depth, self.kept
        has_depth = sparse_depth.has_points[kept] if sparse_depth else self.listing.depths[kept] != b""
        without_depth, is_video = int(np.count_nonzero(~has_depth)), bool(self.listing.video)
        distortion = 0.0 if self.undistort else self.listing.distortion
        scene = Scene(self, self.name, without_depth, distortion, self.facts, self.covisibility, is_video)
        notices = self.layout.notices + self.listing.notices
        if distortion >= NOTABLE_DISTORTION:
            message = (
                f"{self.folder}: lens distortion of up to {distortion:.1f} pixels is not corrected. "
                "Remove `undistort: false` to correct it."
            )
            notices += (Notice("lens distortion", message),)
        return Sample((Turn(None, (scene,)),), left_out, notices=notices)


def typical_camera(size: Size) -> Camera:
    """Returns a camera with a field of view of about 60 degrees, for an image whose own is not known."""
    focal = round(_TYPICAL_FOCAL * max(size))
    return Camera(focal, focal, (size.width - 1) / 2, (size.height - 1) / 2, size)


def _check_shape(
    colour: ImageRef, depth: DepthRef | None, camera_size: Size, stated_size: Size | None
) -> None:
    """Refuses an image that is not a resize of its camera's, because it has been rotated or cropped.

    If the recipe states the camera's size, the images may have been stretched.
    """
    camera_size = stated_size or camera_size
    for image in (colour, depth or colour):
        width, height = image.size
        if (width - height) * (camera_size.width - camera_size.height) < 0:
            advice = (
                "A video is read as a player shows it, so its cameras and depth must be turned alike"
                if colour.timestamp
                else "Posed images are read as stored. If the intrinsics describe the image after its EXIF "
                "rotation, set `upright: true`"
            )
            raise DataError(
                f"{image.blob.name} is {image.size}, but its camera describes {camera_size}. {advice}",
                Reason.BAD_FILE,
            )
        across, down = width / camera_size.width, height / camera_size.height
        # A side may have been rounded by a pixel.
        if not stated_size and max(across / down, down / across) > _MAX_STRETCH + 1 / min(
            *image.size, *camera_size
        ):
            raise DataError(
                f"{image.blob.name} is {image.size}, but its camera describes {camera_size}, which has "
                "another shape. If the images were cropped, give their own intrinsics. If they were "
                "stretched, set `intrinsics_size: "
                f"{{width: {camera_size.width}, height: {camera_size.height}}}`",
                Reason.BAD_FILE,
            )


def _most_common_header(names: NDArray[np.bytes_], read_header: Callable[[str], _Header]) -> _Header:
    """Returns the most common result of ``read_header`` among a few of a scene's files.

    Several files vote so that one odd or damaged file does not decide for the whole scene.
    """
    votes: Counter[_Header] = Counter()
    errors = []
    for index in np.unique(np.linspace(0, len(names) - 1, _MAX_FILES_TRIED).astype(int)).tolist():
        try:
            votes[read_header(os.fsdecode(names[index]))] += 1
        except DataError as error:
            errors.append(error)
        if votes and max(votes.values()) == _VOTES_NEEDED:
            break
    if not votes:
        raise errors[0]
    return votes.most_common(1)[0][0]
