import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tensordict
import torch
from PIL import Image, ImageFile
from torchvision.transforms import functional

from dali_mm import DataError, Loader, RecipeError
from dali_mm.demo.extras import write_store as write_with_numpy
from tests.support.batches import assert_resumes, ids, load
from tests.support.files import photo, write_rows
from tests.support.stores import token_recipe, write_store
from tests.support.videos import by_opencv, frame_number, write_video


def paired(folder, rows=6):
    """Writes a store in which row n has n + 1 words and three image codes of value n."""
    mask = torch.arange(rows + 3) < torch.arange(rows)[:, None] + 3
    text = torch.tensor(
        [[1, *[50] * (row + 1), 2, *[0] * (rows - row)] for row in range(rows)], dtype=torch.int32
    )
    codes = torch.arange(rows, dtype=torch.int16)[:, None].repeat(1, 3)
    return write_store(folder, txt_input_ids=text, txt_attention_mask=mask, img_input_ids=codes)


def only_batch(*arguments, renderer=None, **settings):
    (batch,), _ = load(token_recipe(*arguments, **settings), **renderer or {})
    return batch


def by_torchvision(image, size):
    return functional.to_tensor(functional.resize(image, size))


def test_sample_ids_are_minus_one_exactly_on_padding(tmp_path):
    batch = only_batch(paired(tmp_path, 2), packing={"rows": 2, "max_tokens": 9})
    assert batch.input_ids.tolist() == [
        [1, 50, 2, 0, 0, 100, 100, 100, 0],
        [1, 50, 50, 2, 0, 101, 101, 101, 0],
    ]
    assert torch.equal(batch.sample_ids, batch.attention_mask.long() - 1)
    assert batch.modality[0].tolist() == [0, 0, 0, 0, 0, 1, 1, 1, -1]


def test_a_store_is_never_written_nor_loaded_whole(tmp_path):
    tokens = torch.ones(20_000, 1024, dtype=torch.int16)
    tokens[:, 1000:] = 0
    empty, modality = torch.zeros(20_000, 128, dtype=torch.uint8), torch.ones(20_000, 1, dtype=torch.int16)
    write_store(tmp_path, input_ids=tokens, attention_mask=empty, modality=modality)
    tracemalloc.start()
    (batch,), _ = load(token_recipe(tmp_path, packing={"rows": 4}, shuffle=True), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20
    assert (batch.attention_mask.sum(1).tolist(), batch.input_ids[:, :1000].unique().tolist()) == (
        [1000] * 4,
        [101],
    )
    assert not any((tmp_path / "attention_mask.memmap").read_bytes())


def test_sub_folders_unwritten_rows_and_other_fields(tmp_path):
    inner = tensordict.TensorDict({"score": torch.tensor([0.5, 1.5, 2.5])}, [3])
    write_store(tmp_path, input_ids=[[5], [6], [7]], write_flag=[[True], [False], [True]], extra=inner)
    (batch,), stats = load(token_recipe(tmp_path, on_error="raise"))
    assert (batch["extra.score"].tolist(), stats["skipped"]) == ([0.5, 2.5], {"filtered": 1})
    assert only_batch(tmp_path, source={"as_stored": True}).input_ids.tolist() == [[5], [7]]
    (filler,), _ = load(token_recipe(tmp_path), rank=3, world_size=4)
    assert (filler.keys(), filler.attention_mask.tolist()) == (batch.keys(), [[True]])


def test_tensordict_reads_what_the_demo_writes(tmp_path):
    write_with_numpy(tmp_path, {"input_ids": np.arange(6, dtype=np.int16).reshape(2, 3)})
    assert tensordict.load_memmap(tmp_path)["input_ids"].tolist() == [[0, 1, 2], [3, 4, 5]]


def edit_meta(folder, **entry):
    meta = json.loads((folder / "meta.json").read_text())
    meta["img_input_ids"] |= entry
    (folder / "meta.json").write_text(json.dumps(meta))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "img_input_ids.memmap").unlink(),
            r"img_input_ids\.memmap: field 'img_input_ids' cannot",
        ),
        (
            lambda f: (f / "img_input_ids.memmap").write_bytes(b"ab"),
            "field 'img_input_ids'.* 2 bytes, but shape .* needs 36",
        ),
        (lambda f: (f / "meta.json").write_text("{"), r"meta\.json: not valid JSON"),
        (lambda f: (f / "meta.json").unlink(), r"meta\.json: no such file"),
        (
            lambda f: edit_meta(f, dtype="torch.object"),
            r"meta\.json: field 'img_input_ids' is not a plain array",
        ),
        (lambda f: edit_meta(f, shape=[3, 6]), "the same number of rows.*'img_input_ids': 3"),
        (lambda f: edit_meta(f, dtype="torch.float16"), "field 'img_input_ids' must hold .*whole numbers"),
    ],
)
def test_a_damaged_store_names_its_file_and_field(tmp_path, damage, message):
    damage(paired(tmp_path))
    with pytest.raises(DataError, match=message):
        only_batch(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [0, 0], "attention_mask": [0, 0]}, "all padding"),
        ({"input_ids": [1, 2, 3], "modality": [0, 1]}, "'modality' has 2 values for 3 tokens"),
        ({"input_ids": [[1], [2, 3]]}, "'input_ids' must hold numbers"),
        ({"input_ids": [5] * 12}, "start token 1, not 5"),
        ({"words": "?"}, "no ids, codes, text"),
    ],
)
def test_a_bad_row_is_skipped_or_raises(row, message):
    recipe = token_recipe([{"input_ids": [1] + [5] * 12}, row], source={"documents": True})
    assert load(recipe)[1]["skipped"] == {"bad_row": 1}
    with pytest.raises(DataError, match=f"row 1: .*{message}"):
        load(recipe | {"on_error": "raise"})


