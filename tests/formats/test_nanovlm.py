import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional
from transformers import AutoTokenizer

from dali_mm import Loader, RecipeError
from dali_mm.formats.common.pictures import budget_size, tiled_size
from dali_mm.geometry.camera import Size
from tests.support.batches import assert_identical, assert_resumes, ids, load, once
from tests.support.files import golden_cases, llava, photo, write_rows

SMALL = {"tile": 32, "max_side": 96, "tokens_per_tile": 2}


def row(*pairs, images=(), **fields):
    return {
        "texts": [{"user": user, "assistant": answer} for user, answer in pairs],
        "images": list(images),
        **fields,
    }


def recipe_of(rows, format_=SMALL, source=None, **settings):
    return once("conversations", rows, source, format={"name": "nanovlm", **format_}, **settings)


def only_sample(recipe, **arguments):
    """The batch, and the text of its one sample without the separator."""
    with Loader(recipe, **{"device": "cpu"} | arguments) as loader:
        (batch,) = (batch.to("cpu") for batch in loader)
    return batch, loader.tokenizer.decode(batch.input_ids[batch.attention_mask == 1])


@pytest.mark.golden
@pytest.mark.parametrize("case", golden_cases("knapsack.json", "tile_cases"))
def test_tile_counts(case):
    size, always = Size(case["width"], case["height"]), case["resize_to_max_side_len"]
    assert (
        list(tiled_size(size, case["tile"], case["max_side"], always_max_side=always)[::-1])
        == case["resized"]
    )
    format_ = {"tile": case["tile"], "max_side": case["max_side"], "always_max_side": always}
    batch, text = only_sample(recipe_of([row(("", "!"), images=[Image.new("RGB", size)])], format_))
    assert batch.images[0][0].shape == (case["n_tiles"], 3, case["tile"], case["tile"])
    assert int((batch.input_ids >= 260).sum()) == case["n_tokens"]
    rows, columns = case["grid"]
    assert text.count("<row_") == rows * columns * (rows * columns > 1)
    assert rows * columns == 1 or f"<row_{rows}_col_{columns}>" in text


@pytest.mark.golden
@pytest.mark.parametrize("case", golden_cases("knapsack.json", "image_strings"))
def test_image_strings(case):
    images = [Image.new("RGB", (8 * columns, 8 * rows)) for rows, columns in case["grids"]]
    format_ = {
        "tile": 8,
        "max_side": 64,
        "always_max_side": False,
        "tokens_per_tile": case["tokens_per_tile"],
    }
    _, text = only_sample(
        recipe_of([row(("?", "!"), images=images)], format_ | {"thumbnail": case["global_token"]})
    )
    assert text.startswith(f"<|im_start|>user\n{case['expect']}?<|im_end|>")


@pytest.mark.golden
@pytest.mark.parametrize("case", golden_cases("knapsack.json", "patch_budget_cases"))
def test_patch_budgets(case):
    size = Size(case["width"], case["height"])
    assert list(budget_size(size, case["patch"], case["budget"])[::-1]) == case["resized"]
    format_ = {"arrangement": "patches", "patch": case["patch"], "patch_budget": case["budget"]}
    _, text = only_sample(recipe_of([row(("?", "!"), images=[Image.new("RGB", size)])], format_))
    assert text.count("<|image|>") == case["n_tokens"]


