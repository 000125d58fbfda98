"""What each real process of a job does in the tests of many ranks. It leaves a report in JSON."""

import json
import multiprocessing
import subprocess
import sys
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dali_mm import Error, Loader
from dali_mm.runtime import agreement
from dali_mm.runtime.counting import blocks
from tests.support.files import ROOT


def torchrun(processes, *script):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    return [
        *launcher,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        *script,
    ]


def run_job(folder, processes, tasks):
    """For each task, each rank's report."""
    folder.mkdir()
    (folder / "tasks.json").write_text(json.dumps(tasks, default=str))
    subprocess.run(
        torchrun(processes, "-m", "tests.support.ranks", folder), cwd=ROOT, check=True, timeout=200
    )
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]
    return {name: [report[name] for report in reports] for name in tasks}


def described(batch):
    shape = [batch.img_per_seq_lens[0], *batch.packed_depths.shape[1:]] if "packed_depths" in batch else None
    return {"samples": [sample[:3] for sample in batch.samples], "is_filler": batch.is_filler, "shape": shape}


def alone(task):
    """One rank takes a batch from a loader that the others never build."""
    report = None
    if dist.get_rank() == task["only_rank"]:
        with patch.object(agreement, "WAIT_SECONDS", 0.1), Loader(task["recipe"], device="cpu") as loader:
            report = {"samples": len(next(loader).samples)}
    dist.barrier()
    return report


def carry_out(task):
    if "only_rank" in task:
        return alone(task)
    try:
        recipe = task["recipes"][dist.get_rank()] if "recipes" in task else task["recipe"]
        return train(task, recipe)
    except Error as error:
        return {"error": str(error)}


def train(task, recipe):
    place = {}
    if "world_size" in task:  # The group's processes are only some of the loader's ranks.
        place = {"rank": dist.get_rank(), "world_size": task["world_size"]}
    if "mesh" in task:
        mesh = dist.init_device_mesh("cpu", tuple(task["mesh"].values()), mesh_dim_names=tuple(task["mesh"]))
        place = {"group": mesh.get_group(task["group"]) if "group" in task else mesh}
    with Loader(recipe, device="cpu", num_threads=1, **place) as loader:
        if task.get("counts"):
            measured, measure_row = multiprocessing.Value("i"), blocks.measure_row  # Counting forks.

            def counted(*arguments):
                with measured.get_lock():
                    measured.value += 1
                return measure_row(*arguments)

            with patch.object(blocks, "measure_row", counted):
                return {"length": len(loader), "measured": measured.value}
        if "load" in task:
            dcp.load({"loader": loader.checkpointable()}, checkpoint_id=task["load"])
        if "states" in task:
            loader.load_state_dict(task["states"][loader.rank], strict=False)
        # On one rank alone, as a progress bar would ask.
        report = {"length": len(loader) if loader.rank == 0 and recipe["epochs"] else None, "batches": []}
        for batch in islice(loader, task.get("steps")):
            dist.barrier()
            report["batches"].append(described(batch))
        if "save" in task:
            dcp.save({"loader": loader.checkpointable()}, checkpoint_id=task["save"])
    return report


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    reports = {
        name: carry_out(task) for name, task in json.loads((folder / "tasks.json").read_text()).items()
    }
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(reports))
    dist.destroy_process_group()
