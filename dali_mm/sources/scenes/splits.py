"""Chooses the scene folders of a split such as ``train``."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dali_mm.core.notice import Notice, mixed_splits
from dali_mm.errors import DataError, RecipeError
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts import recognise
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import matching_scenes, read_scene_list
from dali_mm.sources.selection.splits import HELD_OUT_SPLITS, named_for_split
from dali_mm.storage.tree import matching_paths

_LIST_FOLDERS = (".", "splits", "Tasks/Benchmark")
_SCENES_TRIED = 200


def scenes_of_split(
    split: str,
    folders: Mapping[str, Path],
    root: Path,
    layouts: Mapping[str, Layout],
    options: FolderOptions,
    paths: Paths,
    notices: list[Notice],
) -> tuple[set[str], Mapping[str, Layout]]:
    """Returns the names of the split's scenes among ``folders``, and the layouts that read them.

    The split is taken from the first of these that exists: the dataset's own split files, a list file near
    the scenes or the recipe, the dataset's usual division, or parent folders that are named after the split.
    """
    layout_name = recognise(next(iter(folders.values())), layouts) or ""
    if layout := layouts[layout_name].of_split(split):
        names = {name for name, folder in folders.items() if layout.fits(Folder(folder))}
        if names:
            return names, {layout_name: layout}
    if list_file := _list_file(split, [root, root.parent, paths.folder], paths.where):
        return matching_scenes(list(folders), read_scene_list(list_file), str(list_file), notices), layouts
    if names := _usual_scenes(split, folders, layouts[layout_name], options):
        return names, layouts
    raise RecipeError(
        f"{paths.where}.split: the scenes in {root} have no split {split!r}. No list file such as "
        f"{split}.txt lies there, one folder up or beside the recipe, and no folder above a scene has that "
        "name. Set `scenes` to a list file elsewhere, or use `holdout` to make a validation set"
    )


def mix_of_splits(
    folders: Mapping[str, Path],
    root: Path,
    layouts: Mapping[str, Layout],
    options: FolderOptions,
    paths: Paths,
) -> list[Notice]:
    """Returns a notice if the scenes belong to both the training split and another one."""
    tried = dict(list(folders.items())[:: -(-len(folders) // _SCENES_TRIED)])
    by_top_folder = {name.partition("/")[0]: name for name in folders if "/" in name}
    tried |= {name: folders[name] for name in islice(by_top_folder.values(), _SCENES_TRIED)}
    layout = layouts[recognise(next(iter(folders.values())), layouts) or ""]
    for name, folder in tried.items():
        with suppress(DataError):  # Reading the scene reports it.
            if layout.mixes_splits(Folder(folder)):
                return [mixed_splits(f"the training frames of {name}", "its other frames")]

    def scenes_of(split: str) -> set[str]:
        with suppress(RecipeError, DataError):
            if list_file := _list_file(split, [root, root.parent, paths.folder], paths.where):
                return matching_scenes(list(folders), read_scene_list(list_file), "", [])
            return _usual_scenes(split, tried, layout, options)
        return set()

    training = scenes_of("train")
    others = set().union(*map(scenes_of, HELD_OUT_SPLITS)) if training else set()
    return [mixed_splits(min(training), min(others))] if others else []


def _usual_scenes(
    split: str, folders: Mapping[str, Path], layout: Layout, options: FolderOptions
) -> set[str]:
    """Returns the split's scenes by the dataset's usual division, or else by the folders above them."""
    split_folders = set(named_for_split({part for name in folders for part in name.split("/")[:-1]}, split))
    names = set()
    for name, folder in folders.items():
        is_in_split = layout.is_in_split(split, Folder(folder), options)
        if is_in_split or (is_in_split is None and split_folders & set(name.split("/")[:-1])):
            names.add(name)
    return names


def _list_file(split: str, roots: Sequence[Path], where: str) -> Path | None:
    """Returns the text file that lists the split's scenes, or None. Several in one folder are an error."""
    for folder in (root / subfolder for root in roots for subfolder in _LIST_FOLDERS):
        names = named_for_split([file.name for file in matching_paths(folder, "*.txt")], split)
        if len(names) > 1:
            raise RecipeError(
                f"{where}.split: {folder} has several lists for {split!r}: {', '.join(names):.200}; "
                "set `scenes` to one of them"
            )
        if names:
            return folder / names[0]
    return None
