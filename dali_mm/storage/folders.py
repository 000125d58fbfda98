"""Writes folders completely or not at all, on disk or in an object store."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from dali_mm.errors import DataError
from dali_mm.recipe.options import is_url
from dali_mm.storage.files import read_text
from dali_mm.storage.locations import inside, stamps_in
from dali_mm.storage.writing import atomic_write
from dali_mm.util.parsing import parse_json

_MARKER = ".whole"
"""The marker file, which is written last and lists the other files with their sizes."""


def is_complete_folder(folder: str) -> bool:
    """Returns whether a folder holds exactly the files, with the sizes, that its marker file lists."""
    try:
        sizes = parse_json(read_text(inside(folder, _MARKER)), folder)
        return bool(sizes == {name: stamp[0] for name, stamp in stamps_in(folder).items()})
    except DataError:
        return False


def write_folder(folder: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Writes pairs of file name and contents to a folder, followed by the marker file.

    Several processes may write the same folder at once. A local folder is written under a temporary name and
    then renamed. An object store cannot rename, so there only the marker shows that the folder is complete.
    """
    if is_url(folder):
        for name, data in _with_marker(files):
            with atomic_write(inside(folder, name)) as file:
                file.write(data)
        return
    staging = Path(f"{folder}.{uuid.uuid4().hex}.partial")
    staging.mkdir(parents=True)
    try:
        for name, data in _with_marker(files):
            (staging / name).write_bytes(data)
        if os.path.isdir(folder) and not is_complete_folder(folder):
            shutil.rmtree(folder, ignore_errors=True)
        os.rename(staging, folder)
    except OSError:
        if not is_complete_folder(folder):  # If the folder is complete, another writer finished first.
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    # Remove the temporary folders of writers that were killed or are slower.
    for leftover in glob.glob(f"{glob.escape(folder)}.*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def _with_marker(files: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    sizes = {}
    for name, data in files:
        sizes[name] = len(data)
        yield name, data
    yield _MARKER, json.dumps(sizes).encode()
