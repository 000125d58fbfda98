"""Registered sources whose rows hold the images of their scenes."""

import gc
import io
import json
import re
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from dali_mm import DataError, RecipeError, register_source
from dali_mm.inspection.proposal import open_source
from dali_mm.sources.kinds import KINDS
from tests.support.batches import assert_resumes, ids, load, once
from tests.support.files import ROOT
from tests.support.layouts import shots, whole
from tests.support.truth import VIEWS, assert_true


@pytest.fixture(autouse=True)
def _unregister():
    before = set(KINDS)
    yield
    for kind in set(KINDS) - before:
        del KINDS[kind]


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def row_of(frames, **fields):
    return {
        "name": "hall",
        "colours": [shot.colour for shot in frames],
        "depths": [shot.depth for shot in frames],
        "poses": [shot.pose for shot in frames],
        "intrinsics": frames[0].k,
    } | fields


def recipe_of(rows, folder, **settings):
    register_source("mine", form="scenes")(lambda path: rows)
    return once("mine", folder, **{"views": VIEWS, "on_error": "raise"} | settings)


def test_frames_as_bytes_arrays_tensors_and_pillow_images(tmp_path, renderer):
    colours, depths = [shot.colour for shot in shots()], [whole(shot.depth) for shot in shots()]
    colours = [
        png(colours[0]),
        colours[1],
        torch.tensor(colours[2]).permute(2, 0, 1),
        Image.fromarray(colours[3]).convert("RGBA"),
    ]
    depths = [png(depths[0]), depths[1], torch.tensor(depths[2].astype(np.int32)), Image.fromarray(depths[3])]
    (batch,), _ = load(recipe_of([row_of(shots(), colours=colours, depths=depths)], tmp_path), **renderer)
    assert_true(batch, shots())


def cropped(shot, left, top):
    k = shot.k - [[0, 0, left], [0, 0, top], [0, 0, 0]]
    return SimpleNamespace(
        colour=shot.colour[top:, left:], depth=shot.depth[top:, left:], pose=shot.pose, k=k
    )


@pytest.mark.parametrize("form", ["matrices", "four numbers", "of colour"])
def test_a_camera_for_each_frame(tmp_path, renderer, form):
    frames = [cropped(shot, 7 * index, 3 * index) for index, shot in enumerate(shots())]
    cameras = np.stack([shot.k for shot in frames])
    if form == "of colour":
        row = row_of(shots(), depths=np.stack([shot.depth for shot in shots()]))
        row["colours"] = [
            np.pad(shot.colour, ((0, 0), (7 * index, 0), (0, 0))) for index, shot in enumerate(shots())
        ]
        row["colour_intrinsics"] = [cropped(shot, -7 * index, 0).k for index, shot in enumerate(shots())]
        frames = shots()
    else:
        row = row_of(
            frames, intrinsics=cameras if form == "matrices" else cameras[:, [0, 1, 0, 1], [0, 1, 2, 2]]
        )
    assert_true(load(recipe_of([row], tmp_path), **renderer)[0][0], frames)


def test_one_4x4_matrix_is_not_four_cameras(tmp_path):
    matrix = np.eye(4)
    matrix[:3, :3] = shots()[0].k
    assert_true(load(recipe_of([row_of(shots(), intrinsics=matrix)], tmp_path))[0][0], shots())


def test_a_row_without_poses_or_intrinsics(tmp_path):
    row = row_of(shots()[:1], poses=None, intrinsics="unknown")
    (batch,), _ = load(recipe_of([row], tmp_path, format={"name": "views", "scene_flags": True}))
    assert (batch.has_poses.item(), batch.has_intrinsics.item(), batch.has_depth.item()) == (
        False,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"colours": np.zeros((4, 12, 16, 3))}, r"hall, colours\[0\]: pixels must be uint8 .* not float64"),
        ({"colours": [None] * 4}, "must be a path, bytes, an array or a Pillow image, not None"),
        ({"depths": np.zeros((4, 12, 16), np.uint8)}, r"hall, depths\[0\]: not a depth map, but uint8"),
        ({"intrinsics": np.stack([np.eye(3)] * 3)}, "'intrinsics': 3"),
        ({"intrinsics": "unknown"}, "intrinsics: not a matrix of numbers"),
    ],
)
def test_what_a_row_cannot_hold(tmp_path, fields, words):
    (source,) = recipe_of([row_of(shots(), **fields)], tmp_path)["sources"]
    with pytest.raises(DataError, match=words):
        open_source(source).sample(0)


def test_only_chosen_frames_are_fetched_and_none_is_kept(tmp_path):
    fetched, lists = set(), weakref.WeakSet()

    class Colours:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            fetched.add(index)
            return shots()[0].colour

    class Rows:
        def __len__(self):
            return 1

        def __getitem__(self, row):
            lists.add(colours := Colours())
            return row_of(shots() * 100, colours=colours, depths=None)

    source = open_source(recipe_of(Rows(), tmp_path)["sources"][0])
    for index in (123, 234):
        assert source.sample(0).geometry.frames[index].colour.blob.data.endswith(shots()[0].colour.tobytes())
    gc.collect()
    assert (len(fetched), len(lists)) == (5, 0)  # Three frames vote on the size.


@pytest.mark.parametrize(("attribute", "values"), [("block_sizes", [1, 2]), ("row_names", ["a"])])
def test_attributes_that_do_not_fit_the_rows(tmp_path, attribute, values):
    rows = type("Rows", (list,), {attribute: values})([row_of(shots())] * 2)
    with pytest.raises(RecipeError, match=f"has 2 rows.*{attribute}"):
        load(recipe_of(rows, tmp_path))


@pytest.fixture
def chunks(tmp_path, monkeypatch):
    """The manual's class and recipe, on 20 chunks of two clips in pixelSplat's form. It counts the loads."""
    text = (ROOT / "docs/extending.md").read_text().partition("### Scenes in your own files")[2]
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    cameras = []
    for shot in shots():
        (fx, _, cx), (_, fy, cy), _ = shot.k
        fractions = fx / 160, fy / 120, (cx + 0.5) / 160, (cy + 0.5) / 120
        cameras.append([*fractions, 0, 0, *np.linalg.inv(shot.pose)[:3].ravel()])
    images = [torch.tensor(np.frombuffer(png(shot.colour), np.uint8)) for shot in shots()]
    index = {f"clip{number}": f"{number % 20:06}.torch" for number in range(40)}
    for file in set(index.values()):
        clip = {
            "url": "",
            "timestamps": torch.arange(4),
            "cameras": torch.tensor(cameras).float(),
            "images": images,
        }
        torch.save([clip | {"key": key} for key in index if index[key] == file], tmp_path / file)
    (tmp_path / "index.json").write_text(json.dumps(index))
    loads, load_chunk = [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, **keys: loads.append(file) or load_chunk(file, **keys))
    (source,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])["sources"]
    return source | {"path": tmp_path / "index.json", "holdout": 1}, loads


def test_the_manuals_chunks_of_realestate10k(chunks, renderer):
    source, loads = chunks
    recipe = once("", "", source, views=VIEWS, on_error="raise")
    (batch,), _ = load(recipe, mode="eval", **renderer)
    assert_true(batch, [SimpleNamespace(**vars(shot) | {"depth": None}) for shot in shots()])
    assert len(loads) == 1
    assert_resumes(once("", "", source, format="views", packing={"max_images": 4}), 3, **renderer)


def test_an_epoch_loads_each_chunk_once(chunks):
    source, loads = chunks
    batches, _ = load(once("", "", source, format="views"))
    assert (len(set(ids(batches))), len(loads)) == (39, 20)
