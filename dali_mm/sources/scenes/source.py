"""The source of ``kind: scenes``, in which each row is one scene.

Its path is one scene, a folder of scenes, or a table of G2VLM's rows that name scene folders.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, TypeAdapter, WrapValidator, model_validator
from typing_extensions import Self

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Sample, Source
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Camera
from dali_mm.recipe.options import Roots, unknown
from dali_mm.sources.rows.fields import field
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, unread_keys
from dali_mm.sources.rows.table import Rows, Table, transformed
from dali_mm.sources.scenes.description import Description
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.invalid_frames import read_invalid_frames
from dali_mm.sources.scenes.frames import FolderFrames
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts import (
    LAYOUTS,
    find_stray_folders,
    layout_of_file,
    recognise,
    recognised_scenes,
)
from dali_mm.sources.scenes.layouts.described import described_layout
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.scenes.splits import mix_of_splits, scenes_of_split
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import read_scene_names
from dali_mm.storage.locations import locate
from dali_mm.storage.tree import is_file, is_folder, is_zip
from dali_mm.storage.zip_paths import as_unpacked
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import digest

OPEN_SCENES = 512
"""The number of opened scenes that a source keeps in memory."""

UNKNOWN_INTRINSICS = "unknown"
"""What a recipe or a row gives as the intrinsics of single views whose cameras nobody knows."""

_STRAY_TOPIC, _STRAY_MESSAGE = (
    "folders of no layout",
    "Folders with images that fit no layout are left out, such as ",
)
_ROW_KEYS = ("scene_name", "seq_name", "num_images", "img_dir")


def _has_focal_lengths(values: tuple[float, ...]) -> tuple[float, ...]:
    if not all(1e-3 < abs(focal) <= 1e9 for focal in values[:2]):
        raise ValueError(f"must be [fx, fy, cx, cy] with fx and fy other than 0, not {list(values)}")
    return values


def _as_layout(layout: Any) -> Any:
    if isinstance(layout, Mapping | Description):
        return Description.model_validate(layout)
    if layout not in ("auto", *LAYOUTS):
        raise ValueError(unknown("layout", layout, ["auto", *LAYOUTS]))
    return layout


_Intrinsics = Annotated[tuple[float, float, float, float], AfterValidator(_has_focal_lengths)]
_INTRINSICS: TypeAdapter[Any] = TypeAdapter(_Intrinsics)


def _as_intrinsics(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validates numbers by themselves, so that an error is not that of every type in a union."""
    return (
        value
        if isinstance(value, str) and value == UNKNOWN_INTRINSICS
        else _INTRINSICS.validate_python(value)
    )


