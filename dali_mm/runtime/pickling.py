"""Pickles steps and batches quickly, for the way from the helper process to its parent."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.media import Clip
from dali_mm.core.scene import Scene, Views
from dali_mm.core.step import PlannedStep

StaysInside = Callable[[pickle.PickleBuffer], bool]


class Destination(NamedTuple):
    """The device to which the tensors of a pickle are copied as it is loaded."""

    device: torch.device
    unwritten: Sequence[torch.Tensor]
    """The memory of these has no values yet, and is only allocated there."""


def pickled(
    value: object, stays_inside: StaysInside | None = None, destination: Destination | None = None
) -> memoryview:
    """Returns the pickle of a value, without the arrays for which ``stays_inside`` returns false.

    Tensors keep their strides, and the memory that they share. Scenes and clips lose their frames, views
    their spares, and steps their position, which only planning needs.
    """
    _Pickler(file := io.BytesIO(), stays_inside, destination).dump(value)
    return file.getbuffer()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stays_inside: StaysInside | None, to: Destination | None) -> None:
        super().__init__(file, 5, buffer_callback=stays_inside)
        self._device = to.device if to else None
        self._unwritten = set(map(_memory_of, to.unwritten if to else ()))
        self._storages: dict[tuple[int, int], object] = {}
        """What is sent for each piece of memory: its bytes, or for a device a tensor that spans it."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is torch.Tensor:
            return self._reduced(value)
        if kind is Scene:
            value = replace(value, frames=(), covisibility=None)
        elif kind is Views:
            value = replace(value, spares=())
        elif kind is PlannedStep:
            value = replace(value, after=None)
        elif kind is Clip:
            value = replace(value, frame=None)
        return (kind, arguments_of(value)) if (arguments_of := _arguments_of(kind)) else NotImplemented

    def _reduced(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Each call of torch in the parent waits for the GIL, so the usual tensor takes only one."""
        key, shape, strides = _memory_of(tensor), tuple(tensor.shape), tensor.stride()
        place = tensor.dtype, tensor.storage_offset(), shape, strides
        if not self._device:
            if key not in self._storages:
                self._storages[key] = _bytes_of(tensor).numpy()
            return _tensor, (self._storages[key], *place)
        if key not in self._storages:
            is_whole = tensor.is_contiguous() and tensor.nbytes == key[1]
            self._storages[key] = tensor if is_whole else _bytes_of(tensor)
        if self._storages[key] is not tensor:
            return _view, (self._storages[key], *place)
        if key in self._unwritten:
            return partial(torch.empty_strided, dtype=tensor.dtype, device=self._device), (shape, strides)
        return _copied, (self._device, _bytes_of(tensor).numpy(), *place)


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _copied(device: torch.device, *arguments: Any) -> torch.Tensor:
    return _tensor(*arguments).to(device, copy=True)


def _view(
    storage: torch.Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return storage.new_empty(0, dtype=dtype).set_(storage.untyped_storage(), offset, shape, strides)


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
