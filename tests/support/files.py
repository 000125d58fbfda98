"""Writes small datasets, and finds the golden vectors."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"


def golden_file(file):
    path = Path(os.environ.get("DALI_MM_GOLDEN") or ROOT / "tests" / "golden") / file
    return json.loads(path.read_text())


def golden_cases(file, section):
    cases = golden_file(file)[section]
    assert cases, f"{file} has no {section}"
    return [pytest.param(case, id=case.get("name", str(index))) for index, case in enumerate(cases)]


def photo(size, seed=0):
    """Colourful, with both smooth parts and edges."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (7, 9, 3), np.uint8))
    blocks, smooth = coarse.resize(size, Image.NEAREST), coarse.rotate(180).resize(size, Image.BICUBIC)
    noisy = np.asarray(Image.blend(blocks, smooth, 0.6)) + random.normal(0, 12, (size[1], size[0], 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).filter(ImageFilter.SMOOTH)


def intrinsics(size, focal=0.9, shift=(0.0, 0.0)):
    width, height = size
    centre = (width - 1) / 2 + shift[0], (height - 1) / 2 + shift[1]
    return np.array([[focal * width, 0, centre[0]], [0, 1.01 * focal * width, centre[1]], [0, 0, 1]])


def padded(k):
    matrix = np.eye(4)
    matrix[:3, :3] = k
    return matrix


def pose(number):
    """Its x tells the frame's number."""
    rotation, _ = np.linalg.qr(np.random.default_rng(number).normal(size=(3, 3)))
    matrix = padded(rotation * np.linalg.det(rotation))
    matrix[:3, 3] = number, 0.5, -2
    return matrix


def depth_image(size, number=0):
    return np.random.default_rng(number).integers(500, 5000, size[::-1], np.uint16)


def frame_paths(folder, layout, number, suffix=".jpg"):
    names = {
        "flat": (f"{number:05}{suffix}", f"{number:05}.png", f"{number:05}.txt"),
        "scannet": (f"color/{number}{suffix}", f"depth/{number}.png", f"pose/{number}.txt"),
        "7scenes": [f"frame-{number:06}.{end}" for end in (f"color{suffix}", "depth.png", "pose.txt")],
    }
    return [Path(folder, name) for name in names[layout]]


def write_scene(
    folder, layout="scannet", frames=6, *, size=(64, 48), colour=None, depth=None, k=None, colour_k=None
):
    """``colour`` and ``depth`` serve every frame. A given colour is saved as PNG, whatever its name."""
    size = size if depth is None else depth.shape[::-1]
    k = intrinsics(size) if k is None else k
    for number in range(frames) if isinstance(frames, int) else frames:
        paths = frame_paths(folder, layout, number)
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        (colour or photo(size, number)).save(paths[0], "PNG" if colour else "JPEG")
        Image.fromarray(depth_image(size, number) if depth is None else depth).save(paths[1])
        np.savetxt(paths[2], pose(number))
    if layout == "scannet":
        (folder / "intrinsic").mkdir(exist_ok=True)
        np.savetxt(folder / "intrinsic/intrinsic_depth.txt", padded(k))
        if colour_k is not None:
            np.savetxt(folder / "intrinsic/intrinsic_color.txt", padded(colour_k))
    elif layout == "flat":
        np.savetxt(folder / "depth_intrinsic.txt", padded(k))
    else:
        np.savetxt(folder / "camera-intrinsics.txt", k)
    return folder


def write_rows(path, rows, **parquet):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        batch = pyarrow.RecordBatch.from_struct_array(pyarrow.array(rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_batches([batch]), path, **parquet)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2, ensure_ascii=False))
    else:
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def llava(*words, **fields):
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(words)]
    return {"conversations": turns, **fields}


def qa_row(scene, numbers, size=(64, 48), **fields):
    paths = [frame_paths(scene, "scannet", number) for number in numbers]
    return {
        "question": "Where?",
        "answer": "There.",
        "scene_name": "scannet",
        "dataset_name": "spar_7m",
        "image_list": [str(colour) for colour, _, _ in paths],
        "depth_list": [str(depth) for _, depth, _ in paths],
        "poses": [pose(number).tolist() for number in numbers],
        "intrinsic": padded(intrinsics(size, 0.8)).tolist(),
        "depth_intrinsic": padded(intrinsics(size)).tolist(),
        "metadata": "{'type': 'depth_prediction_oc'}",
    } | fields


def write_mix(folder, **settings):
    """A recipe of small scenes, questions about them and conversations: 3, 5 and 20 rows."""
    scenes = [write_scene(folder / "scenes" / f"room{index}") for index in range(3)]
    questions = [qa_row(scenes[index % 3], range(1 + index % 3)) for index in range(5)]
    chats = []
    for index in range(20):
        names = [f"{index}-{place}.jpg" for place in range(index % 3)]
        for name in names:
            photo((40 + 7 * index, 60), index).save(folder / name)
        chats.append(llava("<image>" * len(names) + f"Question {index}", "word " * (1 + index), image=names))
    return {
        "tokenizer": "bytes",
        "packing": {"max_tokens": 700},
        "views": {"size": 56, "count": [2, 4]},
        "sources": [
            {"name": "scans", "kind": "scenes", "path": folder / "scenes"},
            {"name": "qa", "kind": "scene_qa", "path": write_rows(folder / "qa.jsonl", questions)},
            {"name": "chat", "kind": "conversations", "path": write_rows(folder / "chat.jsonl", chats)},
        ],
    } | settings


def save_recipe(folder, recipe):
    (folder / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    return folder / "recipe.yaml"


def write_recipe(folder, **settings):
    """That mix as a file, with a name that a terminal's markup would swallow."""
    recipe = write_mix(folder, **settings)
    recipe["sources"][2]["name"] = "[red]chat[/blue]"
    return save_recipe(folder, recipe)
