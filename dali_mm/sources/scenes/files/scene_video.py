"""The video file that holds a scene's colour."""

from collections.abc import Collection, Sequence
from pathlib import Path

from dali_mm.core.media import Blob, FrameCache, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.media.frame_cache import FrameLabels
from dali_mm.media.video import probe_video
from dali_mm.media.video_scan import FRAMES_VERSION
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.frame_table import frame_key
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.locations import Location, inside
from dali_mm.storage.tree import file_size, is_compressed
from dali_mm.util.seeds import digest

_SLOW_KEY_FRAME_GAP = 60
_SLOW_TO_UNPACK_BYTES = 1 << 24


class SceneVideo:
    """A video whose frames are numbered from ``first``, in the order in which a player shows them."""

    def __init__(self, folder: Folder, path: str, first: int) -> None:
        self.path = folder.find(path)
        self._file = folder.path / self.path
        clip = probe_video(Blob(str(self._file)))
        self._frame_at, self.numbers = clip.frame, range(first, first + len(clip.times))
        is_counted = (timestamp := clip.frame(0).timestamp) is not None and timestamp.key is None
        self._key_frames = 1 if is_counted else len(clip.key_frames)

    def frame(self, number: int) -> ImageRef:
        """Returns the frame with this number."""
        return self._frame_at(number - self.numbers.start)

    def cache_in(self, root: Location, numbers: Sequence[int]) -> FrameCache:
        """Returns the place under ``root`` for these frames. It changes with them and with the video."""
        version = digest(str(self._file), file_stamp(self._file)[:2], FRAMES_VERSION, numbers)
        timestamps = [timestamp for number in numbers if (timestamp := self.frame(number).timestamp)]
        folder = inside(root, f"{self._file.name:.40}-{version:016x}")
        return FrameCache(str(folder), FrameLabels(timestamps, numbers))

    def why_slow(self) -> tuple[Notice, ...]:
        """Returns a notice if a frame takes far longer to decode from this video than from an image."""
        if (gap := len(self.numbers) // self._key_frames) > _SLOW_KEY_FRAME_GAP:
            cause = f"decoding can start only at every {gap:,} frames or so"
        elif is_compressed(self._file) and file_size(self._file) > _SLOW_TO_UNPACK_BYTES:
            cause = "it is compressed in its zip, so every sample unpacks it from its start"
        else:
            return ()
        message = f"{self._file} is slow to read, because {cause}. Set `frame_cache` to decode it only once."
        return (Notice("slow videos", message),)

    def check_numbering(self, keys: Collection[object], where: Path) -> None:
        """Refuses the frame numbers of other files if they seem to count from another start.

        Every frame would otherwise get its neighbour's pose or depth.
        """
        first, last = self.numbers[0], self.numbers[-1]
        named: set[object] = {frame_key(str(key)) for key in keys}
        other_first, beyond = (0, 0) if first else (1, last + 1)
        # A recorder may write one pose more than it writes frames, so that alone proves nothing.
        if beyond in named and (first or first not in named):
            raise DataError(
                f"{where}: it has a frame {beyond}, but the video's frames are {first} to {last}; if its "
                f"numbers count from {other_first}, set `first_frame: {other_first}`",
                Reason.BAD_FILE,
            )
