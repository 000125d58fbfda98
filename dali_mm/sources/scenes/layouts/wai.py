"""WAI, MapAnything's common format: ``scene_meta.json``, with nerfstudio's keys and OpenCV's axes."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_mm.core.depth import MaskRule
from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.recipe.rasters import RasterKind
from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, Folder, natural_sort_key
from dali_mm.sources.scenes.files.matrices import checked_pose
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.scenes.files.transforms import frame_camera
from dali_mm.sources.scenes.files.unread import missing_masks, unread_modalities
from dali_mm.sources.scenes.files.wai_files import COVISIBILITY, is_in_split, read_covisibility
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, RasterFile, build_listing, frame_numbers
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.scenes.presets import UNKNOWN_WAI, Preset, chosen_preset, preset_named, preset_of_folder

_FILE = r"scene_meta(?:_distorted)?\.json"
_COLOURS = ("image", "image_distorted", "file_path")
_DEPTHS = ("depth", "depth_distorted", "rendered_depth")
_VALID_DEPTH = ("mask", "mask_path")
_RASTER_KINDS: dict[str, RasterKind] = {"binary": "mask", "normals": "normals"}
_NORMAL_AXES = "FDR"
"""WAI writes normals with OpenCV, which puts x in the file's blue channel and z in its red one."""


class _Modality(NamedTuple):
    """One kind of file that each frame has: the key of its path in a frame, and WAI's name of its format."""

    key: str
    format: str = ""


def _modalities(declared: Any, prefix: str = "") -> Iterator[tuple[str, _Modality]]:
    """Yields each modality with its name. That of a nested one has a slash, as in ``pred_mask/moge2``."""
    for name, entry in declared.items() if isinstance(declared, dict) else ():
        if isinstance(entry, dict) and ("frame_key" in entry or "format" in entry or prefix):
            yield prefix + name, _Modality(str(entry.get("frame_key", name)), str(entry.get("format", "")))
        else:
            yield from _modalities(entry, f"{name}/")


