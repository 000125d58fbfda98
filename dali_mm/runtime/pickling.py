"""Pickles steps and batches quickly, for the way from the helper process to its parent."""

import io
import pickle
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.media import Clip
from dali_mm.core.scene import Scene


def pickled(value: object, stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> memoryview:
    """Returns the pickle of a value, without the arrays for which ``stays_inside`` returns false.

    Tensors keep their strides, and the memory that they share. Scenes and clips lose their frames, which only
    planning needs.
    """
    _Pickler(file := io.BytesIO(), stays_inside).dump(value)
    return file.getbuffer()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stays_inside: Callable[[pickle.PickleBuffer], bool] | None) -> None:
        super().__init__(file, 5, buffer_callback=stays_inside)
        self._storages: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is torch.Tensor:
            storage = value.untyped_storage()
            if (key := (storage.data_ptr(), storage.nbytes())) not in self._storages:
                self._storages[key] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            place = value.storage_offset(), tuple(value.shape), value.stride()
            return _tensor, (self._storages[key], value.dtype, *place)
        if kind is Scene:
            value = replace(value, frames=(), covisibility=None)
        elif kind is Clip:
            value = replace(value, frame=None)
        return (kind, arguments_of(value)) if (arguments_of := _arguments_of(kind)) else NotImplemented


def _tensor(
    storage: NDArray[np.uint8],
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    """NumPy makes the view. Each call of torch would let go of the GIL, and then wait for the trainer."""
    carrier, size = _carrier(dtype), dtype.itemsize
    array: NDArray[Any] = np.ndarray(shape, carrier, storage, offset * size, [one * size for one in strides])
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


@cache
def _carrier(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(np.int16 if dtype == torch.bfloat16 else torch.empty(0, dtype=dtype).numpy().dtype)


@cache
def _arguments_of(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    """Returns what gives the fields of a dataclass. Its own way of pickling is three times as slow."""
    if (
        is_dataclass(kind)
        and len(fields(kind)) > 1
        and all(one.init and not one.kw_only for one in fields(kind))
    ):
        return attrgetter(*(one.name for one in fields(kind)))
    return None
