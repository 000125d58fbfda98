"""The card and the number of threads that a loader takes by default."""

import os

import pytest
import torch

from dali_mm import Loader
from dali_mm.runtime import cores, placement
from dali_mm.runtime.batch_maker import BatchMaker
from tests.support.batches import once
from tests.support.files import llava

V1, V2 = "4:cpu,cpuacct:/job\n3:memory:/job", "0::/job/step"


@pytest.mark.parametrize(
    ("own", "files", "variables", "expected"),
    [
        (V2, {}, {}, 64),
        (V2, {"cpu.max": "max 100000"}, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (V2, {"cpu.max": "1200000 100000"}, {"LOCAL_WORLD_SIZE": "4"}, 3),
        (V2, {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, {}, 3),
        (V2, {"cpu.max": "50000 100000"}, {"LOCAL_WORLD_SIZE": "4"}, 1),
        (
            V1,
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            {},
            4,
        ),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, {}, 64),
        (V2, {}, {"WORLD_SIZE": "16"}, 16),  # Lightning on four hosts, each with four cards.
        (V2, {}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 32),
        (V2, {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 8),
        (V2, {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_CPUS_PER_TASK": "64"}, 64),
        (V2, {}, {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "64", "LOCAL_WORLD_SIZE": "8"}, 8),
    ],
)
def test_cores_follow_the_quota_and_the_ranks_on_the_host(
    tmp_path, monkeypatch, own, files, variables, expected
):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "environ", variables)
    assert cores.cores_of_rank() == expected


@pytest.fixture
def four_cards(monkeypatch):
    """Returns a function that does what ``torch.cuda.set_device`` would."""
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(chosen))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    monkeypatch.setenv("LOCAL_RANK", "1")
    return chosen.append


def test_the_card_is_the_trainers_or_else_that_of_the_local_rank(four_cards):
    assert placement.resolve_device("auto").index == 1
    four_cards(3)  # As Lightning does for the second of devices=[2, 3].
    assert [placement.resolve_device(name).index for name in ("auto", "cuda", "cuda:0")] == [3, 3, 0]


@pytest.mark.parametrize(("device", "expected"), [("auto", 3), ("cuda:1", 1)])
def test_a_loader_takes_the_card_that_is_chosen_before_its_first_batch(
    four_cards, monkeypatch, device, expected
):
    cards = []
    monkeypatch.setattr(BatchMaker, "make", lambda self, *_: (cards.append(self._stream._device.index), ()))
    with Loader(once("conversations", [llava("?", "!")]), device=device) as loader:
        four_cards(3)
        assert list(loader) == []
    assert cards == [loader.device.index] == [expected]
