import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from dali_mm import DataError, Loader, RecipeError
from dali_mm.preparation.prepare import Preparation
from dali_mm.render import job_files
from tests.support.batches import assert_identical, ids, load, once, view_levels
from tests.support.damage import spoil
from tests.support.far_store import Gate
from tests.support.files import ROOT, llava, photo, save_recipe, write_mix, write_rows, write_scene
from tests.support.markup import element, markup_recipe
from tests.support.videos import write_video


def prepare(folder, recipe, **options):
    """Prepares the recipe and returns the path of the new recipe file."""
    Preparation(folder / "out", **{"shard_bytes": 30_000} | options).run(save_recipe(folder, recipe))
    return folder / "out/recipe.yaml"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("depth", ["keep", "tiff"])
def test_batches_are_those_of_the_raw_files_which_are_no_longer_needed(tmp_path, renderer, depth):
    recipe = write_mix(tmp_path / "raw", epochs=2)
    expected, stats = load(recipe, **renderer)
    prepare(tmp_path, recipe, depth=depth)
    shutil.rmtree(tmp_path / "raw")
    batches, prepared_stats = load((tmp_path / "out").rename(tmp_path / "moved"), **renderer)
    assert_identical(batches, expected)
    assert (prepared_stats["samples"], prepared_stats["skipped"]) == (stats["samples"], {})
    assert len(list((tmp_path / "moved/scans").glob("*.tar"))) == 3


def test_a_state_of_the_raw_files_goes_on_in_the_shards(tmp_path):
    recipe = write_mix(tmp_path)
    recipe["sources"][2] |= {"limit": 7, "subset": "random"}
    recipe["sources"][0] |= {"depth_scale": 500, "depth_kind": "ray", "pose_direction": "world_to_camera"}
    with (
        Loader(recipe, device="cpu") as raw,
        Loader(prepare(tmp_path, recipe, depth="tiff"), device="cpu") as prepared,
    ):
        next(raw)
        prepared.load_state_dict(raw.state_dict())
        assert_identical([next(prepared) for _ in range(3)], [next(raw) for _ in range(3)])


def test_the_graph_decodes_tiff_depth_itself(tmp_path, renderer, monkeypatch):
    recipe = once("scenes", write_scene(tmp_path / "raw"), epochs=4, views={"size": 42, "count": 3})
    expected, _ = load(recipe, **renderer)
    prepared, on_host, read_depth = prepare(tmp_path, recipe, depth="tiff"), [], job_files.read_depth
    monkeypatch.setattr(
        job_files, "read_depth", lambda *given: on_host.append(given[0]) or read_depth(*given)
    )
    assert_identical(load(prepared, **renderer)[0], expected)
    assert len([ref for ref in on_host if ref.blob.name != "a trial"]) == (
        12 if renderer["render"] == "host" else 0
    )


def test_a_view_without_depth_is_still_found_out(tmp_path, renderer):
    depth = np.zeros((48, 64), np.uint16)
    scene = write_scene(write_scene(tmp_path / "raw"), frames=[1, 2, 3], depth=depth)
    depth[17, 22] = 900
    recipe = once(
        "scenes", write_scene(scene, frames=[4], depth=depth), epochs=20, views={"size": 14, "count": 2}
    )
    (expected, stats), (batches, prepared_stats) = (
        load(variant, **renderer) for variant in (recipe, prepare(tmp_path, recipe, depth="tiff"))
    )
    assert_identical(batches, expected)
    assert prepared_stats["skipped"] == stats["skipped"] != {}


@pytest.mark.parametrize("cached", [False, True])
def test_videos_and_lists_of_frames(tmp_path, cached):
    (raw := tmp_path / "raw").mkdir()
    write_video(raw / "a.mp4", 60)
    for number in range(3):
        photo((64, 48), number).save(raw / f"{number}.png")
    texts = [element("a.mp4", "v") + "A", element("0.png<sep>1.png", "fv") + element("gone.png") + "B", "C"]
    chats = [llava("<video>?", "!", video="a.mp4"), llava("<video>?", "!", video=["2.png", "1.png"])]
    rows = write_rows(raw / "rows.jsonl", [{"text": text} for text in texts])
    recipes = {
        "markup": markup_recipe(rows, raw, source={"frame_cache": tmp_path / "frames"} if cached else {}),
        "chat": once("conversations", write_rows(raw / "chat.jsonl", chats), format="transformers"),
    }
    expected = {name: load(recipe) for name, recipe in recipes.items()}
    for name, recipe in recipes.items():
        (tmp_path / name).mkdir()
        prepare(tmp_path / name, recipe)
    shutil.rmtree(raw)
    for name, (batches, stats) in expected.items():
        prepared_batches, prepared_stats = load(tmp_path / name / "out")
        assert_identical(prepared_batches, batches)
        assert (prepared_stats["skipped"], stats["samples"]) == (stats["skipped"], 2 if name == "chat" else 3)


