"""The default budget of ``format: transformers``, and the room that blank pictures take on several ranks."""

import json

import pytest

from dali_mm import Loader
from dali_mm.util import versions
from tests.support.batches import ids, load
from tests.support.families import edit_json, write_model
from tests.support.files import ROOT, llava, photo, write_rows
from tests.support.models import packed_recipe


def with_context(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in config["text_config"].items() if key != "max_position_embeddings"}
    edit_json(
        folder / "config.json", text_config=text | ({"max_position_embeddings": tokens} if tokens else {})
    )
    return folder


def test_a_sequence_has_4096_tokens_by_default(tmp_path):
    rows = write_rows(tmp_path / "rows.json", [llava("?" * (50 + row), "!") for row in range(200)])
    batches, _ = load(packed_recipe(rows, "bytes"))
    assert 4080 < max(batch.input_ids.numel() for batch in batches) <= 4096


@pytest.mark.parametrize(("saved", "context"), [(600, 600), (None, 2048)], ids=["saved", "Llama's default"])
@pytest.mark.parametrize("packing", [{}, {"max_tokens": 9000}])
def test_no_sample_is_longer_than_the_models_context(tmp_path, saved, context, packing):
    rows = [llava("?" * length, "!") for length in (context - 100, context - 100, context)]
    model = with_context(write_model(tmp_path, "llava"), saved)
    recipe = packed_recipe(write_rows(tmp_path / "rows.json", rows), model, packing=packing)
    (batch,), stats = load(recipe)
    assert (len(batch.samples), stats["skipped"]) == (2, {"too_long": 1})
    assert f"the limit is {context}" in stats["problems"][0]
    recipe["packing"] = packing | {"max_sample_tokens": 4000}  # For a model whose RoPE is stretched.
    assert load(recipe)[1]["samples"] == 3


def test_a_run_from_before_the_smaller_default_keeps_its_long_rows():
    """The fixture's state has rows of up to 9,000 tokens ahead of it, and its recipe sets no budget."""
    saved = json.loads((ROOT / "tests/fixtures/state-v2-default-budget.json").read_text())
    state, rows = saved["state"], [llava("?" * length, "!") for length in saved["lengths"]]
    for expected in saved["batches"]:  # Each batch is made by a new loader, from the state of the last.
        with Loader(packed_recipe(rows, "bytes"), device="cpu") as loader:
            assert loader.load_state_dict(state) == []
            assert [sample.row for sample in next(loader).samples] == expected
            state = json.loads(json.dumps(loader.state_dict()))
    assert state == json.loads((ROOT / "tests/fixtures/state-v3.json").read_text()) | {"window": []}


@pytest.mark.parametrize("strategy", ["tight", "balanced", "padded"])
@pytest.mark.parametrize("family", ["llava", "llava_onevision"])
def test_blank_media_on_several_ranks_stay_within_the_budget_and_cost_no_row(tmp_path, family, strategy):
    photo((60, 50)).save(tmp_path / "a.png")
    rows = [
        llava("?" * (row * 7 % 90), "!", **{"image": "a.png"} if row % 9 == 0 else {}) for row in range(90)
    ]
    packing = {"max_tokens": 300, "strategy": strategy}
    recipe = packed_recipe(
        write_rows(tmp_path / "rows.json", rows), write_model(tmp_path, family), packing=packing
    )
    batches = []
    for rank in range(2):
        with Loader(recipe, device="cpu", rank=rank, world_size=2) as loader:
            length, own = len(loader), list(loader)
        assert length == len(own)
        batches += own
    assert sorted(row for *_, row in ids(batches)) == list(range(90))
    assert all("pixel_values" in batch for batch in batches)
    assert max(batch.input_ids.numel() for batch in batches) <= 300


def test_a_sample_that_leaves_no_room_for_a_blank_picture_is_still_trained_on(tmp_path):
    recipe = packed_recipe([llava("?" * 100, "!")] * 4, "bytes")
    recipe["packing"] = {"max_tokens": load(recipe)[1]["tokens"] // 4}
    batches, stats = load(recipe, rank=0, world_size=2)
    assert (stats["samples"], ["pixel_values" in batch for batch in batches]) == (2, [True, True])
    recipe["format"] = {"name": "transformers", "always_image": False}
    assert not any("pixel_values" in batch for batch in load(recipe, rank=0, world_size=2)[0])


@pytest.mark.parametrize(
    ("version", "has_borders"), [("5.8.1", True), ("5.9", False), ("5.18.2", False), ("5.19", True)]
)
def test_qwen_gets_no_borders_where_its_vision_tower_would_get_them_twice(monkeypatch, version, has_borders):
    monkeypatch.setattr(versions.metadata, "version", lambda name: version)
    recipe = packed_recipe([llava("?" * 50, "!")] * 4, "bytes", packing={"max_tokens": 300, "rows": 2})
    (batch,), _ = load(recipe)
    assert ("cu_seq_lens_q" in batch, len(batch.input_ids)) == (has_borders, 2 if has_borders else 1)
