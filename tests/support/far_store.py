"""A file system over local folders that is slow, fails or hangs on demand, as an object store may."""

import threading
import time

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


class Latency:
    """Sleeps, and counts how many do so at once."""

    def __init__(self, seconds):
        self.seconds, self.waiting, self.most = seconds, set(), 0

    def __call__(self, path):
        self.waiting.add(threading.get_ident())
        self.most = max(self.most, len(self.waiting))
        time.sleep(self.seconds)
        self.waiting.discard(threading.get_ident())


fsspec.register_implementation("far", FarStore, clobber=True)
