"""Pickles steps and batches quickly, for the way from the helper process to its parent."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.media import Clip
from dali_mm.core.scene import Scene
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

    Tensors keep their strides, and the memory that they share. Scenes and clips lose their frames, and steps
    their position, which only planning needs.
    """
    _Pickler(file := io.BytesIO(), stays_inside, destination).dump(value)
    return file.getbuffer()


class _Call:
    """Is loaded as the result of a call, which is made once however many objects refer to it."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stays_inside: StaysInside | None, to: Destination | None) -> None:
        super().__init__(file, 5, buffer_callback=stays_inside)
        self._device = to.device if to else None
        self._storages: dict[tuple[int, int], object] = {}
        for address, size in map(_memory_of, to.unwritten if to else ()):
            self._storages[address, size] = _Call(_allocated, size, self._device)

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is torch.Tensor:
            if (key := _memory_of(value)) not in self._storages:
                array = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
                self._storages[key] = _Call(_copied, array, self._device) if self._device else array
            place = value.storage_offset(), tuple(value.shape), value.stride()
            return _view if self._device else _tensor, (self._storages[key], value.dtype, *place)
        if kind is Scene:
            value = replace(value, frames=(), covisibility=None)
        elif kind is PlannedStep:
            value = replace(value, after=None)
        elif kind is Clip:
            value = replace(value, frame=None)
        return (kind, arguments_of(value)) if (arguments_of := _arguments_of(kind)) else NotImplemented


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _allocated(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _copied(array: NDArray[np.uint8], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, copy=True)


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