class SceneOptions(FolderOptions, KeyOptions):
    """The recipe keys of a source of ``kind: scenes``."""

    layout: Annotated[str | Description, BeforeValidator(_as_layout)] = "auto"
    """How the files in a scene's folder are arranged. Give the name of a known layout, a mapping that
    describes the files, or `auto` to recognise a known layout by its file names."""
    media_root: Roots | None = None
    """The folder that the `img_dir` of G2VLM's rows is relative to. By default it is looked for beside the
    rows and beside the recipe."""
    invalid_frames: Path | None = None
    """A JSON file that maps scene names to lists of frame numbers to leave out. By default, a
    `scannet_recon_invalid_list.json` beside the scenes or the recipe is used if there is one."""
    intrinsics: Annotated[_Intrinsics | Literal["unknown"], WrapValidator(_as_intrinsics)] | None = None
    """The intrinsics `[fx, fy, cx, cy]` of the depth maps, in pixels. In a scene without depth they describe
    the colour images. They override the intrinsics in the scene's files. For a described `layout` without
    poses, `unknown` gives each image a typical camera, and the batch says so."""
    colour_intrinsics: _Intrinsics | None = None
    """The intrinsics `[fx, fy, cx, cy]` of the colour images, in pixels, for scenes whose colour camera
    differs from the depth camera. They override those in the scene's files."""

    @model_validator(mode="after")
    def _has_a_camera_where_one_is_needed(self) -> Self:
        if self.intrinsics != UNKNOWN_INTRINSICS:
            return self
        if not (isinstance(layout := self.layout, Description) and self.has_single_views):
            raise ValueError("intrinsics: they may be unknown only for a described `layout` without `poses`")
        stated = (layout.intrinsics, layout.colour_intrinsics, layout.distortion, self.colour_intrinsics)
        if any((*stated, self.intrinsics_size, self.pixel_centre, self.depth_kind == "ray")):
            raise ValueError("intrinsics: they are unknown, but another key describes the camera or needs it")
        return self

    @model_validator(mode="after")
    def _has_a_video_to_cache(self) -> Self:
        is_video = isinstance(self.layout, Description) and self.layout.is_video
        return self._only_with(is_video, "a `layout` whose `colour` is a video", "frame_cache")

    @property
    def has_single_views(self) -> bool:
        """Whether the layout is described without poses, so that each image is a row."""
        return isinstance(self.layout, Description) and self.layout.poses is None

    @property
    def layouts(self) -> Mapping[str, Layout]:
        """The layouts to try on each folder, by the names that error messages use for them."""
        if isinstance(self.layout, Description):
            return {f"`colour: {self.layout.colour}`": described_layout(self.layout)}
        return LAYOUTS if self.layout == "auto" else {self.layout: LAYOUTS[self.layout]}


class _Place(NamedTuple):
    """Where a scene is. ``part`` names one of several scenes that share a folder."""

    folder: Path
    part: str = ""
    layout: str = ""
    """The name of the folder's layout, if it has been recognised."""


