"""Loaders that follow a ``DeviceMesh`` or a process group, on four real processes."""

import pytest

from tests.support.batches import load, once
from tests.support.files import llava, write_rows
from tests.support.ranks import run_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("meshes")]

MESHES = {  # With the data-parallel rank of each process.
    "tp inside dp": ({"mesh": {"dp": 2, "tp": 2}}, [0, 0, 1, 1]),
    "dp inside pp": ({"mesh": {"pp": 2, "fsdp": 2}}, [0, 1, 0, 1]),
    "two kinds of dp": ({"mesh": {"dp_replicate": 2, "dp_shard": 2, "tp": 1}}, [0, 1, 2, 3]),
    "no dp": ({"mesh": {"cp": 2, "tp": 2}}, [0, 0, 0, 0]),
    "a group": ({"mesh": {"rows": 2, "columns": 2}, "group": "rows"}, [0, 0, 1, 1]),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    rows = write_rows(folder / "rows.jsonl", [llava("?" * row, "!") for row in range(1, 60)])
    recipe, mesh = once("conversations", rows, packing={"max_tokens": 400}), {"mesh": {"dp": 2, "tp": 2}}
    tasks = {name: task | {"recipe": recipe} for name, (task, _) in MESHES.items()}
    tasks["unknown"] = {"recipe": recipe, "mesh": {"rows": 2, "tp": 2}}
    tasks["differing"] = mesh | {"recipes": [recipe, recipe | {"seed": 1}, recipe, recipe]}
    tasks["saved"] = mesh | {"recipe": recipe, "steps": 3, "save": folder / "checkpoint"}
    tasks["resumed"] = {"recipe": recipe, "load": folder / "checkpoint"}
    return recipe, run_job(folder / "job", 4, tasks)


def rows_of(report):
    return [[row for *_, row in batch["samples"]] for batch in report["batches"]]


@pytest.mark.parametrize("name", MESHES)
def test_the_processes_that_share_a_model_get_the_same_batches(job, name):
    (recipe, reports), ranks = job, MESHES[name][1]
    for rank, report in zip(ranks, reports[name], strict=True):
        batches, _ = load(recipe, rank=rank, world_size=max(ranks) + 1)
        assert rows_of(report) == [[sample.row for sample in batch.samples] for batch in batches]


def test_a_dimension_that_could_mean_either_is_refused(job):
    assert all("unknown dimension 'rows'" in report["error"] for report in job[1]["unknown"])


def test_the_processes_of_a_mesh_compare_their_recipes(job):
    assert all("the ranks differ" in report["error"] for report in job[1]["differing"])


def test_a_checkpoint_of_a_mesh_resumes_without_one(job):
    reports = [*job[1]["saved"][::2], *job[1]["resumed"]]
    assert sorted(row for report in reports for rows in rows_of(report) for row in rows) == list(range(59))
