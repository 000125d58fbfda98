import json
import os
import tracemalloc

import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dali_mm import DataError
from dali_mm.sources.rows import json_file
from dali_mm.sources.rows.table import Table
from tests.support.batches import ids, load, once, texts
from tests.support.files import llava, write_rows

ROWS = [{"text": 'a "quoted" ]}, \\', "nested": [{"deep": [1, 2]}]}, {"text": "图\u2028片"}, {"text": "last"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def rows_of(path):
    table, rows = Table(path), []
    for number in range(len(table)):
        try:
            with table.row(number) as row:
                rows.append(row)
        except DataError as error:
            rows.append(str(error))
    return rows


@pytest.mark.parametrize("name", ["rows.json", "rows.JSONL"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \n" + "\n\n\t".join(LINES) + "\n\n",
        json.dumps(ROWS),
        "\ufeff\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\n",
        "[" + ",\n".join(LINES) + ",\n]",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["lines", "windows", "old mac", "blank lines", "array", "indented", "last comma", "indented objects"],
)
def test_any_spelling_gives_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert rows_of(tmp_path / name) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.dictionaries(st.text('"\\[]{},\n é'), st.lists(st.text('"\\[]{},'))), min_size=1),
    st.integers(2, 9),
)
def test_rows_may_span_the_scanners_chunks(tmp_path, monkeypatch, rows, chunk):
    monkeypatch.setattr(json_file, "_CHUNK_BYTES", chunk)
    assert rows_of(write_rows(tmp_path / "rows.json", rows)) == rows
    assert rows_of(write_rows(tmp_path / "rows.jsonl", rows)) == rows


@pytest.mark.parametrize(
    "bad", [b'{"cut": "sho', b"[1, 2]", b"[1, ", b"{", b"\xff\xfa", b"7", b"[" * 5000, b"\0\0\0"]
)
@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_damaged_line_costs_only_itself(tmp_path, bad, index):
    lines = [line.encode() for line in LINES]
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join([*lines[:index], bad, *lines[index:]]))
    rows = rows_of(tmp_path / "rows.jsonl")
    assert "rows.jsonl" in rows.pop(index)
    assert rows == ROWS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("rows.jsonl", b"", "no rows"),
        ("rows.json", b"[ ]", "no rows"),
        ("rows.json", json.dumps(ROWS).encode()[:-9], "cut short"),
        ("rows.json", json.dumps(ROWS).encode() * 2, "not valid JSON"),
        ("rows.jsonl", LINES[0].encode("utf-16")[:-1], "not UTF-8 text"),
        ("rows.parquet", b"PAR1 and no more", "not a readable Parquet"),
    ],
)
def test_a_file_that_cannot_be_indexed_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        Table(tmp_path / name)


def test_a_folder_is_its_files_in_order_without_their_summary(tmp_path):
    write_rows(tmp_path / "b.parquet", [{"n": 2}])
    write_rows(tmp_path / "a.parquet", [{"n": 0}, {"n": 1}], row_group_size=1)
    (tmp_path / "parquet_info.json").write_text("{}")
    assert rows_of(tmp_path) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_a_row_group_is_read_once_an_epoch(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "rows.parquet", [llava(str(n), "!") for n in range(600)], row_group_size=20)
    reads, read = [], pyarrow.parquet.ParquetFile.read_row_group
    monkeypatch.setattr(
        pyarrow.parquet.ParquetFile, "read_row_group", lambda f, i, **k: (reads.append(i), read(f, i, **k))[1]
    )
    batches, _ = load(once("conversations", path, packing={"max_tokens": 1000}))
    assert sorted(row for _, _, row in ids(batches)) == list(range(600))
    assert sorted(reads) == list(range(30))


def test_a_million_rows_are_indexed_not_loaded_and_a_stale_index_is_noticed(tmp_path):
    line = json.dumps(llava("row %d?", "yes")) + "\n"
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(line % row for row in range(1_000_000)))
    recipe = once("conversations", path, packing={"max_tokens": 2000})
    load(once("conversations", write_rows(tmp_path / "warm-up.jsonl", [llava("?", "!")])))
    tracemalloc.start()
    (batch,), _ = load(recipe, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20 < path.stat().st_size / 5
    assert all(f"row {row}?" in text for row, text in texts(batch).items())
    assert max(texts(batch)) > 500_000

    before = path.stat()
    path.write_text("".join(line % row for row in reversed(range(1_000_000))))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (batch,), _ = load(recipe, 1)
    assert all(f"row {999_999 - row}?" in text for row, text in texts(batch).items())


def test_a_damaged_parquet_footer_raises_only_our_own_error(tmp_path):
    whole = write_rows(tmp_path / "rows.parquet", ROWS, row_group_size=2, store_schema=False).read_bytes()
    refused = 0
    for offset in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        (tmp_path / "rows.parquet").write_bytes(
            whole[:offset] + bytes([whole[offset] ^ 0x81]) + whole[offset + 1 :]
        )
        try:
            assert len(rows_of(tmp_path / "rows.parquet")) == 3
        except DataError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("text", ["\r\n".join(LINES), json.dumps(ROWS, indent=2)])
def test_rows_that_windows_saved_as_utf_16(tmp_path, text):
    (tmp_path / "rows.json").write_bytes(text.encode("utf-16"))
    assert rows_of(tmp_path / "rows.json") == ROWS
