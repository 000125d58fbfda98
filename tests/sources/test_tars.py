"""Tests of WebDataset tars that other tools wrote."""

import io
import json
import pickle
import tarfile

import pytest

from dali_mm import DataError
from tests.support.batches import assert_identical, load, once, texts
from tests.support.damage import as_bytes, spoil
from tests.support.far_store import Gate
from tests.support.files import llava, photo, write_rows

PICTURES = [as_bytes(photo((64, 48), number), "JPEG") for number in range(12)]


def write_tar(path, members, **options):
    with tarfile.open(path, "w", **options) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def captions(numbers):
    pairs = ([(f"{n:05}.jpg", PICTURES[n % 12]), (f"{n:05}.txt", f"Photo {n}\r\n".encode())] for n in numbers)
    return [member for pair in pairs for member in pair]


@pytest.mark.parametrize("format_", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_conversations_are_those_of_loose_files(tmp_path, renderer, format_):
    for number, data in enumerate(PICTURES):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    rows = [
        llava("<image>?", "One", image="0.jpg"),
        llava("<image>, <image>?", "Named", image=["2.jpg", "1.jpg"]),
        llava("<image>" * 11, "Numbered", image=[f"{number}.jpg" for number in range(11)]),
        llava("No picture?", "No"),
    ]
    long = "./é/" + "d" * 120
    members = [(f"{long}/a.JPG", PICTURES[0]), (f"{long}/._a.JPG", b"macOS"), (f"{long}/a.json", rows[0])]
    members += [("b.json", rows[1]), ("b.1.jpg", PICTURES[1]), ("b.2.jpg", PICTURES[2])]
    members += [("b.pyd", pickle.dumps(print)), ("../../c.json", {"conversations": rows[2]["conversations"]})]
    members += [(f"../../c.{name}.jpg", PICTURES[int(name)]) for name in sorted(map(str, range(11)))]
    tar = write_tar(tmp_path / "rows.tar", [*members, ("d.json", rows[3]["conversations"])], format=format_)
    expected, _ = load(once("conversations", write_rows(tmp_path / "rows.jsonl", rows)), **renderer)
    assert_identical(load(once("conversations", tar, on_error="raise"), **renderer)[0], expected)


def test_a_folder_of_captioned_pictures_as_img2dataset_leaves_it(tmp_path):
    for shard in range(3):
        write_tar(tmp_path / f"{shard}.tar", captions(range(4 * shard, 4 * shard + 4)))
        write_rows(tmp_path / f"{shard}.parquet", [{"url": "somewhere"}])
    (batch,), _ = load(once("conversations", tmp_path, on_error="raise"))
    assert all(f"Photo {row}<" in text for row, text in texts(batch).items())
    assert len(batch.samples) == len(batch.packed_image_grid_thw) == 12
    format_ = {"name": "tokens", "image": {"size": 16}}
    (batch,), stats = load(once("tokens", tmp_path, format=format_, packing={"rows": 12}, on_error="raise"))
    assert not any("messages" in notice["topic"] for notice in stats["notices"])
    assert batch.img.shape == (12, 3, 16, 16)


def test_rows_of_a_store_are_read_ahead_and_once(tmp_path, far):
    tar = write_tar(tmp_path / "rows.tar", captions(range(100)))
    far.before = gate = Gate(16, lambda path: len(far.reads) > 10)
    assert_identical(load(once("conversations", f"far://{tar}"))[0], load(once("conversations", tar))[0])
    assert gate.was_full
    assert len(far.reads) < 110


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:2000], "tar"),
        (lambda data: data[: data.index(b"00002.jpg")], "cut short"),
        (lambda data: data.replace(b"00002.jpg", b"00002.jpX"), "damaged at byte"),
        (lambda data: data * 2, "followed by another"),
        (lambda data: b"<html>" * 200, "not a whole, uncompressed tar"),
    ],
)
def test_a_damaged_tar_does_not_pass_for_a_shorter_one(tmp_path, damage, message):
    spoil(tar := write_tar(tmp_path / "rows.tar", captions(range(4))), damage)
    with pytest.raises(DataError, match=f"rows.tar: .*{message}"):
        load(once("conversations", tar))


def test_a_row_has_the_members_that_its_json_names_and_no_others(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.jpg").write_bytes(PICTURES[number])

    def rows(first, second):
        parts = [{"type": "image_url", "image_url": {"url": name}} for name in (second, first)]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": "!"}]
        return [llava("?", "!", image=first), {"messages": turns}]

    single, parted = rows("a.jpg", "")[0], rows("b.0.jpg", "b.1.jpg")[1]
    members = [("a.jpg", PICTURES[0]), ("a.mask.png", PICTURES[2]), ("a.json", single)]
    members += [("b.0.jpg", PICTURES[0]), ("b.1.jpg", PICTURES[1]), ("b.json", parted)]
    members += [
        ("c.0.jpg", PICTURES[0]),
        ("c.1.jpg", PICTURES[1]),
        ("c.json", rows("old/x.jpg", "old/y.jpg")[1]),
    ]
    loose = write_rows(tmp_path / "rows.jsonl", [*rows("0.jpg", "1.jpg"), rows("1.jpg", "0.jpg")[1]])
    batches, _ = load(once("conversations", write_tar(tmp_path / "rows.tar", members), on_error="raise"))
    assert_identical(batches, load(once("conversations", loose))[0])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            [("a.0.jpg", PICTURES[0]), ("a.json", llava("?", "!", image=["a.0.jpg", "a.1.jpg"]))],
            "names 2 images",
        ),
        (captions([0, 0]), "00000.jpg appears twice in the tar"),
        (
            sorted(captions([0, 1]), key=lambda member: member[0][-3:]),
            "not next to the other files of its row.*--sort=name",
        ),
    ],
)
def test_members_that_make_no_row_are_named(tmp_path, members, message):
    with pytest.raises(DataError, match=message):
        load(once("conversations", write_tar(tmp_path / "rows.tar", members), on_error="raise"))


def test_a_link_is_named_and_not_followed(tmp_path):
    with tarfile.open(write_tar(tmp_path / "rows.tar", captions([0, 1])[:3]), "a") as tar:
        link = tarfile.TarInfo("00001.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "00000.txt"
        tar.addfile(link)
    _, stats = load(once("conversations", tmp_path / "rows.tar"))
    assert (stats["samples"], stats["skipped"]) == (1, {"unsupported": 1})
    assert "00001.txt is a link" in stats["problems"][0]


def test_members_may_be_the_frames_of_a_video(tmp_path):
    names = [f"a.{number}.jpg" for number in range(4)]
    for name, data in zip(names, PICTURES, strict=False):
        (tmp_path / name).write_bytes(data)
    row = llava("<video>?", "!", video=names)
    tar = write_tar(tmp_path / "rows.tar", [*zip(names, PICTURES, strict=False), ("a.json", row)])
    expected, _ = load(once("conversations", write_rows(tmp_path / "rows.jsonl", [row])))
    assert_identical(load(once("conversations", tar, on_error="raise"))[0], expected)
