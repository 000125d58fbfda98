"""Chooses the frames of the scene that a conversation names, and replaces those that turn out to be bad."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.overrides import Overrides
from dali_mm.core.sample import Part, Sample, Turn
from dali_mm.core.scene import Frame, Frames, Views
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.plan.views.sample import chosen_and_spares
from dali_mm.sources.conversations.scene_keys import SCENE

_SPARES_EACH_WAY = 3


@dataclass(frozen=True, slots=True)
class _Usable:
    """Those of some frames whose headers can be read."""

    frames: Frames
    indexes: Sequence[int]

    def __iter__(self) -> Iterator[Frame]:
        for index in self.indexes:
            with suppress(DataError):
                yield self.frames[index]


def with_chosen_frames(sample: Sample, random: Random, *, is_evaluation: bool) -> Sample:
    """Returns the sample with its scene's frames at the placeholder, as pictures or as a video."""
    assert sample.named_scene is not None
    name, scene, settings, frame_rate = sample.named_scene
    if scene is None or settings is None:
        raise RecipeError(
            f"scenes_from: the prepared rows name scenes such as {name!r:.80}, so they need this key"
        )
    if len(scene.frames) < settings.min_frames:
        cause = f"{scene.name} has {len(scene.frames)} usable frames, and min_frames is {settings.min_frames}"
        raise DataError(cause, Reason.TOO_SMALL)
    least, most = settings.views.count
    count = (least + most) // 2 if is_evaluation or least == most else random.randint(least, most)
    chosen = list(dict.fromkeys(chosen_and_spares(scene, count, settings, random)[0]))
    if settings.views.sampler != "sequence":  # It has a key of its own for the order.
        chosen.sort()
    frames, spares = [], []
    for index, neighbours in zip(chosen, _neighbours(chosen, len(scene.frames)), strict=True):
        frames.append(next(iter(_Usable(scene.frames, [index, *neighbours])), None) or scene.frames[index])
        spares.append(_Usable(scene.frames, neighbours))
    views, pictures = Views(tuple(frames), scene.facts, tuple(spares)), [frame.picture for frame in frames]
    media: Sequence[Part] = pictures
    if frame_rate:
        times, overrides = (
            np.arange(len(frames)) / frame_rate,
            Overrides(min_frames=len(frames), max_frames=len(frames)),
        )
        media = [
            Clip(
                scene.name,
                pictures[0].size,
                times,
                len(frames) / frame_rate,
                pictures.__getitem__,
                (),
                overrides,
            )
        ]

    def with_media(turn: Turn) -> Turn:
        parts = (one for part in turn.parts for one in ((views, *media) if part is views else (part,)))
        return replace(turn, parts=tuple(parts))

    return replace(sample, turns=tuple(map(with_media, SCENE.place(sample.turns, [views]))), named_scene=None)


def _neighbours(chosen: Sequence[int], total: int) -> list[list[int]]:
    """Returns the frames next to each chosen one, nearest first. No frame is listed twice."""
    taken, neighbours = set(chosen), [list[int]() for _ in chosen]
    for distance in range(1, _SPARES_EACH_WAY + 1):
        for index, own in zip(chosen, neighbours, strict=True):
            for other in (index + distance, index - distance):
                if 0 <= other < total and other not in taken:
                    own.append(other)
                    taken.add(other)
    return neighbours


def with_spare_frames(sample: Sample, faults: Mapping[ImageRef, DataError]) -> Sample:
    """Returns the sample with a spare frame for each image that has a fault. Raises a fault that has none."""
    views = sample.geometry
    if not (isinstance(views, Views) and views.spares):
        raise next(iter(faults.values()))
    slots = {frame.colour.identity: slot for slot, frame in enumerate(views.frames)}
    frames, spares, replacements = list(views.frames), list(views.spares), {}
    for identity, fault in {image.identity: fault for image, fault in faults.items()}.items():
        if (slot := slots.get(identity)) is None:
            raise fault
        old = frames[slot].picture
        usable = [
            frame
            for frame in spares[slot]
            if frame.picture.size == old.size and frame.colour.identity != identity
        ]
        if not usable:
            raise fault
        frames[slot], spares[slot], replacements[identity] = usable[0], usable[1:], usable[0].picture
    changed = Views(tuple(frames), views.facts, tuple(spares))

    def image(old: ImageRef) -> ImageRef:
        new = replacements.get(old.identity)
        return replace(new, size=old.size, crop=old.crop, jitter=old.jitter) if new else old

    def part(old: Part) -> Part:
        if isinstance(old, Clip):
            return replace(old, frame=lambda index: image(old.frame(index)))
        return changed if old is views else image(old) if isinstance(old, ImageRef) else old

    return replace(
        sample, turns=tuple(replace(turn, parts=tuple(map(part, turn.parts))) for turn in sample.turns)
    )
