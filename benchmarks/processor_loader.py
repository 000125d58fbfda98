"""A ``DataLoader`` over Qwen2-VL's own processors, as fine-tuning scripts have it."""

import random
from functools import partial

import torch
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor
from transformers.video_utils import load_video

MERGED = 4
IMAGES = Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 1003520})
VIDEOS = Qwen2VLVideoProcessor()


def load(path: str) -> tuple[torch.Tensor, int]:
    """Its patches, and its frames."""
    if not path.endswith(".mp4"):
        return IMAGES(Image.open(path).convert("RGB"), return_tensors="pt")["pixel_values"], 1
    frames, _ = load_video(path, backend="pyav", sample_indices_fn=partial(VIDEOS.sample_frames, fps=2))
    return VIDEOS(videos=[frames], do_sample_frames=False, return_tensors="pt")["pixel_values_videos"], len(
        frames
    )


class Packs(torch.utils.data.IterableDataset):
    def __init__(self, paths: list[str], budget: int):
        self.paths, self.budget = paths, budget

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        rng = random.Random(worker)
        while True:
            samples = [load(rng.choice(self.paths))]
            samples += [
                load(rng.choice(self.paths)) for _ in range(MERGED * self.budget // len(samples[0][0]) - 1)
            ]
            patches, frames = zip(*samples, strict=True)
            yield {
                "patches": torch.utils.data.default_collate(patches),
                "frames": sum(frames),
                "worker": worker,
            }


def data_loader(paths: list[str], budget: int, workers: int) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        Packs(paths, budget), batch_size=None, num_workers=workers, persistent_workers=True, in_order=False
    )
