"""Real processes under torchrun, over gloo."""

import json
import re
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from dali_mm import Loader, RecipeError
from tests.support.batches import ids, load, once
from tests.support.files import llava, write_mix, write_rows, write_scene
from tests.support.ranks import described, run_job

# One worker runs all of these tests, so that the jobs run once.
pytestmark = pytest.mark.xdist_group("ranks")


def samples_of(reports):
    return [tuple(sample) for report in reports for batch in report["batches"] for sample in batch["samples"]]


def saved_after(recipe, steps, rank):
    with Loader(recipe, device="cpu", rank=rank, world_size=2) as loader:
        batches = list(islice(loader, steps))
        return loader.state_dict(), ids(batches)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for index in range(7):
        write_scene(folder / f"seven/{index}")
    seven = once(
        "scenes", folder / "seven", views={"size": 112, "count": [2, 4]}, packing={"max_tokens": 230}
    )
    one = once("conversations", write_rows(folder / "one.jsonl", [llava("?", "!")]))
    gone = once("conversations", write_rows(folder / "gone.jsonl", [llava("?", "!", image="gone.jpg")]))
    many = once("conversations", write_rows(folder / "many.jsonl", [llava("?", "!")] * 6000))
    mix = write_mix(folder / "mix", epochs=5)
    (folder / "chat").mkdir()
    chat = once("conversations", write_rows(folder / "chat/0.jsonl", [llava("?", "!" * 99)] * 40).parent)
    chat["packing"] = {"max_tokens": 400}
    endless = chat | {"epochs": None}
    before_growth = [saved_after(chat, 3, rank) for rank in range(2)]
    write_rows(folder / "chat/1.jsonl", [llava("?", "!")] * 5)
    on_two = {
        "endless": {"recipe": endless, "steps": 1},
        "alone": {"recipe": endless, "steps": 1, "only_rank": 0},
        "after alone": {"recipe": endless | {"seed": 7}, "steps": 1},
        "seed": {"recipes": [endless | {"seed": rank} for rank in range(2)]},
        "data": {"recipes": [chat, one]},
        "grown": {
            "recipe": chat,
            "states": [state for state, _ in before_growth],
            "given": [given for _, given in before_growth],
        },
        "seven": {"recipe": seven},
        "seven thrice": {"recipe": seven | {"epochs": 3}},
        "gone": {"recipe": gone},
        "counted": {"recipe": many, "counts": True, "world_size": 3},
        "mix": {"recipe": mix, "steps": 3, "save": folder / "from two"},
    }
    on_three = {
        "one": {"recipe": one},
        "mix": {"recipe": mix, "load": folder / "from two", "steps": 2, "save": folder / "from three"},
        "mix to its end": {"recipe": mix, "load": folder / "from three"},
    }
    return folder, on_two, run_job(folder / "two", 2, on_two), run_job(folder / "three", 3, on_three)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "epochs"), [("seven", 1), ("seven thrice", 3)])
def test_seven_scenes_on_two_ranks(jobs, task, epochs):
    _, tasks, reports, _ = jobs
    first, second = reports[task]
    assert len(first["batches"]) == len(second["batches"]) == first["length"]
    assert sorted(samples_of(reports[task])) == [("data", e, row) for e in range(epochs) for row in range(7)]
    shapes = [[batch["shape"] for batch in report["batches"]] for report in reports[task]]
    assert shapes[0] == shapes[1]
    assert len({tuple(shape) for shape in shapes[0]}) > 1
    assert all(b["is_filler"] == (not b["samples"]) for report in reports[task] for b in report["batches"])
    for rank, report in enumerate(
        reports[task]
    ):  # Without a group, a rank counts every share to the same end.
        alone, _ = load(tasks[task]["recipe"], rank=rank, world_size=2)
        assert json.loads(json.dumps(list(map(described, alone)))) == report["batches"]


