"""The forms in which ``datasets`` stores rows give the rows that it gives, and odd values are not mangled."""

import bz2
import gzip
import json

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, RecipeError
from tests.support.batches import load, once, picture_levels, spelt
from tests.support.files import llava, photo, write_rows

datasets = pytest.importorskip("datasets")


def answers(path, source=None):
    batches, stats = load(once("conversations", path, source, on_error="raise", shuffle=False))
    assert stats["notices"] == []
    text = "".join(spelt(batch.packed_label_ids) for batch in batches)
    return text.split("<|im_end|>")[:-1]


def questions(*responses):
    return datasets.Dataset.from_dict({"query": ["?"] * len(responses), "response": list(responses)})


def test_a_folder_that_was_saved_twice_has_only_its_latest_rows(tmp_path):
    questions("old", "older", "oldest").save_to_disk(tmp_path, num_shards=3)
    questions("a", "b").save_to_disk(tmp_path, num_shards=2)
    assert answers(tmp_path) == list(datasets.load_from_disk(tmp_path)["response"]) == ["a", "b"]


def test_a_saved_dict_of_splits_needs_a_split_unless_it_has_one(tmp_path):
    datasets.DatasetDict(train=questions("a"), test=questions("b")).save_to_disk(tmp_path / "two")
    datasets.DatasetDict(train=questions("c")).save_to_disk(tmp_path / "one")
    assert (answers(tmp_path / "two", {"split": "test"}), answers(tmp_path / "one")) == (["b"], ["c"])
    with pytest.raises(DataError, match="test, train; set `split`"):
        answers(tmp_path / "two")


@pytest.mark.parametrize("form", ["parquet", "folder", "object"])
def test_a_class_is_its_name(tmp_path, form):
    rows = questions(2, 0).cast_column("response", datasets.ClassLabel(names=["owl", "crow", "heron"]))
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved")
    path = {"parquet": tmp_path / "rows.parquet", "folder": tmp_path / "saved", "object": rows}[form]
    assert answers(path) == ["heron", "owl"]