def test_a_largest_side_shrinks_the_files_and_keeps_views_and_cameras(tmp_path, renderer):
    v, u = np.indices((96, 128))
    waves = 128 + 100 * np.sin(np.stack([u / 9, v / 7, (u + v) / 11], -1))  # One pixel of shift: 7 levels.
    picture = Image.fromarray(waves.astype(np.uint8)).resize((256, 192), Image.BICUBIC)
    scene = write_scene(tmp_path / "raw", colour=picture, depth=(1000 + 4 * u + 2 * v).astype(np.uint16))
    recipe = once("scenes", scene, views={"size": 42, "count": 3, "aspect": 0.7})
    (raw,), _ = load(recipe, **renderer)
    (small,), _ = load(prepare(tmp_path, recipe, max_side=64), **renderer)
    with tarfile.open(next((tmp_path / "out/data").glob("*.tar"))) as tar:
        sizes = {Image.open(tar.extractfile(member)).size for member in tar if member.name.endswith(".png")}
        metadata = json.load(tar.extractfile("000000000-000000.json"))
    assert sizes == {(64, 48)}
    assert metadata["depth_intrinsics"][0] == pytest.approx([0.9 * 64, 0, 31.5])
    assert torch.equal(small.packed_intrinsics, raw.packed_intrinsics)
    assert np.abs(view_levels(small) - view_levels(raw)).mean() < 0.5
    assert (small.packed_depths - raw.packed_depths).abs().max() < 0.0121  # Two raw pixels on each axis.


def test_damage_is_named_and_then_skipped_as_it_was(tmp_path):
    recipe = write_mix(tmp_path, epochs=3)
    spoil(tmp_path / "4-0.jpg", lambda data: data[:-9])
    spoil(tmp_path / "scenes/room1/depth/3.png", lambda data: data[:-30])
    (tmp_path / "7-0.jpg").unlink()
    written = Preparation(tmp_path / "out", depth="tiff").run(save_recipe(tmp_path, recipe))
    named = {problem.message.partition(":")[0] for source in written for problem in source.problems}
    assert {os.path.basename(name) for name in named} == {"4-0.jpg", "3.png", "chat.jsonl"}
    (expected, stats), (batches, prepared_stats) = load(tmp_path / "recipe.yaml"), load(tmp_path / "out")
    assert_identical(batches, expected)
    assert prepared_stats["problems"] == stats["problems"]


def test_planning_opens_no_media_and_a_frame_is_one_read_of_many_in_flight(tmp_path, far):
    recipe = once("scenes", write_scene(tmp_path / "raw"), epochs=40, packing={"max_tokens": 200})
    prepare(tmp_path, recipe)
    recipe["sources"][0]["path"] = f"far://{tmp_path}/out/data"
    far.before = gate = Gate(16, lambda path: path.endswith(".tar"))
    with Loader(recipe, device="cpu") as loader:
        assert len(loader) > 10
        assert not [path for path in far.reads if path.endswith(".tar")]
        views = sum(len(batch.packed_depths) for batch in loader)
    assert len([path for path in far.reads if path.endswith(".tar")]) <= views == 80
    assert gate.was_full


def test_shards_are_written_to_an_object_store_and_read_there(tmp_path, bucket):
    recipe, (store, url) = write_mix(tmp_path, epochs=1), bucket
    for kept in (0, 1):
        written = Preparation(f"{url}/out", shard_bytes=10**6).run(save_recipe(tmp_path, recipe))
        assert [source.shards_kept for source in written] == [kept] * 3
    assert_identical(load(yaml.safe_load(store.cat(f"{url}/out/recipe.yaml")))[0], load(recipe)[0])


def test_ranks_share_the_work_and_write_the_same_bytes(tmp_path, monkeypatch):
    recipe = save_recipe(tmp_path, write_mix(tmp_path))
    alone = Preparation(tmp_path / "alone", shard_bytes=9000).run(recipe)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    second = Preparation(tmp_path / "both", shard_bytes=9000).run(recipe)
    with pytest.raises(DataError, match=r"has not finished: shard-000000\.tar is missing"):
        Loader(tmp_path / "both")
    monkeypatch.setenv("RANK", "0")
    first = Preparation(tmp_path / "both", shard_bytes=9000).run(recipe)
    assert [a.rows + b.rows for a, b in zip(first, second, strict=True)] == [source.rows for source in alone]
    assert contents(tmp_path / "both") == contents(tmp_path / "alone")


