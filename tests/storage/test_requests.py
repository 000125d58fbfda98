"""The bytes and the requests that remote data costs, counted by servers on loopback."""

import json
from urllib.parse import urlsplit

import fsspec
import pytest

from dali_mm import StorageError
from dali_mm.storage.remote import read_range, sized_info
from dali_mm.util.threads import FETCHERS, Workers
from tests.sources.test_tars import captions, write_tar
from tests.support.batches import assert_identical, ids, load, once
from tests.support.far_store import Gate
from tests.support.files import llava, photo, write_rows
from tests.support.models import needs_new_transformers
from tests.support.web import answering, serving


def part_of(data, headers):
    first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
    return 206, data[first : last + 1]


@needs_new_transformers
def test_a_tar_on_the_hub_is_listed_once_and_downloaded_about_once_in_an_epoch(tmp_path, monkeypatch):
    tar = write_tar(tmp_path / "rows.tar", captions(range(300)))
    data, asked, sent = tar.read_bytes(), [], []

    def answer(path, headers):
        if "/resolve/" in path:
            sent.append(len((reply := part_of(data, headers))[1]))
            return reply
        asked.append(urlsplit(path).path)
        files = [{"type": "file", "path": "rows.tar", "size": len(data), "oid": "0" * 40}]
        return 200, json.dumps(files if "/tree/" in path else {"id": "own/rows"}).encode()

    with answering(answer) as url:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": url, "token": False})
        batches, _ = load(once("conversations", "hf://datasets/own/rows/rows.tar"))
    assert_identical(batches, load(once("conversations", tar))[0])
    assert sorted(asked) == ["/api/datasets/own/rows", "/api/datasets/own/rows/tree/main"]
    assert sum(sent) < 2.2 * len(data)  # The first epoch also indexes the tar.


def test_s3_has_as_many_reads_in_flight_as_there_are_fetchers(monkeypatch):
    pytest.importorskip("s3fs")
    gate = Gate(FETCHERS)
    with answering(lambda path, headers: gate(path) or part_of(bytes(range(256)), headers)) as url:
        settings = {
            "endpoint_url": url,
            "key": "test",
            "secret": "test",
            "client_kwargs": {"region_name": "a"},
        }
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        with Workers(FETCHERS, "fetcher") as fetchers:
            found = fetchers.in_order(lambda at: read_range("s3://bucket/a", at, at + 1), range(FETCHERS))
            assert b"".join(found) == bytes(range(FETCHERS))
    assert gate.was_full


@pytest.mark.parametrize("kept", [0, 10])
@pytest.mark.parametrize("span", [(0, None), (5, 105), (200, 999)])
def test_a_short_reply_is_asked_for_again(tmp_path, kept, span):
    (tmp_path / "a").write_bytes(data := bytes(range(256)))
    lengths = iter([kept, kept])
    with serving(tmp_path, length_of=lambda: next(lengths, None)) as url:
        sized_info(f"{url}/a")
        assert read_range(f"{url}/a", *span) == data[slice(*span)]
    assert next(lengths, None) is None


@pytest.mark.parametrize("status", [401, 403, 405, 416, 451])
def test_a_lasting_refusal_is_not_asked_again(status):
    asked = []
    with answering(lambda path, _: asked.append(path) or (200 if path == "/good" else status, b"a")) as url:
        read_range(f"{url}/good")
        with pytest.raises(StorageError, match=str(status)):
            read_range(f"{url}/bad")
    assert asked == ["/good", "/bad"]


def test_expired_credentials_are_read_again(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")

    def renew(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=test")
        valid[:] = [key]

    def answer(path, headers):
        is_valid = f"Credential={valid[0]}/" in headers["Authorization"]
        return part_of(b"abc", headers) if is_valid else (400, b"<Error><Code>ExpiredToken</Code></Error>")

    valid = []
    for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with answering(answer) as url:
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": url, "client_kwargs": {"region_name": "a"}}
        )
        for key in ("first", "second"):
            renew(key)
            assert read_range("s3://bucket/a", 1, 2) == b"b"


def test_rows_from_a_url_read_no_local_file_and_media_root_confines(tmp_path, monkeypatch):
    for name in ("served/inside.png", "local/other.png", "secret.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        photo((30, 30)).save(tmp_path / name)
    names = ["inside.png", "other.png", "secret.png", "../secret.png", str(tmp_path / "secret.png")]
    path = write_rows(tmp_path / "served/rows.jsonl", [llava("?", "!", image=name) for name in names])
    monkeypatch.chdir(tmp_path)

    def rows(path, **source):
        return sorted(row for _, _, row in ids(load(once("conversations", path, source, error_budget=1))[0]))

    assert rows(path) == [0, 2, 3, 4]
    assert rows(path, media_root=["served", "local"]) == [0, 1]
    with serving(tmp_path / "served") as url:
        assert rows(f"{url}/rows.jsonl") == [0]
        assert rows(f"{url}/rows.jsonl", media_root="local") == [1]
