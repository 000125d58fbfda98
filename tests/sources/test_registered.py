import csv

import numpy as np
import pytest
import torch

from dali_mm import DataError, Loader, RecipeError, register_source
from dali_mm.sources.kinds import KINDS
from tests.support.batches import IMAGE, load, once, picture_levels, texts
from tests.support.files import frame_paths, intrinsics, llava, photo, pose, write_scene


@pytest.fixture(autouse=True)
def _unregister():
    before = set(KINDS)
    yield
    for kind in set(KINDS) - before:
        del KINDS[kind]


def test_a_source_in_a_dozen_lines(tmp_path):
    @register_source("captions")
    class Captions:
        def __init__(self, path, prompt="Describe it."):
            self.rows, self.prompt = list(csv.reader(path.read_text().splitlines())), prompt

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            if len(self.rows[row]) != 2:
                raise DataError("no caption")
            return llava(self.prompt, self.rows[row][1], image=self.rows[row][0])

    photo((56, 56)).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("a.png,A blur\na.png\n")
    recipe = once("captions", tmp_path / "rows.csv", {"prompt": "Well?"})
    (batch,), stats = load(recipe)
    assert f"{IMAGE}Well?<|im_end|>\n<|im_start|>assistant\nA blur" in texts(batch)[0]
    assert stats["problems"] == [f"source 'data', row 1: {tmp_path}/rows.csv: no caption"]
    with pytest.raises(RecipeError, match=r"sources\[0\]: kind 'captions' .*'promt'"):
        load(once("captions", tmp_path / "rows.csv", {"promt": "Well?"}))
    with (
        Loader(recipe) as loader,
        Loader(once("captions", tmp_path / "rows.csv", {"prompt": "?"})) as other,
        pytest.raises(RecipeError, match="prompt was 'Well"),
    ):
        other.load_state_dict(loader.state_dict())


def test_rows_may_hold_pillow_images(tmp_path, renderer):
    register_source("in memory")(lambda path: [llava("?", "!", image=photo((56, 84)))])
    (batch,), _ = load(once("in memory", tmp_path), **renderer)
    assert np.abs(picture_levels(batch)[0] - photo((56, 84))).max() < 1e-3


def test_scenes_that_list_their_files(tmp_path, renderer):
    @register_source("mine", form="scenes")
    def open_mine(folder):
        colours, depths, _ = zip(*(frame_paths("", "scannet", number) for number in range(7)), strict=True)
        poses = np.array([*map(pose, range(6)), np.full((4, 4), np.inf)])
        return [
            {
                "name": "hall",
                "colours": colours,
                "depths": depths,
                "poses": poses,
                "intrinsics": intrinsics((64, 48)),
            }
        ]

    write_scene(tmp_path)
    (expected,), _ = load(once("scenes", tmp_path, format="views"), **renderer)
    (batch,), stats = load(once("mine", tmp_path, format="views"), **renderer)
    assert (batch.seq_name, stats["skipped"]) == (["mine/hall"], {"non_finite_pose": 1})
    assert all(torch.equal(batch[key], expected[key]) for key in batch if key != "seq_name")


def test_built_in_kinds_cannot_be_replaced():
    with pytest.raises(RecipeError, match="built in"):
        register_source("scenes")
    with pytest.raises(RecipeError, match="did you mean 'scenes'"):
        register_source("mine", form="scene")


def test_a_changed_file_or_a_new_key_is_noticed(tmp_path):
    register_source("lines")(
        lambda path, clean=str: [llava("?", clean(line)) for line in path.read_text().split()]
    )
    (tmp_path / "a.txt").write_text("a b")
    with Loader(once("lines", tmp_path / "a.txt")) as loader:
        state = loader.state_dict()
    with (
        Loader(once("lines", tmp_path / "a.txt", {"clean": str.upper})) as loader,
        pytest.raises(RecipeError, match="own keys"),
    ):
        loader.load_state_dict(state)
    (tmp_path / "a.txt").write_text("a c")
    with Loader(once("lines", tmp_path / "a.txt")) as loader, pytest.raises(RecipeError, match="data was"):
        loader.load_state_dict(state)
