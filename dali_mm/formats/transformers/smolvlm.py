"""SmolVLM2: like Idefics3, but it also takes videos, as one tile for each frame after a timestamp."""

from typing import Any

from dali_mm.core.media import Clip
from dali_mm.formats.common.fitting import Fit, stretched_twice
from dali_mm.formats.common.video_frames import ProcessorSampler
from dali_mm.formats.transformers.idefics3 import Idefics3
from dali_mm.geometry.camera import Size

_DEFAULT_FPS, _DEFAULT_MAX_FRAMES = 1, 64


class SmolVLM(Idefics3):
    """The SmolVLM2 family. The tiles of its videos stand among those of its pictures."""

    name = "smolvlm"
    model_names = ("smolvlm", "SmolVLMProcessor")
    takes_video = True

    def new_frame_choice(self, video_processor: Any) -> ProcessorSampler:
        """Returns what chooses frames. This processor's ``num_frames`` is a limit and not a count."""
        video_processor.fps = video_processor.fps or _DEFAULT_FPS
        video_processor.num_frames = video_processor.num_frames or _DEFAULT_MAX_FRAMES
        return ProcessorSampler(video_processor, self.recipe.videos, max_frames=video_processor.num_frames)

    def frame_placement(self, clip: Clip, size: Size) -> Fit:
        """Returns the two resizes by which a frame, which is read at ``size``, becomes a tile."""
        first = self.first_size(clip.size, self.video_settings.size.longest_edge or self.side)
        return stretched_twice(size, first, Size(self.side, self.side))

    def video_inputs(self, clip: Clip, indexes: list[int]) -> dict[str, Any]:
        """Returns the video's duration and the times of its frames, which the processor writes as text."""
        from transformers.video_utils import VideoMetadata

        # At one frame a second the indexes are times, and real times suit a variable frame rate too.
        times, duration = clip.times[indexes].round(6).tolist(), round(clip.duration, 6)
        return {
            "video_metadata": [VideoMetadata(len(clip.times), 1, duration=duration, frames_indices=times)]
        }
