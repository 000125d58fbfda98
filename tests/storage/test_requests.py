"""The bytes and the requests that remote data costs, counted by servers on loopback."""

import json
from urllib.parse import urlsplit

import fsspec
import pytest

from dali_mm.storage.remote import read_range
from dali_mm.util.threads import FETCHERS, Workers
from tests.sources.test_tars import captions, write_tar
from tests.support.batches import assert_identical, load, once
from tests.support.far_store import Gate
from tests.support.models import needs_new_transformers
from tests.support.web import answering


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
