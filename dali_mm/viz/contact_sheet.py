"""One picture of a G2VLM batch, drawn from its tensors alone."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dali_mm.core.batch import Batch
from dali_mm.core.render import CLIP, IMAGENET, Normalisation, Patches

_WIDTH, _MARGIN, _TILE, _GAP = 1400, 16, 140, 4
_STRIP_COLOURS = {"text": "#9aa3ad", "loss": "#e8590c", "views": "#1c7ed6", "pictures": "#37b24d"}


def contact_sheet(batch: Batch) -> Image.Image:
    batch = batch.to("cpu")
    rows: dict[str, Sequence[Image.Image]] = {}
    if "packed_depths" in batch:
        masks, depths = batch.packed_point_masks.numpy(), batch.packed_depths.numpy()
        views = batch.packed_dino_image_tensor_list.permute(0, 2, 3, 1).numpy()
        rows["Views"] = [_restored(view, IMAGENET) for view in views]
        rows["Depth"] = [_depth(d / depths.max(), mask) for d, mask in zip(depths, masks, strict=True)]
        rows["World points: a half-metre grid, which stays in place from view to view"] = [
            _grid(points, mask) for points, mask in zip(batch.packed_world_points.numpy(), masks, strict=True)
        ]
    if "packed_vit_images" in batch:
        rows["Pictures, rebuilt from their patches"] = list(_pictures(batch))

    sheet = Image.new("RGB", (_WIDTH, len(rows) * (_TILE + 34) + 90), "white")
    draw, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(15), _MARGIN
    for title, images in rows.items():
        draw.text((_MARGIN, top), title, "black", font)
        left = _MARGIN
        for image in images:
            width = max(1, image.width * _TILE // image.height)
            if left + width > _WIDTH - _MARGIN:
                break
            sheet.paste(image.resize((width, _TILE), Image.Resampling.LANCZOS), (left, top + 22))
            left += width + _GAP
        top += _TILE + 34
    title = f"{batch.sequence_length} tokens in {len(batch.samples)} samples:"
    left = _MARGIN
    for text, colour in {title: "black", **_STRIP_COLOURS}.items():
        draw.text((left, top), text, colour, font)
        left += int(draw.textlength(text, font)) + 12
    sheet.paste(_strip(batch, _WIDTH - 2 * _MARGIN), (_MARGIN, top + 22))
    return sheet


def _as_image(rgb: NDArray[np.floating]) -> Image.Image:
    return Image.fromarray(np.round(255 * np.clip(rgb, 0, 1)).astype(np.uint8))


def _restored(pixels: NDArray[np.float32], normalisation: Normalisation) -> Image.Image:
    return _as_image(pixels * normalisation.std + normalisation.mean)


def _depth(relative: NDArray[np.float32], mask: NDArray[np.bool_]) -> Image.Image:
    coloured = cv2.applyColorMap((255 * relative).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return _as_image(coloured / 255 * mask[..., None])


def _grid(points: NDArray[np.float32], mask: NDArray[np.bool_]) -> Image.Image:
    # Shifted, so that a floor at 0 does not flicker between two cells.
    return _as_image((0.35 + 0.5 * (np.floor(2 * points + 0.5) % 2)) * mask[..., None])


def _pictures(batch: Batch) -> Iterator[Image.Image]:
    patches, grids = Patches(), batch.packed_image_grid_thw.tolist()
    side, merge = patches.side, patches.merge
    for (_, h, w), rows in zip(
        grids, batch.packed_vit_images.split([h * w for _, h, w in grids]), strict=True
    ):
        blocks = rows.reshape(h // merge, w // merge, merge, merge, 3, patches.frames, side, side)[
            ..., 0, :, :
        ]
        yield _restored(blocks.permute(0, 2, 5, 1, 3, 6, 4).reshape(h * side, w * side, 3).numpy(), CLIP)


def _strip(batch: Batch, width: int) -> Image.Image:
    kinds = np.zeros(batch.sequence_length, np.uint8)
    for kind, key in enumerate(
        ("ce_loss_indexes", "packed_dino_token_indexes", "packed_vit_token_indexes"), 1
    ):
        if key in batch:
            kinds[batch[key].numpy()] = kind
    strip = Image.new("RGB", (width, 36))
    draw, colours = ImageDraw.Draw(strip), list(_STRIP_COLOURS.values())
    for x in range(width):
        draw.line((x, 0, x, strip.height), colours[kinds[x * len(kinds) // width]])
    for end in accumulate(batch.sample_lens):
        draw.line((end * width // len(kinds), 0, end * width // len(kinds), strip.height), "white", 2)
    return strip
