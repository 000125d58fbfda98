import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from dali_mm.storage.cache import cached_array


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_MM_CACHE", str(tmp_path / "cache"))
    return []


def index(builds, stamp):
    def build():
        builds.append(stamp)
        yield from (np.array([stamp, 2]), np.array([3]))

    return cached_array(Path("/rows.jsonl"), stamp, np.int64, build).tolist()


def test_an_index_is_built_once_for_a_stamp_and_others_go_once_nobody_uses_them(builds, tmp_path):
    assert [index(builds, stamp) for stamp in (1, 1, 5, 5)] == [[1, 2, 3]] * 2 + [[5, 2, 3]] * 2
    assert builds == [1, 5]
    for path in tmp_path.rglob("*.index"):
        os.utime(path, (0, 0))
    for stamp in (1, 7, 1):  # Another machine, which sees another stamp, uses its index again.
        index(builds, stamp)
    assert (builds, len([*tmp_path.rglob("*.index")])) == ([1, 5, 7], 2)


@pytest.mark.parametrize("length", [0, 5, 16, 24])
def test_an_index_cut_short_is_built_again(builds, tmp_path, length):
    index(builds, 1)
    (path,) = tmp_path.rglob("*.index")
    path.write_bytes(path.read_bytes()[:length])
    assert index(builds, 1) == [1, 2, 3]


def test_a_folder_that_cannot_be_written_costs_only_the_cache(builds, tmp_path):
    (tmp_path / "cache").touch()
    assert index(builds, 1) == [1, 2, 3]


def test_an_index_of_version_1_opens(builds, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/cache-v1", tmp_path / "cache")
    assert index(builds, 1) == [1, 2, 3]
    assert builds == []
