"""Writes the files that the benchmarks load: text, a model's folder, pictures, videos and scenes."""

import ast
import json
import os
import re
import sysconfig
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import tokenizers
import transformers
from PIL import ExifTags, Image

from dali_mm.demo.dataset import COLOUR_CAMERA
from dali_mm.demo.room import Room, walk
from dali_mm.geometry.camera import Size

MARKERS = [f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")]
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou answer questions.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
    "{{ item.text if item.type == 'text' else '<|vision_start|><|' ~ item.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
NOISE_LEVELS = 2
"""Decoding time follows the compressed bytes, so pictures get the noise of a camera's sensor."""


@cache
def words() -> list[str]:
    """The docstrings of Python's standard library, which have about 170,000 words."""
    trees = (ast.parse(path.read_bytes()) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    texts = (ast.get_docstring(node) for tree in trees for node in ast.walk(tree) if isinstance(node, kinds))
    return re.sub(r"[][<>()]", "", " ".join(filter(None, texts))).split()


def write_model(folder: Path, tokenizer: str | None) -> str:
    """Writes Qwen2-VL's processor with a released tokenizer, or else with one trained on ``words``."""
    if tokenizer:
        model = transformers.AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator([" ".join(words()), *["assistant"] * 99], 16_000, show_progress=False)
        model = tokenizers.Tokenizer.from_str(trained.to_str())
    model.add_special_tokens([TURN_START, TURN_END, *MARKERS])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, chat_template=TEMPLATE, pad_token=TURN_END
    )
    keys = (f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video"))
    ids = dict(zip(keys, map(model.token_to_id, MARKERS), strict=True))
    transformers.AutoConfig.for_model("qwen2_vl", **ids).save_pretrained(folder)
    media = {"video_processor": transformers.Qwen2VLVideoProcessor()}
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), wrapped, **media, chat_template=TEMPLATE
    ).save_pretrained(folder)
    return str(folder)


def write_rows(path: Path, count: int, exchanges: int, medium: str = "", files: list[str] = ()) -> Path:
    """Writes conversations of 15 words for each question and 40 for each answer.

    Nearby rows have different links to the files, since dali-mm decodes a file only once for a batch.
    """
    links = [f"{path}-{number}{Path(file).suffix}" for number, file in zip(range(1000), cycle(files))]
    for file, link in zip(cycle(files), links):
        os.link(file, link)
    text, files = cycle(words()), cycle(links)
    with path.open("w") as rows:
        for _ in range(count):
            turns = (("user", 15), ("assistant", 40)) * exchanges
            messages = [{"role": role, "content": " ".join(islice(text, length))} for role, length in turns]
            if medium:
                question = {"type": "text", "text": messages[0]["content"]}
                messages[0]["content"] = [{"type": medium, medium: next(files)}, question]
            rows.write(json.dumps({"messages": messages}) + "\n")
    return path


def write_pictures(stem: Path, size: tuple[int, int], form: str, photo: Path | None) -> list[str]:
    """Writes views of a demo room, or else the photo. The forms are jpg, grey, portrait, png and alpha."""
    random, paths = np.random.default_rng(0), []
    room, camera = Room.draw(random), COLOUR_CAMERA.resized(Size(*size))
    for number, pose in enumerate(walk(3, random)):
        if photo:
            image = Image.open(photo).convert("RGB").resize(size, Image.LANCZOS)
        else:
            noise = NOISE_LEVELS * random.standard_normal((*size[::-1], 1), np.float32)
            image = Image.fromarray(np.uint8((room.cast(camera, pose)[0] + noise).clip(0, 255)))
        if form == "alpha":  # The brighter half is cut out with a soft edge, as a product photo is.
            grey = np.asarray(image.convert("L"))
            image.putalpha(Image.fromarray(cv2.blur(255 * np.uint8(grey > np.median(grey)), (9, 9))))
        paths.append(f"{stem}-{number}.{'png' if form in ('png', 'alpha') else 'jpg'}")
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if form == "portrait" else 1
        options = {"quality": 90, "exif": exif} if paths[-1].endswith("jpg") else {}
        (image.convert("L") if form == "grey" else image).save(paths[-1], **options)
    return paths


def write_video(stem: Path, size: tuple[int, int], seconds: int, photo: Path | None) -> list[str]:
    """Writes a slow pan under noise, in H.264 at 30 frames a second."""
    import av

    still = np.asarray(Image.open(write_pictures(stem, size, "png", photo)[0])).clip(max=252)
    noise = np.random.default_rng(0).integers(0, 4, (7, *still.shape), np.uint8)
    with av.open(path := f"{stem}.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for at in range(30 * seconds):
            pixels = np.roll(still, (at, 3 * at), (0, 1)) + noise[at % 7]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    return [path]


def write_lens_scenes(folder: Path, room: Path, count: int = 40) -> Path:
    """Writes a demo room's frames as nerfstudio's scenes, each with a lens and a focal length of its own."""
    frames = [
        {
            "file_path": str(room / f"color/{path.stem}.jpg"),
            "depth_file_path": str(room / f"depth/{path.stem}.png"),
            "transform_matrix": np.loadtxt(path).tolist(),
        }
        for path in sorted(room.glob("pose/*.txt"))
    ]
    for number in range(count):
        (scene := folder / f"scene{number}").mkdir(parents=True)
        camera = {"w": 1296, "h": 968, "fl_x": 1150 + number, "fl_y": 1150 + number, "k1": -0.1}
        (scene / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    return folder


def write_long_scenes(folder: Path, room: Path, count: int, frames: int = 1500) -> Path:
    """Writes ``count`` scenes that are all links to one, whose frames repeat a demo room's."""
    whole = folder.with_suffix(".whole")
    for part in ("color", "depth", "pose"):
        (whole / part).mkdir(parents=True)
        for number, file in zip(range(frames), cycle(sorted((room / part).iterdir()))):
            os.link(file, whole / part / f"{number}{file.suffix}")
    for number in range(count):
        (scene := folder / f"scene{number}").mkdir(parents=True)
        for part in (*whole.iterdir(), room / "intrinsic"):
            (scene / part.name).symlink_to(part)
    return folder
