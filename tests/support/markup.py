import json

import numpy as np

from tests.support.batches import CLIP, once
from tests.support.videos import frame_number


def element(path, file_type="image", **fields):
    return f"<img_start>{json.dumps({'path': str(path), 'file_type': file_type, **fields})}<img_end>"


def markup_recipe(rows, root, format_=None, source=None, **settings):
    format_ = {"name": "padded", "size": 32, "image_tokens": 2} | (format_ or {})
    settings = {"format": format_, "shuffle": False, "packing": {"rows": 8}} | settings
    return once("markup", rows, {"media_root": root} | (source or {}), **settings)


def levels(batch):
    return 255 * (batch.images.permute(0, 2, 3, 1).float().numpy() * CLIP[1] + CLIP[0])


def numbers_shown(batch):
    return list(map(frame_number, levels(batch)))


def spelling(ids):
    """Under the byte tokenizer: # for a slot, $ for the end, _ for no loss and ~ for padding."""
    signs = {-1: "#", 257: "$", -100: "_", 0: "~"}
    return "".join(signs.get(id_) or chr(id_) for id_ in np.ravel(ids).tolist())
