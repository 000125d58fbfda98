"""Calls a model's processor on pictures and videos that are given by their sizes and rendered pixels."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from PIL import Image

from dali_mm.core.render import Filter
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.media_text import MediaTokens
from dali_mm.formats.transformers.processor import Processor
from dali_mm.geometry.camera import Size
from dali_mm.util.forks import awaited_by_forks

Resize = tuple[Size, Filter]


class Frames(NamedTuple):
    """The frames that are taken of a video, and what the processor may write about its times."""

    indexes: tuple[int, ...]
    total: int
    duration: float


class Medium(NamedTuple):
    """What the processor is told of a picture or a video."""

    size: Size
    frames: Frames | None = None

    def shape(self, size: Size | None = None) -> tuple[int, ...]:
        """Returns the shape of its pixels, at its own size or at another."""
        width, height = size or self.size
        return (len(self.frames.indexes), 3, height, width) if self.frames else (3, height, width)

    def metadata(self) -> Any:
        """Returns what transformers knows of a video that it has decoded itself."""
        from transformers.video_utils import VideoMetadata

        assert self.frames
        indexes, total, duration = self.frames
        times = {"fps": round(total / duration, 6), "duration": round(duration, 6)}
        return VideoMetadata(total, frames_indices=list(indexes), **times, **self.size._asdict())


class Plan(NamedTuple):
    """What the processor makes of one medium."""

    medium: Medium
    resizes: tuple[Resize, ...]
    """The images that the renderers make for it."""
    is_whole: bool
    """Whether the one image has the medium's own size, because the processor resizes it itself."""
    tokens: MediaTokens
    token_types: Mapping[str, bytes]
    """For entries such as ``mm_token_type_ids``, the value for each of ``tokens.ids``."""


Part = int | tuple[Plan, Sequence[torch.Tensor]]
"""A number of tokens of text, or a medium with the pixels of its ``resizes``."""

_lock = awaited_by_forks(threading.RLock())