def test_messages_may_be_a_dict_of_lists(tmp_path):
    row = {"messages": {"role": ["user", "assistant"], "content": ["Peru's capital?", "Lima."]}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    assert answers(tmp_path / "rows.parquet") == ["Lima."]


LINES = "".join(json.dumps({"query": "?", "response": text}) + "\n" for text in ("a,\nb", "None"))
FILES = {
    "rows.csv": b'query,response\n?,"a,\nb"\n?,None\n',
    "from excel [1].CSV": b'\xef\xbb\xbfquery,response\r\n?,"a,\nb"\r\n?,None\r\n',
    "rows.tsv": b'query\tresponse\n?\t"a,\nb"\n?\tNone\n',
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.json.bz2": bz2.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_tables_and_compressed_files(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert answers(tmp_path / name) == answers(tmp_path) == ["a,\nb", "None"]


def test_a_converted_file_follows_its_edits_and_its_damage_is_named(tmp_path):
    for text in ("a", "bb"):
        (tmp_path / "rows.csv").write_text(f"query,response\n?,{text}\n")
        assert answers(tmp_path / "rows.csv") == [text]
    (tmp_path / "rows.json.gz").write_bytes(FILES["rows.jsonl.gz"][:-20])
    with pytest.raises(DataError, match=r"rows\.json\.gz: cannot be read"):
        answers(tmp_path / "rows.json.gz")


@pytest.mark.parametrize(
    "answer",
    [[14, 8, 52, 40], {"shop": "Café", "total": 4.5}, [{"type": "car", "box": [1, 2]}], [[1, 2], [3, 4]]],
)
def test_an_answer_that_is_data_is_json(tmp_path, answer):
    path = write_rows(tmp_path / "rows.jsonl", [llava("?", answer), {"query": "?", "answer": answer}])
    assert answers(path) == [json.dumps(answer, ensure_ascii=False)] * 2


def test_keys_that_end_in_file_name_are_pictures(tmp_path):
    photo((56, 56)).save(tmp_path / "a.png")
    row = {"before_file_name": "a.png", "after_file_name": "a.png", "question": "?", "answer": "!"}
    (batch,), stats = load(once("conversations", write_rows(tmp_path / "metadata.jsonl", [row])))
    assert (len(batch.packed_image_grid_thw), stats["notices"]) == (2, [])


RAMP = np.tile(np.arange(56) * 4, (56, 1))


def picture(path, **renderer):
    rows = write_rows(path.with_name("rows.jsonl"), [llava("?", "!", image=path.name)])
    (batch,), _ = load(once("conversations", rows, on_error="raise"), **renderer)
    return picture_levels(batch)[0]


def test_32_bit_integers_and_a_tiff_with_a_thumbnail_are_read(tmp_path, renderer):
    Image.fromarray(RAMP.astype(np.int32)).save(tmp_path / "a.tif")
    assert np.abs(picture(tmp_path / "a.tif", **renderer) - RAMP[..., None]).max() < 0.51
    image = Image.fromarray(RAMP.astype(np.uint8))
    image.save(tmp_path / "b.tif", save_all=True, append_images=[image.reduce(4)], tiffinfo={254: 1})
    assert np.abs(picture(tmp_path / "b.tif", **renderer) - RAMP[..., None]).max() < 0.51


def test_ten_bits_and_a_second_page_are_refused(tmp_path):
    Image.fromarray((4 * RAMP).astype(np.uint16)).save(tmp_path / "ten.png")
    photo((56, 56)).save(tmp_path / "two.tif", save_all=True, append_images=[photo((56, 56), 1)])
    for name, cause in [("ten.png", "reach only 880"), ("two.tif", "several pages")]:
        with pytest.raises(DataError, match=f"{name}: .*{cause}"):
            picture(tmp_path / name)


@pytest.mark.parametrize("has_splits", [False, True])
def test_a_folder_of_pictures_has_its_subfolders_as_labels(tmp_path, has_splits):
    for name in ("train/owl/a.png", "train/crow/b.png", "test/heron/c.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        photo((56, 56)).save(tmp_path / name)
    source = {"columns": {"label": "caption"}} | ({"split": "train"} if has_splits else {})
    assert answers(tmp_path if has_splits else tmp_path / "train", source) == ["crow", "owl"]
    with pytest.raises(DataError, match="set `split`"):
        answers(tmp_path)


def test_a_name_on_the_hub_goes_to_datasets_unless_its_owner_is_a_folder(tmp_path, monkeypatch):
    calls, splits = [], datasets.DatasetDict(train=questions("a"), test=questions("b"))

    def load_dataset(name, subset, split):
        calls.append((name, subset))
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    assert (answers("own/rows-v1.5:small", {"split": "test"}), calls) == (["b"], [("own/rows-v1.5", "small")])
    with pytest.raises(RecipeError, match="has the splits train, test"):
        answers("own/rows")
    (tmp_path / "own").mkdir()
    with pytest.raises(RecipeError, match=r"no such file or folder: .*own/rows$"):
        answers("own/rows")


@pytest.mark.parametrize("other", ["b.json", "b.parquet", "more/b.jsonl", "more/deep/b.json"])
def test_a_folder_is_refused_if_some_of_its_rows_would_go_unread(tmp_path, other):
    write_rows(tmp_path / "a.jsonl", [llava("?", "a")])
    (tmp_path / "images").mkdir()
    for name in ("dataset_info.json", "images/0.json"):
        (tmp_path / name).write_text(json.dumps({"size": {"rows": 1}}, indent=1))
    assert answers(tmp_path) == ["a"]
    (tmp_path / other).parent.mkdir(parents=True, exist_ok=True)
    write_rows(tmp_path / other, [llava("?", "b")])
    with pytest.raises(DataError, match="would go unread"):
        answers(tmp_path)
