"""Compiles functions with Numba, and keeps the result on disk if there is anywhere to keep it.

Every use of Numba's private API is in this file. ``tests/render/test_private_api.py`` fails if one of them
disappears.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock as _lock

__all__ = ["cgutils", "has_half_conversion", "inner_part", "kernel", "kernel_part"]

# A fork that copied the lock while another thread was compiling could never compile.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _FaultTolerantCache(FunctionCache):
    """A cache that survives a full disk and a file damaged by a crash. Numba's own cache fails on both."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # noqa: BLE001 - a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba watches only the kernel's own file, but its parts may be in the files beside it."""
        return *super()._index_key(sig, codegen), _last_change(
            Path(self._py_func.__code__.co_filename).parent
        )

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def _last_change(folder: Path) -> float:
    return max((file.stat().st_mtime for file in folder.glob("*.py")), default=0)


def has_half_conversion(context: Any) -> bool:
    """Returns whether the processor that Numba compiles for has an instruction that converts to float16."""
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features.split(",")


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles a function with Numba, and caches the result on disk if it can.

    The compiled function runs without the GIL, checks no bounds, and divides by zero as NumPy does.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # Numba raises this if it finds no writable folder for the cache.
        compiled._cache = _FaultTolerantCache(function)
    return compiled


def kernel_part(function: Callable[..., Any]) -> Any:
    """Compiles a function that only kernels call. Leaving out its wrappers for Python shortens compiling."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inner_part(function: Callable[..., Any]) -> Any:
    """Is like ``kernel_part`` for a function that makes no array, and counts no references in a call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(
        function
    )
