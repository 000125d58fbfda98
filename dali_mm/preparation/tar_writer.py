"""Lays rows into a tar, with members named and grouped as WebDataset has them."""

import hashlib
import json
import re
import tarfile
from dataclasses import replace
from typing import BinaryIO, TypeVar

import deflate

from dali_mm.core.media import Blob, Clip, DepthRef, Extent, ImageRef
from dali_mm.core.sample import Frame, Part, Sample
from dali_mm.errors import DataError
from dali_mm.geometry.camera import pose_matrix
from dali_mm.preparation.conversion import with_frames

_Ref = TypeVar("_Ref", ImageRef, DepthRef)

_SUFFIXES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"II": "tif"}
_OWN_SUFFIX = re.compile(r"\.([a-z0-9]{1,5})$")


class TarWriter:
    """Members are named by number, never by the data. Bytes that a shard already has are not stored again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._known: dict[bytes, Extent] = {}

    def frame(self, key: str, frame: Frame) -> Frame:
        """Colour and depth lie side by side, so that they take one read."""
        colour = self._placed(f"{key}.colour", frame.colour)
        depth = frame.depth and self._placed(f"{key}.depth", frame.depth)
        facts = {"name": frame.name, "camera_to_world": pose_matrix(frame.pose).tolist()}
        facts["colour_intrinsics"] = frame.colour_camera.matrix().tolist()
        if depth:
            facts |= {
                "depth_intrinsics": frame.depth_camera.matrix().tolist(),
                "depth_scale": depth.coding.scale,
            }
        self._add(f"{key}.json", json.dumps(facts).encode())
        return replace(frame, colour=colour, depth=depth)

    def sample(self, key: str, sample: Sample) -> Sample:
        blobs: dict[Blob, Blob] = {}

        def image(ref: ImageRef) -> ImageRef:
            if ref.blob not in blobs:
                blobs[ref.blob] = self._placed(f"{key}.{len(blobs)}", ref).blob
            return replace(ref, blob=blobs[ref.blob])

        def clip_frame(clip: Clip, index: int) -> ImageRef | DataError:
            try:
                return image(clip.frame(index))
            except DataError as error:
                return error

        def placed(part: Part) -> Part:
            if isinstance(part, Clip):
                return with_frames(part, [clip_frame(part, index) for index in range(len(part.times))])
            return image(part) if isinstance(part, ImageRef) else part

        turns = tuple(replace(turn, parts=tuple(map(placed, turn.parts))) for turn in sample.turns)
        words = [
            {"role": turn.role, "content": "".join(_spelt(part) for part in turn.parts)} for turn in turns
        ]
        self._add(f"{key}.json", json.dumps({"messages": words}).encode())
        return replace(sample, turns=turns)

    def finish(self) -> int:
        """Returns the tar's size."""
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        return self._file.tell()

    def _placed(self, name: str, ref: _Ref) -> _Ref:
        data = ref.blob.data or b""
        digest = hashlib.sha256(data).digest()
        if digest not in self._known:
            own = _OWN_SUFFIX.search(ref.blob.name.lower())
            suffix = _SUFFIXES.get(data[:2], own[1] if own else "bin")
            self._known[digest] = Extent(
                "", self._add(f"{name}.{suffix}", data), len(data), deflate.crc32(data)
            )
        return replace(ref, blob=Blob(ref.blob.name, None, self._known[digest]))

    def _add(self, name: str, data: bytes) -> int:
        header = tarfile.TarInfo(name)
        header.size = len(data)
        self._file.write(header.tobuf())
        start = self._file.tell()
        self._file.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
        return start


def _spelt(part: Part) -> str:
    return part if isinstance(part, str) else {ImageRef: "<image>", Clip: "<video>"}.get(type(part), "")
