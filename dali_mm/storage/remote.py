"""Reads and writes object stores and other URLs through fsspec.

fsspec finds credentials and endpoints in its usual environment variables and configuration files.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from fsspec import AbstractFileSystem
from fsspec.config import conf
from fsspec.core import url_to_fs

from dali_mm.errors import DataError, Reason, RecipeError, StorageError
from dali_mm.storage.ranges import open_ranges
from dali_mm.storage.retries import TransientError, with_retries
from dali_mm.util.limits import Limit
from dali_mm.util.threads import Workers, own_thread

_MAX_REQUEST_BYTES = 1 << 25

_MAX_CONNECTIONS = 1024
_MAX_KNOWN_SIZES = 1 << 16
_REFUSALS = (400, 401, 403, 405, 416, 451)
_HUB = "hf://"
_stores: dict[object, Any] = {}
"""The clients of each process. A fork must not drop its parent's, since that would close their
connections."""
_listing_locks: dict[int, threading.Lock] = defaultdict(threading.Lock)
_hosts_that_answered: set[str] = set()
_sizes: dict[str, int] = {}
"""The sizes of the latest files, against which a reply is checked."""


def is_http(url: object) -> bool:
    """Returns whether ``url`` is an HTTP or HTTPS URL."""
    return str(url).startswith(("http://", "https://"))


def call_file_system(url: str, request: str, **arguments: Any) -> Any:
    """Calls the method named ``request`` on the URL's fsspec file system, with retries and timeouts.

    A missing file raises ``DataError``. Any other failure of the request raises ``StorageError``, because it
    says nothing about the data.
    """
    if own_thread() is None:  # Use a worker thread, so that a request that hangs can be abandoned.
        with Workers(1, "fetcher") as fetcher:
            return next(
                fetcher.in_order(lambda same_url: call_file_system(same_url, request, **arguments), [url])
            )

    def call(attempt: int, store: Any, path: str) -> Any:
        if request == "glob":  # Stores forward the arguments of glob to calls that accept no timeout.
            store.invalidate_cache()
            return store.glob(path)
        if request == "ls":
            store.invalidate_cache(path)
        seconds = Limit.READ_SECONDS.maximum / 2 ** max(1, 4 - attempt)
        timeout = {"timeout": seconds} if store.async_impl else {}
        if url.startswith(_HUB):  # It lists a file's folder first, which one thread should do for all.
            with _listing_locks[os.getpid()]:
                info = store.info(path)
            if request == "info":
                return info
        # fsspec's own cat_file opens the file, and would read megabytes ahead.
        opens_file = (
            request == "cat_file" and getattr(store.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        )
        return getattr(store, request)(
            path, **arguments, **timeout, **{"cache_type": "none"} if opens_file else {}
        )

    def checked_call(attempt: int) -> Any:
        response = _call_store(url, partial(call, attempt))
        if request == "cat_file":
            _require_whole(url, len(response), arguments.get("start", 0), arguments.get("end"))
        return response

    return with_retries(url, checked_call)


def _require_whole(url: str, length: int, start: int, stop: int | None) -> None:
    """Raises ``TransientError`` if a reply ends before both its range and its file do."""
    end, size = start + length, _sizes.get(url)
    if (stop is not None and end >= stop) or end == size or (stop is None and size is None and length):
        return
    size = call_file_system(url, "info").get("size") or 0  # The file may have changed.
    _remember_size(url, size)
    if end < size:
        raise TransientError(f"{url}: the reply has only {length} bytes, and ends before the file does")


def _remember_size(url: str, size: int) -> None:
    if len(_sizes) >= _MAX_KNOWN_SIZES:
        _sizes.clear()
    _sizes[url] = size


def matching_urls(pattern: str) -> list[str]:
    """Returns the sorted URLs that match a glob pattern, without hidden files, as a local glob does."""
    names = sorted(call_file_system(pattern, "glob"))
    scheme = pattern.partition("://")[0] + "://"
    visible = (name.rstrip("/") for name in names if not name.rstrip("/").rpartition("/")[2].startswith("."))
    return [name if "://" in name else scheme + name for name in visible]


def upload(file: str, url: str) -> None:
    """Uploads a local file to ``url``. An object store shows the object only once it is complete."""
    try:
        with_retries(url, lambda _: _call_store(url, lambda store, path: store.put_file(file, path)))
    except DataError:
        raise StorageError(f"{url}: cannot be written, because its bucket or folder does not exist") from None


def _store_of(url: str) -> tuple[Any, str]:
    """Returns the file system of a URL, and the path in it."""
    options: dict[str, Any] = {"encoded": True} if is_http(url) else {}
    if url.startswith(("s3://", "s3a://")):  # Its client keeps to 10 connections unless it is told otherwise.
        own = conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _MAX_CONNECTIONS, **own}
    store, path = url_to_fs(url, **options)
    # Each thread gets a client of the Hub of its own, which would list the repository again.
    key = os.getpid(), repr(conf.get("hf")) if url.startswith(_HUB) else store.async_impl and id(store)
    if not key[1]:
        return store, path
    return _stores.setdefault(key, store), path


def _retire(store: Any) -> None:
    """Has later requests use a new client. The old one stays open for its requests in flight."""
    type(store).clear_instance_cache()
    for key in [key for key, kept in list(_stores.items()) if kept is store]:
        _stores["retired", id(store)] = _stores.pop(key, store)


def _call_store(url: str, call: Callable[[Any, str], Any], has_renewed: bool = False) -> Any:
    """Returns ``call(file_system, path)``, and raises a failure as ``DataError`` or ``StorageError``."""
    try:
        store, path = _store_of(url)
    except (ImportError, ValueError) as error:
        extra = "; install dali-mm's `s3` extra" if url.startswith("s3") else ""
        raise RecipeError(f"{url}: fsspec cannot open such URLs: {error}{extra}") from None
    host = "/".join(url.split("/", 3)[:3])
    try:
        response = call(store, path)
    except Exception as error:  # noqa: BLE001 - each store's client has its own exception types
        # Over HTTP, fsspec reports every failure as a missing file, and chains the real error as the cause.
        cause = (error.__cause__ or error) if is_http(url) else error
        status = getattr(cause, "status", None) or getattr(
            getattr(cause, "response", None), "status_code", None
        )
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise DataError(f"{url}: no such file", Reason.MISSING_FILE) from None
        message = f"{url}: {type(cause).__name__}: {cause}"
        if not (isinstance(cause, PermissionError) or status in _REFUSALS):
            raise TransientError(message, likely_to_recover=host in _hosts_that_answered) from cause
        if not (is_http(url) or has_renewed):  # A new client reads the credentials again.
            _retire(store)
            return _call_store(url, call, has_renewed=True)
        raise StorageError(message) from cause
    _hosts_that_answered.add(host)
    return response


def read_range(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """Returns the bytes of a remote file from ``start`` to ``stop``, or to the end if ``stop`` is None."""
    if stop is not None and stop - start > _MAX_REQUEST_BYTES:
        starts = range(start, stop, _MAX_REQUEST_BYTES)
        return b"".join(read_range(url, offset, min(offset + _MAX_REQUEST_BYTES, stop)) for offset in starts)
    data = call_file_system(url, "cat_file", **{"start": start, "end": stop} if start or stop else {})
    if stop is not None and len(data) > stop - start:
        raise StorageError(f"{url}: the server ignores requests for byte ranges, which dali-mm needs")
    return bytes(data)


def sized_info(url: str) -> dict[str, Any]:
    """Returns what the store says about a file. Raises ``StorageError`` if that does not include its size."""
    info: dict[str, Any] = call_file_system(url, "info")
    if info.get("size") is None:
        raise StorageError(
            f"{url}: the server's reply has no Content-Length, or is compressed. dali-mm reads files in byte "
            "ranges, so it needs their sizes; serve them as static files"
        )
    _remember_size(url, int(info["size"]))
    return info


def open_remote(url: str) -> BinaryIO:
    """Opens a remote file as a seekable binary file that fetches byte ranges on demand."""
    size = int(sized_info(url)["size"])
    return open_ranges(url, size, lambda start, length: read_range(url, start, start + length), is_far=True)
