import pytest

from dali_mm import DataError
from tests.support.batches import assert_resumes, load
from tests.support.files import photo
from tests.support.stores import token_recipe

IMAGE = {"image": {"size": 8}}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_bytes(content.encode())
        else:
            content.save(folder / name)
    return folder


def birds(folder, line_end="\n", **changes):
    files = {
        "images.txt": "1 a/1.jpg\n2 a/2.jpg\n3 a/3.jpg\n",
        "image_class_labels.txt": "1 1\n2 2\n3 2\n",
        "train_test_split.txt": "1 1\n2 0\n3 1\n",
        "classes.txt": "1 001.Auk\n2 002.Tern\n",
        "../attributes.txt": "".join(f"{n} has::{n}\n" for n in range(1, 9)),
        "attributes/image_attribute_labels.txt": "".join(f"1 {n} 1 4 0 1.5\n" for n in range(8, 0, -1))
        + "2 3 1 3 2\n",
    } | changes
    bom = "" if line_end == "\n" else "\ufeff"
    texts = {name: bom + text.replace("\n", line_end) for name, text in files.items()}
    return write_files(folder / "CUB", {f"images/a/{n}.jpg": photo((20, 12), n) for n in (1, 2, 3)} | texts)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_cub_has_the_official_split_and_its_classes(tmp_path, line_end):
    folder = birds(tmp_path, line_end)
    train, test, unidisc = (
        load(token_recipe(folder, IMAGE, source, "cub"))[0][0]
        for source in ({}, {"split": "test"}, {"split_rule": "unidisc"})
    )
    assert (train.class_name, train.label.tolist()) == (["001.Auk", "002.Tern"], [[0], [1]])
    assert train.input_ids[:, :9].tolist() == [[8, 7, 6, 5, 4, 3, 2, 1, 0], [0] * 9]
    assert (test.text, len(unidisc.samples)) == (["has::3"], 3)


def test_shuffled_attributes_differ_by_epoch_and_resume(tmp_path):
    recipe = token_recipe(birds(tmp_path), IMAGE, {"shuffle_attributes": True, "limit": 1}, "cub", epochs=6)
    (batch,), _ = load(recipe)
    assert len({tuple(sequence) for sequence in batch.input_ids.tolist()}) == 6
    assert batch.input_ids[:, :8].sort().values.tolist() == [list(range(1, 9))] * 6
    assert len(set(batch.text)) == 1
    assert_resumes(recipe | {"packing": {"rows": 2}}, 3)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("image_class_labels.txt", "1 1\n2 9\n", r"image_class_labels\.txt, line 2"),
        ("train_test_split.txt", "1 1\n", r"train_test_split\.txt: has no line for image 2"),
        ("attributes/image_attribute_labels.txt", "1 99 1 4 0\n", "attribute 99"),
        ("attributes/image_attribute_labels.txt", "1 x\n", r"labels\.txt: cannot be read"),
    ],
)
def test_damaged_lists_are_named(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        load(token_recipe(birds(tmp_path, **{name: text}), IMAGE, kind="cub"))


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_faces_are_sized_once_and_bad_ones_are_counted(tmp_path, monkeypatch, separator):
    lines = [
        f"n000002/{name}.jpg,n000002{',1' * (46 if name == 'short' else 47)}"
        for name in ("a", "small", "gone", "short")
    ]
    files = {
        "MAAD_Face.csv": "\ufeffFilename,Identity" + ",A" * 47 + "\r\n" + "\r\n".join(lines) + "\r\n\r\n",
        "meta/identity_meta.csv": 'Class_ID, Name, Flag, Gender\nn000002, "Last, First", 1, f\nbad\n',
        **{
            f"data/train/n000002/{name}.jpg": photo((side, 200))
            for name, side in (("a", 200), ("small", 99), ("short", 200))
        },
    }
    files |= {name: text.replace(",", separator) for name, text in files.items() if name.endswith(".csv")}
    recipe = token_recipe(write_files(tmp_path, files), IMAGE, {"gender": True}, "vggface")
    (batch,), stats = load(recipe)
    assert (batch.input_ids.tolist(), stats["skipped"]) == (
        [list(range(2, 50))],
        {"missing_file": 1, "bad_row": 1},
    )
    assert load(token_recipe(tmp_path, IMAGE, {"min_side": None}, "vggface"))[1]["samples"] == 2
    monkeypatch.setattr("dali_mm.sources.tokens.vggface.Faces._scan", None)
    assert load(recipe)[1]["samples"] == 1