@pytest.mark.slow
def test_one_row_on_three_ranks(jobs):
    reports = jobs[3]["one"]
    assert [[batch["is_filler"] for batch in report["batches"]] for report in reports] == [
        [False],
        [True],
        [True],
    ]
    assert (reports[0]["length"], samples_of(reports)) == (1, [("data", 0, 0)])


@pytest.mark.slow
def test_ranks_that_differ_all_refuse_to_start(jobs):
    for report in jobs[2]["seed"]:
        assert re.search("seed is (0 on rank 0 and 1 on rank 1|1 on rank 1 and 0 on rank 0)", report["error"])
    for report in jobs[2]["data"]:
        assert re.search(r"sources\[0\]\.rows is (45|1) on rank", report["error"])


@pytest.mark.slow
def test_a_loader_that_one_rank_builds_alone_holds_nothing_up(jobs):
    first, second = jobs[2]["alone"]
    assert (first["samples"] > 0, second) == (True, None)
    assert all(report["batches"] for report in jobs[2]["after alone"])


@pytest.mark.slow
def test_ranks_with_only_their_own_states_agree_on_appended_rows(jobs):
    _, tasks, reports, _ = jobs
    given = [id_ for rank_ids in tasks["grown"]["given"] for id_ in rank_ids]
    assert sorted(given + samples_of(reports["grown"])) == [("data", 0, row) for row in range(45)]
    assert len({len(report["batches"]) for report in reports["grown"]}) == 1


def test_a_loader_in_each_of_several_workers_needs_a_rank_of_its_own(tmp_path):
    recipe = once("conversations", write_rows(tmp_path / "rows.jsonl", [llava("?", "!")] * 6))
    options = {"batch_size": None, "num_workers": 2, "collate_fn": list, "timeout": 100}
    with pytest.raises(RecipeError, match="each of 2 DataLoader workers"):
        list(DataLoader(InWorkers(recipe, is_sharded=False), **options))
    assert sorted(
        row for rows in DataLoader(InWorkers(recipe, is_sharded=True), **options) for row in rows
    ) == [*range(6)]


class InWorkers(IterableDataset):
    def __init__(self, recipe, is_sharded):
        self.recipe, self.is_sharded = recipe, is_sharded

    def __iter__(self):
        place = {"rank": get_worker_info().id, "world_size": 2} if self.is_sharded else {}
        with Loader(self.recipe, device="cpu", **place) as loader:
            yield [row for _, _, row in ids(loader)]


@pytest.mark.slow
def test_data_that_cannot_be_counted_stops_every_rank(jobs):
    assert all("gone.jpg: no such file" in report["error"] for report in jobs[2]["gone"])


@pytest.mark.slow
def test_processes_share_the_measuring_also_when_their_ranks_are_arguments(jobs):
    _, tasks, reports, _ = jobs
    first, second = reports["counted"]
    assert (
        first["length"] == second["length"] == len(load(tasks["counted"]["recipe"], rank=2, world_size=3)[0])
    )
    assert 0 < max(first["measured"], second["measured"]) < 6000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_go_from_two_ranks_to_three_and_to_one(jobs):
    folder, tasks, two, three = jobs
    rows = {"scans": 3, "qa": 5, "chat": 20}
    every = sorted((name, epoch, row) for name in rows for epoch in range(5) for row in range(rows[name]))
    before = samples_of(two["mix"]) + samples_of(three["mix"])
    assert sorted(before + samples_of(three["mix to its end"])) == every
    assert {5 + len(report["batches"]) for report in three["mix to its end"]} == {three["mix"][0]["length"]}
    with Loader(tasks["mix"]["recipe"], device="cpu") as loader:
        dcp.load({"loader": loader.checkpointable()}, checkpoint_id=folder / "from three")
        rest = [batch for batch in loader]  # noqa: C416 - list() would ask for the length first
        assert len(loader) == 5 + len(rest)
    assert sorted(before + ids(rest)) == every
