import logging
import random

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, Loader, Recipe
from dali_mm.inspection.check import check_sources
from tests.support.batches import assert_identical, frame_numbers, ids, load, once
from tests.support.damage import COLOUR_DAMAGE, DEPTH_DAMAGE, as_bytes, spoil, undecodable
from tests.support.files import frame_paths, llava, photo, write_mix, write_rows, write_scene


@pytest.mark.parametrize("kind", COLOUR_DAMAGE)
def test_a_bad_picture_costs_its_sample_alone(tmp_path, renderer, kind, caplog):
    for row in range(12):
        photo((64, 48), row).save(tmp_path / f"{row}.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=f"{row}.jpg") for row in range(12)])
    damage, message = COLOUR_DAMAGE[kind]
    spoil(tmp_path / "5.jpg", damage)
    with caplog.at_level(logging.WARNING, "dali_mm"):
        batches, stats = load(once("conversations", rows, packing={"max_tokens": 300}), **renderer)
    assert sorted(row for _, _, row in ids(batches)) == [row for row in range(12) if row != 5]
    assert stats["skipped"] == {"bad_file": 1}
    assert "5.jpg" in stats["problems"][0]
    assert "5.jpg" in caplog.text
    with pytest.raises(DataError, match=f"row 5: .*5.jpg: .*{message}"):
        load(once("conversations", rows, on_error="raise"), **renderer)


@pytest.mark.parametrize("kind", COLOUR_DAMAGE | DEPTH_DAMAGE)
def test_a_bad_frame_gives_way_to_a_spare_and_nothing_else_changes(tmp_path, renderer, kind):
    recipe = once("scenes", write_scene(tmp_path), epochs=8, views={"size": 28, "count": 3, "aspect": 1})
    recipe |= {"packing": {"max_tokens": 90}, "colour": {}}
    clean, _ = load(recipe, **renderer)
    damage, message = (COLOUR_DAMAGE | DEPTH_DAMAGE)[kind]
    spoil(frame_paths(tmp_path, "scannet", 0)[kind in DEPTH_DAMAGE], damage)
    batches, stats = load(recipe, **renderer)
    assert ids(batches) == ids(clean)
    assert stats["skipped"] == {"bad_file": sum(frame_numbers(batch).count(0) for batch in clean)}
    for batch, before in zip(batches, clean, strict=True):
        numbers, kept = np.array(frame_numbers(batch)), np.array(frame_numbers(before)) != 0
        assert all(len(set(scene) - {0}) == 3 for scene in numbers.reshape(-1, 3))
        assert np.array_equal(batch.packed_extrinsics[:, 0, 3], numbers)
        for key in ("packed_dino_image_tensor_list", "packed_world_points"):
            assert np.array_equal(batch[key][kept], before[key][kept])
    with pytest.raises(DataError, match=rf"/0\.(jpg|png): .*{message}"):
        load(recipe | {"on_error": "raise"}, **renderer)


def test_a_frame_without_depth_is_replaced_and_is_no_error(tmp_path, renderer):
    for number in range(1, 6):
        Image.new("I;16", (64, 48)).save(
            frame_paths(write_scene(tmp_path, frames=[0, number]), "scannet", number)[1]
        )
    (batch,), stats = load(once("scenes", tmp_path, on_error="raise"), **renderer)
    assert frame_numbers(batch) == [0, 0]
    assert set(stats["skipped"]) == {"no_depth"}


def test_a_sample_that_leaves_its_step_changes_no_other(tmp_path, renderer):
    recipe = write_mix(tmp_path, epochs=2, error_budget=1)
    clean, _ = load(recipe, **renderer)
    spoil(tmp_path / "4-0.jpg", undecodable)
    for path in (tmp_path / "scenes/room2/color").iterdir():
        spoil(path, lambda data: data[:-2])
    batches, _ = load(recipe, **renderer)
    bad = {("chat", 4), ("scans", 2), ("qa", 2)}
    expected = [[s for s in batch.samples if (s.source, s.row) not in bad] for batch in clean]
    assert [list(batch.samples) for batch in batches] == expected
    assert [batch.is_filler for batch in batches] == [not samples for samples in expected]
    assert all(batch.get("img_per_seq_lens", [1])[0] for batch in batches)
    untouched = {batch.samples for batch in clean} & {batch.samples for batch in batches}
    assert untouched
    assert_identical(*([batch for batch in run if batch.samples in untouched] for run in (batches, clean)))


def test_batches_before_an_error_arrive_and_the_step_can_be_tried_again(tmp_path):
    recipe = write_mix(tmp_path, epochs=1, on_error="raise")
    clean, _ = load(recipe)
    row = next(s.row for batch in clean[3:] for s in batch.samples if s.source == "chat" and s.row % 3)
    path, batches = tmp_path / f"{row}-0.jpg", []
    whole = path.read_bytes()
    path.write_bytes(whole[:-2])
    with Loader(recipe, device="cpu", prefetch=8) as loader:
        with pytest.raises(DataError, match=path.name):
            batches.extend(loader)
        assert len(batches) >= 3
        path.write_bytes(whole)
        assert_identical(batches + list(loader), clean)


@pytest.mark.parametrize("kind", ["empty", "cut short", "undecodable"])
def test_a_source_with_nothing_usable_stops_the_run_with_the_cause(tmp_path, renderer, kind):
    photo((64, 48)).save(tmp_path / "a.jpg")
    damage, message = COLOUR_DAMAGE[kind]
    spoil(tmp_path / "a.jpg", damage)
    good = write_rows(tmp_path / "good.jsonl", [llava("?", "!")])
    bad = write_rows(tmp_path / "bad.jsonl", [llava("?", "!", image="a.jpg")] * 3)
    recipe = {
        "tokenizer": "bytes",
        "packing": {"max_tokens": 300},
        "sources": [{"kind": "conversations", "path": p} for p in (good, bad)],
    }
    with pytest.raises(DataError, match=f"no row of source 'bad' is usable.*{message}"):
        load(recipe, 100, **renderer)


def test_a_long_run_of_bad_rows_stops_the_run(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="gone.jpg")] * 6000)
    with pytest.raises(DataError, match=r"5000 rows in succession.*media_root"):
        load(once("conversations", rows), 1)


