"""Writes rows into a tar whose members are named and grouped as WebDataset expects."""

import hashlib
import json
import re
import tarfile
from dataclasses import replace
from typing import BinaryIO, TypeVar

import deflate

from dali_mm.core.depth import DepthRef
from dali_mm.core.media import Blob, Clip, Extent, ImageRef
from dali_mm.core.raster import RasterRef
from dali_mm.core.sample import Part, Sample
from dali_mm.core.scene import Covisibility, Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import pose_matrix
from dali_mm.preparation.conversion import with_frames
from dali_mm.sources.prepared.scenes import StoredMatrix, matrix_bytes

_Ref = TypeVar("_Ref", ImageRef, DepthRef, RasterRef)

_SUFFIX_BY_MAGIC = {b"\xff\xd8": "jpg", b"\x89P": "png", b"II": "tif"}
_NAME_SUFFIX = re.compile(r"\.([a-z0-9]{1,5})$")


class TarWriter:
    """Appends frames and samples to a tar, and stores identical media files only once.

    Members are named by row and frame number, never by names that come from the data.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._extent_by_digest: dict[bytes, Extent] = {}

    def frame(self, key: str, frame: Frame) -> Frame:
        """Writes a frame's files and cameras, and returns the frame with blobs that point into the tar.

        Colour and depth are stored next to each other, so that loading both takes one read.
        """
        colour = self._store(f"{key}.colour", frame.colour)
        depth = frame.depth and self._store(f"{key}.depth", frame.depth)
        rasters = tuple(self._store(f"{key}.{_member_name(raster.name)}", raster) for raster in frame.rasters)
        metadata = {"name": frame.name, "camera_to_world": pose_matrix(frame.pose).tolist()}
        metadata["colour_intrinsics"] = frame.colour_camera.matrix().tolist()
        if depth:
            metadata |= {
                "depth_intrinsics": frame.depth_camera.matrix().tolist(),
                "depth_scale": depth.coding.scale,
            }
        self._add(f"{key}.json", json.dumps(metadata).encode())
        return replace(frame, colour=colour, depth=depth, rasters=rasters)

    def covisibility(self, key: str, covisibility: Covisibility) -> StoredMatrix:
        """Writes a scene's matrix, and returns its place in the tar."""
        data = matrix_bytes(covisibility)
        extent = Extent("", self._add(f"{key}.covisibility.bin", data), len(data), deflate.crc32(data))
        return StoredMatrix(extent, len(covisibility.indexes))

    def sample(self, key: str, sample: Sample) -> Sample:
        """Writes a sample's media and messages, and returns the sample with blobs that point into the tar."""
        blobs: dict[Blob, Blob] = {}

        def image(ref: ImageRef) -> ImageRef:
            if ref.blob not in blobs:
                blobs[ref.blob] = self._store(f"{key}.{len(blobs)}", ref).blob
            return replace(ref, blob=blobs[ref.blob])

        def clip_frame(clip: Clip, index: int) -> ImageRef | DataError:
            try:
                return image(clip.frame(index))
            except DataError as error:
                return error

        def store_part(part: Part) -> Part:
            if isinstance(part, Clip):
                return with_frames(part, [clip_frame(part, index) for index in range(len(part.times))])
            return image(part) if isinstance(part, ImageRef) else part

        turns = tuple(replace(turn, parts=tuple(map(store_part, turn.parts))) for turn in sample.turns)
        messages = [
            {"role": turn.role, "content": "".join(_text_or_placeholder(part) for part in turn.parts)}
            for turn in turns
        ]
        self._add(f"{key}.json", json.dumps({"messages": messages}).encode())
        return replace(sample, turns=turns)

    def finish(self) -> int:
        """Writes the end-of-archive marker and returns the tar's size in bytes."""
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        return self._file.tell()

    def _store(self, name: str, ref: _Ref) -> _Ref:
        """Stores the bytes of ``ref`` unless the tar already has them, and returns a reference to them."""
        data = ref.blob.data or b""
        digest = hashlib.sha256(data).digest()
        if digest not in self._extent_by_digest:
            name_suffix = _NAME_SUFFIX.search(ref.blob.name.lower())
            suffix = _SUFFIX_BY_MAGIC.get(data[:2], name_suffix[1] if name_suffix else "bin")
            self._extent_by_digest[digest] = Extent(
                "", self._add(f"{name}.{suffix}", data), len(data), deflate.crc32(data)
            )
        return replace(ref, blob=Blob(ref.blob.name, None, self._extent_by_digest[digest]))

    def _add(self, name: str, data: bytes) -> int:
        """Appends a member and returns the offset of its data."""
        header = tarfile.TarInfo(name)
        header.size = len(data)
        self._file.write(header.tobuf())
        start = self._file.tell()
        self._file.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
        return start


def _member_name(raster: str) -> str:
    return re.sub(r"\W", "_", raster, flags=re.ASCII)[:60]


def _text_or_placeholder(part: Part) -> str:
    if isinstance(part, str):
        return part
    return {ImageRef: "<image>", Clip: "<video>"}.get(type(part), "")
