"""Compiles functions with Numba, and keeps the result on disk if there is anywhere to keep it.

Every use of Numba's private API is in this file. ``tests/render/test_private_api.py`` fails if one of them
disappears.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_mm.util.forks import awaited_by_forks

__all__ = [
    "cgutils",
    "has_half_conversion",
    "inlined_part",
    "inner_part",
    "is_uncompiled",
    "kernel",
    "kernel_part",
    "read_only",
    "zeros",
]

CACHE_LINE = 64

_lock = awaited_by_forks(global_compiler_lock)


class _FaultTolerantCache(FunctionCache):
    """A cache that survives a full disk and a file damaged by a crash. Numba's own cache fails on both."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            found = super().load_overload(sig, target_context)
        except Exception:  # noqa: BLE001 - a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None
        # Two processes that save at once may give one file to two signatures.
        return found if found and found.signature.args == tuple(sig) else None

    def is_empty(self) -> bool:
        """Returns whether no signature of the kernel's present code is stored."""
        with suppress(Exception):
            return self._last_change() not in [key[-1] for key in self._cache_file._load_index()]
        return True

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba watches only the kernel's own file, but its parts may be in the files beside it."""
        return *super()._index_key(sig, codegen), self._last_change()

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)

    def _last_change(self) -> float:
        folder = Path(self._py_func.__code__.co_filename).parent
        return max((file.stat().st_mtime for file in folder.glob("*.py")), default=0)


def has_half_conversion(context: Any) -> bool:
    """Returns whether the processor that Numba compiles for has an instruction that converts to float16."""
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features.split(",")


def kernel(function: Callable[..., Any], *, holds_gil: bool = False) -> Any:
    """Compiles a function with Numba, and caches the result on disk if it can.

    The compiled function runs without the GIL, checks no bounds, and divides by zero as NumPy does.
    """
    compiled = numba.njit(nogil=not holds_gil, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # Numba raises this if it finds no writable folder for the cache.
        compiled._cache = _FaultTolerantCache(function)
    compiled.compile = partial(_without_collecting, compiled.compile)
    return compiled


def brief_kernel(function: Callable[..., Any]) -> Any:
    """Is like ``kernel``, but holds the GIL. So its calls are atomic, and never wait for the GIL."""
    return kernel(function, holds_gil=True)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a view for a kernel, which Numba would otherwise compile for each value of this flag."""
    view = array.view()
    view.flags.writeable = False
    return view


def is_uncompiled(kernel_: Any) -> bool:
    """Returns whether a kernel is neither loaded nor on disk, although it can be kept there."""
    cache = kernel_._cache
    return not kernel_.signatures and isinstance(cache, _FaultTolerantCache) and cache.is_empty()


def _without_collecting(compile_: Callable[[Any], Any], signature: Any) -> Any:
    """Compiling makes so many objects that the garbage collector would visit all of torch's several times."""
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return compile_(signature)
        finally:
            if was_enabled:
                gc.enable()


def kernel_part(function: Callable[..., Any]) -> Any:
    """Compiles a function that only kernels call. Leaving out its wrappers for Python shortens compiling."""
    return _part(function)


def inner_part(function: Callable[..., Any]) -> Any:
    """Is like ``kernel_part`` for a function that makes no array, and counts no references in a call."""
    return _part(function, _nrt=False)


def inlined_part(function: Callable[..., Any]) -> Any:
    """Is like ``inner_part``, and LLVM inlines the function. Numba's own inlining is slow to compile."""
    return _part(function, _nrt=False, forceinline=True)


def _part(function: Callable[..., Any], **options: bool) -> Any:
    part = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(
        function
    )
    template_for = part.get_call_template  # It would compile the part again for each literal argument.
    part.get_call_template = lambda arguments, named: template_for((*map(types.unliteral, arguments),), named)
    return part


@intrinsic
def zeros(typing: Any, count: Any, dtype: Any) -> Any:
    """Returns a flat array of zeros inside a kernel, where NumPy's functions are compiled for each dtype.

    It starts on a cache line, and two more lines follow its end, so that a vector may run past that.
    """
    array_type = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number, element = args[0].type, context.get_data_type(dtype.dtype)
        item_size = number(context.get_abi_sizeof(element))
        size = builder.add(builder.mul(args[0], item_size), number(2 * CACHE_LINE))
        memory = context.nrt.meminfo_alloc_aligned(builder, size, CACHE_LINE)
        data = context.nrt.meminfo_data(builder, memory)
        cgutils.memset(builder, data, size, 0)
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=builder.bitcast(data, element.as_pointer()),
            shape=[args[0]],
            strides=[item_size],
            itemsize=item_size,
            meminfo=memory,
        )
        return array._getvalue()

    return array_type(types.intp, dtype), emit
