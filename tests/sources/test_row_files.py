"""Stray quotes in a JSON array, and what the names of a source's files give away."""

import json

import pytest

from dali_mm import DataError
from dali_mm.inspection.proposal import open_source
from dali_mm.sources.rows import json_file
from dali_mm.sources.rows.table import Table
from tests.sources.test_rows import rows_of
from tests.support.files import ROOT, write_rows
from tests.support.samples import chat, topics


def test_two_stray_quotes_are_refused_with_the_line_of_the_first():
    with pytest.raises(
        DataError, match=r"two-stray-quotes.json: not valid JSON.*: Expecting .* line 2 column 98 "
    ):
        Table(ROOT / "tests/fixtures/rows/two-stray-quotes.json")


@pytest.mark.parametrize("chunk", [7, 1 << 20])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("as_row", [str, lambda text: {"n": 1, "text": text}, lambda text: chat("Q", text)])
@pytest.mark.parametrize("damage", ['5" wide', '5"', '"5', '5", 6', '5"]', '5": {', 'a "b" c', '{"a": "b"}'])
@pytest.mark.parametrize("damaged", [(1,), (5,), (0, 1), (1, 4)])
def test_no_sound_row_is_lost_silently(tmp_path, monkeypatch, chunk, indent, as_row, damage, damaged):
    monkeypatch.setattr(json_file, "_CHUNK_BYTES", chunk)
    rows = [as_row("DAMAGE" if number in damaged else f"row {number}") for number in range(6)]
    text = json.dumps(rows, indent=indent)
    (tmp_path / "rows.json").write_text(text.replace("DAMAGE", damage))
    try:
        read = rows_of(tmp_path / "rows.json")
    except DataError as error:
        read = str(error)
    if isinstance(read, str):
        assert f"line {text[: text.index('DAMAGE')].count(chr(10)) + 1} column" in read
    else:
        assert len(read) == 6
        assert [number for number, row in enumerate(read) if isinstance(row, str)] == list(damaged)


def source_of(folder, names, pattern="", **keys):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        write_rows(folder / name, [chat("Q", "A")] * 2)
    return open_source({"kind": "conversations", "path": folder / pattern, **keys})


@pytest.mark.parametrize(
    ("names", "pattern", "is_mixed"),
    [
        (["train.jsonl", "test.jsonl"], "", True),
        (["vqa_train.json", "vqa_val.json"], "*.json", True),
        (["data.jsonl", "test.jsonl"], "", True),
        (["train/0.jsonl", "test/0.jsonl"], "*/*.jsonl", True),
        (["train.jsonl", "test.jsonl"], "{train,test}.jsonl", False),
        (["train_a.jsonl", "latest.jsonl"], "", False),
        (["cooking.jsonl", "web_dev.jsonl"], "", False),
        (["test_a.jsonl", "test_b.jsonl"], "", False),
    ],
)
def test_a_mix_of_splits_is_reported(tmp_path, names, pattern, is_mixed):
    source = source_of(tmp_path, names, pattern, limit=1)
    assert topics(source) == (["mixed splits"] if is_mixed else [])
    assert all("`split: train`" in notice.message for notice in source.notices)


@pytest.mark.parametrize(
    ("numbers", "missing"),
    [((0, 2), "00001"), ((0, 1), "00002"), ((1, 3), "00002"), ((0, 1, 2), None), ((1, 2, 3), None)],
)
def test_a_missing_shard_is_reported_and_a_split_is_no_mix(tmp_path, numbers, missing):
    names = [f"train-{number:05}-of-00003.jsonl" for number in numbers]
    source = source_of(tmp_path, [*names, "test-00000-of-00002.jsonl"], split="train", holdout=1)
    assert topics(source) == (["missing shards"] if missing else [])
    assert all(f"train-{missing}-of-00003" in notice.message for notice in source.notices)
