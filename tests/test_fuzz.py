"""Whatever is done to a file, our parsers give a sound result or one of our own errors."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice

import cv2
import numpy as np
import pytest

from dali_mm import DataError, Error, Loader, Recipe
from dali_mm.core.media import Blob
from dali_mm.inspection.opening import opened
from dali_mm.media import jpeg
from dali_mm.media.colour import read_colour
from dali_mm.media.depth_files import decode_depth, probe_depth
from dali_mm.media.header import open_image, orientation, probe
from dali_mm.render.job_files import read_jobs, reading_groups
from dali_mm.runtime.resuming import resume, save
from dali_mm.sources.prepared.index import index_crc
from dali_mm.sources.prepared.manifest import Manifest
from tests.support import faulty
from tests.support.batches import once
from tests.support.damage import as_bytes
from tests.support.files import ROOT, depth_image, llava, photo, qa_row, write_mix, write_scene
from tests.support.fuzz import generators, mutated, with_a_value_changed
from tests.support.layouts import WRITERS
from tests.support.markup import element, markup_recipe
from tests.support.stores import token_recipe, write_store
from tests.support.videos import write_video

pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def changed(path, data):
    whole = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(whole)


def is_usable(recipe, steps=3):
    """Plans, reads and lays out as a Loader does, up to what the graph would be given."""
    try:
        schedule, count = opened(Recipe.load(recipe), 1), 0
        for planned in islice(schedule.steps(schedule.start), steps):
            step = schedule.framer.frame(planned, {})
            for job in (
                job
                for group in reading_groups(step.renders)
                for job in read_jobs(group, False, "fixed graph")
            ):
                if geometry := job.render.geometry:
                    assert np.isfinite(np.float32([*geometry.pose, *geometry.camera.matrix().flat])).all()
                    assert np.isfinite(job.depth / np.float32(geometry.coding.scale)).all()
            if step.items and not step.renders:
                schedule.batch(step, {})
            count += len(step.items)
    except Error:
        return False
    return count > 0


def assert_both_outcomes(outcomes):
    assert set(outcomes) == {False, True}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"])
def test_headers(kind):
    whole, outcomes = as_bytes(photo((24, 16)), kind), []
    for rng in generators(200):
        data = mutated(whole, rng)
        try:
            ref = probe(Blob("a", data), upright=True)
            if header := jpeg.plain_header(data):
                with open_image("a", io.BytesIO(data)) as image:
                    assert (header.size, header.orientation) == (image.size, orientation(image))
            outcomes.append(ref.size.width * ref.size.height < 10**6 and bool(read_colour(ref)))
        except DataError:
            outcomes.append(False)
    assert False in outcomes


@pytest.mark.parametrize("kind", [".png", ".pfm", ".tiff", ".npy", "colmap"])
def test_depth(kind):
    depth, file, refused = depth_image((21, 19)), io.BytesIO(), 0
    np.save(file, depth)
    whole = {".npy": file.getvalue(), "colmap": b"21&19&1&" + depth.astype("<f4").tobytes()}.get(kind)
    whole = whole or cv2.imencode(kind, depth.astype("f") if kind == ".pfm" else depth)[1].tobytes()
    for rng in generators(200):
        data = mutated(whole, rng)
        try:
            size = probe_depth(Blob("a", data)).size
            assert decode_depth("a", data, size, "plain").shape == size[::-1]
        except DataError:
            refused += 1
    assert refused


@pytest.mark.slow
def test_the_compiled_parsers_under_bounds_checks(tmp_path):
    """Their explicit vectors escape even these, and stay within a buffer that the kernel sizes itself."""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    command = [sys.executable, "-m", "tests.support.fuzz_kernels", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("layout", WRITERS)
def test_a_scenes_cameras_and_lists(tmp_path, layout):
    WRITERS[layout](tmp_path)
    recipe = once("scenes", tmp_path)
    files = [
        path
        for path in sorted(tmp_path.rglob("*.*"))
        if path.suffix in (".txt", ".json", ".bin", ".log", ".npz", ".jgz")
    ]
    files = [path for path in files if path.is_file() and "depth_maps" not in str(path)]
    assert is_usable(recipe)
    for rng in generators(25):
        path = rng.choice(files)
        data = path.read_bytes()
        if path.suffix == ".json" and rng.random() < 0.6:
            data = json.dumps(with_a_value_changed(json.loads(data), rng)).encode()
        else:
            data = mutated(data, rng)
        with changed(path, data):
            is_usable(recipe)


def test_rows(tmp_path):
    write_scene(tmp_path, frames=2)
    write_video(tmp_path / "a.mp4", 6)
    picture, clip = "color/0.jpg", {"type": "video", "video": "a.mp4", "video_start": 0, "video_end": 1}
    content = [{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": picture}}, clip]
    marks = {"type": "x", "red_point": [[1, 2]], "blue_bbox": [[1, 2, 3, 4]], "point_img_idx": [[0]]}
    sequence = {"input_ids": [1, 2, 3], "attention_mask": [1, 1, 0], "modality": [0, 1, 1], "write_flag": [1]}
    cases = [
        ("conversations", "g2vlm", llava("<image>?", "!", image=[picture], system="S")),
        (
            "conversations",
            "transformers",
            {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "!"}]},
        ),
        ("conversations", "nanovlm", {"texts": [{"user": "?", "assistant": "!"}], "relevance_ratings": [3]}),
        ("scene_qa", "g2vlm", qa_row(tmp_path, [0, 1], metadata=marks)),
        ("tokens", "tokens", sequence | {"sample_ids": [0, 0, -1], "idx": 4}),
        ("tokens", {"name": "tokens", "labels": True}, {"text": "A", "img_input_ids": [4, 5], "label": 3}),
    ]
    for kind, format_, row in cases:
        recipes = (
            once(kind, [one], {"media_root": tmp_path}, format=format_)
            for one in [row, *(with_a_value_changed(row, rng) for rng in generators(100))]
        )
        first, *others = map(is_usable, recipes)
        assert first
        assert False in others


def test_markup(tmp_path):
    photo((64, 48)).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", 6)
    fields = {
        "path": "a.png<sep>a.png",
        "file_type": "fv",
        "source": "local",
        "cos_bucket": "",
        "aspect_ratio": "square",
    }
    whole = (
        f"A{element('a.png')}<noloss_start>B{element('a.mp4', 'v')}<noloss_end>{element(**fields)}".encode()
    )
    rows = [mutated(whole, rng).decode(errors="surrogateescape") for rng in generators(150)]
    rows += [f"<img_start>{json.dumps(with_a_value_changed(fields, rng))}<img_end>" for rng in generators(80)]
    assert_both_outcomes(is_usable(markup_recipe([row], tmp_path)) for row in rows)


@pytest.mark.parametrize("kind", ["tars", "store", "cub", "vggface"])
def test_containers(tmp_path, kind):
    if kind == "store":
        recipe = token_recipe(write_store(tmp_path, input_ids=[[1, 2, 3]] * 2, modality=[[0, 0, 1]] * 2))
    else:
        dataset = faulty.KINDS[kind](tmp_path, 2)
        recipe = dataset.finish(dataset.recipe)
    files, outcomes = (
        [p for p in sorted(tmp_path.rglob("*.*")) if p.suffix in (".tar", ".json", ".txt", ".csv")],
        [],
    )
    for rng in generators(120):
        with changed(path := rng.choice(files), mutated(path.read_bytes(), rng)):
            outcomes.append(is_usable(recipe))
    assert False in outcomes


def test_prepared_indexes_even_with_a_true_crc(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/prepared-v1", tmp_path, dirs_exist_ok=True)
    files, outcomes = sorted([*tmp_path.rglob("*.index"), *tmp_path.rglob("*.json")]), []
    for rng in generators(300):
        data = (path := rng.choice(files)).read_bytes()
        if path.suffix == ".index":
            body = mutated(data[:-12], rng)[: len(data) - 12].ljust(len(data) - 12) + data[-12:-4]
            data = body + struct.pack("<I", index_crc(body, Manifest.read(path.parent), 0))
        with changed(path, data if path.suffix == ".index" else mutated(data, rng)):
            outcomes.append(is_usable(tmp_path))
    assert_both_outcomes(outcomes)


@pytest.mark.parametrize("epochs", [None, 2])
def test_states(tmp_path, epochs):
    recipe, outcomes = write_mix(tmp_path, epochs=epochs), []
    states = []
    for rank in range(2):
        with Loader(recipe, device="cpu", rank=rank, world_size=2) as loader:
            next(loader)
            states.append(loader.state_dict())
    schedules = [opened(Recipe.load(recipe), 1, world_size) for world_size in (1, 2)]
    for rng in generators(200):
        schedule = rng.choice(schedules)
        try:
            position, _ = resume(schedule, with_a_value_changed(states, rng))
            json.dumps([save(schedule, step.after) for step in islice(schedule.steps(position), 2)])
            outcomes.append(True)
        except Error:
            outcomes.append(False)
    assert_both_outcomes(outcomes)


def test_recipes(tmp_path):
    recipe = json.loads(json.dumps(write_mix(tmp_path), default=str))
    recipe = Recipe.load(recipe).model_dump(mode="json")
    assert_both_outcomes(is_usable(with_a_value_changed(recipe, rng), 1) for rng in generators(200))
