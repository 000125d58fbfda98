"""Files that appear whole or not at all, here or in an object store."""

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
def whole_file(place: Path | str) -> Iterator[BinaryIO]:
    """Several may write one file at once. What a killed writer left is hidden, and the next removes it."""
    if is_url(place):
        with tempfile.NamedTemporaryFile() as staged:
            yield cast(BinaryIO, staged)
            staged.flush()
            upload(staged.name, str(place))
        return
    path = Path(place)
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
            if not path.exists():  # Else another writer finished first, and tidied up.
                raise
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):
            left.unlink()