@pytest.mark.golden
@pytest.mark.parametrize("case", golden_cases("knapsack.json", "conversation_cases"))
def test_conversations(case):
    try:
        words = AutoTokenizer.from_pretrained(case["tokenizer"])
    except OSError:
        pytest.skip(f"{case['tokenizer']} cannot be downloaded")
    format_ = {key: case[key] for key in ("tile", "max_side", "tokens_per_tile")}
    format_["always_max_side"] = case["resize_to_max_side_len"]
    fields = {key: value for key, value in case.items() if key.endswith("_ratings") or key == "texts"}
    least = {
        key.removesuffix("_min_rating"): value for key, value in case.items() if key.endswith("_min_rating")
    }
    rows = [fields | {"images": [Image.new("RGB", size[::-1]) for size in case["image_sizes_hw"]]}]
    recipe = recipe_of(rows, format_, {"min_ratings": least}, tokenizer=words)
    batch, text = only_sample(recipe)
    real = batch.attention_mask == 1
    assert (text, batch.input_ids[real].tolist(), batch.labels[real].tolist()) == (
        case["text"],
        case["input_ids"],
        case["labels"],
    )
    assert [list(image.shape) for image in batch.images[0]] == case["image_shapes"]
    with Loader(recipe) as loader:
        assert case["added_token_ids"].items() <= loader.tokenizer.specials.items()


def test_sizes_that_floats_get_wrong():
    assert tiled_size(Size(364, 273), 512, 2048, always_max_side=True) == (2048, 1536)
    assert tiled_size(Size(1100, 1100), 512, 2048, always_max_side=False) == (1536, 1536)


@pytest.mark.parametrize("size", [(40, 30), (100, 75), (160, 120), (700, 333)])
def test_tiles_and_thumbnail_are_pillows_and_torchvisions(renderer, size):
    image = photo(size)
    batch, _ = only_sample(
        recipe_of([row(("?", "!"), images=[image])], {"tile": 128, "max_side": 512}), **renderer
    )
    whole = functional.to_tensor(image.resize((512, 256 if size[0] == 700 else 384), Image.BICUBIC))
    tiles = whole.unfold(1, 128, 128).unfold(2, 128, 128).permute(1, 2, 0, 3, 4).flatten(0, 1)
    errors = 255 * (batch.images[0][0] - torch.cat([functional.resize(whole, [128, 128])[None], tiles])).abs()
    assert errors.mean((1, 2, 3)).max() < 1


def test_patches_their_order_and_their_positions(renderer):
    image = photo((100, 60))
    format_ = {"arrangement": "patches", "patch": 12, "patch_budget": 20}
    batch, _ = only_sample(recipe_of([row(("?", "!"), images=[image])], format_), **renderer)
    ((patches,),), ((positions,),) = batch.images, batch.model_patch_positions
    assert positions.tolist() == [[x, y] for y in range(3) for x in range(5)] + [[-1, -1]] * 5
    whole = np.asarray(image.resize((60, 36), Image.BICUBIC))
    expected = [whole[12 * y : 12 * y + 12, 12 * x : 12 * x + 12].ravel() for x, y in positions[:15].tolist()]
    assert np.abs(255 * patches[:15].numpy() - expected).mean() < 1
    assert (patches.shape, patches[15:].any()) == ((20, 432), False)


def many_rows(count=30):
    return [
        row(("?" * index, f"#{index}#"), images=[photo((30 + index, 40), index)] * (index % 4))
        for index in range(count)
    ]


def test_rows_are_left_padded_and_keep_both_limits_and_their_borders():
    batches, stats = load(recipe_of(many_rows(), packing={"max_tokens": 400, "rows": 2, "max_images": 5}))
    assert sorted(number for _, _, number in ids(batches)) == list(range(30))
    for batch in batches:
        numbers = iter(sample.row for sample in batch.samples)
        for at, images in enumerate(batch.images):
            tokens, labels, mask, owners, positions = (
                batch[key][at]
                for key in ("input_ids", "labels", "attention_mask", "sample_ids", "position_ids")
            )
            assert (len(tokens), owners.tolist()) == (400, sorted(owners.tolist()))
            assert {(257, -100, 0)} >= set(
                zip(*(one[owners < 0].tolist() for one in (tokens, labels, mask)), strict=True)
            )
            assert len(images) <= 5
            assert int((tokens == 260).sum()) == 2 * sum(map(len, images))
            for owner in range(owners.max() + 1):
                own = owners == owner
                assert positions[own].tolist() == list(range(own.sum()))
                assert mask[own].tolist() == [1] * (own.sum() - 1) + [0]
                assert labels[own & (labels != -100)].tolist() == [*f"#{next(numbers)}#".encode(), 257, 10]
            assert torch.equal(labels[:-1][labels[:-1] != -100], tokens[1:][labels[:-1] != -100])
    assert stats["skipped"] == {}


