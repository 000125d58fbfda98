"""Goes through many frames of a scene, and decodes those of a video in one pass.

To decode each by itself would start again at its key frame, which may lie hundreds of frames back.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.scene import Frame, Frames
from dali_mm.errors import DataError
from dali_mm.media.colour import as_ppm
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.video import read_frames


def frame_or_error(frames: Frames | Sequence[Frame], index: int) -> Frame | DataError:
    """Returns a frame, or the error that makes it unusable."""
    try:
        return frames[index]
    except DataError as error:
        return error.with_traceback(None)


def decoded_frames(frames: Frames | Sequence[Frame], indexes: Iterable[int]) -> Iterator[Frame | DataError]:
    """Yields the frame or the error at each index. The colour of a video's frame becomes a file."""
    listed = [frame_or_error(frames, index) for index in indexes]
    decoded = _decoded([frame for frame in listed if isinstance(frame, Frame) and frame.colour.timestamp])
    for frame in listed:
        yield next(decoded) if isinstance(frame, Frame) and frame.colour.timestamp else frame


def _decoded(frames: Sequence[Frame]) -> Iterator[Frame | DataError]:
    """Yields the frames of one video in their order. Damage costs those up to the next key frame."""
    done, early = 0, {}
    while done < len(frames):
        first = done
        try:
            for index, data in _files([frame.colour for frame in frames[first:]]):
                early[first + index] = data
                while done in early:
                    colour = frames[done].colour
                    blob = Blob(colour.blob.name, early.pop(done))
                    colour = replace(colour, blob=blob, timestamp=None, frame_cache=None)
                    yield replace(frames[done], colour=colour)
                    done += 1
        except DataError as error:
            key = _key_of(frames[done])
            while done < len(frames) and _key_of(frames[done]) == key:
                yield DataError(str(error), error.reason)
                done += 1
            early.clear()


def _files(refs: Sequence[ImageRef]) -> Iterator[tuple[int, bytes]]:
    """Yields the index of each frame with its cached JPEG, as training would read it, or else with a PPM."""
    if refs[0].frame_cache:
        return enumerate(read_cached_frames([ref])[0] for ref in refs)
    return ((index, as_ppm(refs[index].size, pixels.tobytes())) for index, pixels in read_frames(refs))


def _key_of(frame: Frame) -> int | None:
    assert frame.colour.timestamp
    return frame.colour.timestamp.key
