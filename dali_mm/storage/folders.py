"""Folders that are written whole or not at all, here or in an object store."""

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
from dali_mm.storage.writing import whole_file
from dali_mm.util.parsing import parse_json

_MARK = ".whole"
"""Written last. It lists the other files with their sizes."""


def is_whole_folder(folder: str) -> bool:
    try:
        listed = parse_json(read_text(inside(folder, _MARK)), folder)
        return bool(listed == {name: stamp[0] for name, stamp in stamps_in(folder).items()})
    except DataError:
        return False


def write_folder(folder: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Several may write one folder at once. A store cannot rename, so there the mark alone decides."""
    if is_url(folder):
        for name, data in _marked(files):
            with whole_file(inside(folder, name)) as file:
                file.write(data)
        return
    partial = Path(f"{folder}.{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        for name, data in _marked(files):
            (partial / name).write_bytes(data)
        if os.path.isdir(folder) and not is_whole_folder(folder):
            shutil.rmtree(folder, ignore_errors=True)
        os.rename(partial, folder)
    except OSError:
        if not is_whole_folder(folder):  # Else another was quicker.
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for left in glob.glob(f"{glob.escape(folder)}.*.partial"):  # Of writers that were killed, or are slower.
        shutil.rmtree(left, ignore_errors=True)


def _marked(files: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    sizes = {}
    for name, data in files:
        sizes[name] = len(data)
        yield name, data
    yield _MARK, json.dumps(sizes).encode()
