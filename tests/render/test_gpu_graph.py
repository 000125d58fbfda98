"""The GPU form of the graphs, as far as it can be checked without a GPU."""

import os
import subprocess
import sys

import pytest
from nvidia.dali import backend

from dali_mm.core.render import Patches
from dali_mm.recipe.views import ColourOptions
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.views import ColourGraph, GeometryGraph, ViewGraph
from dali_mm.render.runner import define

GRAPHS = {
    "files": lambda device: ImageGraph(device, decodes=True),
    "pixels": lambda device: ImageGraph(device, decodes=False),
    "views": lambda device: ColourGraph(device, ColourOptions(gamma=(0.5, 2), blur=0.5), turns=True),
    "compressed views": lambda device: ColourGraph(device, ColourOptions(jpeg=0.5, blur=0.5), turns=False),
    "plain views": lambda device: ViewGraph(ColourGraph(device, None, turns=False, decodes=True)),
    "encoded depth": lambda device: GeometryGraph(device, depth="encoded"),
    "pictures": lambda device: PatchGraph(device, Patches(frames=1), places=True),
    "plain pictures": lambda device: PatchGraph(device, Patches(), decodes=True),
}
WITH_DECODER = ("files", "plain views", "encoded depth", "plain pictures")


def operators(graph):
    """The pipeline, serialised, and each operator's schema name, device and specification."""
    pipeline = define(graph, 1, None)
    assert pipeline.serialize()
    return pipeline, [
        (getattr(op._op, "schema_name", "ExternalSource"), op._op.device, op) for op in pipeline._ops
    ]


@pytest.mark.parametrize("name", GRAPHS)
def test_pixels_are_decoded_to_the_gpu_and_stay_there(name):
    pipeline, found = operators(GRAPHS[name]("gpu"))
    assert {output.device for output in pipeline._graph_outputs} == {"gpu"}
    assert [device for schema, device, _ in found if "decoders" in schema] == ["mixed"] * (
        name in WITH_DECODER
    )
    for schema, device, op in found:
        assert device in backend.GetSchema(schema).GetSupportedBackends(), schema
        assert "Python" not in schema
        assert "Numba" not in schema
        named = range(op.spec.NumRegularInput(), op.spec.NumInput())
        assert all(op.spec.InputDevice(index) == "cpu" for index in named), schema
        if device == "cpu":
            assert schema in ("ExternalSource", "Cast")
            assert all(node.device == "cpu" for node in op.inputs)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_cpu_runs_the_same_operators(name):
    on_gpu, on_cpu = (
        [schema for schema, _, _ in operators(GRAPHS[name](device))[1]] for device in ("gpu", "cpu")
    )
    assert on_gpu == on_cpu


def test_views_with_jitter_take_at_most_45_operators_on_the_device():
    found = operators(ViewGraph(ColourGraph("gpu", ColourOptions(), turns=False, decodes=True)))[1]
    assert 20 < sum(device != "cpu" and schema != "ExternalSource" for schema, device, _ in found) <= 45


def test_a_decoder_for_a_gpu_has_all_threads_and_a_small_batch():
    on_gpu = define(GRAPHS["files"]("gpu"), 32, 0)
    assert (on_gpu.max_batch_size, on_gpu.num_threads) == (256, 32)


BUILDS_A_DECODER = """
from dali_mm.render import codecs, runner
def has_nvjpeg():
    return "libnvjpeg_ext" in open("/proc/self/maps").read()
def graph(source):
    return [runner.decoded(source, "cpu")]
ours = runner.Runner(graph, 1)
ours.pipeline
print(has_nvjpeg())
with codecs.building(for_gpu=True):
    usual = runner.define(graph, 1, None)
    usual.build()
print(has_nvjpeg())
"""


def test_a_decoder_for_the_cpu_does_not_load_nvjpeg_but_later_ones_still_can():
    environment = {key: value for key, value in os.environ.items() if key != "NVIMGCODEC_EXTENSIONS_PATH"}
    printed = subprocess.check_output([sys.executable, "-c", BUILDS_A_DECODER], env=environment, text=True)
    assert printed.split() == ["False", "True"]


def test_jitter_costs_no_operator_when_colour_is_off():
    assert "CoordTransform" in [schema for schema, _, _ in operators(GRAPHS["views"]("gpu"))[1]]
    assert "CoordTransform" not in [schema for schema, _, _ in operators(GRAPHS["plain views"]("gpu"))[1]]


def test_jpeg_artefacts_cost_no_operator_when_they_are_off():
    with_jpeg, without_jpeg = (
        [schema for schema, _, _ in operators(GRAPHS[name]("gpu"))[1]]
        for name in ("compressed views", "views")
    )
    assert "JpegCompressionDistortion" in with_jpeg
    assert "JpegCompressionDistortion" not in without_jpeg
