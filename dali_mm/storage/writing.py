"""Writes files atomically, on disk or in an object store."""

import glob
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from dali_mm.recipe.options import is_url
from dali_mm.storage.remote import upload


@contextmanager
def atomic_write(location: Path | str) -> Iterator[BinaryIO]:
    """Yields a binary file whose contents appear at ``location`` only if the block succeeds.

    Several processes may write the same file at once. A writer that is killed leaves a hidden temporary file,
    which the next writer removes.
    """
    if is_url(location):
        with tempfile.NamedTemporaryFile() as staged:
            yield cast(BinaryIO, staged)
            staged.flush()
            upload(staged.name, str(location))
        return
    path = Path(location)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except FileNotFoundError:
            if not path.exists():  # If it exists, another writer finished first and removed our file.
                raise
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):
            leftover.unlink()
