"""A graph that is wrong, raises or runs out of memory never reaches a batch."""

import numpy as np
import pytest
import torch
from nvidia.dali import fn, types

from dali_mm import Error, Loader
from dali_mm.render.dali import images, operators, patches, renderer, views
from dali_mm.render.host import decoding
from dali_mm.render.runner import Runner
from dali_mm.runtime import placement
from tests.support.batches import load, once
from tests.support.families import write_model
from tests.support.files import llava, photo, write_rows, write_scene
from tests.support.models import packed_recipe


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Views with jitter and pictures of both kinds of file, where ``auto`` takes the graphs as on a GPU."""
    monkeypatch.setitem(placement.DEFAULT_RENDERERS, "cpu", "dali")
    for name in ("a.jpg", "b.png"):
        photo((90, 70)).save(tmp_path / name)
    rows = [llava("?", "!", image=name) for name in ("a.jpg", "b.png") * 4]
    recipe = once("scenes", write_scene(tmp_path / "room"), epochs=3, colour={}, packing={"max_tokens": 400})
    recipe["sources"].append({"kind": "conversations", "path": write_rows(tmp_path / "rows.json", rows)})
    return recipe


def changed(module, name, change):
    def inject(monkeypatch):
        right = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **options: change(right(*given, **options)))

    return inject


def raising(error):
    def fail(_):
        raise error

    return fail


def as_bytes(node):
    return fn.cast(node, dtype=types.UINT8)


FAULTS = {
    "a decoder that swaps channels": (
        changed(
            images,
            "decoded",
            lambda node: fn.coord_transform(node, M=np.eye(3)[::-1].ravel().tolist(), dtype=types.UINT8),
        ),
        "differ from the host kernels",
    ),
    "a resize that is 2 levels off": (
        changed(operators, "resize", lambda node: as_bytes(node + 2.0)),
        "levels",
    ),
    "a turn the wrong way": (changed(patches, "angles", np.negative), "picture_levels"),
    "a turned view": (changed(views, "angles", np.negative), "colour_levels"),
    "jitter that gives NaN": (
        changed(views, "augmented", lambda node: node * float("nan")),
        "by inf in colour",
    ),
    "a wrong canvas": (changed(patches, "_on_canvas", fn.flip), "picture_levels"),
    "wrong rays": (changed(views, "ray_tables", lambda tables: [1.001 * one for one in tables]), "points_mm"),
    "an operator that cannot run": (
        changed(views, "augmented", lambda node: fn.reshape(node, shape=[7])),
        "raised",
    ),
    "DALI without memory": (changed(images, "decoded", raising(MemoryError("bad_alloc"))), "bad_alloc"),
    "torch without memory": (
        changed(renderer, "from_dlpack", raising(torch.cuda.OutOfMemoryError("CUDA out of memory"))),
        "out of memory",
    ),
}


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert all(torch.equal(value, other[key]) for key, value in batch.items() if torch.is_tensor(value))


def test_a_sound_graph_is_used_without_a_word(recipe, caplog, monkeypatch):
    monkeypatch.setattr(decoding, "reduced_image", lambda *_: pytest.fail("the trial must be exact"))
    with Loader(recipe, device="cpu") as loader:
        assert (len(list(loader)) > 3, loader.render, caplog.messages) == (True, "dali", [])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_falls_back_with_one_warning_or_raises_if_dali_was_asked_for(
    recipe, monkeypatch, caplog, name
):
    inject, cause = FAULTS[name]
    inject(monkeypatch)
    with Loader(recipe, device="cpu") as loader:
        batches = list(loader)
    (warning,) = caplog.messages
    assert (loader.render, "host kernels instead" in warning, cause in warning) == ("host", True, True)
    assert_same(batches[-2:], load(recipe, render="host")[0][-2:])
    with pytest.raises(Error, match=f"operators cannot be used.*{cause}"):
        load(recipe, render="dali")


def test_a_failure_in_the_middle_of_a_run_loses_no_row(recipe, monkeypatch, caplog):
    expected, stats = load(recipe, render="host")
    right, steps = renderer.OperatorRenderer.render, []

    def render(self, jobs):
        steps.append(jobs[0].render.image.blob.name != "a trial")
        if sum(steps) == 3:
            raise RuntimeError("CUDA error: out of memory")
        return right(self, jobs)

    monkeypatch.setattr(renderer.OperatorRenderer, "render", render)
    batches, own_stats = load(recipe)
    assert (own_stats["samples"], len(caplog.messages)) == (stats["samples"], 1)
    assert_same(batches[2:], expected[2:])


@pytest.mark.parametrize("name", ["a turned view", "torch without memory"])
def test_a_fault_beside_the_helper_falls_back_too(recipe, monkeypatch, caplog, helped, name):
    FAULTS[name][0](monkeypatch)
    expected, _ = load(recipe)
    caplog.clear()
    helped()
    assert_same(load(recipe)[0], expected)
    assert ["host kernels instead" in message for message in caplog.messages] == [True]


@pytest.fixture
def runs(monkeypatch):
    """The graph and the inputs of each run of a pipeline, apart from the CPU decoder's."""
    seen, right = [], Runner.run

    def run(self, inputs):
        if type(self) is Runner:
            seen.append((self._definition[0], inputs))
        return right(self, inputs)

    monkeypatch.setattr(Runner, "run", run)
    return seen


def test_a_file_with_tiles_and_a_thumbnail_is_decoded_once_and_a_png_never(tmp_path, runs):
    for name in ("a.jpg", "b.png"):
        photo((640, 428)).save(tmp_path / name)
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!", image=name) for name in ("a.jpg", "b.png")])
    _, stats = load(packed_recipe(rows, write_model(tmp_path, "internvl"), epochs=1), render="dali")
    sizes = [len(file) for _, inputs in runs for file in inputs.get("encoded", ())]
    assert stats["pictures"] == 4
    assert [sizes.count((tmp_path / name).stat().st_size) for name in ("a.jpg", "b.png")] == [1, 0]


def test_runs_fit_the_limit_on_bytes_with_the_same_pixels_and_no_further_pipeline(
    tmp_path, runs, monkeypatch
):
    sizes = [(300, 200)] * 8 + [(1500, 1000), (200, 300)]
    for number, size in enumerate(sizes):
        photo(size, number).save(tmp_path / f"{number}.jpg", quality=95)
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!", image=f"{n}.jpg") for n in range(len(sizes))])
    recipe = once("conversations", rows, images={"max_pixels": 20000})
    (whole,), _ = load(recipe, render="dali")
    graphs = {graph for graph, _ in runs}
    runs.clear()
    monkeypatch.setenv("DALI_MM_MAX_GPU_BYTES", "6e6")
    (divided,), _ = load(recipe, render="dali")
    given = [inputs["images"].shape() for _, inputs in runs if "images" in inputs]
    assert {graph for graph, _ in runs} == graphs
    assert max(map(len, given)) <= 4
    assert max(sum(map(np.prod, shapes)) for shapes in given) < 1e6  # The host has shrunk the large picture.
    assert (divided.packed_vit_images - whole.packed_vit_images).abs().mean() < 0.1 / 255 / 0.27
