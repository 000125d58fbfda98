"""Choosing a device, and what a GPU's batches promise about streams, CUDA graphs and memory."""

import gc
from itertools import islice

import pytest
import torch

from dali_mm import Loader, RecipeError
from dali_mm.runtime import placement
from tests.support.batches import once
from tests.support.files import write_scene

HAS_GPU = torch.cuda.is_available()
without_gpu = pytest.mark.skipif(HAS_GPU, reason="there is a GPU")


def on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")(test))


@pytest.fixture
def recipe(tmp_path):
    views = {"size": 224, "count": 4, "aspect": 0.75}
    return once(
        "scenes", write_scene(tmp_path / "room"), epochs=None, views=views, packing={"max_tokens": 4000}
    )


def depth_sums(recipe, steps):
    with Loader(recipe, device="cpu") as loader:
        return [batch.packed_depths.double().sum().item() for batch in islice(loader, steps)]


@without_gpu
def test_auto_takes_the_cpu_with_one_warning(recipe, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    placement._warn_of_the_cpu.cache_clear()
    for _ in range(2):
        with Loader(recipe) as loader:
            assert next(loader).packed_depths.device.type == "cpu"
    (warning,) = caplog.messages
    assert "on the CPU" in warning
    assert "CUDA_VISIBLE_DEVICES is ''" in warning or "built without CUDA" in warning


@without_gpu
def test_cuda_fails_with_the_cause(recipe):
    with pytest.raises(RecipeError, match=r"'cuda' was asked for, but .*(driver|CUDA)"):
        Loader(recipe, device="cuda")


@on_a_gpu
def test_local_rank_picks_the_card(recipe, monkeypatch):
    last = torch.cuda.device_count() - 1
    monkeypatch.setenv("LOCAL_RANK", str(last))
    with Loader(recipe) as loader:
        assert next(loader).packed_depths.device == torch.device("cuda", last)


@on_a_gpu
def test_a_stream_that_lags_still_reads_the_batch_that_it_was_given(recipe):
    sums = []
    with Loader(recipe, device="cuda") as loader, torch.cuda.stream(torch.cuda.Stream()):
        for batch in islice(loader, 20):
            torch.cuda._sleep(200_000_000)
            sums.append(batch.packed_depths.double().sum())
    torch.cuda.synchronize()
    assert [one.item() for one in sums] == pytest.approx(depth_sums(recipe, 20), rel=1e-9)


@on_a_gpu
def test_a_cuda_graph_is_captured_and_replayed_while_the_loader_runs(recipe):
    graph, sums = torch.cuda.CUDAGraph(), []
    with Loader(recipe, device="cuda") as loader:
        static = next(loader).packed_depths.clone()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            total = static.double().sum()
        for batch in islice(loader, 10):
            static.copy_(batch.packed_depths)
            graph.replay()
            sums.append(total.item())
    assert sums == pytest.approx(depth_sums(recipe, 11)[1:], rel=1e-9)


@on_a_gpu
def test_memory_levels_off_and_returns_on_close(recipe):
    def used():
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20

    with Loader(recipe, device="cuda") as loader:  # Loads the kernels, which stay.
        next(loader)
    before = used()
    with Loader(recipe, device="cuda") as loader:
        sum(1 for _ in islice(loader, 30))
        early = used()
        sum(1 for _ in islice(loader, 300))
        assert used() < early + 128
    assert used() < before + 64
