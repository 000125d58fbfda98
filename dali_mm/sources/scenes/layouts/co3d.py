"""CO3D: a folder for each sequence, beside its category's ``frame_annotations.jgz``."""

import gzip
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.depth import DepthCoding
from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import (
    checked_camera,
    checked_pose,
    checked_size,
)
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.storage.files import open_blob
from dali_mm.storage.tree import is_file
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json

_ANNOTATIONS = "frame_annotations.jgz"
_DEFAULT_SET_LIST = "fewview_dev"
# One frame's annotation. Paths are relative to the sequence's folder, and a missing pose is NaN.
_RECORD = np.dtype(
    [
        ("sequence", "S64"),
        ("number", "<i8"),
        ("files", "S64", 3),
        ("pose", "<f8", (3, 4)),
        ("camera", "<f8", 6),
        ("metres", "<f8"),
    ]
)


def _record(frame: Mapping[str, Any]) -> tuple[Any, ...]:
    """Converts one frame's annotation to the fields of ``_RECORD``."""
    height, width = frame["image"]["size"]
    depth, viewpoint = frame.get("depth") or {}, frame.get("viewpoint")
    paths = frame["image"]["path"], depth.get("path"), depth.get("mask_path")
    files = [os.fsencode("/".join((path or "").replace("\\", "/").split("/")[-2:])) for path in paths]
    pose, camera = np.full((3, 4), np.nan), np.ones(4)
    if viewpoint:
        # CO3D's rotations multiply row vectors, so they are transposed here.
        pose = np.column_stack([np.transpose(viewpoint["R"]), viewpoint["T"]])
        half_size = np.array([width, height]) / 2
        ndc_unit = half_size.min() if viewpoint.get("intrinsics_format") == "ndc_isotropic" else half_size
        camera = np.append(
            ndc_unit * np.array(viewpoint["focal_length"]),
            half_size - ndc_unit * np.array(viewpoint["principal_point"]),
        )
    sequence = os.fsencode(frame["sequence_name"])
    if max(map(len, (sequence, *files))) > _RECORD["sequence"].itemsize:
        raise ValueError("a sequence name or file path is longer than 64 bytes")
    return (
        sequence,
        frame["frame_number"],
        files,
        pose,
        [*camera, width, height],
        depth.get("scale_adjustment", 1),
    )


def _read_category(path: Path) -> Iterator[NDArray[Any]]:
    """Yields one array with the records of all frames in a category's annotation file."""
    try:
        with open_blob(Blob(str(path))) as file, gzip.open(file) as unpacked:
            text = bytearray()
            while chunk := unpacked.read(1 << 24):
                Limit.FILE_BYTES.check(len(text) + len(chunk), path, "bytes or more, unpacked")
                text += chunk
        yield np.array([*map(_record, parse_json(bytes(text), path, Reason.BAD_FILE))], _RECORD)
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise DataError(f"{path}: not CO3D's frame annotations: {error!r:.200}", Reason.BAD_FILE) from None


def _list_frames(folder: Folder, numbers: Sequence[int] | None = None) -> Listing:
    """Lists the frames of a sequence, or only those with the given ``numbers``."""
    # The records are cached on disk, because a category's file takes seconds to parse and a shuffled
    # run needs it again for each of the category's sequences.
    path = folder.path.absolute().parent / _ANNOTATIONS
    name = folder.name
    records = cached_array(path, file_stamp(path), _RECORD, partial(_read_category, path))
    records = records[records["sequence"] == os.fsencode(name)]
    if numbers is not None:
        records = records[np.isin(records["number"], numbers)]

    def entry(record: Any) -> Entry:
        where = f"{path}, frame {record['number']} of {name}"
        *intrinsics, width, height = record["camera"]
        colour, depth, mask = (folder.find(os.fsdecode(file)) if file else "" for file in record["files"])
        if not 0 < record["metres"] < 1e30:
            raise DataError(
                f"{where}: scale_adjustment must be positive and finite, not {record['metres']}",
                Reason.NO_DEPTH,
            )
        pose = checked_pose(record["pose"], where)
        camera = checked_camera(intrinsics, checked_size(width, height, where), where)
        return Entry(colour, depth or None, pose, camera, 1 / record["metres"], (mask,) if mask else ())

    return build_listing(zip(records["number"].tolist(), records, strict=True), entry)


def _frames_by_sequence(category: Path, split: str) -> dict[str, list[int]]:
    """Returns the frame numbers that belong to a split, for each sequence of a category.

    ``split`` names a part of the default set list, such as ``train``, or another set list and its part, such
    as ``fewview_test/val``.
    """
    list_name, _, part = split.rpartition("/")
    path = category / "set_lists" / f"set_lists_{list_name or _DEFAULT_SET_LIST}.json"
    if not is_file(path):
        return {}  # Not every category has every list.
    numbers: dict[str, list[int]] = {}
    try:
        for sequence, number, _ in read_json(path).get(part, ()):
            numbers.setdefault(sequence, []).append(int(number))
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{path}: not one of CO3D's set lists: {error!r:.200}", Reason.BAD_FILE) from None
    return numbers


def _of_split(split: str) -> Layout:
    frames_in_category = cache(partial(_frames_by_sequence, split=split))

    def numbers(folder: Folder) -> list[int]:
        return frames_in_category(folder.path.absolute().parent).get(folder.name, [])

    return replace(LAYOUT, fits=numbers, list_frames=lambda folder: _list_frames(folder, numbers(folder)))


LAYOUT = Layout(
    dataset="co3d",
    fits=lambda folder: folder.has("images") and is_file(folder.path.absolute().parent / _ANNOTATIONS),
    list_frames=_list_frames,
    convention=Convention("world_to_camera", "pytorch3d", pixel_centre=0.5),
    coding=DepthCoding(form="half"),
    of_split=_of_split,
    mixes_splits=lambda folder: bool(folder.get("../set_lists")),
)
