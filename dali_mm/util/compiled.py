"""Compiles functions with Numba, and keeps the result on disk if there is anywhere to keep it.

Every use of Numba's private API is in this file. ``tests/render/test_private_api.py`` fails if one of them
disappears.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import cgutils
from numba.core.caching import FunctionCache

__all__ = ["cgutils", "kernel"]


class _DisposableCache(FunctionCache):
    """Numba's own fails on a full disk, and on a file that a crash has left damaged."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # noqa: BLE001 - a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any]) -> Any:
    """It runs without the GIL, checks no bounds, and divides by zero as NumPy does."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # No folder can be written.
        compiled._cache = _DisposableCache(function)
    return compiled
