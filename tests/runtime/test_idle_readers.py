"""The threads that read local files last from epoch to epoch, and end with the loader."""

import threading

from dali_mm import Loader
from tests.support.batches import once
from tests.support.files import llava, photo, write_rows


def test_the_next_epoch_has_the_same_readers_and_closing_ends_them(tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_MM_PROCESSES", "0")
    photo((56, 56)).save(tmp_path / "a.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=str(tmp_path / "a.jpg"))] * 3)
    others, readers = set(threading.enumerate()), []
    with Loader(once("conversations", rows), device="cpu", num_threads=1) as loader:
        for _ in range(3):
            assert sum(len(batch.samples) for batch in loader) == 3
            readers.append({one for one in set(threading.enumerate()) - others if "reader" in one.name})
    assert [len(set.union(*readers)), len(set.intersection(*readers))] == [1, 1]
    assert not any(one.is_alive() for one in readers[0])
