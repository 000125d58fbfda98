"""A dataset of each kind of source with a picture or a scene in each row, and seeded damage to its files."""

import io
import random
import shutil
import tarfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dali_mm.preparation.prepare import Preparation
from tests.support.batches import once
from tests.support.damage import COLOUR_DAMAGE, DEPTH_DAMAGE, as_bytes, spoil
from tests.support.files import frame_paths, llava, photo, qa_row, save_recipe, write_rows, write_scene
from tests.support.markup import element

HOST_SEES = [kind for kind in COLOUR_DAMAGE if kind != "undecodable"]
TOKENS = {"format": {"name": "tokens", "image": {"size": 16}}, "packing": {"rows": 8}}


class Dataset(NamedTuple):
    recipe: dict
    files: list[list[Path]]
    """Of each row."""
    finish: object = lambda recipe: recipe
    """Packs the files up, once they are damaged."""


@cache
def _jpeg(size):
    return as_bytes(photo(size), "JPEG")


def _pictures(folder, count, size):
    folder.mkdir(parents=True, exist_ok=True)
    for row in range(count):
        (folder / f"{row:04}.jpg").write_bytes(_jpeg(size))
    return [[folder / f"{row:04}.jpg"] for row in range(count)]


def _of_rows(kind, row, **settings):
    def write(folder, count, size=(64, 48)):
        files = _pictures(folder, count, size)
        rows = write_rows(folder / "rows.jsonl", [row(path.name) for (path,) in files])
        return Dataset(once(kind, rows, **settings), files)

    return write


conversations = _of_rows(
    "conversations", lambda name: llava("?", "!", image=name), packing={"max_tokens": 999}
)
tokens = _of_rows("tokens", lambda name: {"image": name, "text": "A"}, **TOKENS)
markup = _of_rows(
    "markup",
    lambda name: {"text": element(name) + "A"},
    format={"name": "padded", "size": 16, "image_tokens": 2},
    packing={"rows": 8},
)


def unpaired(folder, count):
    texts = write_rows(folder / "texts.jsonl", [{"text": "A"}] * count)
    files = tokens(folder, count).files
    return Dataset(
        once("unpaired", folder / "rows.jsonl", {"texts": texts, "pairing": "ordered"}, **TOKENS), files
    )


def cub(folder, count):
    files = _pictures(folder / "images", count, (64, 48))
    lists = {"images": "{id} {row:04}.jpg", "image_class_labels": "{id} 1", "train_test_split": "{id} 1"}
    lists["attributes/image_attribute_labels"] = "{id} 1 1 4 0"
    (folder / "attributes").mkdir()
    for name, line in lists.items():
        (folder / f"{name}.txt").write_text(
            "\n".join(line.format(id=row + 1, row=row) for row in range(count))
        )
    for name in ("classes", "attributes"):
        (folder / f"{name}.txt").write_text("1 one")
    return Dataset(once("cub", folder, **TOKENS), files)


def vggface(folder, count):
    files = _pictures(folder / "data/train/n000002", count, (64, 48))
    lines = [f"n000002/{path.name},2{',1' * 47}" for (path,) in files]
    (folder / "MAAD_Face.csv").write_text("\n".join(["Filename,Identity" + ",A" * 47, *lines]))
    return Dataset(once("vggface", folder, {"min_side": 9}, **TOKENS), files)


def _copies(folder, count, frames):
    write_scene(folder / "0000", frames=frames)
    for row in range(1, count):
        shutil.copytree(folder / "0000", folder / f"{row:04}")
    scenes = [folder / f"{row:04}" for row in range(count)]
    return scenes, [[p for n in range(frames) for p in frame_paths(one, "scannet", n)[:2]] for one in scenes]


def scene_qa(folder, count):
    scenes, files = _copies(folder, count // 2, 1)
    rows = write_rows(folder / "rows.jsonl", [qa_row(scene, [0]) for scene in scenes])
    return Dataset(once("scene_qa", rows, packing={"max_tokens": 999}), files)


def scenes(folder, count):
    views = {"size": 28, "count": 8, "aspect": 1}
    return Dataset(
        once("scenes", folder, views=views, packing={"max_tokens": 200}), _copies(folder, count // 16, 8)[1]
    )


def tars(folder, count):
    def finish(recipe):
        with tarfile.open(folder / "rows.tar", "w") as tar:
            for (path,) in files:
                for name, data in ((path.name, path.read_bytes()), (f"{path.stem}.txt", b"A")):
                    header = tarfile.TarInfo(name)
                    header.size = len(data)
                    tar.addfile(header, io.BytesIO(data))
        return recipe

    files = _pictures(folder, count, (64, 48))
    return Dataset(once("conversations", folder / "rows.tar", packing={"max_tokens": 999}), files, finish)


def prepared(folder, count):
    def finish(recipe):
        Preparation(folder / "out", depth="tiff").run(save_recipe(folder, recipe))
        return folder / "out"

    return scene_qa(folder, count)._replace(finish=finish)


KINDS = {"conversations": conversations, "tokens": tokens, "markup": markup} | {
    write.__name__: write for write in (scenes, scene_qa, unpaired, cub, vggface, tars, prepared)
}


def damage(files, seed, kinds=tuple(COLOUR_DAMAGE), share=0.05):
    """Spoils that share of the files, by each kind in turn, but for the first that it returns."""
    every = sorted(path for own in files for path in own)
    chosen = random.Random(seed).sample(every, round(share * len(every)))
    ways = {
        ".jpg": [COLOUR_DAMAGE[kind][0] for kind in kinds],
        ".png": [way for way, _ in DEPTH_DAMAGE.values()],
    }
    for turn, path in enumerate(chosen[1:]):
        spoil(path, ways[path.suffix][turn % len(ways[path.suffix])])
    return chosen
