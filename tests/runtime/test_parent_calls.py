"""A user's transform and rows stay in the training process, while the helper does everything else."""

import json
import os
import socket
import sys
import threading
from contextlib import closing

import fsspec
import pytest
import torch
from PIL import Image

from dali_mm import DataError, Loader
from dali_mm.plan.items import ItemBuilder
from dali_mm.runtime import supply
from dali_mm.runtime.counting import counter
from dali_mm.util import forks, parent_calls
from dali_mm.util.forks import Fork, ForkError
from dali_mm.util.parent_calls import ParentFunction, map_calling_together
from tests.support.batches import assert_identical, load, once
from tests.support.files import llava, photo, write_mix, write_rows, write_scene

ROWS = 400


class Rows:
    def __init__(self, processes):
        self.processes = processes

    def __len__(self):
        return ROWS

    def __getitem__(self, number):
        self.processes.add(os.getpid())
        return {"length": 1 + number % 9}


def recipe_with(folder, form, processes, **settings):
    """Its transform leaves some rows out, fails on one, and gives pictures that lie on their side."""
    (exif := Image.Exif())[274] = 6
    photo((84, 56)).save(folder / "a.jpg", exif=exif)

    def transform(row, idx):
        processes.add(os.getpid())
        if idx == 333:
            raise KeyError("caption")
        pictures = {} if idx % 5 else {"image": Image.open(folder / "a.jpg")}
        return None if idx % 7 == 0 else llava("?", "!" * row["length"], **pictures)

    rows = Rows(processes)
    path = rows if form == "object" else write_rows(folder / f"rows.{form}", [rows[n] for n in range(ROWS)])
    return once("conversations", path, {"transform": transform}, packing={"max_tokens": 400}, **settings)


def call_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dali-mm calls"]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "object"])
@pytest.mark.parametrize("forks_again", [False, True])
def test_batches_and_skips_are_those_of_the_threads(tmp_path, monkeypatch, helped, form, forks_again):
    recipe = recipe_with(tmp_path, form, processes := set())
    expected, expected_stats = load(recipe)
    steps, helper, receive, requests = helped(), supply.Helper, parent_calls._receive, []
    monkeypatch.setattr(supply, "Helper", lambda *all, **_: helper(*all, forks_again=forks_again))
    monkeypatch.setattr(parent_calls, "_receive", lambda end: requests.append(None) or receive(end))
    batches, stats = load(recipe, num_threads=2)
    assert steps == [*range(len(expected))]
    assert_identical(batches, expected)
    assert (stats["skipped"], stats["problems"]) == (expected_stats["skipped"], expected_stats["problems"])
    assert "KeyError('caption')" in str(stats["problems"])
    assert processes == {os.getpid()}
    calls = ROWS * (2 if form == "object" else 1)
    assert 0 < len(requests) < calls / (2 if forks_again else 4)
    assert call_threads() == []


@pytest.mark.parametrize("form", ["jsonl", "object"])
def test_forks_count_the_batches(tmp_path, monkeypatch, form):
    recipe = recipe_with(tmp_path, form, processes := set())
    expected, built, build = len(load(recipe)[0]), [], ItemBuilder.build_all
    monkeypatch.setattr(counter, "FORKED_FROM_ROWS", 0)
    monkeypatch.setattr(
        ItemBuilder, "build_all", lambda *all, **named: built.append(0) or build(*all, **named)
    )
    with Loader(recipe, device="cpu", num_threads=2) as loader:
        assert len(loader) == expected
        assert (built, processes, call_threads()) == ([], {os.getpid()}, [])


def test_an_error_is_that_of_the_threads(tmp_path, helped):
    def raised():
        with pytest.raises(DataError, match="row 333") as error:
            load(recipe_with(tmp_path, "jsonl", set(), on_error="raise", shuffle=False))
        return str(error.value), repr(error.value.__cause__)

    expected, steps = raised(), helped()
    assert raised() == expected
    assert steps


def recipe_of_kind(folder, kind, transform):
    if kind == "scene_qa":
        recipe = write_mix(folder, epochs=1)
        recipe["sources"][1]["transform"] = transform
        return recipe
    if kind == "tokens":
        rows, settings = [{"input_ids": [1, 2, 3 + n]} for n in range(99)], {"format": "tokens"}
    elif kind == "markup":
        photo((64, 48)).save(folder / "a.png")
        rows = [{"text": '<img_start>{"path": "a.png"}<img_end>' + "!" * n} for n in range(99)]
        settings = {"format": {"name": "padded", "size": 20, "image_tokens": 4}}
    else:
        rows = [
            {
                "scene_name": "scannet",
                "seq_name": name,
                "num_images": 6,
                "img_dir": str(write_scene(folder / name)),
            }
            for name in "abc"
        ]
        settings = {"views": {"size": 56, "count": 2}}
    return once(kind, write_rows(folder / "rows.jsonl", rows), {"transform": transform}, **settings)