def test_every_route_mixes_by_weight_and_stacks(tmp_path, renderer):
    photo((20, 30)).save(tmp_path / "a.png")
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list([{"input_ids": [1] + [60] * 11}]).save_to_disk(tmp_path / "arrow")
    paths = {
        "paired": paired(tmp_path / "paired"),
        "classes": write_store(
            tmp_path / "classes", img_input_ids=[[3, 4]], img_label=torch.tensor([[7]]).int()
        ),
        "text": write_rows(tmp_path / "text.jsonl", [{"content": "a text that is cut"}]),
        "documents": tmp_path / "arrow",
        "pictures": write_rows(tmp_path / "pictures.jsonl", [{"image": "a.png", "caption": "hi", "idx": 9}]),
        "never": tmp_path / "arrow",
    }
    weights = {"paired": 4, "never": 0}
    sources = [
        {"name": name, "kind": "tokens", "path": path, "weight": weights.get(name, 1)}
        for name, path in paths.items()
    ]
    recipe = token_recipe(
        None, {"image": {"size": 8}, "text_length": 6}, packing={"rows": 16, "max_tokens": 14}
    )
    recipe |= {"sources": sources, "epochs": None, "shuffle": True}
    (batch,), _ = load(recipe, 1, **renderer)
    assert Counter(sample.source for sample in batch.samples) == {
        "paired": 8,
        "classes": 2,
        "text": 2,
        "documents": 2,
        "pictures": 2,
    }
    rows = {
        sample.source: {key: value[row].tolist() for key, value in batch.items()}
        for row, sample in enumerate(batch.samples)
    }
    assert rows["text"]["input_ids"][:7] == [1, *b"a te", 2, 0]
    assert rows["pictures"]["input_ids"] == [1, *b"hi", 2, 0, 0, *[-1] * 8]
    assert rows["pictures"]["sample_ids"] == [0, 0, 0, 0, -1, -1, *[0] * 8]
    assert (rows["classes"]["input_ids"][:2], rows["classes"]["label"], rows["classes"]["idx"]) == (
        [103, 104],
        [7],
        [-1],
    )
    assert (rows["pictures"]["label"], rows["pictures"]["idx"]) == ([0], [9])
    assert batch.img.flatten(1).any(1).tolist() == [sample.source == "pictures" for sample in batch.samples]
    assert_resumes(recipe, 4, **renderer)


def test_packing_cuts_nothing_and_numbers_the_samples(tmp_path):
    sources = [{"name": "paired", "kind": "tokens", "path": paired(tmp_path, 20)}]
    documents = [{"input_ids": [1] + [60] * 9 + [1, 61] + [1] + [62] * 10}]
    sources += [{"name": "documents", "kind": "tokens", "path": documents, "documents": True}]
    recipe = token_recipe(None, {"pack": True}, packing={"rows": 2, "max_tokens": 64}, shuffle=True) | {
        "sources": sources
    }
    batches, _ = load(recipe)
    samples = []
    for tokens, numbers, mask, modality in (
        sequence
        for batch in batches
        for sequence in zip(
            batch.input_ids, batch.sample_ids, batch.attention_mask, batch.modality, strict=True
        )
    ):
        assert torch.equal(mask, numbers >= 0)
        assert torch.equal(mask, modality >= 0)
        assert numbers[mask].tolist() == sorted(numbers[mask].tolist())
        samples += [tokens[numbers == number].tolist() for number in range(numbers.max() + 1)]
    expected = [[1, *[50] * (n + 1), 2, *[100 + n] * 3] for n in range(20)]
    assert sorted(samples) == sorted([*expected, [1] + [60] * 9, [1] + [62] * 10])
    assert_resumes(recipe | {"epochs": None}, 5)


