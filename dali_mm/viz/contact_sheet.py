"""One picture of a batch: a row from each of the main checks."""

from PIL import Image, ImageDraw, ImageFont

from dali_mm.core.batch import Batch
from dali_mm.viz.clouds import cloud
from dali_mm.viz.frames import views
from dali_mm.viz.sequence import strip
from dali_mm.viz.warps import warp

_WIDTH, _MARGIN, _GAP, _CAPTION = 1340, 16, 6, 26


def contact_sheet(batch: Batch) -> Image.Image:
    panels = (views(batch, 1), warp(batch, 1), cloud(batch, 1), strip(batch, 1))
    rows = [panel.groups[0].tiles for panel in panels if panel.groups and panel.groups[0].tiles]
    room = [_WIDTH - 2 * _MARGIN - _GAP * (len(tiles) - 1) for tiles in rows]
    heights = [
        int(width / sum(t.image.width / t.image.height for t in tiles))
        for tiles, width in zip(rows, room, strict=True)
    ]
    sheet = Image.new("RGB", (_WIDTH, sum(heights) + len(rows) * _CAPTION + _MARGIN), "white")
    draw, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(13), _MARGIN
    for tiles, height in zip(rows, heights, strict=True):
        left = _MARGIN
        for caption, image, _ in tiles:
            width = image.width * height // image.height
            sheet.paste(image.resize((width, height), Image.Resampling.LANCZOS), (left, top))
            draw.text((left, top + height + 2), caption.partition(";")[0], "#55606e", font)
            left += width + _GAP
        top += height + _CAPTION
    return sheet
