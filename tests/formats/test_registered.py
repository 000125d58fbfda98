"""The example's format, which knows only the public names, and the rules that hold for every format."""

import json
import logging
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from dali_mm import DataError, Loader, RecipeError, register_format, viz
from dali_mm.formats import Capacity, Format, PictureSegment, TextSegment, resized
from dali_mm.formats.registry import FORMATS
from dali_mm.viz.pixels import pictures_of
from tests.support.batches import IMAGENET, load
from tests.support.files import ROOT, llava, photo, write_mix, write_rows
from tests.support.spatial import assert_group_is_true, put_room
from tests.support.videos import write_video

EXAMPLE = ROOT / "examples/fuyu_format.py"


@pytest.fixture(autouse=True)
def example_format():
    known = dict(FORMATS)
    runpy.run_path(str(EXAMPLE))
    yield
    FORMATS.clear()
    FORMATS.update(known)


@pytest.fixture
def recipe(tmp_path):
    rows = []
    for row in range(24):
        photo((100 + 17 * row, 150), row).save(tmp_path / f"{row}.png")
        has_picture = row % 4 != 0
        fields = {"image": f"{row}.png"} if has_picture else {}
        rows.append(llava("<image>What?" if has_picture else "<|patch|>?", f"Answer {row}", **fields))
    path = write_rows(tmp_path / "rows.jsonl", rows)
    sources = [{"kind": "conversations", "path": path}]
    return {
        "tokenizer": "bytes",
        "format": "fuyu",
        "packing": {"max_tokens": 200, "rows": 2},
        "epochs": 1,
        "sources": sources,
    }


def test_the_example_is_under_100_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 100


def test_every_row_is_packed_once_with_the_pixels_that_pillow_gives(recipe, renderer, tmp_path):
    batches, _ = load(recipe, **renderer)
    assert sorted(sample.row for batch in batches for sample in batch.samples) == list(range(24))
    assert max(batch.sample_ids.max() for batch in batches) >= 2
    for batch in batches:
        expected = []
        for row in (sample.row for sample in batch.samples if sample.row % 4):
            picture = Image.open(tmp_path / f"{row}.png")
            scale = min(1, 360 / picture.width)
            columns, rows = (int(np.ceil(side * scale / 30)) for side in picture.size)
            levels = np.asarray(picture.resize((30 * columns, 30 * rows), Image.BICUBIC), float)
            expected.append(
                levels.reshape(rows, 30, columns, 30, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 2700)
            )
        patch_id = 260  # It follows the 256 bytes and ChatML's four control tokens.
        assert (batch.input_ids == patch_id).sum() == sum(map(len, expected))
        if expected:
            levels = (batch.pixel_values.cpu().numpy() * 0.5 + 0.5) * 255
            assert np.abs(levels - np.concatenate(expected)).mean() < 1
        answers = bytes(label for label in batch.labels.flatten().tolist() if 0 <= label < 256).decode()
        assert answers == "".join(f"Answer {sample.row}" for sample in batch.samples)


def test_a_resumed_run_gives_the_same_batches_and_other_options_are_refused(recipe):
    recipe |= {"epochs": None}
    with Loader(recipe, device="cpu") as loader:
        for _ in range(3):
            next(loader)
        state = json.loads(json.dumps(loader.state_dict()))
        expected = [next(loader) for _ in range(6)]
    with Loader(recipe, device="cpu") as loader:
        loader.load_state_dict(state)
        for batch in expected:
            torch.testing.assert_close(dict(next(loader)), dict(batch), rtol=0, atol=0)
    recipe |= {"format": {"name": "fuyu", "max_side": 60}}
    with Loader(recipe, device="cpu") as loader, pytest.raises(RecipeError, match="max_side"):
        loader.load_state_dict(state)


