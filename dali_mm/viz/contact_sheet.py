"""Combines the main visual checks of a batch into one image."""

from PIL import Image, ImageDraw, ImageFont

from dali_mm.core.batch import Batch
from dali_mm.viz.clouds import cloud
from dali_mm.viz.frames import views
from dali_mm.viz.sequence import strip
from dali_mm.viz.warps import warp

_WIDTH, _MARGIN, _GAP, _CAPTION_HEIGHT = 1340, 16, 6, 26


def contact_sheet(batch: Batch) -> Image.Image:
    """Returns one image with a row of tiles from each of ``views``, ``warp``, ``cloud`` and ``strip``."""
    panels = (views(batch, 1), warp(batch, 1), cloud(batch, 1), strip(batch, 1))
    tile_rows = [panel.groups[0].tiles for panel in panels if panel.groups and panel.groups[0].tiles]
    widths = [_WIDTH - 2 * _MARGIN - _GAP * (len(tiles) - 1) for tiles in tile_rows]
    heights = [
        int(width / sum(tile.image.width / tile.image.height for tile in tiles))
        for tiles, width in zip(tile_rows, widths, strict=True)
    ]
    sheet = Image.new("RGB", (_WIDTH, sum(heights) + len(tile_rows) * _CAPTION_HEIGHT + _MARGIN), "white")
    draw, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(13), _MARGIN
    for tiles, height in zip(tile_rows, heights, strict=True):
        left = _MARGIN
        for caption, image, _ in tiles:
            width = image.width * height // image.height
            sheet.paste(image.resize((width, height), Image.Resampling.LANCZOS), (left, top))
            draw.text((left, top + height + 2), caption.partition(";")[0], "#55606e", font)
            left += width + _GAP
        top += height + _CAPTION_HEIGHT
    return sheet
