"""Scenes in which a frame is three numbered files: colour, depth and pose."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.sources.matrices import checked_pose, read_numbers
from dali_mm.sources.scenes.layout import Listing
from dali_mm.storage.cache import cached_array, file_stamp

Numbered = dict[int, os.DirEntry[str]]

_CACHE_FROM_FRAMES = 200


def numbered(entries: Sequence[os.DirEntry[str]], pattern: str) -> Numbered:
    """The entries whose names match, in any case, by the number that stands at the pattern's ``#``."""
    match = re.compile(pattern.replace("#", r"(\d{1,18})"), re.IGNORECASE).fullmatch
    return {int(found[1]): entry for entry in entries if (found := match(entry.name))}


def list_numbered(folder: Path, colours: Numbered, depths: Numbered, poses: Numbered) -> Listing:
    whole = colours.keys() & depths.keys() & poses.keys()
    left_out = {}
    files = {"colour": colours, "depth": depths, "pose": poses}
    for number in (colours.keys() | depths.keys() | poses.keys()) - whole:
        lacking = " or ".join(kind for kind, found in files.items() if number not in found)
        present = next(found[number].path for found in files.values() if number in found)
        left_out[number] = (Reason.MISSING_FILE, f"{present}: frame {number} has no {lacking} file")

    numbers = np.array(sorted(whole), np.int64)
    matrices = _read_poses(folder, [poses[number] for number in numbers.tolist()])
    usable = np.isfinite(matrices[:, 0, 0])
    for place in np.flatnonzero(~usable):  # The index does not say why, so these few are read again.
        try:
            matrices[place], usable[place] = _read_pose(poses[numbers[place]]), True
        except DataError as error:
            left_out[int(numbers[place])] = (error.reason, str(error))

    numbers, prefix = numbers[usable], len(os.path.join(folder, ""))
    colour_names, depth_names = (
        np.array([os.fsencode(found[number].path[prefix:]) for number in numbers.tolist()], np.bytes_)
        for found in (colours, depths)
    )
    return Listing(numbers, colour_names, depth_names, matrices[usable], left_out)


def _read_pose(file: os.DirEntry[str]) -> NDArray[np.float32]:
    return checked_pose(read_numbers(file.path), file.path).astype(np.float32)


def _read_poses(folder: Path, files: Sequence[os.DirEntry[str]]) -> NDArray[np.float32]:
    """NaN for a pose that cannot be used."""

    def build() -> Iterator[NDArray[np.float32]]:
        for file in files:
            try:
                yield _read_pose(file)
            except DataError:
                yield np.full((4, 4), np.nan, np.float32)

    if len(files) < _CACHE_FROM_FRAMES:
        return np.array(list(build()), np.float32).reshape(-1, 4, 4)
    stamp = [(file.name, file_stamp(file)) for file in files]
    return np.array(cached_array(folder, stamp, np.float32, build)).reshape(-1, 4, 4)