def test_a_preview_reads_its_pictures_and_text_back(recipe, tmp_path):
    (batch,), _ = load(recipe, 1)
    pictures = list(pictures_of(batch))
    assert [sample for sample, _, _ in pictures] == [sample for sample in batch.samples if sample.row % 4]
    for sample, _, pixels in pictures:
        expected = Image.open(tmp_path / f"{sample.row}.png").resize(pixels.shape[1::-1])
        assert np.abs(pixels - np.asarray(expected, float)).mean() < 2
    for sample, group in zip(batch.samples, viz.text(batch).groups, strict=True):
        assert "".join(run.text for run in group.runs if run.styles == ("loss",)) == f"Answer {sample.row}"


@pytest.mark.slow
def test_the_command_in_the_example_writes_a_page(demo, tmp_path):
    (tmp_path / "dali-mm-demo").symlink_to(demo[0] / "dali-mm-demo")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (command,) = (line.split() for line in EXAMPLE.read_text().splitlines() if "--import" in line)
    subprocess.run([sys.executable, "-m", "dali_mm.cli", *command[1:]], cwd=tmp_path, check=True)
    (page,) = tmp_path.glob("**/*.html")
    assert all(title in page.read_text() for title in ("Packed sequence", "Pictures", "Decoded text"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"images": {"max_pixels": 10**5}}, "images.max_pixels: format 'fuyu' has no use for it"),
        ({"packing": {"too_long": "shrink"}}, "packing.too_long: format 'fuyu' has no use for it"),
        ({"format": {"name": "fuyu", "max_size": 90}}, "max_size.*max_side"),
        ({"format": "fuju"}, "unknown format 'fuju'.*'fuyu'"),
        ({"tokenizer": "bytes", "sources": [{"kind": "dummy"}]}, r"sources\[0\] is of kind 'dummy'"),
    ],
)
def test_what_a_format_does_not_declare_is_refused(recipe, settings, message):
    with pytest.raises(RecipeError, match=message):
        Loader(recipe | settings, device="cpu")


def test_mistakes_in_registering_are_named(recipe):
    with pytest.raises(RecipeError, match="built-in"):
        register_format("g2vlm")
    with pytest.raises(RecipeError, match="subclass"):
        register_format("mine")(dict)

    @register_format("mine")
    class WithoutCapacity(Format):
        def lay_out(self, sample, context):
            return [TextSegment((1, 2))]

        def collate(self, sequences, pixels, device):
            return {"count": sum(map(len, sequences))}

    recipe |= {"format": "mine", "packing": {}}
    with pytest.raises(RecipeError, match=r"set self\.capacity"):
        Loader(recipe, device="cpu")
    WithoutCapacity.capacity = Capacity(max_tokens=16, max_sample_tokens=16)
    assert [batch["count"] for batch in load(recipe)[0]] == [8, 8, 8]


def test_it_evaluates_and_gives_ranks_equally_many_batches(recipe):
    recipe["sources"][0]["holdout"] = 5
    trained, held_out = (
        {sample.row for batch in load(recipe, mode=mode)[0] for sample in batch.samples}
        for mode in ("train", "eval")
    )
    assert (len(held_out), trained | held_out, trained & held_out) == (5, set(range(24)), set())
    ranks = [load(recipe, mode="eval", rank=rank, world_size=6)[0] for rank in range(6)]
    assert [len(batches) for batches in ranks] == [1] * 6
    (filler,) = (batch for (batch,) in ranks if batch.is_filler)
    assert (filler.labels >= 0).any()


def picture(image, side=28, patch=14, **settings):
    return PictureSegment((1,), (resized(image, side, side, patch=patch, **settings),))