class Scenes(Source):
    """A source in which each row is a scene folder. A folder is opened when its row is first read."""

    holds_scenes = True

    def __init__(self, options: SceneOptions, paths: Paths) -> None:
        source_paths = [paths.existing("path", location) for location in paths.expanded("path", options.path)]
        root, layouts = Path(os.path.commonpath(source_paths)), options.layouts
        if isinstance(options.frame_cache, Path):
            options = options.model_copy(
                update={"frame_cache": paths.folder / options.frame_cache.expanduser()}
            )
        self._files: Table | None = None
        self._table: Rows | None = None
        folders: dict[Path, str] = {}
        has_folders = is_folder(source_paths[0])
        if is_file(root) and (layout := layout_of_file(root.name)):
            root, layouts, folders = root.parent, {root.name: layout}, {root.parent: root.name}
        elif has_folders:
            for path in source_paths:
                folders |= recognised_scenes(path, layouts)
        else:
            self._files = Table(root, row_groups=paths.row_groups)
            self._table = transformed(self._files, options, paths)
            self.reads_whole_blocks = self._files.has_row_groups
        self.has_transform = options.transform is not None
        for key in ("transform", "columns", "ignore_keys"):
            if getattr(options, key) and self._table is None:
                raise RecipeError(
                    f"{paths.where}.{key}: this key applies to rows, but {root} holds folders of scenes"
                )
        notices = []
        if options.media_root and self._table is None:
            notices.append(
                Notice("unused media_root", f"media_root: it has no effect, since {root} holds no rows.")
            )
        if not (folders or self._table):
            expected = "a known layout" if options.layout == "auto" else f"layout {' or '.join(layouts)}"
            raise RecipeError(
                f"{paths.where}.path: no scene of {expected} was found in {source_paths[0]} or in any "
                "folder or zip below it, though a zip inside a zip is not opened. "
                "Run `dali-mm init` to describe another layout"
            )
        notices += map(_stray_notice, _stray_folders(source_paths, list(folders)))
        folders_by_name = _by_name(folders, root, paths.where)
        if options.split is not None and has_folders:
            kept, layouts = scenes_of_split(
                options.split, folders_by_name, root, layouts, options, paths, notices
            )
            folders_by_name = {name: folder for name, folder in folders_by_name.items() if name in kept}
        elif folders and options.scenes is None and has_folders:
            notices += mix_of_splits(folders_by_name, root, layouts, options, paths)
        self.notices = notices
        places = {
            os.path.join(name, part).rstrip("/"): _Place(folder, part, folders[folder])
            for name, folder in folders_by_name.items()
            for part in _parts(options, layouts.get(folders[folder]), folder)
        }
        self._names, self._places = list(places), list(places.values())
        self._options, self._keys = options, RowKeys(options)
        self._roots = paths.media_roots(options.media_root, options.path)
        self._open = lru_cache(maxsize=OPEN_SCENES)(partial(_open_scene, options, layouts))
        self._invalid = read_invalid_frames(options.invalid_frames, paths, root)
        self.blocks = self._table.blocks if self._table else [len(self._places)]
        self._root, self._layouts = root, layouts
        self.has_shared_keys = any(layouts[name].place for name in set(folders.values()) & layouts.keys())
        self.contents = self._files.contents if self._files else 0
        self.fingerprint = self._digest(self._table.fingerprint if self._table else self._paths(len(places)))

    def earlier_fingerprints(self, rows: int) -> list[str]:
        """Returns the fingerprints from when the source held only its first ``rows`` scenes."""
        if self._files is None:
            return [self._digest(self._paths(rows))]
        return [*map(self._digest, self._files.earlier_fingerprints(rows))]

    def shared_keys(self, row: int) -> list[str]:
        """Returns the place that the dataset's own files give for a scene, if they give one."""
        folder, _, layout = self._places[row]
        place = self._layouts[layout].place if layout in self._layouts else None
        return [name] if place and (name := place(folder)) else []

    def _paths(self, rows: int) -> list[str]:
        return [str(folder.relative_to(self._root) / part) for folder, part, _ in self._places[:rows]]

    def _digest(self, rows: str | list[str]) -> str:
        return f"{digest(rows, sorted(self._invalid.items())):016x}"

    def scene_names(self) -> list[str]:
        """Returns the name of each row's scene."""
        if (table := self._table) is None:
            return self._names

        def scene_of(row: int) -> str:
            with table.row(row) as fields:
                return field(self._keys.apply(fields), "seq_name", str)

        return read_scene_names(self, scene_of, self._options)

    def sample(self, row: int) -> Sample:
        """Returns the scene of a row, without its invalid frames."""
        if self._table is None:
            return self._scene(self._places[row], self._names[row])
        with self._table.row(row) as stored:
            fields = self._keys.apply(stored)
            dataset, count = field(fields, "scene_name", str), field(fields, "num_images", int)
            if dataset != "scannet" and self._options.depth_scale is None:
                raise DataError(f"scene_name is {dataset!r}, not 'scannet'; set `depth_scale` to read it")
            if count < 1:
                raise DataError(f"num_images must be at least 1, not {count}")
            Limit.FRAMES.check(count, "num_images", "frames")
            folder = Path(locate(field(fields, "img_dir", str), self._roots))
            sample = self._scene(_Place(folder), field(fields, "seq_name", str), dataset, count)
            return replace(sample, notices=(*sample.notices, *unread_keys(fields, "a row", _ROW_KEYS)))

    def _scene(
        self, place: _Place, name: str, dataset: str | None = None, count: int | None = None
    ) -> Sample:
        """Returns the scene at ``place`` as a sample.

        With ``count``, the scene consists of frames 0 to ``count - 1``, whatever else lies in its folder.
        """
        folder, frames = place.folder, self._open(place)
        listing = frames.listing
        invalid = self._invalid.get(name, self._invalid.get(as_unpacked(folder.name), ()))
        is_kept = ~np.isin(listing.numbers, invalid)
        left_out = dict(listing.left_out)
        if count is not None:
            is_kept &= listing.numbers < count
            left_out = {number: cause for number, cause in left_out.items() if number < count}
            absent = np.setdiff1d(np.arange(count), [*listing.numbers.tolist(), *left_out, *invalid])
            # The slice limits the number of messages in case the count is far too large.
            for number in absent[: len(listing.numbers)].tolist():
                left_out[number] = (Reason.MISSING_FILE, f"{folder}: frame {number} has no files")
        if not is_kept.any():
            raise DataError(f"{folder}: no frame is left after applying num_images and invalid_frames")
        frames = replace(frames, name=f"{dataset or frames.name}/{name}", kept=np.flatnonzero(is_kept))
        causes = tuple(left_out[number] for number in sorted(left_out.keys() - set(invalid)))
        return frames.sample(causes)