def test_subsets_repeats_ragged_rows_and_a_transform(tmp_path):
    store = paired(tmp_path, 20)
    assert [s.row for s in only_batch(store, source={"limit": 2, "repeat": 2}).samples] == [0, 1, 0, 1]
    first, second = (
        only_batch(store, source={"limit": 5, "subset": "random"}, seed=s, shuffle=True) for s in (0, 1)
    )
    assert set(first.samples) == set(second.samples)
    assert max(sample.row for sample in first.samples) > 5
    assert [100 + sample.row for sample in first.samples] == first.input_ids[:, -1].tolist()
    batch = only_batch(
        store, {"ragged": True, "remove_padding": True, "prefix": [], "image_marker": [9]}, {"limit": 2}
    )
    assert [sequence.tolist() for sequence in batch.input_ids] == [
        [1, 50, 9, 100, 100, 100, 2],
        [1, 50, 50, 9, 101, 101, 101, 2],
    ]
    batch = only_batch(
        store,
        source={"limit": 2, "transform": lambda row, idx: {"input_ids": [idx, row["txt_input_ids"][2]]}},
    )
    assert batch.input_ids.tolist() == [[0, 2], [1, 50]]


def test_mandatory_sources_get_a_row_each_and_a_dummy_needs_no_path():
    sources = [{"name": name, "kind": "dummy", "text_length": 1, "image_length": 2} for name in "ab"]
    sources[1] |= {"weight": 0, "mandatory": True, "dataset_idx": 7}
    batches, _ = load(
        {"tokenizer": "bytes", "format": "tokens", "packing": {"rows": 3}, "sources": sources}, 4
    )
    assert all(batch.dataset_idx.tolist() == [7, 0, 0] and batch.input_ids.eq(1).all() for batch in batches)
    with pytest.raises(RecipeError, match=r"sources\[0\]: path: is required"):
        Loader({"tokenizer": "bytes", "format": "tokens", "sources": [{"kind": "tokens"}]})


def test_unpaired_rows():
    images, texts = [{"img_input_ids": [n]} for n in range(3)], [{"input_ids": [10 + n]} for n in range(5)]
    batch = only_batch(images, source={"texts": texts, "pairing": "ordered"}, kind="unpaired")
    assert batch.input_ids.tolist() == [[10, 100], [11, 101], [12, 102], [13, 100], [14, 101]]
    batches, _ = load(token_recipe(images, source={"texts": texts}, kind="unpaired", epochs=40))
    assert len(ids(batches)) == 120
    assert len({tuple(sequence) for batch in batches for sequence in batch.input_ids.tolist()}) == 15


@pytest.mark.parametrize("size", [(90, 61), (40, 133), (20, 23)])
def test_a_centre_crop_and_a_second_view_are_torchvisions(renderer, size):
    image = photo(size)
    batch = only_batch(
        [{"img": image}], {"image": {"size": 32}, "second_view": {"size": 14, "flip": 1}}, renderer=renderer
    )
    for crop, side in ((batch.img[0], 32), (batch.cond_img[0].flip(2), 14)):
        assert 255 * (crop - functional.center_crop(by_torchvision(image, side), side)).abs().mean() < 1


def crop_of(crop, whole):
    """Returns the left offset and the flip with which the square ``crop`` matches a part of ``whole``."""
    side = crop.shape[-1]
    errors = {
        (left, flipped): 255
        * ((crop.flip(-1) if flipped else crop) - whole[..., left : left + side]).abs().mean()
        for left in range(whole.shape[-1] - side + 1)
        for flipped in (False, True)
    }
    assert min(errors.values()) < 1
    return min(errors, key=errors.get)


def test_random_crops_and_flips(renderer):
    image = photo((57, 48))
    batch = only_batch(
        [{"img": image}], {"image": {"size": 16, "crop": "random", "flip": 0.5}}, epochs=60, renderer=renderer
    )
    assert len({crop_of(crop, by_torchvision(image, 16)) for crop in batch.img}) == 8


