"""Small datasets and recipes for every format and family, and what a release makes of them.

``python -m tests.support.released`` writes the fixture of each case that has none yet. A fixture is never
written again: it records what users already have.
"""

import hashlib
import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dali_mm import Loader
from dali_mm.demo.extras import write_store
from tests.support.files import ROOT, llava, write_rows

FIXTURES = ROOT / "tests/fixtures/released"
STEPS_BEFORE, STEPS_AFTER = 2, 3

_K = [[60.0, 0, 31.5, 0], [0, 61.0, 23.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
_VIEWS = {"size": 56, "count": [2, 4]}
_SCANS = {"name": "scans", "kind": "scenes", "path": "scenes"}
_QUESTIONS = {"name": "qa", "kind": "scene_qa", "path": "qa.jsonl"}
_CHAT = {"name": "chat", "kind": "conversations", "path": "chat.jsonl"}
_CLIPS = {"name": "clips", "kind": "conversations", "path": "clips.jsonl"}
_STORE = {"name": "store", "kind": "tokens", "path": "store"}


def _qwen(family, **format_):
    format_ = {"name": "transformers", "family": family, **format_}
    return {"format": format_, "packing": {"max_tokens": 500}, "sources": [_CHAT, _CLIPS]}


COLOUR_KEYS = (
    "cond_img",
    "packed_dino_image_tensor_list",
    "images",
    "img",
    "packed_vit_images",
    "pixel_values",
    "pixel_values_videos",
    "video",
)
CASES = {
    "g2vlm": {"packing": {"max_tokens": 700}, "views": _VIEWS, "sources": [_SCANS, _QUESTIONS, _CHAT]},
    "g2vlm-dense": {
        "epochs": 2,
        "packing": {"max_tokens": 700, "attention": "dense"},
        "dropout": {"text": 0.2, "images": 0.2},
        "views": _VIEWS,
        "sources": [_SCANS, _CHAT | {"limit": 12, "subset": "random"}, _CLIPS],
    },
    "qwen2_vl": _qwen("qwen2_vl", always_image=True),
    "qwen2_5_vl": _qwen("qwen2_5_vl", tokens_per_second=2),
    "qwen3_vl": _qwen("qwen3_vl"),
    "qwen3_vl-processor": _qwen("qwen3_vl", processor="processor"),
    "nanovlm-tiles": {
        "format": {"name": "nanovlm", "tile": 32, "max_side": 64, "tokens_per_tile": 4},
        "packing": {"max_tokens": 400, "rows": 2, "strategy": "balanced", "window": 2, "spare_bags": 1},
        "sources": [_CHAT],
    },
    "nanovlm-patches": {
        "format": {"name": "nanovlm", "arrangement": "patches", "patch": 16, "patch_budget": 12},
        "packing": {"max_tokens": 400},
        "sources": [_CHAT],
    },
    "padded": {
        "format": {"name": "padded", "size": 32, "image_tokens": 4, "max_units": 2, "compact_id": -200},
        "packing": {"rows": 3},
        "sources": [{"name": "rows", "kind": "markup", "path": "markup.jsonl"}],
    },
    "tokens-stacked": {"format": "tokens", "packing": {"rows": 3}, "sources": [_STORE, {"kind": "dummy"}]},
    "tokens-packed": {
        "format": {
            "name": "tokens",
            "pack": True,
            "img_token_shift": 260,
            "image": {"size": 32, "crop": "random", "flip": 0.5},
            "second_view": {"size": 16},
            "video": {"size": 16, "frames": 2},
            "image_length": 8,
        },
        "packing": {"max_tokens": 64, "rows": 2},
        "sources": [_STORE, {"name": "raw", "kind": "tokens", "path": "captions.jsonl"}],
    },
    "views-vggt": {
        "format": {"name": "views", "normalise": True},
        "packing": {"max_images": 8},
        "views": _VIEWS | {"framing": "vggt", "sampler": "nearby"},
        "sources": [_SCANS],
    },
    "views-pi3": {
        "format": {"name": "views", "style": "pi3"},
        "packing": {"max_images": 8},
        "views": _VIEWS,
        "colour": {"gamma": [0.7, 1.3], "blur": 0.5},
        "sources": [_SCANS, _QUESTIONS],
    },
}


def write_data(folder):
    """Every value follows from a formula, so that no library's version changes a file's fingerprint."""
    for scene in range(3):
        _write_scene(folder / f"scenes/room{scene}", scene)
    for number in range(6):
        _picture((40 + 9 * number, 60), number).save(folder / f"{number}.png")
    frames = [f"scenes/room0/color/{number}.png" for number in range(6)]
    chats = []
    for row in range(20):
        names = [f"{(row + place) % 6}.png" for place in range(row % 3)]
        chats.append(llava("<image>" * len(names) + f"Question {row}", "word " * (1 + row), image=names))
    write_rows(folder / "chat.jsonl", chats)
    clips = [llava("<video>What moves?", f"Thing {row}.", video=frames[row:]) for row in range(3)]
    write_rows(folder / "clips.jsonl", clips)
    write_rows(folder / "qa.jsonl", [_question(row) for row in range(5)])
    elements = [{"path": f"{number}.png"} for number in range(6)]
    elements.append({"path": "<sep>".join(frames), "file_type": "fv"})
    markup = [f"<img_start>{json.dumps(e)}<img_end><noloss_start>What?<noloss_end> This." for e in elements]
    write_rows(folder / "markup.jsonl", [{"text": text} for text in markup])
    captions = [{"image": f"{number}.png", "text": "word " * (1 + number)} for number in range(6)]
    write_rows(folder / "captions.jsonl", [*captions, {"video": frames, "text": "A walk."}])
    text = np.arange(1, 12 * 10 + 1, dtype=np.int32).reshape(12, 10)
    mask = np.arange(10) < 3 + np.arange(12)[:, None] % 7
    codes = (text[:, :8] * 7).astype(np.int16)
    write_store(folder / "store", {"txt_input_ids": text, "txt_attention_mask": mask, "img_input_ids": codes})
    (folder / "processor").mkdir()
    image = {"patch_size": 16, "image_mean": [0.5] * 3, "size": {"shortest_edge": 4096, "longest_edge": 9000}}
    video = {"fps": 1, "cap_pixels_per_frame": True, "size": {"shortest_edge": 4096, "longest_edge": 30000}}
    settings = {"image_processor": image, "video_processor": video}
    (folder / "processor/processor_config.json").write_text(json.dumps(settings))
    for name, recipe in CASES.items():
        (folder / f"{name}.json").write_text(json.dumps(recipe))
    return folder


def _picture(size, number):
    y, x = np.indices(size[::-1])
    channels = [x * 5 + 31 * number, y * 3 + x * number, (x // 8 + y // 8 + number) % 2 * 200]
    return Image.fromarray((np.stack(channels, axis=-1) % 256).astype(np.uint8))


def _pose(number):
    return [[0.8, 0, 0.6, number / 4], [0, 1, 0, 0.5], [-0.6, 0, 0.8, -2], [0, 0, 0, 1]]


def _write_scene(folder, scene):
    for part in ("color", "depth", "pose", "intrinsic"):
        (folder / part).mkdir(parents=True)
    np.savetxt(folder / "intrinsic/intrinsic_depth.txt", _K)
    y, x = np.indices((48, 64))
    for number in range(6):
        _picture((64, 48), 6 * scene + number).save(folder / f"color/{number}.png")
        depth = (1000 + 20 * x + 7 * y + 100 * number) * ((x + y + scene) % 11 > 0)
        Image.fromarray(depth.astype(np.uint16)).save(folder / f"depth/{number}.png")
        np.savetxt(folder / f"pose/{number}.txt", _pose(number))


def _question(row):
    scene, numbers = f"scenes/room{row % 3}", range(2 + row % 2)
    return {
        "question": f"Where is thing {row}?",
        "answer": "There.",
        "scene_name": "scannet",
        "dataset_name": "spar_7m",
        "image_list": [f"{scene}/color/{number}.png" for number in numbers],
        "depth_list": [f"{scene}/depth/{number}.png" for number in numbers],
        "poses": [_pose(number) for number in numbers],
        "intrinsic": _K,
        "depth_intrinsic": _K,
        "metadata": {"type": "room_size"},
    }


def described(value, folder, is_colour=False):
    """As plain data. Whole numbers are kept by a digest; floats, which CPUs round differently, by means.

    Colour keeps only its shape. Other tests hold it to Pillow and the processors, and not to its own past.
    """
    if torch.is_tensor(value):
        kind = f"{value.dtype} {list(value.shape)}"
        if is_colour:
            return kind
        if not value.is_floating_point():
            return f"{kind} {hashlib.sha256(value.contiguous().numpy().tobytes()).hexdigest()[:16]}"
        values = value.double().nan_to_num(neginf=-1).flatten()
        ramp = torch.linspace(0, 2, len(values), dtype=torch.float64)
        means = [values.mean(), values.abs().mean(), (values * ramp).mean(), values.diff().abs().nanmean()]
        return [kind, *(round(mean.nan_to_num().item(), 6) for mean in means)]
    if hasattr(value, "items"):
        return {key: described(entry, folder, key in COLOUR_KEYS) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [described(entry, folder, is_colour) for entry in value]
    return value.replace(f"{folder}/", "") if isinstance(value, str) else value


def following_batches(loader, folder):
    batches = islice(loader, STEPS_AFTER)
    return [described({"samples": batch.samples, "entries": batch}, folder) for batch in batches]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_data(Path(scratch))
        for name in CASES:
            if (FIXTURES / f"{name}.json").exists():
                continue
            with Loader(folder / f"{name}.json", device="cpu") as loader:
                for _ in range(STEPS_BEFORE):
                    next(loader)
                fixture = {"state": loader.state_dict(), "batches": following_batches(loader, folder)}
            (FIXTURES / f"{name}.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
