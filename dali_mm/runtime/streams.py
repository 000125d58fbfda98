"""The CUDA stream on which batches are made. This module needs only torch, and is tested without DALI."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from dali_mm.util.threads import own_thread


class BatchStream:
    """A stream of the loader's own. On the default stream, each copy would wait for training's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """It is made at its first use, since that opens a context on a card that the loader may yet leave."""
        with torch.cuda.device(self._device):
            return torch.cuda.Stream(self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Runs the block on this stream and its device, and then waits until any stream may read its results.

        Leaving a stream touches the device that was current before it, and a new thread starts on device 0.
        Without the device around the stream, every rank would open a context on the first card.
        """
        if own_thread():
            torch.cuda.set_device(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()

    def hand_over(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps torch from reusing the tensor's memory while the calling thread's stream still reads it."""
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