def _read_document(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise DataError(f"{path}: must be an object with a list of 'frames'", Reason.BAD_FILE)
    if str(convention := document.get("camera_convention", "opencv")).lower() != "opencv":
        raise DataError(
            f"{path}: camera_convention must be 'opencv', not {convention!r:.40}", Reason.UNSUPPORTED
        )
    return document


class _Scene:
    """The parsed metadata of a scene, and the role in which each of its modalities is read."""

    def __init__(self, folder: Folder, path: Path, document: dict[str, Any], preset: Preset) -> None:
        self._folder, self._path = folder, path
        self._frames = [document | frame if isinstance(frame, dict) else {} for frame in document["frames"]]
        self._declared = dict(_modalities(document.get("frame_modalities")))
        self._colour = self._first_offered(_COLOURS) or _COLOURS[0]
        self.depth = self._first_offered(filter(None, (preset.predicted_depth, *_DEPTHS)))
        rules = {self._first_offered(_VALID_DEPTH) or "": MaskRule(), **preset.masks} if self.depth else {}
        self.masks = {name: rule for name, rule in rules.items() if self._first_offered([name])}
        self._needed_masks = () if preset is UNKNOWN_WAI else preset.masks
        self._rasters: dict[tuple[str, RasterKind], str] = {}
        for name, modality in self._declared.items():
            if name not in self.masks and (kind := _RASTER_KINDS.get(modality.format)):
                subject = "sky" if name == "skymask" else re.sub(r"/.*|_distorted$", "", name)
                self._rasters.setdefault((subject, kind), name)
        self.rows: dict[str, int] = {}
        """The position in the file's list of frames for each colour path, once the frames are listed."""

    @property
    def unread(self) -> set[str]:
        """The names of the frames' modalities that have no role."""
        return self._declared.keys() - {self._colour, self.depth, *self.masks, *self._rasters.values()}

    def listing(self) -> Listing:
        """Lists the frames in the order of their colour files' names."""
        names = [self._path_in(frame, self._colour) for frame in self._frames]
        order = sorted(range(len(names)), key=lambda index: natural_sort_key(names[index]))
        numbers = frame_numbers([names[index] for index in order])
        return build_listing(zip(numbers, order, strict=True), self._entry)

    def _entry(self, index: int) -> Entry:
        folder, frame, where = self._folder, self._frames[index], f"{self._path}, frames[{index}]"
        colour = self._path_in(frame, self._colour) or self._path_in(frame, "file_path")
        if not colour or "transform_matrix" not in frame:
            raise DataError(
                f"{where}: a frame needs {self._colour!r} and 'transform_matrix'", Reason.BAD_FILE
            )
        colour = folder.find(colour, IMAGE_SUFFIXES)
        camera, lens, shift = frame_camera(frame, where, lambda: probe(Blob(str(folder.path / colour))).size)
        depth = self._path_in(frame, self.depth) if self.depth else ""
        masks = [self._path_in(frame, name) for name in self.masks] if depth else []
        for name, path in zip(self.masks, masks, strict=False):
            if not path and name in self._needed_masks:
                raise DataError(f"{where}: the frame has no {name!r}", Reason.MISSING_FILE)
        rasters = [
            RasterFile(subject, path, kind)
            for (subject, kind), name in self._rasters.items()
            if (path := self._path_in(frame, name))
        ]
        self.rows[colour] = index
        return Entry(
            colour=colour,
            depth=folder.find(depth) if depth else None,
            pose=checked_pose(frame["transform_matrix"], where),
            camera=camera,
            masks=tuple(path and folder.find(path) for path in masks),
            distortion=shift,
            rasters=tuple(rasters),
            lens=lens,
        )

    def _first_offered(self, names: Iterable[str]) -> str | None:
        return next(
            (name for name in names if any(self._path_in(frame, name) for frame in self._frames)), None
        )

    def _path_in(self, frame: Mapping[str, Any], name: str) -> str:
        """Returns a frame's path for a modality, or an empty string. An undeclared one is its own key."""
        paths = (frame.get(key) for key in (self._declared.get(name, _Modality(name)).key, name))
        return next((path for path in paths if path and isinstance(path, str)), "")


def _for_scene(layout: Layout, folder: Folder, options: FolderOptions, file: str | None = None) -> Layout:
    path = folder.file(file or folder.get("scene_meta.json") or "scene_meta_distorted.json")
    document = _read_document(path)
    found = preset_named(str(document.get("dataset_name")), "wai") or preset_of_folder(folder.path, "wai")
    known, notices = chosen_preset(folder.path, preset_named(options.dataset, "wai"), found)
    preset = known or UNKNOWN_WAI
    scene = _Scene(folder, path, document, preset)
    listing = scene.listing()
    rows = np.array([scene.rows[os.fsdecode(colour)] for colour in listing.colours], np.intp)
    of_scene = document.get("scene_modalities")
    of_scene = of_scene if isinstance(of_scene, dict) else {}
    notices += unread_modalities(folder.path, scene.unread | (of_scene.keys() - {COVISIBILITY}))
    if known and scene.depth:
        notices += missing_masks(
            folder.path, known.name, [name for name in known.masks if name not in scene.masks]
        )
    is_predicted = scene.depth is not None and scene.depth == preset.predicted_depth
    return replace(
        layout,
        dataset=known.name if known else layout.dataset,
        list_frames=lambda folder: listing,
        coding=preset.coding,
        mask_rules=tuple(scene.masks.values()),
        facts=preset.facts
        if known
        else preset.facts._replace(is_metric=document.get("scale_type") == "metric"),
        notices=notices,
        is_depth_stretched=is_predicted,
        normal_axes=_NORMAL_AXES,
        covisibility=partial(
            read_covisibility, of_scene.get(COVISIBILITY), is_predicted, rows, len(document["frames"])
        ),
    )


def of_file(name: str) -> Layout | None:
    """Returns the layout that reads the file ``name`` if it is WAI's scene metadata, or else None."""
    match = re.fullmatch(_FILE, name, re.IGNORECASE)
    return replace(LAYOUT, for_scene=partial(_for_scene, file=name)) if match else None


LAYOUT: Layout = Layout(
    dataset="wai",
    fits=lambda folder: folder.has(_FILE),
    list_frames=lambda folder: _for_scene(LAYOUT, folder, FolderOptions.model_construct()).list_frames(
        folder
    ),
    is_in_split=is_in_split,
    for_scene=_for_scene,
)
