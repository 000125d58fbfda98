"""Writes the demo dataset: rooms as ScanNet exports, conversations and questions about them, and a recipe."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dali_mm.demo.extras import write_extras, write_lines
from dali_mm.demo.room import Room, walk
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.preparation.covisibility import CovisibilityJob
from dali_mm.recipe.recipe import Recipe

DEPTH_CAMERA = Camera(577.59, 578.73, 318.91, 242.68, Size(640, 480))
COLOUR_CAMERA = DEPTH_CAMERA.resized(Size(1296, 968))

RECIPE = """\
# Made by `dali-mm demo`. Try: dali-mm run recipe.yaml --steps 10
tokenizer: bytes  # To train, name your model's.
packing: {max_tokens: 16384}
views: {count: [2, 8]}
images: {max_pixels: 200704}
sources:
  - {name: rooms, kind: scenes, path: scenes, weight: 1, mandatory: true}
  - {name: questions, kind: scene_qa, path: questions.jsonl, weight: 0.25}
  - {name: chat, kind: conversations, path: conversations.json, weight: 6}
"""

_JPEG_QUALITY = 75


def write_dataset(
    folder: Path, scenes: int, frames: int, on_frame: Callable[[], None] = lambda: None
) -> Path:
    """Writes ``scenes`` rooms of ``frames`` frames each into ``folder``, and returns the recipe's path.

    The same arguments give the same files. ``on_frame`` is called once for each frame that has been written.
    """
    conversations: list[dict[str, Any]] = []
    questions: list[dict[str, Any]] = []
    about_scenes, captioned_rooms = [], []
    with ThreadPoolExecutor() as pool:
        for index in range(scenes):
            random = np.random.default_rng(index)
            room = Room.draw(random)
            poses = walk(frames, random)
            name = f"scenes/room{index:02}"
            for subfolder in ("color", "depth", "pose", "intrinsic"):
                (folder / name / subfolder).mkdir(parents=True, exist_ok=True)
            np.savetxt(folder / name / "intrinsic/intrinsic_color.txt", _intrinsics_4x4(COLOUR_CAMERA))
            np.savetxt(folder / name / "intrinsic/intrinsic_depth.txt", _intrinsics_4x4(DEPTH_CAMERA))
            for _ in pool.map(partial(_write_frame, folder / name, room), range(frames), poses):
                on_frame()
            conversations += _conversations(name, room, frames)
            questions += _questions(name, room, poses)
            boxes = str(len(room.box_colours))
            about_scenes.append(
                {"scene_id": f"room{index:02}", "question": "How many boxes?", "answer": boxes}
            )
            caption = f"A room with boxes: {', '.join(room.box_colours)}."
            captioned_rooms.append(([f"{name}/color/{number}.jpg" for number in range(frames)], caption))
    write_extras(folder, captioned_rooms)
    (folder / "conversations.json").write_text(json.dumps(conversations, indent=1))
    (folder / "scene_questions.json").write_text(json.dumps(about_scenes, indent=1))
    write_lines(folder / "questions.jsonl", questions)
    (folder / "recipe.yaml").write_text(RECIPE)
    _write_sampling_files(folder, f"room{scenes - 1:02}", frames)
    return folder / "recipe.yaml"


def _write_sampling_files(folder: Path, last_room: str, frames: int) -> None:
    """Writes the rooms' covisibility matrices, and two tuples of frames for evaluation."""
    tuples = [" ".join(map(str, range(frames)[::stride][:4])) for stride in (1, 3)]
    (folder / "eval_frames.txt").write_text("".join(f"{last_room} {numbers}\n" for numbers in tuples))
    rooms = {"kind": "scenes", "path": folder / "scenes", "covisibility_folder": folder / "covisibility"}
    recipe = Recipe.load({"views": {"sampler": "covisibility"}, "sources": [rooms]})
    CovisibilityJob(side=56, tolerance=0.1, overwrite=True, threads=None).run(recipe)


def _intrinsics_4x4(camera: Camera) -> Floats:
    matrix = np.eye(4)
    matrix[:3, :3] = camera.matrix()
    return matrix


def _write_frame(scene: Path, room: Room, number: int, pose: Floats) -> None:
    colour, _ = room.cast(COLOUR_CAMERA, pose)
    _, depth = room.cast(DEPTH_CAMERA, pose)
    # Dithering makes the file as costly to decode as a real sensor's. Values stay within 1 mm of the truth.
    dither = np.random.default_rng(number).uniform(-0.5, 0.5, depth.shape)
    millimetres = np.round(depth * 1000 + dither).astype(np.uint16)
    millimetres[:, 1:][np.abs(np.diff(depth, axis=1)) > 0.1] = 0  # A real sensor has no depth at edges.
    Image.fromarray(colour).save(scene / f"color/{number}.jpg", quality=_JPEG_QUALITY)
    Image.fromarray(millimetres).save(scene / f"depth/{number}.png")
    np.savetxt(scene / f"pose/{number}.txt", pose)


def _conversations(name: str, room: Room, frames: int) -> Iterator[dict[str, Any]]:
    """Yields LLaVA-style rows about a room, which have one image, two images or none."""

    def row(images: list[int], *texts: str) -> dict[str, Any]:
        turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
        return {"image": [f"{name}/color/{number}.jpg" for number in images], "conversations": turns}

    colours, heights = room.box_colours, room.boxes[1:, 1, 2]
    tallest_answer = f"The {colours[heights.argmax()]} one, at {heights.max():.2f} m."
    for number in range(0, frames, 2):
        count_answer = f"There are {len(colours)}: {', '.join(colours)}."
        yield row(
            [number],
            "<image>\nHow many boxes are in this room?",
            count_answer,
            "Which is tallest?",
            tallest_answer,
        )
    for number in range(0, frames - 1, 6):
        yield row(
            [number, frames - 1], "Does <image> show the same room as <image>?", "Yes, from another side."
        )
    for colour, height in zip(colours, heights, strict=True):
        yield row(
            [], f"A {colour} box is {height:.2f} m tall. And in centimetres?", f"{height * 100:.0f} cm."
        )


def _questions(name: str, room: Room, poses: Floats) -> Iterator[dict[str, Any]]:
    """Yields a SPAR-style row for each box, which asks for the depth of the centre of its top."""
    for index, colour in enumerate(room.box_colours):
        numbers = [(5 * index + 3 * view) % len(poses) for view in range(2 + index % 2)]
        low, high = room.boxes[1 + index]
        top = np.array([*(low[:2] + high[:2]) / 2, high[2], 1])
        top_in_camera = (np.linalg.inv(poses[numbers[0]]) @ top)[:3]
        point = (DEPTH_CAMERA.matrix() @ top_in_camera)[:2] / top_in_camera[2] / DEPTH_CAMERA.size * 1000
        yield {
            "question": f"How deep is the top of the {colour} box (red point) in the first view?",
            "answer": f"About {top_in_camera[2]:.1f} m.",
            "scene_name": "scannet",
            "dataset_name": "spar_demo",
            "image_list": [f"{name}/color/{number}.jpg" for number in numbers],
            "depth_list": [f"{name}/depth/{number}.png" for number in numbers],
            "poses": poses[numbers].tolist(),
            "intrinsic": _intrinsics_4x4(COLOUR_CAMERA).tolist(),
            "depth_intrinsic": _intrinsics_4x4(DEPTH_CAMERA).tolist(),
            "metadata": {"type": "depth_prediction_oc_mv", "red_point": [point.round().tolist()]},
        }
