"""Real processes under torchrun, over gloo."""

import json
import subprocess

import pytest
import torch.distributed.checkpoint as dcp

from dali_mm import Loader
from tests.support.batches import ids, load, once
from tests.support.files import ROOT, llava, write_mix, write_rows, write_scene
from tests.support.ranks import described, torchrun


def run_job(folder, processes, tasks):
    """For each task, each rank's report."""
    folder.mkdir()
    (folder / "tasks.json").write_text(json.dumps(tasks, default=str))
    subprocess.run(
        torchrun(processes, "-m", "tests.support.ranks", folder), cwd=ROOT, check=True, timeout=200
    )
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]
    return {name: [report[name] for report in reports] for name in tasks}


def samples_of(reports):
    return [tuple(sample) for report in reports for batch in report["batches"] for sample in batch["samples"]]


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
    mix = write_mix(folder / "mix", epochs=5)
    on_two = {
        "seven": {"recipe": seven},
        "seven thrice": {"recipe": seven | {"epochs": 3}},
        "gone": {"recipe": gone},
        "mix": {"recipe": mix, "steps": 3, "save": folder / "from two"},
    }
    on_three = {
        "one": {"recipe": one},
        "mix": {"recipe": mix, "load": folder / "from two", "steps": 2, "save": folder / "from three"},
        "mix to its end": {"recipe": mix, "load": folder / "from three"},
    }
    return folder, on_two, run_job(folder / "two", 2, on_two), run_job(folder / "three", 3, on_three)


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


def test_one_row_on_three_ranks(jobs):
    reports = jobs[3]["one"]
    assert [[batch["is_filler"] for batch in report["batches"]] for report in reports] == [
        [False],
        [True],
        [True],
    ]
    assert (reports[0]["length"], samples_of(reports)) == (1, [("data", 0, 0)])


def test_a_rank_that_cannot_count_stops_the_others(jobs):
    first, second = jobs[2]["gone"]
    assert "gone.jpg: no such file" in first["error"]
    assert "another rank" in second["error"]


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