@pytest.mark.parametrize("kind", ["scene_qa", "tokens", "markup", "scenes", "scenes_from"])
def test_other_kinds_keep_their_transform_here_too(tmp_path, helped, checkpoints, kind):
    def transform(row):
        processes.add(os.getpid())
        return row

    processes = set()
    recipe = recipe_of_kind(tmp_path, kind.removesuffix("_from"), transform)
    if kind == "scenes_from":
        rows = [llava("?", "!" * (1 + number), scene_id="abc"[number % 3]) for number in range(30)]
        model = {"format": "transformers", "tokenizer": checkpoints["qwen2_5_vl"]}
        recipe = once("conversations", rows, {"scenes_from": recipe["sources"]}, **model)
    recipe["on_error"] = "raise"
    expected, _ = load(recipe)
    steps = helped()
    assert_identical(load(recipe)[0], expected)
    assert (processes, steps) == ({os.getpid()}, [*range(len(expected))])


def test_remote_rows_with_a_transform_stay_on_their_threads(tmp_path, helped):
    with fsspec.open(url := f"memory://{tmp_path.name}/rows.jsonl", "w") as file:
        json.dump(llava("?", "!"), file)
    steps = helped()
    batches, _ = load(once("conversations", url, {"transform": lambda row: row}))
    assert (len(batches), steps) == (1, [])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_a_view_is_sent_without_the_rest_of_its_tensor(dtype):
    whole = torch.arange(40_000).remainder(7).view(200, 200).to(dtype)
    function = ParentFunction(lambda number: {"row": whole[number], "column": whole[:, number]})

    def received(number):
        return {key: (one, one.untyped_storage().nbytes()) for key, one in function(number).items()}

    with closing(Fork(received)) as fork:
        found = fork.call(3)
    for key, expected in function(3).items():
        torch.testing.assert_close(found[key][0], expected, rtol=0, atol=0)
        assert found[key][1] == 200 * dtype.itemsize


def test_the_helper_sees_what_training_changes(tmp_path, helped):
    rows, steps = [llava("?", "!")] * 50, helped()
    recipe = once("conversations", rows, packing={"max_tokens": 400}, epochs=None)
    with Loader(recipe, device="cpu") as loader:
        before = len(next(loader).samples)
        rows[:] = [llava("?", "!" * 200)] * 50
        counts = [len(next(loader).samples) for _ in range(150)]
    assert before > counts[-1] == 1
    assert steps[:151] == [*range(151)]


def test_threads_take_over_if_a_result_cannot_be_pickled(tmp_path, helped):
    recipe = once("conversations", [llava("?", "!", id=threading.Lock())] * 9)
    expected, _ = load(recipe)
    steps = helped()
    assert_identical(load(recipe)[0], expected)
    assert (steps, call_threads()) == ([], [])


def test_answers_that_overfill_a_message_come_in_the_next(monkeypatch):
    monkeypatch.setattr(parent_calls, "_FULL_MESSAGE_BYTES", 1 << 20)
    function = ParentFunction(lambda number: (os.getpid(), bytes(300_000 * number)))

    def sizes(numbers):
        return [(process, len(data)) for process, data in map_calling_together(function, numbers)]

    with closing(Fork(sizes)) as fork:
        assert fork.call(range(9)) == [(os.getpid(), 300_000 * number) for number in range(9)]


def test_a_fork_that_waits_for_a_slow_function_has_not_stalled(monkeypatch):
    ticks, started = threading.Semaphore(0), threading.Event()
    function = ParentFunction(lambda count: started.set() or all(ticks.acquire() for _ in range(count)))
    monkeypatch.setattr(forks, "STALL_SECONDS", 1.0)
    with closing(Fork(function)) as fork:
        fork.ask(14)
        started.wait()
        try:
            assert fork.result(ticks.release) is True
        finally:
            ticks.release(14)


def test_a_function_that_exits_fails_only_the_fork():
    function = ParentFunction(sys.exit)
    with closing(Fork(function)) as fork, pytest.raises(ForkError, match="hung up"):
        fork.call(1)


def test_a_default_timeout_for_sockets_does_not_end_the_line():
    function = ParentFunction(str)
    socket.setdefaulttimeout(0)
    try:
        fork = Fork(function)
    finally:
        socket.setdefaulttimeout(None)
    with closing(fork):
        assert fork.call(1) == "1"
