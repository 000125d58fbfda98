import json
import sys

import pytest
import torch

from dali_mm.render.host import renderer as host
from dali_mm.sources.kinds import KINDS
from tests.support.batches import once
from tests.support.files import llava, qa_row, save_recipe, write_recipe, write_rows, write_scene


def test_run_shows_progress_and_a_summary(tmp_path, command):
    status, out, err = command("run", write_recipe(tmp_path), "--steps", 3)
    assert status == 0
    assert "3/3" in err
    assert all(
        words in out for words in ("3 batches", "fill", "frames/s", "[red]chat[/blue]", "skipped: nothing")
    )


def test_run_reads_a_finite_recipe_to_its_end_and_names_what_it_skips(tmp_path, command):
    recipe = write_recipe(tmp_path, epochs=1)
    (tmp_path / "4-0.jpg").write_bytes(b"")
    status, out, err = command("run", recipe, "--json")
    assert (status, json.loads(out)["samples"], json.loads(out)["skipped"]) == (0, 27, {"bad_file": 1})
    assert "4-0.jpg: the file is empty" in err


def test_errors_are_one_line_with_a_status(tmp_path, command):
    status, _, err = command("run", tmp_path / "gone.yaml")
    assert (status, err) == (
        2,
        f"error: {tmp_path}/gone.yaml: cannot read the recipe: No such file or directory\n",
    )
    recipe = write_recipe(tmp_path, epochs=1, on_error="raise")
    (tmp_path / "4-0.jpg").unlink()
    status, _, err = command("run", recipe)
    assert status == 1
    assert "4-0.jpg: no such file" in err


def test_the_demo_does_not_write_among_other_files(tmp_path, command):
    (tmp_path / "recipe.yaml").write_text("mine")
    assert command("demo", "--out", tmp_path)[0] == 2
    assert (tmp_path / "recipe.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["demo", "init", "check", "stats", "preview", "run", "prepare", "doctor"])
def test_each_command_has_help(command, name):
    status, out, _ = command(name, "--help")
    assert status == 0
    assert ("--out" if name == "demo" else "--json") in out


def test_the_doctor_compares_the_renderers_and_says_why_there_is_no_gpu(command):
    status, out, _ = command("doctor", "--json")
    report = json.loads(out)
    assert (status, report["renderers_agree"], report["versions"]["torch"]) == (
        0,
        True,
        torch.__version__.split("+")[0],
    )
    assert 0 < report["differences"]["colour_levels"] < 1
    assert len(report["milliseconds_per_image"]) == 5
    assert report["libraries"] == {"nvjpeg": "loads", "nvtiff": "loads", "nvcomp": "loads"}
    assert report["differences"]["depth"] == 0
    assert 0 < report["differences"]["picture_levels"] < 1
    assert report["gpu"] if torch.cuda.is_available() else report["why_no_gpu"]


def test_the_doctor_fails_when_a_renderer_is_wrong(command, monkeypatch):
    right = host.finish_view
    monkeypatch.setattr(host, "finish_view", lambda planes, *rest: right(planes[::-1].copy(), *rest))
    status, out, _ = command("doctor")
    assert (status, "DISAGREE" in out) == (1, True)


def test_a_run_that_skips_every_row_fails(tmp_path, command):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("long " * 50, "!")] * 3)
    status, _, error = command(
        "run", save_recipe(tmp_path, once("conversations", rows, packing={"max_tokens": 99}))
    )
    assert (status, "the limit is 99" in error) == (1, True)


def test_a_source_of_ones_own_is_prepared_and_run(tmp_path, command, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    room = write_scene(tmp_path / "room")
    own = qa_row(room, range(3))
    row = {"name": "room", "colours": own["image_list"], "depths": own["depth_list"], "poses": own["poses"]}
    row["intrinsics"] = own["depth_intrinsic"]
    module = tmp_path / "my_rooms.py"
    module.write_text(
        f"import dali_mm\ndali_mm.register_source('rooms', form='scenes')(lambda path: [{row}])"
    )
    recipe = save_recipe(tmp_path, once("rooms", room))
    status, _, err = command("run", recipe)
    assert (status, "--import" in err) == (2, True)
    assert command("--import", "no_such_module", "run", recipe)[0] == 2
    try:
        assert command("--import", module, "prepare", recipe, tmp_path / "out")[0] == 0
        for place in (recipe, tmp_path / "out"):
            assert json.loads(command("--import", module, "run", place, "--json")[1])["views"] == 2
    finally:
        KINDS.pop("rooms", None)