def test_randomly_damaged_files_are_delivered_or_counted(tmp_path, renderer):
    rng, image = random.Random(0), photo((48, 40))
    for row in range(300):
        data = bytearray(as_bytes(image, ("JPEG", "JPEG", "JPEG", "PNG", "BMP", "GIF")[row % 6]))
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(700)] = rng.randrange(256)
        (tmp_path / f"{row}.jpg").write_bytes(data)
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=f"{row}.jpg") for row in range(300)])
    batches, stats = load(
        once("conversations", rows, images={"size": 56}, packing={"max_tokens": 2000}, error_budget=1),
        **renderer,
    )
    assert stats["samples"] + stats["skipped"]["bad_file"] + stats["skipped"].get("over_limit", 0) == 300
    assert stats["samples"] > 30
    assert all(batch.packed_vit_images.isfinite().all() for batch in batches)


def test_rows_left_out_by_rule_stop_only_an_endless_run():
    recipe = once("conversations", [llava("?", "!")] * 20, {"transform": lambda row: None})
    batches, stats = load(recipe)
    assert (batches, stats["skipped"]) == ([], {"filtered": 20})
    with pytest.raises(DataError, match="its transform returned None"):
        load(recipe | {"epochs": None}, 1)


@pytest.mark.parametrize(
    "bad", [llava("?" * 200, "!"), llava("?", "!", image="gone.jpg")], ids=["limit", "damage"]
)
@pytest.mark.parametrize(("rows", "allowed"), [(10, 3), (50, 5), (400, 40)])
def test_a_run_stops_when_it_loses_more_than_a_tenth_of_a_source(bad, rows, allowed):
    def recipe(lost):
        return once(
            "conversations", [bad] * lost + [llava("?", "!")] * (rows - lost), packing={"max_tokens": 200}
        )

    assert load(recipe(allowed))[1]["samples"] == rows - allowed
    for lost in (allowed + 1, rows):
        with pytest.raises(DataError, match=r"source 'data'.*The last problem"):
            load(recipe(lost))
    (report,) = check_sources(Recipe.load(recipe(allowed + 1)), threads=1)
    assert not report.is_sound


def test_a_rank_judges_its_own_share_of_the_rows():
    recipe = once(
        "conversations", [llava("?" * 200, "!"), llava("?", "!")] * 400, packing={"max_tokens": 200}
    )
    with pytest.raises(DataError, match="error_budget"):
        load(recipe, rank=3, world_size=16)
