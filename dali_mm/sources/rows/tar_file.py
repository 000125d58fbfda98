"""WebDataset tars. Neighbouring members whose names agree up to the first dot are a row, and one read."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.limits import Limit
from dali_mm.core.media import Blob
from dali_mm.core.nesting import parse_json
from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.folder import by_numbers
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import open_blob, read_blob
from dali_mm.storage.places import Place, stamp_of

_MEDIA = {
    "image": ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "gif", "avif", "ppm", "img", "image"),
    "video": ("mp4", "mkv", "webm", "mov", "avi"),
}
_TURNS = {"conversations", "conversation", "messages", "texts"}
_CACHE_FROM_BYTES = 1 << 22


class TarFile:
    """Nothing is ever extracted, links are passed over, and a pickled member is never opened."""

    def __init__(self, path: Place) -> None:
        self.path, stamp = path, stamp_of(path)
        if stamp[0] < _CACHE_FROM_BYTES or len(stamp) == 1:
            self._starts = next(self._scan())
        else:  # A copy, since each mapping holds a descriptor and a dataset has thousands of tars.
            self._starts = cached_array(path, stamp, np.int64, self._scan).copy()
        self.blocks: Sequence[int] = [len(self._starts) - 1]

    def row(self, number: int) -> Any:
        start, end = self._starts[number : number + 2].tolist()
        Limit.ROW_BYTES.check(end - start, "the row", "bytes")
        data, files = read_blob(Blob(str(self.path)), start, end - start), {}
        for member in _members(self.path, io.BytesIO(data)):
            if member.offset_data + member.size > len(data):
                raise DataError(f"{member.name} is cut short", Reason.BAD_FILE)
            own = data[member.offset_data : member.offset_data + member.size]
            files[_split(member.name)[1].lower()] = Blob(f"{self.path}/{member.name}", own)
        return _fields(files)

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Each row's start, and last the end of the last row."""
        starts, key, end = [], None, 0
        with open_blob(Blob(str(self.path))) as file:
            for member in _members(self.path, file):
                if key != (key := _split(member.name)[0]):
                    starts.append(member.offset)
                    Limit.INDEX_ENTRIES.check(len(starts), self.path, "rows")
                end = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
            # Python's reader takes a damaged or missing header for the end.
            stopped = max(end, file.tell() - tarfile.BLOCKSIZE)
            file.seek(stopped)
            if (rest := file.read(2 * tarfile.BLOCKSIZE)) != bytes(2 * tarfile.BLOCKSIZE):
                cause = "damaged" if any(rest) else "cut short"
                raise DataError(f"{self.path}: the tar is {cause} at byte {stopped}", Reason.BAD_FILE)
        yield np.array([*starts, end], np.int64)


def _members(path: Place, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            before = -1
            while member := tar.next():
                if member.offset <= before or member.size < 0:
                    raise tarfile.ReadError("a member's size is negative")
                before, tar.members = member.offset, []  # type: ignore[attr-defined]
                if member.isreg() and not member.issparse() and all(_split(member.name)):
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{path}: not a whole, uncompressed tar: {error}", Reason.BAD_FILE) from None


def _split(name: str) -> tuple[str, str]:
    """The key, which a hidden file lacks, and the rest."""
    folder, _, base = name.rpartition("/")
    stem, _, rest = base.partition(".")
    return stem and f"{folder}/{stem}", rest


def _fields(files: dict[str, Blob]) -> dict[str, Any]:
    """Those of its JSON, with the members in the place of the media that it names."""
    found = parse_json(files["json"].data or b"", files["json"].name) if "json" in files else {}
    row = dict(found) if isinstance(found, dict) else {"conversations": found}
    try:
        if "txt" in files:
            row["text"] = (files["txt"].data or b"").decode("utf-8-sig").strip()
        if "cls" in files:
            row["label"] = int(files["cls"].data or b"")
    except ValueError as error:
        raise DataError(f"its .txt must be UTF-8 and its .cls a number: {error}") from None
    for medium, suffixes in _MEDIA.items():
        own = sorted((name for name in files if name.rpartition(".")[2] in suffixes), key=by_numbers)
        if not own:
            continue
        named = row.pop(f"{medium}s", None) or row.get(medium)
        wanted = [str(one).lower().rpartition("/")[2] for one in named] if isinstance(named, list) else []
        order = [one if one in own else one.partition(".")[2] for one in wanted]
        blobs = [files[name] for name in (order if order and set(order) == set(own) else own)]
        row[medium] = blobs if len(blobs) > 1 or wanted else blobs[0]
    caption = row.get("text", row.get("caption"))
    if isinstance(caption, str) and not row.keys() & _TURNS:
        row["text"] = caption
        row["messages"] = [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}]
    return row
