"""How a loader behaves in loops that count batches themselves, as Lightning's and most scripts' do."""

from itertools import islice

import pytest
import torch

from dali_mm import Loader, RecipeError
from tests.support.batches import assert_identical, ids, load, once
from tests.support.files import llava, qa_row, write_mix, write_rows


@pytest.fixture
def finite(tmp_path):
    """Its last rows are damaged, so the run ends with a step that gives no batch."""
    rows = [llava("?", "!" * 150) for _ in range(9)] + [{"conversations": []}] * 2
    path = write_rows(tmp_path / "rows.jsonl", rows)
    return once("conversations", path, packing={"max_tokens": 256}, shuffle=False)


@pytest.mark.parametrize("place", [{}, {"rank": 1, "world_size": 2}])
def test_every_pass_is_whole_when_the_loop_never_sees_the_end(finite, place):
    with Loader(finite, device="cpu", **place) as loader:
        loops = [list(loader) for _ in range(4)]
    with Loader(finite, device="cpu", **place) as loader:
        for expected in loops:
            assert_identical(list(islice(iter(loader), len(loader))), expected)


def test_a_pass_that_was_left_early_goes_on_and_then_ends(finite):
    with Loader(finite, device="cpu") as loader:
        assert [len(list(islice(loader, count))) for count in (4, None, None)] == [4, 5, 9]


def test_a_state_saved_after_the_last_batch_loads_as_finished(finite):
    with Loader(finite, device="cpu") as loader:
        list(islice(loader, 9))
        state = loader.state_dict()
        loader.load_state_dict(state)
        assert [len(list(loader)), len(list(loader))] == [0, 9]
        loader.load_state_dict(state)
        loader.reset()
        assert len(list(loader)) == 9


def test_steps_per_epoch_cuts_an_endless_run_into_passes(tmp_path):
    recipe = write_mix(tmp_path)
    expected, _ = load(recipe, 12)
    with Loader(recipe, device="cpu", steps_per_epoch=4) as loader:
        assert len(loader) == 4
        passes = [list(loader), list(islice(loader, 4)), list(islice(loader, 1))]
        state = loader.state_dict()
        passes.append(list(loader))
    assert [len(batches) for batches in passes] == [4, 4, 1, 3]
    assert_identical([batch for batches in passes for batch in batches], expected)
    with Loader(recipe, device="cpu", steps_per_epoch=4) as loader:
        loader.load_state_dict(state)
        assert_identical(list(loader), expected[9:])


def test_passes_keep_their_length_when_a_step_loses_its_samples(tmp_path):
    recipe = write_mix(tmp_path, packing={"max_tokens": 300, "max_sample_images": 2}, error_budget=1)
    recipe["sources"] = recipe["sources"][2:]
    for picture in tmp_path.glob("1?-0.jpg"):
        picture.write_bytes(picture.read_bytes()[:-20])
    with Loader(recipe, device="cpu", steps_per_epoch=5) as loader:
        assert [len(list(loader)) for _ in range(4)] == [5] * 4
        assert loader.stats()["fillers"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps_per_epoch": 3}, "the recipe's `epochs` makes this one finite"),
        ({"steps_per_epoch": 3, "mode": "eval"}, "mode='eval' makes this one finite"),
        ({"steps_per_epoch": 0}, "steps_per_epoch: must be a whole number"),
        ({"mode": "val"}, "did you mean 'eval'"),
    ],
)
def test_arguments_that_cannot_work_are_refused(finite, arguments, message):
    with pytest.raises(RecipeError, match=message):
        Loader(finite, device="cpu", **arguments)


def scenes_recipe(folder, **settings):
    recipe = write_mix(folder, format="views", epochs=1, fillers="repeat") | settings
    return recipe | {
        "packing": {"max_images": 2},
        "views": {"size": 56, "count": 2},
        "sources": recipe["sources"][:1],
    }


def test_a_repeating_filler_is_a_real_scene_that_is_not_counted(tmp_path, renderer):
    recipe = scenes_recipe(tmp_path)
    (real, filler), stats = load(recipe, rank=1, world_size=2, **renderer)
    assert (real.is_filler, filler.is_filler, filler.samples) == (False, True, ())
    assert filler.point_masks.float().mean() > 0.9
    assert filler.images.std() > 0.05
    assert filler.seq_name[0].startswith("scannet/room")
    assert (stats["samples"], stats["views"], stats["fillers"]) == (1, 2, 1)
    with Loader(recipe, rank=1, world_size=2, **renderer) as loader:
        next(loader)
        loader.load_state_dict(loader.state_dict())
        assert_identical([next(loader).to("cpu")], [filler])


def test_a_filler_repeats_neither_held_out_nor_damaged_samples(tmp_path):
    recipe = scenes_recipe(tmp_path)
    recipe["sources"][0]["holdout"] = 1
    ((_, _, held_out),) = ids(load(recipe, mode="eval")[0])
    damaged, good = sorted({0, 1, 2} - {held_out})
    for picture in tmp_path.glob(f"scenes/room{damaged}/color/*"):
        picture.write_bytes(picture.read_bytes()[:-20])
    for rank in range(8):
        (batch,), _ = load(recipe, rank=rank, world_size=8)
        assert batch.seq_name == [f"scannet/room{good}"]


def test_a_repeating_filler_has_labels_and_a_sample_of_each_mandatory_source(tmp_path):
    recipe = write_mix(tmp_path, fillers="repeat", packing={"max_tokens": 400})
    recipe["sources"] = [recipe["sources"][index] | {"mandatory": True} for index in (0, 2)]
    for picture in [*tmp_path.glob("scenes/room[01]/color/*"), *tmp_path.glob("1?-0.jpg")]:
        picture.write_bytes(picture.read_bytes()[:-20])
    batches, _ = load(recipe | {"error_budget": 1}, 30, rank=0, world_size=2)
    fillers = [batch for batch in batches if batch.is_filler]
    assert fillers
    for filler in fillers:
        assert [entry["dataset_name"] for entry in filler.batch_data_indexes] == ["scans", "chat"]
        assert filler.packed_point_masks.any()
        assert torch.all(filler.ce_loss_weights > 0)


def test_a_source_whose_samples_have_no_labels_is_warned_of_once(tmp_path, caplog):
    recipe = write_mix(tmp_path, epochs=1)
    load(recipe)
    assert "no labels" not in caplog.text
    write_rows(tmp_path / "qa.jsonl", [qa_row(tmp_path / "scenes/room0", [0], answer="")] * 3)
    load(recipe)
    assert caplog.text.count("no labels") == caplog.text.count("source 'qa'") == 1
