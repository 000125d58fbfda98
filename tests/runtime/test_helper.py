"""A helper process changes nothing but who does the work, and never outlives its loader."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

from dali_mm import DataError, Loader, RecipeError
from dali_mm.core.step import Item
from dali_mm.plan.packing import window
from dali_mm.render.dali import program
from dali_mm.runtime import schedule, supply
from dali_mm.runtime.counting import counter
from dali_mm.sources.conversations.source import Conversations
from dali_mm.util import forks
from dali_mm.util.stage_times import StageTimes
from tests.support.batches import assert_identical, load, once
from tests.support.files import ROOT, llava, photo, write_mix, write_rows
from tests.support.models import packed_recipe
from tests.support.spatial import questions
from tests.support.templates import THINKING, say, words_for
from tests.support.videos import write_video


@pytest.fixture
def children():
    before = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - before)


def without_times(stats):
    return {key: value for key, value in stats.items() if "seconds" not in key and key != "slowest_stage"}


def rows(folder, count=30, **settings):
    photo((56, 56)).save(folder / "a.jpg")
    path = write_rows(
        folder / "rows.jsonl", [llava("?", "!" * (1 + n % 9), image="a.jpg") for n in range(count)]
    )
    return once("conversations", path, packing={"max_tokens": 200}, **settings)


@pytest.mark.parametrize("settings", [{}, {"outputs": {"pixels": "bfloat16"}}])
def test_batches_and_stats_are_those_of_the_threads(tmp_path, renderer, helped, children, settings):
    recipe = write_mix(tmp_path, epochs=2, **settings)
    (tmp_path / "7-0.jpg").write_bytes((tmp_path / "7-0.jpg").read_bytes()[:-40])
    (tmp_path / "scenes/room1/depth/3.png").write_bytes(b"ruined")
    expected, expected_stats = load(recipe, **renderer)
    steps = helped()
    batches, stats = load(recipe, **renderer)
    assert steps == list(range(len(expected)))
    assert_identical(batches, expected)
    assert without_times(stats) == without_times(expected_stats)
    assert stats["problems"]
    assert min(stats["stage_seconds"].values()) > 0
    assert children() == []


@pytest.mark.parametrize("style", ["vggt", "pi3", "cut3r"])
@pytest.mark.parametrize("normalise", [True, False])
def test_views_keep_their_values_and_strides(tmp_path, helped, renderer, style, normalise):
    recipe = write_mix(
        tmp_path, epochs=1, format={"name": "views", "style": style, "normalise": normalise, "patch": 14}
    )
    recipe["sources"] = [source for source in recipe["sources"] if source["kind"] == "scenes"]
    recipe["packing"] = {"max_images": 8}
    for key in ("images", "tokenizer"):
        recipe.pop(key, None)
    expected, _ = load(recipe, **renderer)
    steps = helped()
    batches, _ = load(recipe, **renderer)
    assert len(steps) == len(expected) > 0
    assert_identical(batches, expected)
    strides = [], []
    for found, batch in zip(strides, (batches[0], expected[0]), strict=True):
        batch._map(lambda tensor, found=found: found.append(tensor.stride()))
    assert strides[0] == strides[1] != []


def test_the_helper_collates_on_torchs_threads_after_training_has_used_them(tmp_path, monkeypatch, helped):
    def collate_with_threads(*arguments):
        assert torch.ones(1 << 22).sum() == 1 << 22
        return collate(*arguments)

    recipe, collate = rows(tmp_path), schedule.collate_step
    monkeypatch.setattr(schedule, "collate_step", collate_with_threads)
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 22).sum()
        steps = helped()
        batches, _ = load(recipe)
    finally:
        torch.set_num_threads(1)
    assert steps == [*range(len(batches))] != []


def test_the_training_process_visits_no_sample(tmp_path, monkeypatch, helped, renderer):
    made, new = [], Item.__new__
    monkeypatch.setattr(Item, "__new__", lambda *all, **named: made.append(None) or new(*all, **named))
    helped()
    with Loader(write_mix(tmp_path), **{"device": "cpu"} | renderer) as loader:
        made.clear()
        batch = next(loader)
        assert (made, loader.stats()["samples"]) == ([], len(batch.samples))
        assert tuple(item.id for item in batch._origin.step.items) == batch.samples
        assert made


def test_the_helper_works_out_the_inputs_of_dalis_graphs_which_are_built_once(tmp_path, monkeypatch, helped):
    helped()
    with Loader(write_mix(tmp_path), device="cpu", render="dali") as loader:
        for _ in range(10):
            next(loader)
        runners = loader._batch_maker.renderer._operators._runners
        graphs = set(runners)
        monkeypatch.setattr(program, "_Writer", None)
        for _ in range(10):
            next(loader)
        assert set(runners) == graphs != set()
        assert loader.render == "dali"


def test_videos_fields_and_pages_pass_too(tmp_path, checkpoints, helped):
    write_video(tmp_path / "a.mp4")
    path = write_rows(
        tmp_path / "rows.jsonl", [llava("<video>?", "!", video="a.mp4", id=n) for n in range(3)]
    )
    recipe = packed_recipe(path, checkpoints["qwen2_vl"])
    recipe["sources"][0]["fields"] = "id"
    (expected,), _ = load(recipe)
    steps = helped()
    (batch,), _ = load(recipe)
    assert steps == [0]
    assert_identical([batch], [expected])
    assert batch.fields == expected.fields
    assert batch._repr_html_() == expected._repr_html_()


@pytest.mark.parametrize("scene_as", ["pictures", "video"])
def test_questions_about_scenes_pass_with_their_spare_frames(
    tmp_path, checkpoints, helped, renderer, scene_as
):
    recipe = questions(tmp_path, checkpoints["qwen2_5_vl"], 3, source={"scene_as": scene_as})
    (file := tmp_path / "scans/scene0000_00/color/3.jpg").write_bytes(file.read_bytes()[:-400])
    (expected,), expected_stats = load(recipe, **renderer)
    steps = helped()
    (batch,), stats = load(recipe, **renderer)
    assert (steps, len(batch.samples)) == ([0], 3)
    assert_identical([batch], [expected])
    assert stats["problems"] == expected_stats["problems"] != []
    assert batch._repr_html_() == expected._repr_html_()


def test_a_preview_lays_the_rows_out_again_and_notices_a_change(tmp_path, helped):
    turns = [say("user", "?"), say("assistant", "!", reasoning_content="Hm."), say("user", "?")]
    talks = [{"messages": [*turns, say("assistant", "Yes. " * count)]} for count in range(1, 9)]
    path = write_rows(tmp_path / "rows.jsonl", talks)
    recipe = packed_recipe(path, words_for(THINKING), packing={"max_tokens": 99, "rows": 2})
    expected, _ = load(recipe)
    steps = helped()
    batches, _ = load(recipe)
    assert len(steps) == len(expected) > 2
    items = [item for batch in batches[:-1] for item in batch._origin.step.items]
    assert items == [item for batch in expected[:-1] for item in batch._origin.step.items]
    assert {item.part for item in items} == {item.sequence for item in items} == {0, 1}
    path.write_text(path.read_text().replace('"?"', '"" '))
    with pytest.raises(DataError, match=r"row \d has changed since the batch was made"):
        batches[-1]._repr_html_()


def test_it_starts_once_training_is_busy_and_not_for_one_long_pause(tmp_path, monkeypatch, children):
    recipe, clock = write_mix(tmp_path), [0.0]
    expected, _ = load(recipe, 30)
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    with Loader(recipe, device="cpu") as loader:
        batches, counts = [], []
        for seconds in [0] * 5 + [60] + [0] * 4 + [0.09] * 20:
            batches.append(next(loader))
            counts.append(len(children()))
            clock[0] += seconds
        state = loader.state_dict()
        following = next(loader)
        loader.load_state_dict(state)
        assert children() == []
        assert_identical([next(loader)], [following])
    assert (set(counts[:15]), set(counts[20:])) == ({0}, {1})
    assert_identical(batches, expected)


@pytest.fixture
def bound_by_planning(monkeypatch, tmp_path):
    """Calling it makes later loaders find that at their second step. It returns who has read rows."""

    def begin():
        log, sample = tmp_path / "readers", Conversations.sample

        def logged(*arguments):
            with log.open("a") as file:
                print(os.getpid(), file=file)
            return sample(*arguments)

        monkeypatch.setattr(Conversations, "sample", logged)
        monkeypatch.setattr(supply._Watch, "add_step", lambda *_: True)
        return lambda: set(log.read_text().split())

    return begin


@pytest.mark.parametrize("place", [{}, {"rank": 1, "world_size": 3}])
def test_rows_that_forks_lay_out_give_the_same_batches_states_and_stats(
    tmp_path, monkeypatch, bound_by_planning, place
):
    monkeypatch.setattr(window, "MAX_STEPS", 8)
    recipe = rows(tmp_path, 600, error_budget=0.5)
    others = [
        llava("?", "!" * (1 + n % 300), image="gone.jpg" if n % 17 == 0 else "a.jpg") for n in range(250)
    ]
    recipe["sources"].append({"kind": "conversations", "path": write_rows(tmp_path / "others.jsonl", others)})

    def run():
        with Loader(recipe, device="cpu", num_threads=2, **place) as loader:
            batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
            return batches, states, without_times(loader.stats())

    expected, readers = run(), bound_by_planning()
    batches, *rest = run()
    assert_identical(batches, expected[0])
    assert rest == [*expected[1:]]
    assert rest[1]["skipped"]
    assert len(readers()) == 4  # This process, the helper and its two forks


def test_threads_take_over_if_a_fork_of_the_helper_dies_and_none_is_left(
    tmp_path, bound_by_planning, children, caplog
):
    recipe = rows(tmp_path, 900)
    expected, _ = load(recipe)
    bound_by_planning()
    with Loader(recipe, device="cpu", num_threads=2) as loader, caplog.at_level(logging.INFO, "dali_mm"):
        batches = [next(loader) for _ in range(4)]
        (own,) = children()
        family = [own, *own.children()]
        family[1].kill()
        assert_identical([*batches, *iter(loader.__next__, None)], expected)
    assert "threads take over" in caplog.text
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("waited", "planned", "verdict"), [(0.05, 0.09, True), (0.01, 0.09, False), (0.09, 0.03, False)]
)
def test_planning_is_the_bound_if_training_waits_and_planning_is_busy(monkeypatch, waited, planned, verdict):
    clock, times = [0.0], StageTimes()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    watch, verdicts = supply._Watch(times), []
    for _ in range(20):
        clock[0] += 0.1
        times.add("plan", planned)
        verdicts.append(watch.add_step(waited, 1.95))
    assert verdicts == [None] * 19 + [verdict]


def test_ranks_end_together_with_their_fillers(tmp_path, helped):
    recipe = rows(tmp_path, 7)
    expected = [load(recipe, rank=rank, world_size=5)[0] for rank in range(5)]
    assert helped() == []
    for rank, batches in enumerate(expected):
        found, _ = load(recipe, rank=rank, world_size=5)
        assert_identical(found, batches)
        assert [batch.is_filler for batch in found] == [batch.is_filler for batch in batches]


def test_an_error_is_raised_here_at_its_own_step(tmp_path, helped):
    recipe = rows(tmp_path, 400, on_error="raise", shuffle=False)
    with open(tmp_path / "rows.jsonl", "a") as file:
        file.write("{}\n")

    def until_the_error():
        with Loader(recipe, device="cpu") as loader, pytest.raises(DataError, match="row 400") as raised:
            list(loader)
        return loader.stats()["batches"], str(raised.value)

    expected, steps = until_the_error(), helped()
    assert until_the_error() == expected
    assert steps


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_threads_take_over_from_a_helper_that_dies_or_hangs(
    tmp_path, monkeypatch, helped, children, caplog, fate
):
    recipe = rows(tmp_path)
    expected, _ = load(recipe)
    helped()
    monkeypatch.setattr(forks, "STALL_SECONDS", 1)
    with Loader(recipe, device="cpu") as loader, caplog.at_level(logging.INFO, "dali_mm"):
        first = next(loader)
        for child in children():
            child.send_signal(fate)
        assert_identical([first, *iter(loader.__next__, None)], expected)
    assert "threads take over" in caplog.text
    assert children() == []


def test_helpers_can_be_turned_off(tmp_path, monkeypatch, helped):
    steps = helped()
    monkeypatch.setenv("DALI_MM_PROCESSES", "0")
    assert load(rows(tmp_path))[0]
    assert steps == []
    monkeypatch.setenv("DALI_MM_PROCESSES", "no")
    with pytest.raises(RecipeError, match="DALI_MM_PROCESSES"):
        load(rows(tmp_path))


def test_kept_pixels_outlive_the_helper_and_the_others_are_reused(tmp_path, helped, children):
    recipe = write_mix(tmp_path)
    helped()
    loader, kept, addresses = Loader(recipe, device="cpu"), [], set()
    for number in range(120):
        if (images := next(loader).get("packed_dino_image_tensor_list")) is not None:
            addresses.add(images.data_ptr())
            kept += [(images[0], images[0].clone())] * (number < 8)
    del loader, images
    assert children() == []
    gc.collect()
    assert kept
    assert all(torch.equal(*pair) for pair in kept)
    assert len(addresses) < 30


def test_ctrl_c_ends_the_helper_and_loses_nothing(tmp_path, monkeypatch, helped, children):
    recipe, parent, sample = rows(tmp_path), os.getpid(), Conversations.sample
    expected, _ = load(recipe)
    helped()

    def interrupting(*arguments):
        if os.getpid() != parent and not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(parent, signal.SIGINT)
            threading.Event().wait()
        return sample(*arguments)

    monkeypatch.setattr(Conversations, "sample", interrupting)
    with Loader(recipe, device="cpu") as loader:
        with pytest.raises(KeyboardInterrupt):
            next(loader)
        assert children() == []
        assert_identical(list(loader), expected)


def test_a_count_in_forks_is_the_same_and_reads_no_row_here(tmp_path, monkeypatch, children):
    recipe, read, sample = rows(tmp_path, 500), [], Conversations.sample
    expected = len(load(recipe)[0])
    monkeypatch.setattr(counter, "FORKED_FROM_ROWS", 0)
    monkeypatch.setattr(Conversations, "sample", lambda *all: read.append(all[1]) or sample(*all))
    with Loader(recipe, device="cpu", num_threads=3) as loader:
        assert len(loader) == expected
        assert (read, children()) == ([], [])


@pytest.mark.slow
def test_no_process_outlives_a_parent_that_is_killed(tmp_path):
    recipe = rows(tmp_path, 50_000)
    recipe["sources"][0]["path"] = str(recipe["sources"][0]["path"])
    script = (
        "import dali_mm, dali_mm.runtime.supply as supply; supply.BUSY_SECONDS = 0;"
        f"loader = dali_mm.Loader({recipe}, device='cpu', rank=0, world_size=2); next(loader);"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as parent:
        parent.stdout.readline()
        helpers = psutil.Process(parent.pid).children()
        parent.kill()
        parent.stdout.read()  # It ends when every process that holds the pipe has ended.
    assert helpers