def stray_folders(source: Source) -> list[str]:
    """Returns the folders that a source has left out because they fit no layout."""
    return [one.message.removeprefix(_STRAY_MESSAGE) for one in source.notices if one.topic == _STRAY_TOPIC]


def _by_name(folders: Iterable[Path], root: Path, where: str) -> dict[str, Path]:
    """Returns the scene folders by their names, which are their paths below ``root`` once unpacked."""
    by_name: dict[str, Path] = {}
    for folder in folders:
        name = as_unpacked(folder.name if folder == root else str(folder.relative_to(root)))
        if by_name.setdefault(name, folder) != folder:
            raise RecipeError(f"{where}.path: {by_name[name]} and {folder} are both the scene {name!r}")
    return by_name


def _stray_notice(path: Path) -> Notice:
    if not is_zip(path):
        return Notice(_STRAY_TOPIC, f"{_STRAY_MESSAGE}{path}")
    message = f"No scene is read from {path}. Beside unpacked scenes, a zip is read only if `path` names it."
    return Notice("zips that are left out", message)


def _stray_folders(source_paths: Sequence[Path], scenes: Sequence[Path]) -> list[Path]:
    """Returns the folders under the recipe's paths that gave no scene."""
    scene_folders = set(scenes)
    holding_scenes = scene_folders | {parent for scene in scenes for parent in scene.parents}
    left_out = []
    for path in filter(is_folder, source_paths):
        if path not in holding_scenes:
            left_out.append(path)
        elif path not in scene_folders:
            left_out += find_stray_folders(path, [scene for scene in scenes if scene.is_relative_to(path)])
    return left_out


def _parts(options: SceneOptions, layout: Layout | None, folder: Path) -> list[str]:
    """Returns the names of the scenes that share a folder, or one empty name if the folder is one scene."""
    if layout is None or layout.parts is None:
        return [""]
    try:
        return list(layout.parts(Folder(folder), options)) or [""]
    except DataError:
        return [""]  # The error comes again when the row is read, and then skips only that row.


def _open_scene(options: SceneOptions, layouts: Mapping[str, Layout], place: _Place) -> FolderFrames:
    name = place.layout if place.layout in layouts else recognise(place.folder, layouts)
    if name is None:
        raise DataError(f"{place.folder}: not a scene of layout {' or '.join(layouts)}")
    layout = layouts[name]
    folder = Folder(place.folder, is_crowded=bool(layout.of_part))
    if layout.of_part:
        layout = layout.of_part(place.part)
    elif layout.parts and (parts := layout.parts(folder, options)):
        if place.part not in parts:
            raise DataError(f"{place.folder}: holds the scenes {', '.join(parts):.100}, not {place.part!r}")
        layout = parts[place.part]
    layout = layout.for_scene(layout, folder, options)
    intrinsics, colour_intrinsics = options.intrinsics, options.colour_intrinsics
    if isinstance(intrinsics, str):
        layout = replace(layout, facts=layout.facts._replace(has_intrinsics=False))
    elif intrinsics:
        layout = replace(layout, camera=lambda folder, size: Camera(*intrinsics, size))
    if colour_intrinsics:
        layout = replace(layout, colour_camera=lambda folder, size: Camera(*colour_intrinsics, size))
    return FolderFrames.open(folder, layout, options, options.upright, options.undistort)
