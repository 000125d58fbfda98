"""However a run ends, it ends at once and leaves nothing behind."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_mm import Loader, build_pipeline
from tests.support.batches import assert_identical, load, once
from tests.support.files import ROOT, llava, photo, save_recipe, write_mix, write_rows, write_scene


@pytest.fixture
def our_threads():
    """Those that have started since the test did. Earlier tests' loaders may still await the collector."""
    before = set(threading.enumerate())
    return lambda: [one.name for one in set(threading.enumerate()) - before if one.name.startswith("dali-mm")]


def python(script, **environment):
    command = [sys.executable, "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)


def test_leaving_the_loop_by_break_or_by_an_exception(tmp_path, renderer, our_threads):
    recipe = write_mix(tmp_path)
    for _ in Loader(recipe, **renderer):
        break
    assert our_threads() == []

    def train():
        for _ in Loader(recipe, **renderer):
            raise FloatingPointError

    with pytest.raises(FloatingPointError):
        train()
    assert our_threads() == []


def test_ctrl_c_during_the_retries_of_a_store_stops_the_threads_and_loses_nothing(tmp_path, far, our_threads):
    recipe = write_mix(tmp_path, epochs=1)
    expected, _ = load(recipe)
    recipe["sources"][2]["media_root"], once_only = f"far://{tmp_path}", threading.Lock()

    def fail(path):
        if once_only.acquire(blocking=False):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        raise TimeoutError

    with Loader(recipe, device="cpu") as loader:
        far.before, batches = staticmethod(fail), []
        with pytest.raises(KeyboardInterrupt):
            batches.extend(loader)
        assert set(our_threads()) <= {"dali-mm worker"}
        far.before = staticmethod(lambda path: None)
        assert_identical(batches + list(loader), expected)
    assert our_threads() == []


def test_ctrl_c_as_the_threads_start_leaves_none(tmp_path, monkeypatch, our_threads):
    start = threading.Thread.start

    def interrupted(thread):
        start(thread)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    with Loader(write_mix(tmp_path), device="cpu") as loader:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", interrupted)
            with pytest.raises(KeyboardInterrupt):
                next(loader)
        assert next(loader).samples
    assert our_threads() == []


@pytest.mark.parametrize("epochs", [None, 1])
def test_a_plain_pipeline_that_is_dropped_leaves_no_thread(tmp_path, our_threads, epochs):
    recipe = once("scenes", write_scene(tmp_path), epochs=epochs, packing={"max_tokens": 99})
    pipeline = build_pipeline(recipe, device="cpu")
    assert pipeline.pack(next(DALIGenericIterator(pipeline, pipeline.output_map))).samples
    assert our_threads()
    del pipeline
    gc.collect()
    deadline = time.monotonic() + 30
    while our_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert our_threads() == []


@pytest.mark.slow
def test_ctrl_c_ends_the_process_while_a_read_hangs(tmp_path):
    recipe = write_mix(tmp_path)
    recipe["sources"][2]["media_root"] = f"far://{tmp_path}"
    script = f"""
import os, signal, threading, dali_mm
from tests.support.far_store import FarStore
signal.signal(signal.SIGINT, signal.default_int_handler)
FarStore.before = staticmethod(lambda path: os.write(1, b"hanging\\n") and threading.Event().wait())
for batch in dali_mm.Loader({str(save_recipe(tmp_path, recipe))!r}, device="cpu"):
    pass
"""
    with python(script) as process:
        assert process.stdout.readline() == "hanging\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")


@pytest.mark.slow
def test_ranks_build_one_cache_at_once_and_one_that_was_killed_leaves_no_trace(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [llava(f"{row} " * 200, "!") for row in range(5000)])
    recipe = once("conversations", rows, epochs=None, packing={"max_tokens": 4000})
    expected, _ = load(recipe, 3)
    monkeypatch.setenv("DALI_MM_CACHE", str(tmp_path / "cache"))
    script = f"""
import os, pathlib
from dali_mm.sources.rows.json_file import JsonFile
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
JsonFile(pathlib.Path({str(rows)!r}))
"""
    with python(script) as process:
        assert process.wait() == -9
    assert [path.suffix for path in tmp_path.glob("cache/*/*/*")] == [".partial"]
    with ThreadPoolExecutor(4) as ranks:
        for batches, _ in ranks.map(load, [recipe] * 4, [3] * 4):
            assert_identical(batches, expected)
    assert [path.suffix for path in tmp_path.glob("cache/*/*/*")] == [".index"] * 2  # Offsets and a digest


@pytest.mark.slow
def test_a_full_disk_costs_only_the_caches_and_nothing_is_written_beside_the_data(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava(f"{row} " * 200, "!") for row in range(5000)])
    recipe, cache = save_recipe(tmp_path, once("conversations", rows, epochs=None)), tmp_path / "cache"
    script = f"""
import json, resource, dali_mm.loader
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(json.dumps(next(dali_mm.Loader({str(recipe)!r}, device="cpu")).samples))
"""
    with python(script, DALI_MM_CACHE=str(cache), NUMBA_CACHE_DIR=str(cache)) as process:
        printed, errors = process.communicate()
    assert process.returncode == 0, errors
    assert json.loads(printed) == [list(one) for one in load(recipe, 1)[0][0].samples]
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"rows.jsonl", "recipe.yaml"}


def test_two_loaders_share_a_process(tmp_path, renderer):
    recipes = [write_mix(tmp_path, seed=seed) for seed in (0, 1)]
    with Loader(recipes[0], **renderer) as first:
        with Loader(recipes[1], **renderer) as second:
            own, other = zip(*((next(first), next(second)) for _ in range(5)), strict=True)
        own += (next(first),)
    for recipe, batches in zip(recipes, (own, other), strict=True):
        assert_identical([one.to("cpu") for one in batches], load(recipe, len(batches), **renderer)[0])


@pytest.mark.slow
def test_threads_files_and_objects_level_off(tmp_path, renderer):
    for row in range(30):
        photo((30 + 11 * row, 360 - 9 * row), row).save(tmp_path / f"{row}.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=f"{row}.jpg") for row in range(32)])
    sources = [
        {"kind": "conversations", "path": rows},
        {"kind": "scenes", "path": write_scene(tmp_path / "room")},
    ]
    recipe = {
        "tokenizer": "bytes",
        "views": {"size": 28, "count": [1, 3]},
        "images": {"max_pixels": 6000},
        "sources": sources,
    }
    process, counts = psutil.Process(), []
    with Loader(recipe | {"packing": {"max_tokens": 150}}, **renderer) as loader:
        for _ in range(2):
            for _ in range(300):
                next(loader)
            time.sleep(0.3)  # Until the threads have run ahead, and rest.
            gc.collect()
            counts.append((process.num_threads(), process.num_fds(), len(gc.get_objects())))
    threads, files, objects = (late - early for early, late in zip(*counts, strict=True))
    assert threads <= 0
    assert files <= 0
    assert objects < 600