@pytest.mark.slow
def test_after_a_kill_every_shard_is_whole_and_the_rest_is_written(tmp_path):
    for number in range(4):
        photo((640, 480), number).save(tmp_path / f"{number}.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=f"{n % 4}.jpg") for n in range(150)])
    recipe, out = save_recipe(tmp_path, once("conversations", rows)), tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "dali_mm.cli",
        "prepare",
        recipe,
        out,
        "--max-side=320",
        "--shard-mb=0.1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(out.glob("data/*.index"))) < 2:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    before = {name: data for name, data in contents(out).items() if not name.name.startswith(".")}
    (written,) = Preparation(out, max_side=320).run(recipe)
    assert written.shards > 0
    assert written.shards_kept >= 2
    Preparation(tmp_path / "clean", max_side=320, shard_bytes=100_000).run(recipe)
    assert before.items() < contents(out).items()
    assert contents(out) == contents(tmp_path / "clean")


def test_damage_to_a_shard_is_named_and_can_be_mended(tmp_path):
    recipe = once("scenes", write_scene(tmp_path / "raw"), views={"size": 28, "count": 6}, on_error="raise")
    prepared, tar = prepare(tmp_path, recipe), tmp_path / "out/data/shard-000000.tar"
    spoil(tar, lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:])
    with pytest.raises(DataError, match=r"shard-000000\.tar: .*0\.jpg, at byte 512, fails its CRC"):
        load(prepared)
    for path, message in ((tar, "it has .* bytes, not"), (tar.with_suffix(".index"), "the index is damaged")):
        spoil(path, lambda data: data[:-1])
        with pytest.raises(DataError, match=f"{path.name}: {message}"):
            load(prepared)
        assert_identical(load(prepare(tmp_path, recipe))[0], load(recipe)[0])


def test_what_would_mix_two_preparations_or_lose_a_file_is_refused(tmp_path):
    recipe = once("scenes", write_scene(tmp_path / "raw"))
    prepared = prepare(tmp_path, recipe)
    with pytest.raises(RecipeError, match="prepared earlier with different max_side"):
        prepare(tmp_path, recipe, max_side=32)
    with pytest.raises(RecipeError, match=r"recipe\.yaml exists and was not written by"):
        Preparation(tmp_path).run(tmp_path / "recipe.yaml")
    with pytest.raises(RecipeError, match=r"depth_scale: .* was prepared with None"):
        load(once("scenes", prepared.parent / "data", {"depth_scale": 5000}))
    manifest = prepared.parent / "data/prepared.json"
    manifest.write_text(manifest.read_text().replace('"version":3', '"version":4'))
    with pytest.raises(DataError, match="format version is 4"):
        load(prepared)


def test_no_name_leads_out_of_the_folder(tmp_path):
    (tmp_path / "a").mkdir()
    recipe = once("scenes", write_scene(tmp_path / "a/raw"), {"name": "../../up"})
    assert ids(load(prepare(tmp_path / "a", recipe))[0]) == [("../../up", 0, 0)]
    assert {path.name for path in (*tmp_path.iterdir(), *(tmp_path / "a/out").iterdir())} == {
        "a",
        "_up",
        "recipe.yaml",
    }


def test_shards_of_version_1_open(renderer):
    (batch,), stats = load(ROOT / "tests/fixtures/prepared-v1", **renderer)
    assert (sorted(ids([batch])), stats["skipped"]) == (
        [("chat", 0, 0), ("chat", 0, 2), ("scans", 0, 0)],
        {"missing_file": 1},
    )
    assert sorted(batch.packed_extrinsics[:, 0, 3].tolist()) == [0, 1]
    assert set(batch.packed_depths.unique().tolist()) == {1.5}
    assert np.abs(view_levels(batch) - (200, 100, 50)).max() < 0.01
    assert len(batch.packed_image_grid_thw) == 3


def test_it_does_not_go_on_from_other_files_of_the_same_names(tmp_path):
    for name in ("first", "second"):
        write_scene(tmp_path / name / "room")
    prepare(tmp_path, once("scenes", tmp_path / "first"))
    with pytest.raises(RecipeError, match="prepared earlier with different raw files"):
        prepare(tmp_path, once("scenes", tmp_path / "second"))


def test_it_does_not_go_on_after_an_edit_that_keeps_the_size(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?" * 3000, f"row {row}") for row in range(200)])
    prepare(tmp_path, once("conversations", rows), shard_bytes=10**7)
    spoil(rows, lambda data: data.replace(b"row 100", b"ROW 100"))
    with pytest.raises(RecipeError, match="prepared earlier with different raw files"):
        prepare(tmp_path, once("conversations", rows))


def test_a_wrong_media_root_writes_nothing(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="elsewhere.jpg")] * 40)
    with pytest.raises(DataError, match=r"rows that were tried are damaged.*is media_root right"):
        prepare(tmp_path, once("conversations", rows))
    assert not (tmp_path / "out").exists()


def test_a_copy_with_a_shard_twice_or_without_its_manifest_does_not_load(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", f"{row}") for row in range(4)])
    recipe, folder = prepare(tmp_path, once("conversations", rows), shard_bytes=2100), tmp_path / "out/data"
    for suffix in ("tar", "index"):
        shutil.copy(folder / f"shard-000000.{suffix}", folder / f"shard-000001.{suffix}")
    with pytest.raises(DataError, match=r"000001\.index: .*another shard's"):
        load(recipe)
    (folder / "prepared.json").unlink()
    with pytest.raises(DataError, match=r"not their prepared\.json"):
        load(recipe)
