"""Compares one synthetic sample with what the model's own processor makes of it, when a loader is built.

The sample's renders are carried out by Pillow, so the check costs no DALI pipeline. It finds a setting or a
layout that a family misses. That the renderers agree with Pillow does not depend on the model.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.core.render import Render
from dali_mm.core.sample import Turn
from dali_mm.core.segments import Segment
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.learnt_family import LearntSegment
from dali_mm.formats.transformers.processor import wrap_processor_errors
from dali_mm.geometry.camera import Size

_SIZE = Size(413, 277)
"""The size of the picture, which is neither square nor a multiple of any patch."""
_QUESTION, _ANSWER = "What is shown here?", "Soft colours."
_MAX_GREY_LEVELS = 1
_FILTERS = {
    "linear": Image.Resampling.BILINEAR,
    "cubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


def compare_with_processor(
    family: Family, segments_of: Callable[[Sequence[Turn]], Sequence[Segment]]
) -> None:
    """Raises ``RecipeError`` unless the family gives the ids, sizes and pixels that the processor gives.

    ``segments_of`` lays a conversation out as for training.
    """
    family.check(partial(_compare, family, segments_of))


def _compare(family: Family, segments_of: Callable[[Sequence[Turn]], Sequence[Segment]], case: str) -> None:
    """``case`` is "a picture", "several pictures" or "a video"."""
    sizes = {
        "a picture": [_SIZE],
        "several pictures": [_SIZE, Size(150, 333)],
        "a video": [Size(200, 120)] * 4,
    }[case]
    random = np.random.default_rng(0)
    pictures = {
        ImageRef(Blob(f"synthetic picture {number}"), size): Image.fromarray(
            random.integers(32, 224, (5, 7, 3), np.uint8)
        ).resize(size, Image.Resampling.BICUBIC)
        for number, size in enumerate(sizes)
    }
    images = list(pictures)
    parts: Sequence[ImageRef | Clip] = images
    if case == "a video":
        parts = [Clip("a synthetic video", sizes[0], np.arange(4) / 2, 2, images.__getitem__)]
    with wrap_processor_errors(family.files, family.name):
        segments = segments_of((Turn("user", (*parts, _QUESTION)), Turn("assistant", (_ANSWER,), loss=True)))
        renders = [render for segment in segments for render in segment.renders]
        media: list[dict[str, Any]] = [{"type": "image", "image": picture} for picture in pictures.values()]
        if case == "a video":
            (video,) = (segment.plan.medium for segment in segments if isinstance(segment, LearntSegment))
            frames = [
                np.asarray(pictures[images[index]].resize(video.size)) for index in video.frames.indexes
            ]
            media = [{"type": "video", "video": np.stack(frames), "metadata": video.metadata()}]
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": [*media, {"type": "text", "text": _QUESTION}]},
            {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]},
        ]
        if not (expected := family.processor_inputs(messages, family.picture_size(images[0], 1))):
            return
        patches = torch.cat([_patches(render, pictures[render.image]) for render in renders])
        pixels = {renders[0].output: patches.round().byte() if family.takes_levels else patches}
        ours = family.padded_entries([segments], "right")
        ours |= family.media_entries([segments], pixels, torch.device("cpu"))
        grey_level = family.grey_level or 1 / 255 / max(renders[0].normalisation.std)
        differences = [text for key in expected if (text := _difference(key, ours, expected, grey_level))]
    if differences:
        raise RecipeError(
            f"format: the family {family.name} does not give the inputs that the processor of "
            f"{family.files.location} gives for a sample with {case}: {'; '.join(differences)}"
        )


def _difference(
    key: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], grey_level: float
) -> str | None:
    """Says how our entry differs from the processor's, or returns None if it does not."""
    expected = torch.as_tensor(theirs[key])
    if key not in ours:
        # Some tokenizers add token types that are all 0, which is also what their absence means.
        return f"{key} is missing" if expected.any() else None
    actual = torch.as_tensor(ours[key])
    if key == "input_ids":
        ids, expected_ids = actual[0].tolist(), expected[0].tolist()
        if ids == expected_ids:
            return None
        pairs = enumerate(zip(ids, expected_ids, strict=False))
        first = next(
            (index for index, (id_, other) in pairs if id_ != other), min(len(ids), len(expected_ids))
        )
        shown = slice(first, first + 5)
        return f"from token {first} on, input_ids are {ids[shown]} instead of {expected_ids[shown]}"
    if actual.shape != expected.shape:
        return f"{key} has the shape {list(actual.shape)} instead of {list(expected.shape)}"
    if not actual.is_floating_point():
        return None if bool((actual == expected).all()) else f"{key} has other values"
    error = (actual - expected).abs().mean().item() / grey_level
    return None if error < _MAX_GREY_LEVELS else f"{key} differs by {error:.1f} grey levels on average"


def _patches(render: Render, picture: Image.Image) -> torch.Tensor:
    """Returns the patches that a renderer would make of the picture."""
    assert render.patches
    view, resample = render.view, _FILTERS[render.filter]
    if render.via:
        picture = picture.resize(render.via, resample).resize(view.size, resample)
    else:
        box = (
            max(view.left, 0),
            max(view.top, 0),
            min(view.right, picture.width),
            min(view.bottom, picture.height),
        )
        picture = picture.resize(view.size, resample, box)
    if render.canvas:
        canvas = Image.new("RGB", render.canvas.size, render.canvas.fill)
        canvas.paste(picture, (render.canvas.left, render.canvas.top))
        picture = canvas
    values = torch.from_numpy(np.array(picture)).float().div_(255)
    values.sub_(torch.tensor(render.normalisation.mean)).div_(torch.tensor(render.normalisation.std))
    side, merge = render.patches.side, render.patches.merge
    blocks = values.view(picture.height // side // merge, merge, side, -1, merge, side, 3)
    patches = blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, side, side)
    return patches.expand(-1, -1, render.patches.frames, -1, -1).flatten(1)
