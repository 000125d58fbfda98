"""What passes through shared memory arrives as it was, and keeps no more memory than its own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from dali_mm.render.host import buffers
from dali_mm.runtime.pickling import Destination
from dali_mm.runtime.shared_memory import SharedMemory


@pytest.fixture
def passed(monkeypatch):
    """Packs and unpacks a value. As after a fork, each side has its own books on one mapping."""
    fork, parent = SharedMemory(2), SharedMemory(2)
    parent._memory = fork._memory
    monkeypatch.setattr(buffers, "_allocate", fork.allocate)
    return lambda value, destination=None: (parent.unpack(fork.pack(value, destination)), parent)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("side", [3, 800])
@pytest.mark.parametrize(
    "destination", [None, Destination(torch.device("cpu"), [])], ids=["shared", "copied"]
)
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "views first"])
def test_tensors_keep_their_types_their_strides_and_what_they_share(passed, dtype, side, destination, order):
    whole = torch.randint(2, (side, side), generator=torch.Generator().manual_seed(0)).to(dtype)
    sent = [
        whole,
        whole.T,
        whole[1:, ::2],
        whole[2, 1],
        whole[1].expand(4, -1),
        whole[:0],
        whole.new_zeros(0, 3),
    ]
    received = passed(sent[::order], destination)[0][::order]
    for tensors in (sent, received):
        tensors[0][1:].logical_not_()
    for found, expected in zip(received, sent, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=bool(expected.numel()))


def test_a_tensor_that_is_kept_holds_only_its_own_memory(passed):
    sent = {
        name: torch.from_numpy(buffers.BufferPool(1).take((9999,), "u1")).fill_(7)
        for name in ("mask", "pixels")
    }
    sent["labels"] = torch.arange(8192)
    received, parent = passed(sent)
    assert len(parent.returned()) == 1  # The pickle's
    for name, extents in (("pixels", 1), ("mask", 1), ("labels", 0)):
        assert torch.equal(received.pop(name), sent[name])
        assert len(parent.returned()) == extents


@pytest.mark.parametrize(
    "device", ["meta", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()]
)
def test_tensors_arrive_on_their_device_and_unwritten_ones_are_not_sent(passed, device):
    pixels, destination = torch.empty(1 << 24, dtype=torch.float16), torch.device(device)
    sent = [pixels, pixels[5:11].view(2, 3).T, torch.arange(4)]
    received, parent = passed(sent, Destination(destination, [pixels]))
    assert [(one.device.type, one.shape, one.stride()) for one in received] == [
        (device, one.shape, one.stride()) for one in sent
    ]
    assert received[1].untyped_storage() is received[0].untyped_storage()
    assert sum(extent.size for extents in parent._held.values() for extent in extents) < 4096


def test_threads_that_allocate_at_once_get_memory_of_their_own():
    memory, interval = SharedMemory(2), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            lists = list(
                threads.map(lambda size: [memory.allocate(size) for _ in range(3000)], [1, 5000] * 2)
            )
    finally:
        sys.setswitchinterval(interval)
    extents = sorted((array.ctypes.data, len(array)) for arrays in lists for array in arrays)
    assert all(start + size <= following for (start, size), (following, _) in pairwise(extents))