def test_rows_are_left_out_by_reason_before_any_pixel_is_read(tmp_path):
    picture = photo((8, 8))
    rows = [
        row(("a", "b"), images=["gone.jpg"], formatting_ratings=[0]),
        row(("a", "b"), images=[picture] * 5),
        row(("a" * 500, "b")),
        row(("a", "b"), ("c<|image|>", "d"), images=[picture], visual_dependency_ratings=[2, None]),
        {"texts": ["a"]},
    ]
    recipe = recipe_of(rows, source={"min_ratings": {"visual_dependency": 3}}, packing={"max_tokens": 400})
    assert load(recipe)[1]["skipped"] == {"filtered": 1, "too_many_images": 1, "too_long": 1, "bad_row": 1}
    assert only_sample(recipe)[1].endswith("<|image|>c<|im_end|>\n<|im_start|>assistant\nd<|im_end|>\n")
    shrunk = recipe_of(
        [row(("a", "b"), images=[picture] * 4)], packing={"max_tokens": 120, "too_long": "shrink"}
    )
    assert [len(tiles) for tiles in only_sample(shrunk)[0].images[0]] == [1] * 4


def test_always_image_and_fillers_give_a_blank_tile():
    recipe = recipe_of(
        [llava("?", "!")], SMALL | {"always_image": True}, packing={"max_tokens": 50}, fillers="blank"
    )
    (real,), (filler,) = (load(recipe, rank=rank, world_size=2)[0] for rank in (0, 1))
    for batch in (real, filler):
        assert (batch.input_ids.shape, int((batch.input_ids == 260).sum())) == ((1, 50), 2)
        assert torch.equal(batch.images[0][0], torch.zeros(1, 3, 32, 32))
    assert (real.labels != -100).sum() == 3
    assert (filler.labels == -100).all()


def test_parquet_here_or_remote_and_a_dataset_object_give_the_same(tmp_path, bucket, renderer):
    def encoded(image):
        image.save(file := io.BytesIO(), "JPEG")
        return {"bytes": file.getvalue(), "path": None}

    rows = [one | {"images": list(map(encoded, one["images"]))} for one in many_rows(12)]
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    store, url = bucket
    store.put_file(str(tmp_path / "rows.parquet"), f"{url}/data/rows.parquet")
    expected, _ = load(recipe_of(rows, shuffle=False), **renderer)
    for source in (
        dataset,
        tmp_path / "rows.parquet",
        tmp_path / "saved",
        f"{url}/data/rows.parquet",
        f"{url}/data",
    ):
        assert_identical(load(recipe_of(source, shuffle=False), **renderer)[0], expected)
    (batch,), _ = load(recipe_of(dataset.select([7])))
    assert bytes(batch.labels[batch.labels > 0].tolist()[:3]) == b"#7#"


@pytest.mark.parametrize("strategy", ["tight", "balanced"])
def test_resume_is_exact(renderer, strategy):
    packing = {"max_tokens": 300, "rows": 2, "strategy": strategy} | (
        {"window": 3} if strategy == "balanced" else {}
    )
    assert_resumes(recipe_of(many_rows(), packing=packing, epochs=None), 6, **renderer)


def test_wrong_options_are_named(tmp_path):
    with pytest.raises(RecipeError, match="max_side must be 1 to 8 times the tile"):
        load(recipe_of(write_rows(tmp_path / "a.json", [llava("?", "!")]), {"tile": 100}))
