"""Memory, descriptors and file-system calls stay bounded as the data grows."""

import io
import os
import resource
import shutil
import tarfile
import threading
import time
from concurrent.futures import wait

import pytest
from PIL import Image

from dali_mm import Loader
from dali_mm.render import job_files
from dali_mm.runtime import reading
from dali_mm.sources.conversations.source import Conversations
from dali_mm.sources.rows import parquet_file as spilling
from dali_mm.sources.rows.tar_file import TarFile
from tests.support.batches import assert_identical, ids, load, once
from tests.support.files import llava, photo, write_rows, write_scene


@pytest.fixture
def few_descriptors():
    """Leaves room for 100 more open files."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 100, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def write_arrow(path, rows):
    import pyarrow

    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(("suffix", "files"), [("jsonl", 1100), ("parquet", 300), ("arrow", 300)])
def test_more_files_than_descriptors(tmp_path, few_descriptors, suffix, files):
    for number in range(files):
        write = write_arrow if suffix == "arrow" else write_rows
        write(tmp_path / f"{number:05}.{suffix}", [llava("?", "!")] * 2)
    for _ in ("indexing", "from the cache"):
        assert len(set(ids(load(once("conversations", tmp_path))[0]))) == 2 * files


def test_parquet_beyond_the_limit_on_memory_gives_the_same_batches(tmp_path, monkeypatch):
    import pyarrow

    rows = [llava(f"{row}?" + "a" * 5000, "!") for row in range(400)]
    recipe = once("conversations", write_rows(tmp_path / "rows.parquet", rows, row_group_size=100))
    held = []
    for limit in (1 << 30, 0):
        monkeypatch.setattr(spilling, "MEMORY_BYTES", limit)
        before = pyarrow.total_allocated_bytes()
        with Loader(recipe, device="cpu") as loader:
            held.append(([batch for batch in loader], pyarrow.total_allocated_bytes() - before))  # noqa: C416
        del loader
    assert_identical(held[0][0], held[1][0])
    assert held[1][1] < 100_000 < held[0][1]


def test_indexing_a_remote_tar_reads_only_its_headers(tmp_path, far, monkeypatch):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for row in range(20):
            for suffix, data in (("jpg", bytes(300_000)), ("txt", b"A caption.")):
                header = tarfile.TarInfo(f"{row}.{suffix}")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
    fetched, cat_file = [], far.cat_file
    monkeypatch.setattr(far, "cat_file", lambda *a, **k: fetched.append(cat_file(*a, **k)) or fetched[-1])
    assert TarFile(f"far://{tmp_path}/0.tar").blocks == [20]
    assert 0 < sum(map(len, fetched)) < 0.1 * (tmp_path / "0.tar").stat().st_size


def test_a_sample_of_a_cached_scene_costs_few_calls(tmp_path, monkeypatch):
    write_scene(tmp_path / "room0", frames=30, size=(16, 12))
    for number in range(1, 40):
        shutil.copytree(tmp_path / "room0", tmp_path / f"room{number}")
    recipe = once("scenes", tmp_path)
    load(recipe)
    calls = []
    for name in ("stat", "lstat", "scandir", "listdir", "open"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path, *a, real=real, **k: calls.append(str(path)) or real(path, *a, **k)
        )
    with Loader(recipe, device="cpu") as loader:
        calls.clear()
        samples = len(ids(loader))
    not_media = [path for path in calls if str(tmp_path) in path and not path.endswith((".jpg", ".png"))]
    assert samples == 40
    assert len(not_media) <= 15 * samples  # Each scene has 90 files, and is opened for its sample.


def test_a_portrait_waits_for_its_renderer_as_a_file(tmp_path, renderer, monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    photo((1200, 900)).save(tmp_path / "a.jpg", exif=exif)
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="a.jpg")])
    read = []
    monkeypatch.setattr(reading, "read_jobs", lambda *a: read.append(job_files.read_jobs(*a)) or read[-1])
    load(once("conversations", rows), **renderer)
    assert [len(job.data) for (job,) in read] == [(tmp_path / "a.jpg").stat().st_size]


def test_reading_ahead_stops_at_a_number_of_bytes(tmp_path, monkeypatch):
    photo((1000, 1000)).save(tmp_path / "a.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="a.jpg")])
    recipe = once("conversations", rows, epochs=None, images={"size": 28}, packing={"max_tokens": 100})
    read, counts = [], []
    monkeypatch.setattr(reading, "read_jobs", lambda *a: read.append(None) or job_files.read_jobs(*a))
    for limit in (1 << 30, 6_000_000):
        monkeypatch.setattr(reading, "_BYTES_AHEAD", limit)
        read.clear()
        with Loader(recipe, device="cpu") as loader:
            next(loader)
            reader = loader._supply._engine._running[0]
            while reader.steps._free_capacity > 0:
                time.sleep(0.01)
            for files, _ in list(reader.steps._ready):
                wait(files.reading)
            counts.append(len(read))
    assert counts[1] <= 10 < counts[0]


@pytest.mark.parametrize("stage", ["plan", "read"])
def test_stats_name_the_slowest_stage(tmp_path, monkeypatch, stage):
    photo((56, 56)).save(tmp_path / "a.jpg")
    recipe = once("conversations", write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="a.jpg")] * 4))
    owner, name = {"plan": (Conversations, "sample"), "read": (reading, "read_jobs")}[stage]
    real = getattr(owner, name)
    clock = threading.local()  # Only the slow function moves it, on its own thread.
    monkeypatch.setattr(time, "perf_counter", lambda: getattr(clock, "seconds", 0))
    monkeypatch.setattr(
        owner,
        name,
        lambda *arguments: setattr(clock, "seconds", time.perf_counter() + 0.2) or real(*arguments),
    )
    _, stats = load(recipe, num_threads=1)
    assert (stats["slowest_stage"], [*stats["stage_seconds"]]) == (
        stage,
        ["plan", "read", "render", "collate"],
    )
    assert stats["stage_seconds"][stage] > 0.6
