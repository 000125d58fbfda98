"""A file system over local folders that is slow, fails or hangs on demand, as an object store may."""

import threading
from contextlib import suppress

import fsspec
from fsspec.implementations.local import LocalFileSystem


class FarStore(LocalFileSystem):
    """``far:///tmp/x`` is ``/tmp/x``. ``before`` is called with the path of each request."""

    protocol, cachable, local_file = "far", False, False
    before = staticmethod(lambda path: None)
    reads: list[str] = []  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("far://"))

    def cat_file(self, path, start=None, end=None):
        self.reads.append(path)
        self.before(path)
        with open(path, "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))


class Gate:
    """Holds each request for a matching path until ``count`` are waiting, and then stays open."""

    def __init__(self, count, holds=lambda path: True):
        self._barrier, self._holds, self.was_full = threading.Barrier(count, self._open), holds, False

    def _open(self):
        self.was_full = True

    def __call__(self, path):
        if self._holds(path) and not self.was_full:
            with suppress(threading.BrokenBarrierError):
                self._barrier.wait(60)
                self._barrier.abort()


fsspec.register_implementation("far", FarStore, clobber=True)
