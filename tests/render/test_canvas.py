"""Pictures that are padded or resized twice, compared with Pillow."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.render import LEVELS, PICTURES, Canvas, Patches, Render
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.dali.renderer import OperatorRenderer
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.job_files import read_jobs
from dali_mm.render.jobs import render_and_wait
from dali_mm.sources.open import resolve
from tests.support.files import photo

TILES = Patches(16, 1, 1)
PLACEMENTS = [
    (Size(32, 21), Canvas(Size(32, 32), 0, 5, (122, 116, 104))),
    (Size(16, 32), None),
    (Size(19, 9), Canvas(Size(48, 16), 29, 3, (255, 0, 1))),
]


def image_ref(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return ImageRef(Blob("a.png", file.getvalue()), Size(*picture.size))


def rendered(name, renders):
    recipe = resolve(Recipe.load({"format": "views", "sources": [{"kind": "scenes", "path": "unused"}]}))
    with ThreadPoolExecutor(1) as workers:
        is_host = name == "host"
        renderer = (
            HostRenderer(recipe.outputs, 1, workers, 1) if is_host else OperatorRenderer(recipe, 1, None)
        )
        return (
            render_and_wait(renderer, read_jobs(renders, False, "host" if is_host else "graph"))[PICTURES]
            .numpy()
            .round()
            .astype(np.uint8)
        )


@pytest.mark.parametrize("name", ["host", "dali"])
def test_pictures_are_pasted_on_their_canvases(name):
    image = image_ref(photo((70, 50), 0))
    renders = [
        Render(image, ViewMap.whole(image.size, size), "cubic", LEVELS, patches=TILES, canvas=canvas)
        for size, canvas in PLACEMENTS
    ]
    expected = []
    for render in renders:
        alone = rendered(name, [replace(render, patches=Patches(1, 1, 1), canvas=None)])
        canvas = render.canvas or Canvas(render.size)
        pasted = Image.new("RGB", canvas.size, canvas.fill)
        pasted.paste(Image.fromarray(alone.reshape(*render.view.size[::-1], 3)), (canvas.left, canvas.top))
        blocks = np.asarray(pasted).reshape(canvas.size.height // 16, 16, -1, 16, 3)
        expected += list(blocks.transpose(0, 2, 4, 1, 3).reshape(-1, 3 * 16 * 16))
    assert np.array_equal(rendered(name, renders), expected)


@pytest.mark.parametrize("name", ["host", "dali"])
def test_a_picture_is_resized_twice_and_its_neighbour_once(name):
    picture = photo((70, 50), 0)
    image, tile = image_ref(picture), Size(32, 32)
    renders = [
        Render(image, ViewMap.whole(image.size, tile), "lanczos", LEVELS, patches=Patches(32, 1, 1), via=via)
        for via in (Size(32, 8), None)
    ]
    twice, once = rendered(name, renders).reshape(2, 3, 32, 32).transpose(0, 2, 3, 1).astype(int)
    expected = picture.resize((32, 8), Image.Resampling.LANCZOS).resize(tile, Image.Resampling.LANCZOS)
    assert abs(twice - expected).mean() < 1 < abs(once - expected).mean()
    assert np.array_equal(rendered(name, renders[1:]).reshape(3, 32, 32).transpose(1, 2, 0), once)
