"""Every image-text model type of the installed transformers, against its own processor.

`python -m tests.formats.test_model_types` writes the manual's table of them.
"""

import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from dali_mm import RecipeError
from tests.support.batches import load
from tests.support.files import photo
from tests.support.model_types import MODEL_TYPES, write_processor
from tests.support.models import HAS_NEW_TRANSFORMERS, require_model_type
from tests.support.videos import by_opencv, write_video

pytestmark = pytest.mark.xdist_group("model types")
POPULAR = "gemma3 gemma4 glm4v idefics3 internvl llava llava_next llava_onevision mistral3 mllama qwen2_5_vl"
POPULAR += " qwen2_vl qwen3_5 qwen3_vl smolvlm"

PAGE = Path(__file__).parents[2] / "docs/transformers.md"
PATHS = {"renderer": "Fused", "resizes": "Resized by dali-mm", "processor": "Resized by the processor"}
SIZES = [(640, 428), (640, 428), (97, 301), (333, 250)]
ROWS = [[0], [1], [], [2, 3]]


def messages(media):
    return [
        {"role": "user", "content": [*media, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A blur" + "." * (1 + len(media))}]},
    ]


def assert_same(batch, expected, processor):
    settings = processor.image_processor.to_dict()
    grey_level = (settings.get("rescale_factor") or 1) if settings.get("do_rescale") else 1
    grey_level /= np.max(settings.get("image_std") or 1) if settings.get("do_normalize") else 1
    for key in expected.keys() - {"video_metadata"}:
        theirs = torch.as_tensor(expected[key])
        ours = torch.as_tensor(batch.get(key, theirs.clamp(max=0)))  # An absent entry is all 0 or -1.
        assert ours.shape == theirs.shape, key
        if key == "input_ids":  # Any id may pad.
            ours, theirs = ours * batch.attention_mask, theirs * batch.attention_mask
        if ours.is_floating_point():
            assert (ours - theirs).abs().mean() < grey_level, key
        else:
            assert torch.equal(ours.long(), theirs.long()), key


def compare(folder, processor, media_of_rows, batch_size, render, inputs_of):
    """Returns the loader's stats, after holding its batches to the processor's for the same rows."""
    rows = [{"messages": messages(media)} for media in media_of_rows]
    recipe = {"format": "transformers", "tokenizer": folder, "epochs": 1, "error_budget": 1}
    recipe["packing"] = {
        "strategy": "padded",
        "rows": batch_size,
        "max_tokens": 2**17,
        "max_sample_tokens": 2**17,
    }
    recipe["sources"] = [{"kind": "conversations", "path": rows, "media_root": folder}]
    batches, stats = load(recipe, render=render, num_threads=1)
    for batch in batches:
        shown = [sample.row for sample in batch.samples]
        texts = [
            processor.apply_chat_template(rows[row]["messages"], chat_template=processor.chat_template)
            for row in shown
        ]
        media = [media_of_rows[row] for row in shown]
        inputs = {"padding": True, "padding_side": "right", **(inputs_of(media) if any(media) else {})}
        if any(media) and type(processor).__name__ == "Qwen3VLProcessor" and not HAS_NEW_TRANSFORMERS:
            # Some versions keep these markers around a video, which the model was not trained with.
            texts = [
                text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>") for text in texts
            ]
        assert_same(batch, processor(text=texts, return_tensors="pt", **inputs), processor)
    return stats


def pictures_of(rows):
    return {"images": [[Image.open(part["image"]).convert("RGB") for part in media] for media in rows]}


def video_of(rows):
    frames, fps = by_opencv(next(part["video"] for media in rows for part in media))
    height, width = frames[0].shape[:2]
    metadata = {"fps": fps, "total_num_frames": len(frames), "duration": len(frames) / fps}
    metadata |= {"height": height, "width": width}
    return {
        "videos": [frames],
        "video_metadata": [metadata],
        "do_sample_frames": True,
    } | ({} if transformers.__version__.startswith("4.") else {"return_metadata": True})


@cache
def outcome(model_type, render):
    """How the model's pixels are made and whether it takes video, or else None and why it is refused."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            processor = write_processor(folder, model_type)
        except LookupError as error:
            return None, str(error)
        for number, size in enumerate(SIZES):
            photo(size, number).save(folder / f"{number}.png")
        rows = [[{"type": "image", "image": f"{folder}/{number}.png"} for number in row] for row in ROWS]
        if not HAS_NEW_TRANSFORMERS and model_type in ("idefics3", "llava_onevision", "mllama", "smolvlm"):
            rows.remove([])  # Their processors fail on a batch in which only some rows have pictures.
        try:
            stats = compare(folder, processor, rows, len(rows), render, pictures_of)
        except RecipeError as error:
            assert str(error).startswith("format: ")  # noqa: PT017
            cause = re.search("because ([^:]*)", str(error))
            return None, cause[1] if cause else "its processor does not take a conversation as the others do"
        assert not stats["skipped"]
        if not getattr(processor, "video_processor", None):
            return stats["pixel_path"], False
        write_video(folder / "a.mp4", 40)
        videos = processor.video_processor
        sampling = {} if videos.fps or videos.num_frames else {"num_frames": 8}
        sampling = (
            {"fps": 2}
            if not videos.fps and stats["pixel_path"] == "renderer" and "qwen" in model_type
            else sampling
        )
        if model_type == "smolvlm" and not HAS_NEW_TRANSFORMERS:
            sampling["videos"] = [[by_opencv(folder / "a.mp4")[0]]]
        rows = [[{"type": "video", "video": f"{folder}/a.mp4"}], []]
        skipped = compare(folder, processor, rows, 1, render, lambda rows: video_of(rows) | sampling)[
            "skipped"
        ]
        assert skipped in ({}, {"unsupported": 1})
        return stats["pixel_path"], not skipped


def table():
    outcomes = {model_type: outcome(model_type, "host") for model_type in MODEL_TYPES}
    groups = {(path, video): [] for path in PATHS for video in (True, False)}
    for model_type, result in outcomes.items():
        groups.setdefault(result, []).append(f"`{model_type}`")
    lines = [f"| Pixels | Video | Model types of transformers {transformers.__version__} |", "|---|---|---|"]
    for (path, detail), names in groups.items():
        start = f"{PATHS[path]} | {'yes' if detail else 'no'}" if path else f"Refused: {detail} | "
        lines += [f"| {start} | {', '.join(names)} |"] * bool(names)
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("model_type", POPULAR.split())
def test_a_popular_model_gets_its_processors_batch(model_type):
    require_model_type(model_type)
    path, takes_video = outcome(model_type, "host")
    assert path in PATHS
    if model_type == "smolvlm" and not HAS_NEW_TRANSFORMERS:
        return  # Some versions batch only videos of one length, which a recipe must then ask for.
    assert takes_video == model_type.startswith(("gemma4", "glm", "intern", "llava_one", "qwen", "smol"))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_gets_its_processors_batch_under_both_renderers_or_is_refused(model_type):
    assert outcome(model_type, "dali") == outcome(model_type, "host")


@pytest.mark.slow
def test_most_types_are_fed_and_the_manual_lists_them():
    paths = [outcome(model_type, "dali")[0] for model_type in MODEL_TYPES]
    assert len(paths) - paths.count(None) >= 80
    assert paths.count("renderer") + paths.count("resizes") >= 60
    if f"of transformers {transformers.__version__} |" in PAGE.read_text():
        assert table() in PAGE.read_text()


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"\| Pixels \| Video \|.*\n(\|.*\n)*", lambda _: table(), PAGE.read_text()))
