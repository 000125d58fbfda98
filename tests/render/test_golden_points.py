import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dali_mm import Recipe
from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.render import IMAGENET, Geometry, Render
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.sections import OutputOptions
from dali_mm.render.dali.renderer import OperatorRenderer
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.jobs import Job
from dali_mm.sources.open import resolve
from tests.support.batches import once
from tests.support.files import golden_cases

pytestmark = pytest.mark.golden


def one_view(case, stored, scale):
    size, file = Size(*stored.shape[::-1]), io.BytesIO()
    Image.new("RGB", size).save(file, "PNG")
    view, depth = (
        ViewMap.whole(size, size),
        DepthRef(Blob(""), size, DepthCoding(scale, far=case["z_far"] or np.inf)),
    )
    geometry = Geometry(depth, view, Camera.from_matrix(case["K"], size), as_pose(case["camera_to_world"]))
    render = Render(ImageRef(Blob(""), size), view, "cubic", IMAGENET, geometry=geometry, output="views")
    return Job(render, np.frombuffer(file.getvalue(), np.uint8), stored)


@pytest.mark.parametrize("case", golden_cases("view-geometry.json", "unproject"))
def test_unproject(case, renderer):
    """Sixteen bits cannot hold all of a case's depths in one unit, so each pixel is a view with its own."""
    depths, expect = np.array(case["depth"], float), case["expect"]
    jobs = []
    for depth in depths.flat:
        exact = (scale for scale in 10.0 ** np.arange(4, -1, -1) if depth * scale < 65535)
        scale = next((s for s in exact if abs(round(depth * s) - depth * s) < 1e-6), 32768 / (depth or 1))
        jobs.append(one_view(case, np.full(depths.shape, round(depth * scale), np.uint16), scale))
    with ThreadPoolExecutor(1) as workers:
        gpu = 0 if renderer["device"] == "cuda" else None
        maker = (
            HostRenderer(OutputOptions(), 1, workers, 1)
            if renderer["render"] == "host"
            else OperatorRenderer(resolve(Recipe.load(once("scenes", "."))), 1, gpu)
        )
        views = maker.render(jobs)[0]
    own = (np.arange(depths.size), *np.indices(depths.shape).reshape(2, -1))
    points, expected_points = views["points"].cpu().numpy()[own], np.reshape(expect["world_points"], (-1, 3))
    np.testing.assert_allclose(points, expected_points, atol=1e-4, rtol=1e-6)
    np.testing.assert_allclose(
        views["depth"].cpu().numpy()[own], np.ravel(expect["depth"]), atol=1e-4, rtol=1e-6
    )
    assert np.array_equal(views["mask"].cpu().numpy()[own], np.ravel(expect["mask"]))
