"""Finds the bytes of a file that lies in a zip, and unpacks them."""

import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import deflate

from dali_mm.core.media import Blob, Extent
from dali_mm.errors import DataError, Error, Reason
from dali_mm.storage.ranges import open_ranges
from dali_mm.storage.zip_index import Member, zip_index
from dali_mm.util.limits import Limit

_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""The signature, and the lengths of the name and of the extra field, after which the data starts."""
_ENCRYPTED = 1


class Compressed(NamedTuple):
    """A member that has to be unpacked."""

    packed: Blob
    member: Member

    def whole(self, data: bytes) -> bytes:
        """Returns the file's contents, given all of its packed bytes. It must use Deflate."""
        name, member = self.packed.name, self.member
        Limit.FILE_BYTES.check(member.size, name, "bytes, unpacked")
        with _as_data_error(name):
            contents = bytes(deflate.deflate_decompress(data, member.size))
        if deflate.crc32(contents) != member.crc:
            raise DataError(f"{name}: it is damaged in its zip: it fails its CRC", Reason.BAD_FILE)
        return contents

    def opened(self, packed: BinaryIO) -> BinaryIO:
        """Returns a file that unpacks as far as it is read. To seek backwards starts again from the top."""
        name, member, info = self.packed.name, self.member, zipfile.ZipInfo()
        _, info.compress_size, info.file_size, info.CRC, info.compress_type, _ = member
        with _as_data_error(name):
            file: Any = zipfile.ZipExtFile(packed, "r", info)

        def read(start: int, length: int) -> bytes:
            Limit.FILE_BYTES.check(length, name, "bytes, unpacked")
            with _as_data_error(name):
                file.seek(start)
                if len(data := file.read(length)) < length:
                    raise EOFError("it is cut short")
                return bytes(data)

        return open_ranges(name, member.size, read, is_far=False)


def member_at(
    name: str, archive: str, path: str, read: Callable[[Blob, int, int], bytes]
) -> Blob | Compressed:
    """Returns the file ``name``, which is at ``path`` in ``archive``. A stored file is a range of the zip."""
    member = zip_index(archive).find(path)
    if not path or (member and member.is_folder):
        raise DataError(f"{name}: cannot be read: it is a folder", Reason.BAD_FILE)
    if member is None:
        raise DataError(f"{name}: no such file", Reason.MISSING_FILE)
    if member.flags & _ENCRYPTED:
        raise DataError(f"{name}: it is encrypted in its zip; unpack the zip", Reason.UNSUPPORTED)
    header = read(Blob(archive), member.header_offset, _LOCAL_HEADER.size)
    signature, *lengths = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    if signature != b"PK\3\4":
        raise DataError(f"{name}: it is damaged in its zip: its header is missing", Reason.BAD_FILE)
    extent = Extent(archive, member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.packed_size)
    if member.method == zipfile.ZIP_STORED:
        return Blob(name, None, extent._replace(crc=member.crc))
    return Compressed(Blob(name, None, extent), member)


@contextmanager
def _as_data_error(name: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except NotImplementedError:
        cause = "its zip uses a compression that Python lacks, such as Deflate64; unpack the zip"
        raise DataError(f"{name}: {cause}", Reason.UNSUPPORTED) from None
    except Exception as error:  # Each compression has its own type of exception.
        raise DataError(f"{name}: it is damaged in its zip: {error}", Reason.BAD_FILE) from error
