"""``DataLoader``s for Qwen2-VL: over its own processor as users have it, and the best that we can write.

The best one tokenises a batch at once, decodes JPEG at a reduced scale and grey as one channel, decodes only
the video frames that it needs, and sends bytes through shared memory.
"""

import io
import json
import math
from collections.abc import Iterator
from itertools import cycle, islice, pairwise
from pathlib import Path

import cv2
import numpy as np
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms.v2 import functional
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from benchmarks.decoders import decoded
from benchmarks.inputs import MARKERS, TURN_END, TURN_START
from benchmarks.torch_loader import shared, worker_id

PATCH, BLOCK, MIN_PIXELS = 14, 28, 3136
MEAN, STD = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])


class Chats(torch.utils.data.IterableDataset):
    """Yields packed batches of ``samples`` rows. ``method`` names the function that makes one."""

    def __init__(self, method: str, model: str, rows: Path, samples: int, max_pixels: int, frames: int):
        self.method, self.lines, self.samples = method, rows.read_text().splitlines(), samples
        self.max_pixels, self.frames = max_pixels, frames
        self.hf = transformers.AutoProcessor.from_pretrained(model)
        self.start, self.end, *_, self.image_pad, self.video_pad = self.hf.tokenizer.convert_tokens_to_ids(
            [TURN_START, TURN_END, *MARKERS]
        )
        self.opening = self.hf.tokenizer.encode("assistant\n", add_special_tokens=False)

    def __iter__(self) -> Iterator[dict]:
        cv2.setNumThreads(1)
        lines = islice(cycle(self.lines), 100 * worker_id(), None)
        while True:
            yield self.batch(islice(lines, self.samples)) | {"frames": self.samples, "worker": worker_id()}

    def batch(self, lines) -> dict:
        conversations = [json.loads(line)["messages"] for line in lines]
        media = [turns[0]["content"][0] for turns in conversations if isinstance(turns[0]["content"], list)]
        return getattr(self, self.method)(conversations, [medium[medium["type"]] for medium in media])

    def processor(self, conversations: list, paths: list[str]) -> dict:
        texts = self.hf.apply_chat_template(conversations, tokenize=False)
        size = {"size": {"shortest_edge": MIN_PIXELS, "longest_edge": self.max_pixels}}
        if self.frames:
            videos = [by_usual_decoder(path, self.frames) for path in paths]
            media = {"videos": videos, "videos_kwargs": size | {"do_sample_frames": False}}
        else:
            media = {"images": [*map(opened, paths)], "images_kwargs": size} if paths else {}
        inputs = self.hf(text=texts, **media)
        patches = inputs.get("pixel_values_videos" if self.frames else "pixel_values")
        pixels = {"pixels": torch.as_tensor(patches)} if paths else {}
        return self._packed([*map(np.asarray, inputs["input_ids"])]) | pixels

    def best(self, conversations: list, paths: list[str]) -> dict:
        if not paths:
            return self._tokens(conversations, 0)
        rows = None
        for index, path in enumerate(paths):
            frames = self._frames(path) if self.frames else [self._picture(path)]
            count = math.prod(frames[0].shape[1:]) // PATCH**2
            if rows is None:  # All files of a workload have one size.
                rows = shared((len(paths), max(1, self.frames // 2), count, 3, 2, PATCH**2), torch.uint8)
            for number, frame in enumerate(frames):
                moments = slice(number % 2, number % 2 + 1) if self.frames else slice(None)
                rows.numpy()[index, number // 2, :, :, moments] = patches(frame)[:, :, None]
        return self._tokens(conversations, rows.shape[1] * count // 4) | {
            "pixels": rows.view(-1, 6 * PATCH**2)
        }

    def nvjpeg(self, conversations: list, paths: list[str]) -> dict:
        """Leaves the files to ``on_the_card``."""
        size = self._size(*Image.open(paths[0]).size)
        files = [torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths]
        return self._tokens(conversations, math.prod(size) // BLOCK**2) | {"files": files, "size": size}

    def _size(self, width: int, height: int) -> tuple[int, int]:
        return smart_resize(height, width, BLOCK, MIN_PIXELS, self.max_pixels)

    def _picture(self, path: str) -> torch.Tensor:
        header = Image.open(io.BytesIO(data := Path(path).read_bytes()))
        is_turned = header.format == "JPEG" and header.getexif().get(ExifTags.Base.Orientation) == 6
        size = self._size(*header.size)
        planes = resized(torch.from_numpy(decoded(data, size[::-1], header.mode)).permute(2, 0, 1), size)
        return planes.rot90(-1, (1, 2)) if is_turned else planes

    def _frames(self, path: str) -> list[torch.Tensor]:
        import av

        with av.open(path) as file:
            stream, frames, scaler = file.streams.video[0], [], av.video.reformatter.VideoReformatter()
            (height, width), decoder = (
                self._size(stream.codec_context.width, stream.codec_context.height),
                stream.codec_context,
            )
            decoder.thread_count = 1
            decoder.open()
            packets = [packet for packet in file.demux(stream) if packet.size]
            wanted = set(
                np.sort([packet.pts for packet in packets])[chosen(len(packets), self.frames)].tolist()
            )
            starts = [number for number, packet in enumerate(packets) if packet.is_keyframe]
            for start, stop in pairwise([*starts, len(packets)]):
                group = packets[start:stop]
                while group and group[-1].pts not in wanted:
                    group.pop()
                for packet in [*group, None]:
                    decoder.skip_frame = "NONREF" if packet and packet.pts not in wanted else "DEFAULT"
                    for frame in (frame for frame in decoder.decode(packet) if frame.pts in wanted):
                        rgb = scaler.reformat(
                            frame, width, height, "rgb24", interpolation="BICUBIC", threads=1
                        )
                        frames.append(torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1))
                decoder.flush_buffers()
        return frames

    def _tokens(self, conversations: list, media_tokens: int) -> dict:
        tokenizer = self.hf.tokenizer
        texts = tokenizer.apply_chat_template(conversations, tokenize=False)
        samples = [np.array(one.ids) for one in tokenizer.backend_tokenizer.encode_batch_fast(texts)]
        if media_tokens:
            pad = self.video_pad if self.frames else self.image_pad
            samples = [ids.repeat(np.where(ids == pad, media_tokens, 1)) for ids in samples]
        return self._packed(samples)

    def _packed(self, samples: list[np.ndarray]) -> dict:
        """Finds the answers by their control tokens. It leaves the positions of RoPE to the model."""
        ids = np.concatenate(samples)
        labels, ends = np.full_like(ids, -100), np.flatnonzero(ids == self.end)
        starts = (
            np.flatnonzero((ids[:-1] == self.start) & (ids[1:] == self.opening[0])) + len(self.opening) + 1
        )
        for start, stop in zip(starts.tolist(), (ends[ends.searchsorted(starts)] + 1).tolist(), strict=True):
            labels[start:stop] = ids[start:stop]
        return {"tokens": torch.from_numpy(np.stack([ids, labels])), "lengths": [*map(len, samples)]}


def chosen(total: int, count: int) -> np.ndarray:
    return np.arange(count) * total // count


def opened(path: str) -> Image.Image:
    """Turns the picture upright and puts it on white, as Qwen's own utilities do."""
    ImageOps.exif_transpose(image := Image.open(path), in_place=True)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def by_usual_decoder(path: str, count: int):
    """Decodes with torchcodec if it is installed, and else with PyAV, as transformers does."""
    from transformers.video_utils import load_video

    backend = "torchcodec" if transformers.utils.is_torchcodec_available() else "pyav"
    return load_video(
        path,
        backend=backend,
        sample_indices_fn=lambda metadata, **_: chosen(metadata.total_num_frames, count),
    )[0]


def resized(planes: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return functional.resize(planes, size, functional.InterpolationMode.BICUBIC)


def patches(planes: torch.Tensor) -> np.ndarray:
    """Cuts planes into [patches, channels, pixels]. A patch's row moves as one element."""
    channels, height, width = planes.shape
    pixels = np.ascontiguousarray(planes.permute(1, 2, 0).numpy())
    runs = np.stack(cv2.split(pixels)).view(f"V{PATCH}")
    blocks = runs.reshape(channels, height // BLOCK, 2, PATCH, width // BLOCK, 2).transpose(1, 4, 2, 5, 0, 3)
    return blocks.copy().view(np.uint8).reshape(-1, channels, PATCH**2)


def on_the_card(batch: dict, device: str) -> dict:
    """Makes the model's float32 patches on the device, from bytes or from JPEG files."""
    from torchvision.io import decode_jpeg

    if "files" in batch:
        images = resized(torch.stack(decode_jpeg(batch["files"], device=device)), batch["size"])
        blocks = (
            images.unflatten(3, (-1, 2, PATCH)).unflatten(2, (-1, 2, PATCH)).permute(0, 2, 5, 3, 6, 1, 4, 7)
        )
        pixels = blocks.reshape(-1, 3, 1, PATCH**2).expand(-1, 3, 2, -1).flatten(2)
    else:
        pixels = batch["pixels"].to(device, non_blocking=True).view(-1, 3, 2 * PATCH**2)
    mean, std = (255 * one.to(device)[:, None] for one in (MEAN, STD))
    return {"pixels": ((pixels - mean) / std).flatten(1), "tokens": batch["tokens"].to(device)}