@pytest.mark.parametrize(
    ("lay_out", "error", "message"),
    [
        (lambda image: None, RecipeError, "must return a list of segments"),
        (lambda image: [(1, 2)], RecipeError, "not a TextSegment"),
        (lambda image: [TextSegment("words")], RecipeError, "ids are a string"),
        (lambda image: [TextSegment((1, 2, 3), (2, 3))], RecipeError, "3 ids and 2 labels"),
        (lambda image: [PictureSegment((1,), (image,))], RecipeError, "renders are not"),
        (lambda image: [picture(image), picture(image, patch=28)], RecipeError, "two sizes of patch"),
        (lambda image: [picture(image, side=28.0)], RecipeError, "must be integers"),
        (lambda image: [picture(image, side=30)], RecipeError, "multiples of the patch"),
        (lambda image: [picture(image, mean=0.5)], RecipeError, "three numbers"),
        (lambda image: [], DataError, "without any token"),
    ],
)
def test_mistakes_in_laying_out_are_named(recipe, tmp_path, lay_out, error, message):
    @register_format("mine")
    class Mistaken(FORMATS["fuyu"].__base__):
        def lay_out(self, sample, context):
            return lay_out(sample.turns[0].parts[0])

    write_rows(tmp_path / "rows.jsonl", [llava("<image>?", "!", image="0.png")])
    with pytest.raises(error, match=message):
        load(recipe | {"format": "mine", "epochs": None}, 1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"uses": "packing"}, "must be a tuple of keys"),
        ({"uses": ("packing.row",)}, "'packing.row'.*'packing.rows'"),
        ({"collate": lambda *_: None}, "collate must return a dict"),
    ],
)
def test_other_mistakes_in_a_format_are_named(recipe, members, message):
    register_format("mine")(type("Mistaken", (FORMATS["fuyu"].__base__,), members))
    with pytest.raises(RecipeError, match=message):
        load(recipe | {"format": "mine"}, 1)


def test_an_output_that_g2vlm_never_has_cannot_be_omitted_silently(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "dali_mm"):
        Loader(write_mix(tmp_path, outputs={"omit": ["cam_points"]}), device="cpu").close()
    assert "outputs.omit.cam_points: format 'g2vlm' has no use for it" in caplog.text


def test_a_section_that_the_format_ignores_does_not_block_a_resume(tmp_path):
    recipe = write_mix(tmp_path, format="views", packing={})
    recipe["sources"] = recipe["sources"][:1]
    with Loader(recipe | {"images": {"max_pixels": 10**5}}, device="cpu") as loader:
        next(loader)
        state, expected = loader.state_dict(), next(loader)
    with Loader(recipe, device="cpu") as loader:
        loader.load_state_dict(state)
        assert torch.equal(next(loader).images, expected.images)


def test_the_example_for_scenes_and_video(tmp_path, renderer):
    example = ROOT / "examples/spatial_format.py"
    assert len(example.read_text().splitlines()) < 100
    runpy.run_path(str(example))
    truth = put_room(tmp_path / "room", 4)
    write_video(tmp_path / "a.mp4", 20)
    rows = write_rows(
        tmp_path / "rows.json", [llava("<video>?", "!", video="a.mp4"), llava("?", "!", scene_id="room")]
    )
    sources = [
        {"kind": "scenes", "path": tmp_path / "room"},
        {"kind": "conversations", "path": rows, "scenes_from": tmp_path / "room"},
    ]
    views = {"size": 112, "count": 4, "aspect": 1, "sampler": "even", "framing": "centre"}
    recipe = {
        "format": "spatial",
        "tokenizer": "bytes",
        "epochs": 1,
        "colour": None,
        "views": views,
        "sources": sources,
    }
    (batch,), _ = load(recipe, **renderer)
    mean, std = torch.tensor(IMAGENET, dtype=torch.float32)[..., None, None]
    for first in (0, 4):
        group = {
            key: batch[key][first : first + 4] for key in ("depth", "mask", "points", "poses", "intrinsics")
        }
        assert_group_is_true(group | {"images": batch.views[first : first + 4] * std + mean}, truth)
    assert batch.pixel_values.shape == (8 * 16, 3 * 56 * 56)
    assert b"1.5s" in bytes(id_ for id_ in batch.input_ids[0].tolist() if id_ < 256)
    with pytest.raises(RecipeError, match="multiple of 28"):
        load(recipe | {"views": {"size": 98}})
