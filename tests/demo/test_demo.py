import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dali_mm import Loader
from dali_mm.demo.room import Room
from tests.support.batches import load, once
from tests.support.files import ROOT


def test_it_reports_both_renderers_and_draws_a_batch(demo):
    folder, printed = demo
    for render in ("host", "dali"):
        (line,) = (line for line in printed.splitlines() if line.startswith(f"render={render}"))
        assert "frames/s" in line
        assert "fill 9" in line or "fill 100" in line
    assert np.asarray(Image.open(folder / "dali-mm-demo/batch.png")).std() > 30
    assert Image.open(folder / "dali-mm-demo/scenes/room00/color/0.jpg").size == (1296, 968)


def test_world_points_lie_on_the_rooms_true_surfaces(demo, renderer):
    views = {"size": 140, "count": 6, "aspect": 0.75}
    (batch,), _ = load(once("scenes", demo[0] / "dali-mm-demo/scenes/room00", views=views), **renderer)
    points, boxes = (
        batch.packed_world_points[batch.packed_point_masks].numpy(),
        Room.draw(np.random.default_rng(0)).boxes,
    )
    beyond = np.maximum(boxes[:, 0] - points[:, None], points[:, None] - boxes[:, 1]).max(axis=2)
    distances = np.abs(beyond).min(axis=1)
    assert batch.packed_point_masks.float().mean() > 0.95
    # The tolerance is the file's error of one millimetre, plus half the diagonal of a depth pixel.
    assert np.all(distances < 0.0012 + 0.71 * batch.packed_depths[batch.packed_point_masks].numpy() / 577)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "pipelines").glob("*.yaml")))
def test_the_ready_recipes_run_on_its_data(demo, name):
    shutil.copytree(ROOT / "pipelines", demo[0] / "pipelines", dirs_exist_ok=True)
    with Loader(demo[0] / "pipelines" / name) as loader:
        batch = next(loader)
        sources = {sample.source for sample in batch.samples}
        for _ in range(4):  # A step may hold a single sample, so the sources take several steps to show.
            if sources != set(loader.recipe.source_names):
                sources |= {sample.source for sample in next(loader).samples}
    if "qwen" in name:
        assert batch.pixel_values.shape[1] == (1536 if "qwen3" in name else 1176)
    elif name in ("vg_llm.yaml", "spatial_mllm.yaml"):
        views = batch.images_vggt if name == "vg_llm.yaml" else batch.video_tchw
        assert len(views) == len(batch.samples)
    elif name == "unidisc_store.yaml":
        assert batch.input_ids.shape == (8, 320)
    elif name in ("nanovlm.yaml", "markup.yaml", "unidisc.yaml"):
        assert batch.input_ids.shape[0] == loader.recipe.packing.rows
        assert len(batch.get("images", batch.get("img"))) >= 2
    elif name.startswith("pi3_stage"):
        height, width = batch.views[0]["depthmap"].shape[1:]
        assert (height, width) == (224, 224) if "stage1" in name else 100_000 <= height * width <= 255_000
        assert set(batch.views[0]["dataset"]) <= {"ScanNet", "TarTanAir", "CO3Dv2"}
    elif name == "mixed_scenes.yaml":
        assert batch.views[0]["depthmap"].shape[1:] in [(height, 518, 1) for height in (392, 336, 294, 252)]
    else:
        depths = (
            batch.views[0]["depthmap"] if "pi3" in name else batch.get("depths", batch.get("packed_depths"))
        )
        assert depths.shape[-1] == 518
    assert sources == set(loader.recipe.source_names)
    if "joint" in name:
        assert set(batch.vit_token_seqlens.tolist()) == {729}


@pytest.mark.slow
def test_the_benchmark_reports_every_contender(tmp_path):
    arguments = ["--quick", "--json", tmp_path / "report.json", "jpeg-224"]
    subprocess.run([sys.executable, "-m", "benchmarks.throughput", *arguments], cwd=ROOT, check=True)
    found = json.loads((tmp_path / "report.json").read_text())["workloads"]["jpeg-224"]["contenders"]
    assert found.keys() == {"dali-mm", "uint8", "helper", "processor", "best", "in-process", "floor"}
    assert all(min(one.values()) > 0 for one in found.values())


@pytest.mark.slow
def test_the_gpu_benchmark_runs_to_its_end(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--quick", "--out", tmp_path], cwd=ROOT, check=True
    )
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["parity"]["renderers_agree"]
    assert report["workloads"]["scenes"].keys() == {"dali-ops", "dali-mm", "best", "nvjpeg"}
    assert (tmp_path / "gpu.md").read_text().count("| Scenes to 518 |") == 4


@pytest.mark.slow
def test_the_packers_benchmark_reports_fill_and_speed():
    command = [sys.executable, "-m", "benchmarks.packers", "--quick", "--json"]
    report = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert {"nanovlm: tight", "store of 1024 codes: packed"} < report.keys()
    assert all(0.5 < result["fill"] <= 1 and result["tokens_per_second"] > 0 for result in report.values())
