"""Laying rows out in blocks changes no result, and opens their file less often."""

import os

import pytest

from dali_mm import Loader
from dali_mm.core.media import Blob
from dali_mm.runtime import schedule
from dali_mm.storage import files
from tests.support.batches import assert_identical, once
from tests.support.files import llava, photo, write_rows


@pytest.fixture
def opened(monkeypatch):
    names, open_local = [], files._open_local
    monkeypatch.setattr(files, "_open_local", lambda name: names.append(name) or open_local(name))
    return names


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_batches_states_and_skips_are_those_of_single_rows(tmp_path, monkeypatch, opened):
    photo((56, 56)).save(tmp_path / "a.jpg")
    rows = [llava("?", "!" * (1 + n % 150), image="gone.jpg" if n % 41 == 0 else "a.jpg") for n in range(600)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    recipe = once("conversations", path, packing={"max_tokens": 200}, error_budget=0.5)

    def run():
        opened.clear()
        with Loader(recipe, device="cpu") as loader:
            batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
            return batches, (states, loader.stats()["skipped"]), opened.count(str(path))

    batches, rest, opens = run()
    monkeypatch.setattr(schedule, "suitable_sources", lambda *_: {})
    expected, expected_rest, single_opens = run()
    assert_identical(batches, expected)
    assert rest == expected_rest
    assert rest[1]["missing_file"] == 15
    assert opens < single_opens / 3


def test_few_files_are_kept_open_and_none_after_the_block(tmp_path, opened):
    blobs, before = [Blob(str(tmp_path / f"{number}")) for number in range(9)], descriptors()
    for number in range(9):
        (tmp_path / f"{number}").write_bytes(b"%dab" % number)
    with files.keeping_open():
        for _ in range(3):
            assert [files.read_blob(blob, 0, 2) for blob in blobs] == [b"%da" % n for n in range(9)]
        assert (descriptors(), opened.count(blobs[0].name)) == (before + 4, 1)
    assert descriptors() == before