class ProcessorCalls:
    """Any thread may call this. A call holds a lock, because the processor's tokenizer has state."""

    def __init__(self, processor: Processor, markers: Mapping[str, str], blank: Medium) -> None:
        """Finds out, with a blank picture, how the processor wants to be called and what it adds."""
        self._processor, self._markers = processor, markers
        self._words = words = processor.hf.tokenizer
        self._controls = set(words.added_tokens_decoder)
        # This token stands for text, and so shows where a medium's tokens start and end.
        self._gap = next(
            (one for one in (words.pad_token, words.eos_token) if one and one != words.bos_token), ""
        )
        if not self._gap:
            raise RecipeError("its tokenizer has neither a padding token nor an end token")
        words.pad_token = words.pad_token or self._gap
        self._gap_id = words.convert_tokens_to_ids(self._gap)
        self.lends_resizes = False
        """Whether the renderers may carry the processor's resizes out."""
        self.nests_videos = False
        """Whether the processor wants a list of videos for each text."""
        self._nests_pictures = True
        probe = partial(self._call, [[1, (blank, _zeros(blank)), 1]])
        try:
            outputs = probe()
        except ValueError:
            self._nests_pictures = False
            outputs = probe()
        if "labels" in outputs:
            raise RecipeError("its processor makes the labels itself, from a prefix and a suffix")
        ids = outputs["input_ids"][0].tolist()
        start, stop = self._gaps(ids, 2)
        self.ids_before, self.ids_after = ids[:start], ids[stop + 1 :]
        """The ids that the processor puts around every text."""
        longer = self._call([[1, (blank, _zeros(blank)), 2]])
        self.follows_text = any(
            not _is_of_tokens(key) and getattr(value, "shape", 0) != getattr(longer[key], "shape", 0)
            for key, value in outputs.items()
        )
        """Whether an entry such as ``cross_attention_mask`` depends on where the media stand in the text."""
        with suppress(Exception):  # It needs torchvision, and a processor that takes tensors.
            self.lends_resizes = find_spec("torchvision") is not None
            probe()
            return
        self.lends_resizes = False

    def plans(self, media: Sequence[Medium]) -> tuple[Plan, ...]:
        """Returns what the processor makes of the media of one sample, which seldom takes any pixels."""
        resizes: list[dict[Resize, None]] = [{} for _ in media]

        def planned(pixels_of: Callable[[int], Any], *, is_whole: bool) -> tuple[Plan, ...]:
            parts = [part for number, one in enumerate(media) for part in ((one, pixels_of(number)), 1)]
            outputs = self._call([[1, *parts]])
            if not is_whole and (not all(resizes) or any(map(_is_unread, outputs.values()))):
                raise NotImplementedError("the processor uses pixels that it has not resized")
            gaps = self._gaps(outputs["input_ids"][0].tolist(), len(media) + 1)
            return tuple(
                Plan(
                    one,
                    ((one.size, "cubic"),) if is_whole else tuple(resizes[number]),
                    is_whole,
                    *self._tokens(outputs, gaps[number] + 1, gaps[number + 1]),
                )
                for number, one in enumerate(media)
            )

        def unread(device: str, number: int) -> torch.Tensor:
            def noted(size: Size, filter_: Filter) -> torch.Tensor:
                resizes[number][size, filter_] = None
                return torch.zeros(media[number].shape(size), dtype=torch.uint8, device=device)

            return _unread(media[number], noted)

        # A processor that reads values raises anything. Its steps after a resize may run on blank pixels.
        for device in ("meta", "cpu") if self.lends_resizes else ():
            with suppress(Exception):
                return planned(partial(unread, device), is_whole=False)
        return planned(lambda number: _zeros(media[number]), is_whole=True)

    def media_entries(self, sequences: Sequence[Sequence[Part]], padding_side: str) -> dict[str, Any]:
        """Returns the processor's entries for the media of each sequence."""
        texts = []
        for parts in sequences:
            text = [part if isinstance(part, int) else (part[0].medium, _input(*part)) for part in parts]
            if self.follows_text and isinstance(text[0], int):
                text[0] -= len(self.ids_before)
            texts.append(
                text if self.follows_text else [1, *(one for one in text if not isinstance(one, int))]
            )
        outputs = self._call(texts, padding_side)
        return {key: value for key, value in outputs.items() if not _is_of_tokens(key)}

    def _gaps(self, ids: Sequence[int], count: int) -> list[int]:
        gaps = [index for index, id_ in enumerate(ids) if id_ == self._gap_id][:count]
        if len(gaps) < count:
            raise RecipeError("its processor writes a prompt of its own instead of taking a conversation")
        return gaps

    def _tokens(
        self, outputs: Mapping[str, Any], start: int, stop: int
    ) -> tuple[MediaTokens, dict[str, bytes]]:
        ids = outputs["input_ids"][0].tolist()
        controls = [index for index in range(start, stop) if ids[index] in self._controls]
        inner = slice(controls[0], controls[-1] + 1)
        before, after = (
            self._words.decode(text, clean_up_tokenization_spaces=False)
            for text in (ids[start : inner.start], ids[inner.stop : stop])
        )
        types = {key: bytes(outputs[key][0, inner].tolist()) for key in outputs if key.endswith("type_ids")}
        return MediaTokens(before, tuple(ids[inner]), after), types

    def _call(self, sequences: Sequence[Sequence[Any]], padding_side: str = "right") -> dict[str, Any]:
        texts, pictures, videos = [], [], []
        for parts in sequences:
            media = [part for part in parts if not isinstance(part, int)]
            texts.append("".join(map(self._text, parts)))
            pictures.append([self._picture(pixels) for medium, pixels in media if not medium.frames])
            videos.append([(medium, pixels) for medium, pixels in media if medium.frames])
        arguments: dict[str, Any] = {"padding": True, "padding_side": padding_side}
        if any(pictures):
            arguments["images"] = (
                pictures if self._nests_pictures else [one for some in pictures for one in some]
            )
            arguments |= self._processor.image_arguments
        if any(videos):
            clips = [[pixels for _, pixels in some] for some in videos]
            arguments["videos"] = clips if self.nests_videos else [one for some in clips for one in some]
            arguments |= self._processor.video_arguments(
                [one.metadata() for some in videos for one, _ in some]
            )
        with _lock:
            outputs = self._processor.hf(text=texts, return_tensors="pt", **arguments)
        return {key: value for key, value in outputs.items() if key != "video_metadata"}

    def _picture(self, pixels: torch.Tensor) -> Any:
        """Every processor takes Pillow's images, but not every one takes tensors."""
        return pixels if self.lends_resizes else Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())

    def _text(self, part: Any) -> str:
        return (
            self._gap * part
            if isinstance(part, int)
            else self._markers["video" if part[0].frames else "image"]
        )


def _zeros(medium: Medium) -> torch.Tensor:
    return torch.zeros(medium.shape(), dtype=torch.uint8)


def _unread(medium: Medium, resizer: Callable[[Size, Filter], torch.Tensor]) -> torch.Tensor:
    from dali_mm.formats.transformers.unread import Unread  # It needs torchvision.

    return Unread.of(medium.shape(), resizer)


def _is_unread(value: Any) -> bool:
    return hasattr(value, "resizers")


def _input(plan: Plan, images: Sequence[torch.Tensor]) -> torch.Tensor:
    by_resize = dict(zip(plan.resizes, images, strict=True))
    return images[0] if plan.is_whole else _unread(plan.medium, lambda *resize: by_resize[resize])


def _is_of_tokens(key: str) -> bool:
    return key in ("input_ids", "attention_mask") or key.endswith("type_ids")
