"""The source ``kind: cub``, which reads the birds of CUB-200-2011 with their attributes."""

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
from dali_mm.sources.scenes.files.numbers import is_whole
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.files import read_text
from dali_mm.storage.locations import locate
from dali_mm.util.seeds import digest

_ATTRIBUTES = 312
_MIN_CERTAINTY = 3
_UNIDISC_TEST_FROM = 10_000


class CubOptions(SourceOptions):
    """The recipe keys of a source of ``kind: cub``."""

    split: Literal["train", "test"] = "train"
    """The split of the dataset to read."""
    split_rule: Literal["official", "unidisc"] = "official"
    """With `official`, the splits follow `train_test_split.txt`. With `unidisc`, the official test images
    among the first 10,000 images are moved to the training split, as in UniDisc."""
    shuffle_attributes: bool = False
    """Shuffles the order of each image's attribute ids anew in every epoch. Evaluation does not shuffle."""

    in_evaluation: ClassVar = {"shuffle_attributes": False}


class Cub(Source):
    """A source of CUB images, each with the attributes marked present with a certainty of 3 or more."""

    def __init__(self, options: CubOptions, paths: Paths) -> None:
        self._folder = folder = paths.existing("path", options.path)
        self._shuffles = options.shuffle_attributes
        self._files = _read_by_id(folder / "images.txt")
        self._classes = _read_by_id(folder / "classes.txt")
        self._labels = _read_by_id(folder / "image_class_labels.txt", self._files, self._classes)
        train_flags = _read_by_id(folder / "train_test_split.txt", self._files)
        # The official archive has attributes.txt in the parent of the dataset's folder.
        self._names = _read_by_id(
            _first_existing(folder / "attributes.txt", folder.parent / "attributes.txt")
        )
        self._images, self._attributes = _present_attributes(folder, self._names)
        test_from = _UNIDISC_TEST_FROM if options.split_rule == "unidisc" else 0
        self._ids = [
            id_
            for index, id_ in enumerate(self._files)
            if (train_flags[id_] == "0" and index >= test_from) == (options.split == "test")
        ]
        if not self._ids:
            raise DataError(f"{folder}: the {options.split} split holds no image")
        self.blocks = [len(self._ids)]
        self.fingerprint = f"{digest(self._files, self._labels, self._ids, self._attributes.tobytes()):016x}"

    def sample(self, row: int) -> Sample:
        """Returns a row's attribute ids and image. With ``shuffle_attributes`` it is redrawn each epoch."""
        return Sample((), redraw=partial(self._sample, row)) if self._shuffles else self._sample(row)

    def _sample(self, row: int, random: Random | None = None) -> Sample:
        id_ = self._ids[row]
        attributes = self._attributes[slice(*np.searchsorted(self._images, [id_, id_ + 1]))].tolist()[
            :_ATTRIBUTES
        ]
        label = int(self._labels[id_])
        fields = {
            "text": ", ".join(self._names[attribute] for attribute in attributes),
            "class_name": self._classes[label],
        }
        if random:
            random.shuffle(attributes)
        ids = np.array(attributes + [0] * (_ATTRIBUTES - len(attributes)), np.int64)
        image = probe(Blob(locate(self._files[id_], [self._folder / "images"])), upright=True)
        return Sample(
            (Turn(None, (Tokens(ids, ids > 0), image)),), fields=fields | {"label": label - 1, "idx": row}
        )


def _first_existing(*paths: Path) -> Path:
    """Returns the first path that exists, or else the first path, so that reading it reports the error."""
    return next((path for path in paths if path.exists()), paths[0])


def _read_by_id(
    path: Path, keys: dict[int, str] | None = None, values: dict[int, str] | None = None
) -> dict[int, str]:
    """Reads a file whose lines are an id and a value, and returns the values by id.

    The file must have a line for every id in ``keys``, and each value must be an id in ``values``.
    """
    values_by_id = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        id_, value = [*line.split(None, 1), "", ""][:2]
        value = value.strip()
        if not id_:
            continue
        if not (is_whole(id_) and value and (values is None or (is_whole(value) and int(value) in values))):
            raise DataError(
                f"{path}, line {number}: expected an id and a known value, not {line!r:.60}", Reason.BAD_FILE
            )
        values_by_id[int(id_)] = value
    if missing := (keys or {}).keys() - values_by_id.keys():
        raise DataError(f"{path}: has no line for image {min(missing)}", Reason.BAD_FILE)
    return values_by_id


def _present_attributes(folder: Path, names: dict[int, str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns the image ids and attribute ids of the attributes that are present and certain enough.

    The pairs are sorted by image, and keep the file's order within an image.
    """
    path = _first_existing(
        *(folder / f"attributes/image_attribute_labels{end}.txt" for end in ("_filtered", ""))
    )
    try:
        lines = np.loadtxt(io.StringIO(read_text(path), newline=None), np.int32, usecols=range(4), ndmin=2)
    except ValueError as error:
        raise DataError(f"{path}: cannot be read: {error}", Reason.BAD_FILE) from None
    lines = lines[(lines[:, 2] == 1) & (lines[:, 3] >= _MIN_CERTAINTY)]
    if unnamed := set(lines[:, 1].tolist()) - names.keys():
        raise DataError(f"{path}: attribute {min(unnamed)} is not in attributes.txt", Reason.BAD_FILE)
    lines = lines[np.argsort(lines[:, 0], kind="stable")]
    return np.ascontiguousarray(lines[:, 0]), lines[:, 1]
