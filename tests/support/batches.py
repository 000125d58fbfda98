"""Loads batches, and reads them back with constants that do not come from the package."""

import json
from itertools import islice, pairwise

import numpy as np
import torch

from dali_mm import Loader

IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
CLIP = np.array([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
HEAD = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
TAIL = "<|im_end|>\n<|im_start|>assistant"
IMAGE = "<|vision_start|><|vision_end|>"


def load(recipe, steps=None, **arguments):
    """Batches on the CPU, and the stats after them."""
    with Loader(recipe, **{"device": "cpu"} | arguments) as loader:
        return [batch.to("cpu") for batch in islice(loader, steps)], loader.stats()


def once(kind, path, source=None, **settings):
    """A recipe that gives each row of one source once, without jitter."""
    sources = [{"name": "data", "kind": kind, "path": path, **(source or {})}]
    recipe = {"tokenizer": "bytes", "epochs": 1, "colour": None, "views": {"size": 56, "count": 2}}
    return recipe | {"sources": sources} | settings


def ids(batches):
    return [(sample.source, sample.epoch, sample.row) for batch in batches for sample in batch.samples]


def frame_numbers(batch):
    return [int(info.rpartition("/")[2]) for info in batch.packed_view_infos]


def view_levels(batch):
    """[D, H, W, 3] from 0 to 255."""
    return 255 * (batch.packed_dino_image_tensor_list.permute(0, 2, 3, 1).numpy() * IMAGENET[1] + IMAGENET[0])


def picture_levels(batch):
    """Each picture from 0 to 255, by the rule for a pixel's row and column among the patches."""
    pictures, start = [], 0
    for _, h, w in batch.packed_image_grid_thw.tolist():
        v, u, c = np.indices((14 * h, 14 * w, 3))
        (i, y), (j, x) = divmod(v, 14), divmod(u, 14)
        row, column = start + 4 * (i // 2 * (w // 2) + j // 2) + 2 * (i % 2) + j % 2, 392 * c + 14 * y + x
        patches = batch.packed_vit_images.numpy()
        assert np.array_equal(patches[row, column], patches[row, column + 196])
        pictures.append(255 * (patches[row, column] * CLIP[1] + CLIP[0]))
        start += h * w
    assert start == len(batch.packed_vit_images)
    return pictures


def spelt(token_ids):
    """Under the byte tokenizer."""
    controls = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")
    return b"".join(
        bytes([i]) if i < 256 else controls[i - 256].encode() for i in token_ids.tolist()
    ).decode()


def texts(batch):
    """Each sample's text, by its row."""
    ends = np.cumsum(batch.sample_lens[: len(batch.samples)])
    owners = np.searchsorted(ends, batch.packed_text_indexes.numpy(), side="right")
    return {s.row: spelt(batch.packed_text_ids[owners == index]) for index, s in enumerate(batch.samples)}


def assert_identical(first, second):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        assert one.samples == other.samples
        assert list(one) == list(other)
        for key, value in one.items():
            assert is_same(value, other[key]), key
        assert is_same(vars(one).get("views"), vars(other).get("views"))


def is_same(first, second):
    if torch.is_tensor(first):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    return first == second


def assert_resumes(recipe, steps, **arguments):
    """After every step, and on another number of threads."""
    with Loader(recipe, **{"device": "cpu"} | arguments) as loader:
        pairs = [(json.dumps(loader.state_dict()), batch) for batch in islice(loader, steps)]
    assert len(pairs) == steps
    with Loader(recipe, num_threads=1, **{"device": "cpu"} | arguments) as loader:
        for (state, _), (_, batch) in pairwise(pairs):
            loader.load_state_dict(json.loads(state))
            assert_identical([next(loader)], [batch])
