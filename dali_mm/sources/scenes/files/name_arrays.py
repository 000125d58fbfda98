"""Reads a list of names from a ``.npy`` file, without unpickling anything."""

import io
import pickletools
import re
from itertools import dropwhile
from pathlib import Path

import numpy as np

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.storage.files import read_blob

_NUMPY_WORD = re.compile(r"numpy(\..*)?|scalar|dtype|U\d+|[<|]")
"""The strings with which a pickle describes the type of a NumPy string."""


def read_name_array(path: Path) -> list[str]:
    """Returns the strings in a NumPy array.

    An array of Python objects, as MapAnything saves its splits, is stored as a pickle. That is a program, so
    it is never run. Its string constants are read as data instead.
    """
    file = io.BytesIO(read_blob(Blob(str(path))))
    try:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        )
        _, _, dtype = read_header(file)
        if dtype.kind == "O":
            return _strings_in_pickled_list(file)
        if dtype.kind not in "US":
            raise ValueError(f"it holds {dtype}")
        file.seek(0)
        return list(np.load(file, allow_pickle=False).astype(str).ravel().tolist())
    except Exception as error:  # NumPy and pickletools raise many types of exception for a damaged file.
        raise DataError(f"{path}: not an array of names: {error}", Reason.BAD_FILE) from error


def _strings_in_pickled_list(file: io.BytesIO) -> list[str]:
    operations = dropwhile(lambda operation: operation[0].name != "EMPTY_LIST", pickletools.genops(file))
    constants = [argument for opcode, argument, _ in operations if opcode.name != "GLOBAL"]
    # NumPy's own strings are stored as bytes, among the words that describe their type.
    encoded = [constant.decode("utf-32-le") for constant in constants if isinstance(constant, bytes)]
    texts = [constant for constant in constants if isinstance(constant, str)]
    return encoded + [text for text in texts if not (encoded and _NUMPY_WORD.fullmatch(text))]