def test_a_clip_is_a_random_window_with_one_crop_and_flip(tmp_path, renderer):
    write_video(tmp_path / "a.mp4", 30, size=(48, 44))
    write_video(tmp_path / "short.mp4", 2, size=(48, 48))
    rows = [{"video": name, "caption": "Moving Bars", "celeb": True} for name in ("a.mp4", "short.mp4")]
    rows += [rows[0] | {"caption": "a cat"}, rows[0] | {"celeb": False}]
    source = {"keywords": ["bars"], "where": {"celeb": True}}
    video = {"size": 32, "frames": 4, "stride": 3, "crop": "random", "flip": 0.5}
    path = write_rows(tmp_path / "rows.jsonl", rows)
    (batch,), stats = load(token_recipe(path, {"video": video}, source, epochs=12), **renderer)
    assert (batch.video.shape, stats["skipped"]) == ((24, 4, 3, 32, 32), {"filtered": 24})
    assert batch.input_ids[0, :14].tolist() == [1, *b"Moving Bars", 2, 0]
    frames = torch.stack(
        [by_torchvision(Image.fromarray(frame), 32) for frame in by_opencv(tmp_path / "a.mp4")[0]]
    )
    drawn = set()
    for clip in batch.video[::2]:
        first = min(
            range(21),
            key=lambda start: min(
                (candidate - frames[start : start + 10 : 3, ..., 1:33]).abs().mean()
                for candidate in (clip, clip.flip(-1))
            ),
        )
        drawn.add((first, *crop_of(clip, frames[first : first + 10 : 3])))
    assert all(len(set(values)) > 1 for values in zip(*drawn, strict=True))
    short = batch.video[1].permute(0, 2, 3, 1).numpy() * 255
    assert [frame_number(frame) for frame in short] in ([0, 1, 1, 1], [0, 128, 128, 128])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_truncated_pictures_load_where_the_recipe_accepts_them(tmp_path, renderer, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    photo((64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    recipe = token_recipe([{"img": path}, {"text": "?"}], {"image": {"size": 64}})
    assert load(recipe, **renderer)[1]["skipped"] == {"bad_file": 1}
    (batch,), _ = load(recipe | {"accept_truncated": True}, **renderer)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert 255 * (batch.img[0] - functional.to_tensor(Image.open(path))).abs().mean() < 1


def test_raw_pixels_without_a_size_are_refused():
    with pytest.raises(RecipeError, match=r"format\.image: a source gives raw pixels"):
        only_batch([{"img": photo((8, 8))}])


@pytest.mark.parametrize("format_", [{}, {"pack": True}])
def test_rows_as_stored_mix_with_nothing_else(format_):
    recipe = token_recipe([{"input_ids": [1]}], format_, {"as_stored": True}, packing={"max_tokens": 8})
    if not format_:
        recipe["sources"].append({"kind": "dummy"})
    with pytest.raises(RecipeError, match="as_stored: set it on every source or none"):
        load(recipe)


def test_an_unpaired_text_gets_its_mask_rebuilt_and_a_picture_its_slots():
    texts = [{"input_ids": [1, 5, 2, 0], "attention_mask": [0] * 4, "modality": [0]}]
    format_ = {"image": {"size": 4}, "image_length": 2}
    batch = only_batch([{"img": photo((8, 8))}], format_, {"texts": texts}, "unpaired")
    assert (batch.input_ids.tolist(), batch.sample_ids.tolist()) == (
        [[1, 5, 2, 0, -1, -1]],
        [[0, 0, 0, -1, 0, 0]],
    )


def test_padding_on_the_left_is_padding():
    rows = [{"txt_input_ids": [0, 0, 1, 5, 2], "txt_attention_mask": [0, 0, 1, 1, 1], "img_input_ids": [3]}]
    assert only_batch(rows).sample_ids.tolist() == [[-1, -1, 0, 0, 0, 0]]
    assert only_batch(rows, {"pack": True}, packing={"max_tokens": 4}).input_ids.tolist() == [[1, 5, 2, 103]]


def test_keys_stay_the_same_whatever_a_batch_holds_and_labels_may_be_text():
    rows = [{"img": photo((8, 8)), "label": "cat"}, {"input_ids": [4, 5]}]
    (first, second), _ = load(token_recipe(rows, {"image": {"size": 4}}, packing={"rows": 1}))
    assert (first.keys(), first.idx.shape) == (second.keys(), second.idx.shape)
    assert (first.label, second.label.tolist()) == (["cat"], [[0]])


def test_a_transform_may_add_fields_and_its_failure_costs_one_row():
    source = {"transform": lambda row, idx: row | {"score": 1 / idx}}
    (batch,), stats = load(token_recipe([{"input_ids": [4]}] * 3, source=source))
    assert batch.score.tolist() == [1, 0.5]
    assert "row 0: sources[0].path: its transform raised ZeroDivisionError" in stats["problems"][0]
