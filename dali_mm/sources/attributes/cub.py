"""``kind: cub``: CUB-200-2011's birds, each with the attributes that it surely has."""

import io
from functools import partial
from pathlib import Path
from random import Random
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.core.sample import Sample, Source, Tokens, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.number_files import is_whole
from dali_mm.sources.paths import Paths
from dali_mm.storage.files import read_text
from dali_mm.storage.locations import locate
from dali_mm.util.seeds import digest

_ATTRIBUTES = 312
_LEAST_CERTAINTY = 3
_UNIDISC_TEST_FROM = 10_000


class CubOptions(SourceOptions):
    split: Literal["train", "test"] = "train"
    """Which part."""
    split_rule: Literal["official", "unidisc"] = "official"
    """`unidisc` also trains on official test images."""
    shuffle_attributes: bool = False
    """Gives them in a new order each epoch."""

    in_evaluation: ClassVar = {"shuffle_attributes": False}


class Cub(Source):
    def __init__(self, options: CubOptions, paths: Paths) -> None:
        self._folder = folder = paths.existing("path", options.path)
        self._shuffles = options.shuffle_attributes
        self._files, self._classes = _by_id(folder / "images.txt"), _by_id(folder / "classes.txt")
        self._labels = _by_id(folder / "image_class_labels.txt", self._files, self._classes)
        flags = _by_id(folder / "train_test_split.txt", self._files)
        # The archive keeps this file one folder up.
        self._names = _by_id(_first(folder / "attributes.txt", folder.parent / "attributes.txt"))
        self._images, self._attributes = _present_attributes(folder, self._names)
        test_from = _UNIDISC_TEST_FROM if options.split_rule == "unidisc" else 0
        self._ids = [
            id_
            for place, id_ in enumerate(self._files)
            if (flags[id_] == "0" and place >= test_from) == (options.split == "test")
        ]
        if not self._ids:
            raise DataError(f"{folder}: the {options.split} split holds no image")
        self.blocks = [len(self._ids)]
        self.fingerprint = f"{digest(self._files, self._labels, self._ids, self._attributes.tobytes()):016x}"

    def sample(self, row: int) -> Sample:
        return Sample((), redraw=partial(self._sample, row)) if self._shuffles else self._sample(row)

    def _sample(self, row: int, random: Random | None = None) -> Sample:
        id_ = self._ids[row]
        own = self._attributes[slice(*np.searchsorted(self._images, [id_, id_ + 1]))].tolist()[:_ATTRIBUTES]
        label = int(self._labels[id_])
        fields = {"text": ", ".join(self._names[one] for one in own), "class_name": self._classes[label]}
        if random:
            random.shuffle(own)
        ids = np.array(own + [0] * (_ATTRIBUTES - len(own)), np.int64)
        image = probe(Blob(locate(self._files[id_], [self._folder / "images"])), upright=True)
        return Sample(
            (Turn(None, (Tokens(ids, ids > 0), image)),), fields=fields | {"label": label - 1, "idx": row}
        )


def _first(*paths: Path) -> Path:
    return next((path for path in paths if path.exists()), paths[0])


def _by_id(
    path: Path, keys: dict[int, str] | None = None, values: dict[int, str] | None = None
) -> dict[int, str]:
    """Lines of an id and a value. It must have all of ``keys``, and its values must be among ``values``."""
    found = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        id_, value = [*line.split(None, 1), "", ""][:2]
        value = value.strip()
        if id_ and not (
            is_whole(id_) and value and (values is None or (is_whole(value) and int(value) in values))
        ):
            raise DataError(
                f"{path}, line {number}: expected an id and a known value, not {line!r:.60}", Reason.BAD_FILE
            )
        if id_:
            found[int(id_)] = value
    if missing := (keys or {}).keys() - found.keys():
        raise DataError(f"{path}: has no line for image {min(missing)}", Reason.BAD_FILE)
    return found


def _present_attributes(folder: Path, names: dict[int, str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Pairs of image and attribute, by image and then in the file's order."""
    path = _first(*(folder / f"attributes/image_attribute_labels{end}.txt" for end in ("_filtered", "")))
    try:
        lines = np.loadtxt(io.StringIO(read_text(path), newline=None), np.int32, usecols=range(4), ndmin=2)
    except ValueError as error:
        raise DataError(f"{path}: cannot be read: {error}", Reason.BAD_FILE) from None
    lines = lines[(lines[:, 2] == 1) & (lines[:, 3] >= _LEAST_CERTAINTY)]
    if unnamed := set(lines[:, 1].tolist()) - names.keys():
        raise DataError(f"{path}: attribute {min(unnamed)} is not in attributes.txt", Reason.BAD_FILE)
    lines = lines[np.argsort(lines[:, 0], kind="stable")]
    return np.ascontiguousarray(lines[:, 0]), lines[:, 1]
