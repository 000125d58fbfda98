"""Builds DALI pipelines so that those for the CPU never touch a GPU.

DALI's decoder loads every extension of nvImageCodec, and nvJPEG's opens a context on the first card. That
costs memory there, and keeps forked children from using CUDA.
"""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from dali_mm.render.private_api import without_library_warnings
from dali_mm.util.forks import awaited_by_forks

_VARIABLE = "NVIMGCODEC_EXTENSIONS_PATH"
_GPU_EXTENSIONS = ("libnvjpeg", "libnvtiff")

_lock = awaited_by_forks(threading.Lock())


@contextmanager
def building(for_gpu: bool) -> Iterator[None]:
    """Surrounds the building of one pipeline. The variable that it sets is shared by all threads."""
    with _lock, ExitStack() as stack:
        if for_gpu:
            stack.enter_context(without_library_warnings())
        elif not os.environ.get(_VARIABLE) and (extensions := _cpu_extensions()):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for extension in extensions:
                os.symlink(extension, os.path.join(folder, extension.name))
            # Removing the variable would move those that other threads read, so it is only emptied.
            stack.callback(os.environ.update, {_VARIABLE: ""})
            os.environ[_VARIABLE] = folder
        yield


def _cpu_extensions() -> list[Path]:
    package = find_spec("nvidia.nvimgcodec")
    folders = package and package.submodule_search_locations
    files = (file for folder in folders or () for file in Path(folder, "extensions").glob("*_ext.so*"))
    return [file for file in files if not file.name.startswith(_GPU_EXTENSIONS)]
