"""What a row holds and the loader does not use is reported by training and by the commands."""

import json

import pytest
import yaml

from tests.support.batches import load, once
from tests.support.files import llava, photo, save_recipe, write_rows
from tests.support.models import needs_new_transformers


@pytest.fixture
def rows(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [llava("?", "!")] * 2 + [llava("?", "!") | {"photo": "by a friend"}] * 5
    )


def test_training_warns_once_and_stats_counts(rows, caplog):
    _, stats = load(once("conversations", rows, shuffle=False))
    (notice,) = stats["notices"]
    assert (notice["source"], notice["row"], notice["samples"]) == ("data", 2, 5)
    assert sum("photo" in message for message in caplog.messages) == 1


def test_a_key_of_its_own_in_each_row_does_not_flood(tmp_path, caplog):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!") | {f"key{row}": "a"} for row in range(200)])
    notices = load(once("conversations", rows))[1]["notices"]
    assert (len(notices), notices[-1]["samples"]) == (51, 150)


def test_init_check_and_stats_list_it(command, rows, tmp_path):
    assert "photo" in command("init", rows, "-o", tmp_path / "new.yaml")[1]
    assert "photo" in (tmp_path / "new.yaml").read_text()
    recipe = save_recipe(tmp_path, once("conversations", rows))
    status, out, _ = command("check", recipe)
    assert (status, "photo" in out, "No damaged or misread data" in out) == (0, True, False)
    assert json.loads(command("check", recipe, "--json")[1])["sources"]["data"]["notices"][0]["samples"] == 5
    assert "photo" in command("stats", recipe)[1]


@needs_new_transformers
def test_init_for_a_model_writes_a_recipe_whose_batches_train(command, checkpoints, tmp_path):
    from tests.support.models import tiny_model

    photo((90, 60)).save(tmp_path / "a.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "! " * 1500, image="a.jpg"), llava("?", "!")])
    out = tmp_path / "recipe.yaml"
    assert command("init", rows, "--model", checkpoints["qwen3_vl"], "-o", out)[0] == 0
    assert yaml.safe_load(out.read_text())["packing"]["max_tokens"] == 4096
    (batch,), stats = load(out, 1)
    assert stats["skipped"] == {}
    assert tiny_model(checkpoints["qwen3_vl"])(**batch).loss.isfinite()
    status, _, err = command("init", rows, "--model", tmp_path / "gone", "-o", out, "--force")
    assert (status, "no such folder" in err) == (2, True)
