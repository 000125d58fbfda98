"""The video file that holds a scene's colour."""

from collections.abc import Collection
from pathlib import Path

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.media.video import probe_video
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.frame_table import frame_key
from dali_mm.storage.tree import file_size, is_compressed

_SLOW_TO_UNPACK_BYTES = 1 << 24


class SceneVideo:
    """A video whose frames are numbered from ``first``, in the order in which a player shows them."""

    def __init__(self, folder: Folder, path: str, first: int) -> None:
        self.path = folder.find(path)
        file = folder.path / self.path
        clip = probe_video(Blob(str(file)))
        self._frame_at, self.numbers = clip.frame, range(first, first + len(clip.times))
        self.notices = []
        if is_compressed(file) and file_size(file) > _SLOW_TO_UNPACK_BYTES:
            message = (
                f"{file} is compressed in its zip, so every sample unpacks it from its start. Store videos "
                "without compression (`zip -0`), or run `dali-mm prepare`."
            )
            self.notices.append(Notice("compressed videos", message))

    def frame(self, number: int) -> ImageRef:
        """Returns the frame with this number."""
        return self._frame_at(number - self.numbers.start)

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
