"""Object stores and other URLs, through fsspec, which finds credentials and endpoints in its usual places."""

from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from dali_mm.errors import DataError, Reason, RecipeError, StorageError
from dali_mm.storage.ranges import open_ranges
from dali_mm.storage.retries import TransientError, with_retries
from dali_mm.util.limits import Limit
from dali_mm.util.threads import Workers, own_thread

_LONGEST_READ = 1 << 25

_have_answered: set[str] = set()


def is_http(url: object) -> bool:
    return str(url).startswith(("http://", "https://"))


def ask(url: str, request: str, **arguments: Any) -> Any:
    """Calls that method of the URL's file system. A missing file is bad data; any other failure is not."""
    if own_thread() is None:  # So that it can be given up.
        with Workers(1, "fetcher") as fetcher:
            return next(fetcher.in_order(lambda own: ask(own, request, **arguments), [url]))

    def call(attempt: int, store: Any, path: str) -> Any:
        if request == "glob":  # Stores pass its arguments on to calls that take no timeout.
            store.invalidate_cache()
            return store.glob(path)
        if request == "ls":
            store.invalidate_cache(path)
        seconds = Limit.READ_SECONDS.most / 2 ** max(1, 4 - attempt)
        return getattr(store, request)(path, **arguments, **{"timeout": seconds} if store.async_impl else {})

    return with_retries(url, lambda attempt: _sorted(url, partial(call, attempt)))


def matching_urls(pattern: str) -> list[str]:
    """Sorted, and without hidden files, as for a pattern of local paths."""
    names = sorted(ask(pattern, "glob"))
    scheme = pattern.partition("://")[0] + "://"
    visible = (name.rstrip("/") for name in names if not name.rstrip("/").rpartition("/")[2].startswith("."))
    return [name if "://" in name else scheme + name for name in visible]


def upload(file: str, url: str) -> None:
    """A store shows an object only once it is whole."""
    try:
        with_retries(url, lambda _: _sorted(url, lambda store, path: store.put_file(file, path)))
    except DataError:
        raise StorageError(f"{url}: there is no such place to write to") from None


def _sorted(url: str, call: Callable[[Any, str], Any]) -> Any:
    from fsspec.core import url_to_fs

    try:
        store, path = url_to_fs(url, **{"encoded": True} if is_http(url) else {})
    except (ImportError, ValueError) as error:
        extra = "; install dali-mm's `s3` extra" * url.startswith("s3")
        raise RecipeError(f"{url}: fsspec cannot open such URLs: {error}{extra}") from None
    host = "/".join(url.split("/", 3)[:3])
    try:
        answer = call(store, path)
    except Exception as error:  # noqa: BLE001 - each store's client has its own types
        # Over HTTP, fsspec says of every failure that the file is missing, and only the cause tells.
        cause = (error.__cause__ or error) if is_http(url) else error
        status = getattr(cause, "status", None)
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise DataError(f"{url}: no such file", Reason.MISSING_FILE) from None
        is_refused = isinstance(cause, PermissionError) or status in (400, 401, 403, 416)
        raise TransientError(
            f"{url}: {type(cause).__name__}: {cause}", is_likely=host in _have_answered and not is_refused
        ) from cause
    _have_answered.add(host)
    return answer


def read_range(url: str, start: int = 0, stop: int | None = None) -> bytes:
    if stop is not None and stop - start > _LONGEST_READ:
        starts = range(start, stop, _LONGEST_READ)
        return b"".join(read_range(url, at, min(at + _LONGEST_READ, stop)) for at in starts)
    data = ask(url, "cat_file", **{"start": start, "end": stop} if start or stop else {})
    if stop is not None and len(data) > stop - start:
        raise StorageError(f"{url}: the server does not give the ranges of bytes that are asked for")
    return bytes(data)


def open_remote(url: str) -> BinaryIO:
    size = int(ask(url, "info")["size"] or 0)
    return open_ranges(url, size, lambda start, length: read_range(url, start, start + length))
