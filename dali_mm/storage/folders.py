"""Folders that are written whole or not at all, here or in an object store."""

import os
import shutil
import uuid
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from dali_mm.core.options import is_url
from dali_mm.storage.places import inside, kind_of
from dali_mm.storage.remote import file_system

_MARK = ".whole"


def is_whole_folder(folder: str) -> bool:
    return kind_of(inside(folder, _MARK)) is not None


def write_folder(folder: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Several may write one folder at once. A store cannot rename, so its mark, written last, decides."""
    marked = chain(files, [(_MARK, b"")])
    if is_url(folder):
        for name, data in marked:
            with file_system(str(inside(folder, name))) as (store, path):
                store.pipe_file(path, data)
        return
    partial = Path(f"{folder}.{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        for name, data in marked:
            (partial / name).write_bytes(data)
        os.rename(partial, folder)
    except OSError:
        if not is_whole_folder(folder):  # Else another was quicker.
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
