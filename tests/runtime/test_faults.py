"""Seeded damage to 5% of the files, for each kind of source under each renderer."""

import json

import pytest
import torch

from dali_mm import DataError, Loader, RecipeError
from tests.support import faulty
from tests.support.batches import assert_identical, assert_resumes, frame_numbers, ids, load
from tests.support.damage import spoil

ROWS = 160


@pytest.mark.parametrize("kind", faulty.KINDS)
def test_every_good_sample_arrives_once_and_every_bad_file_is_named(tmp_path, renderer, kind):
    dataset = faulty.KINDS[kind](tmp_path, ROWS)
    bad = faulty.damage(dataset.files, seed=len(kind))
    if kind in ("tars", "prepared"):
        spoil(bad[0], lambda data: b"")
    with Loader(dataset.finish(dataset.recipe), **renderer) as loader:
        expected = len(loader)
        bad[0].unlink()  # After it was planned with.
        batches, stats = [batch.to("cpu") for batch in loader], loader.stats()
    assert len(batches) == expected
    lost = [row for row, own in enumerate(dataset.files) if set(own) & set(bad) and kind != "scenes"]
    assert sorted(row for _, _, row in ids(batches)) == [
        r for r in range(len(dataset.files)) if r not in lost
    ]
    for batch in batches:
        assert all(one.isfinite().all() and one.numel() for one in batch.values() if torch.is_tensor(one))
    if kind == "scenes":
        for batch in batches:
            rows = [sample.row for sample in batch.samples for _ in range(8)]
            used = [
                dataset.files[row][2 * n : 2 * n + 2]
                for row, n in zip(rows, frame_numbers(batch), strict=True)
            ]
            assert not {path for pair in used for path in pair} & set(bad)
    else:
        assert sum(stats["skipped"].values()) == len(lost)
    groups = [own[at : at + 2] for own in dataset.files for at in range(0, len(own), 2)]
    for group in (group for group in groups if set(group) & set(bad)):  # Of a frame, one file is enough.
        names = [
            path.name if kind != "scenes" and len(group) == 1 else str(path) for path in group if path in bad
        ]
        assert any(name in problem for name in names for problem in stats["problems"])


@pytest.mark.parametrize("kind", ["conversations", "scenes", "markup"])
def test_resuming_stays_exact_and_ranks_stay_in_step(tmp_path, renderer, kind):
    dataset = faulty.KINDS[kind](tmp_path, ROWS)
    faulty.damage(dataset.files, seed=0, share=0.2)
    dataset.recipe["error_budget"] = 0.5
    assert_resumes(dataset.recipe, 4, **renderer)
    alone, _ = load(dataset.recipe, **renderer)
    ranks = [load(dataset.recipe, rank=rank, world_size=3, **renderer)[0] for rank in range(3)]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(one for batches in ranks for one in ids(batches)) == sorted(ids(alone))


def test_a_row_that_loses_its_only_picture_still_has_one_if_the_format_promises_it(tmp_path, renderer):
    dataset = faulty.conversations(tmp_path, 1)
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write(json.dumps(faulty.llava("Only", "text")))
    spoil(dataset.files[0][0], faulty.COLOUR_DAMAGE["undecodable"][0])
    recipe = dataset.recipe | {"format": {"name": "transformers", "always_image": True}}
    (batch,), _ = load(recipe, **renderer)
    assert (ids([batch]), batch.image_grid_thw.tolist()) == ([("data", 0, 1)], [[1, 2, 2]])


def test_past_the_error_budget_the_run_stops_with_the_cause_and_can_go_on_under_a_larger(tmp_path):
    dataset = faulty.conversations(tmp_path, 400)
    faulty.damage(dataset.files, 0, ["cut short"], 0.2)
    tolerant = dataset.recipe | {"error_budget": 0.5}
    whole, batches = load(tolerant)[0], []
    with Loader(dataset.recipe, device="cpu") as loader:
        with pytest.raises(
            DataError, match=r"^41 of .*'data'.*error_budget of 0\.1.*\.jpg: the JPEG is cut short"
        ):
            batches.extend(loader)
        state = loader.state_dict()
    with Loader(tolerant, device="cpu") as loader:
        loader.load_state_dict(state)
        assert_identical(batches + list(loader), whole)
    with pytest.raises(RecipeError, match="error_budget"):
        load(dataset.recipe | {"error_budget": 5})
