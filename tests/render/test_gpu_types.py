"""Each operator's inputs against what NVIDIA documents for its GPU form.

Defining a graph checks no type, and the CPU forms take more. So the CPU graph is run with every input of
every operator as an output.
"""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from nvidia.dali import fn, types
from PIL import Image

from dali_mm.core.render import Patches
from dali_mm.geometry.camera import Size
from dali_mm.media.depth import EncodedDepth
from dali_mm.recipe.sections import OutputOptions
from dali_mm.recipe.views import ColourOptions
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.renderer import copy_to_torch, warm_up_jobs
from dali_mm.render.dali.views import ColourGraph, GeometryGraph
from dali_mm.render.jobs import blank_job
from dali_mm.render.runner import Runner

INTEGERS = {"INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "INT64", "UINT64"}
ANY_TYPE = INTEGERS | {"BOOL", "FLOAT16", "FLOAT", "FLOAT64"}
SAMPLED = {"UINT8", "INT16", "UINT16", "FLOAT"}
TAKES = {
    "decoders__Image": ({"UINT8"}, lambda shape, layout: len(shape) == 1),
    "Resize": (SAMPLED, lambda shape, layout: layout == "HWC"),
    "Rotate": ({"UINT8", "INT16", "INT32", "FLOAT"}, lambda shape, layout: layout == "HWC"),
    "WarpAffine": ({"UINT8", "INT16", "INT32", "FLOAT"}, lambda shape, layout: layout == "HWC"),
    "GaussianBlur": (SAMPLED | {"INT32"}, lambda shape, layout: layout == "HWC"),
    "JpegCompressionDistortion": ({"UINT8"}, lambda shape, layout: layout == "HWC" and shape[2] == 3),
    "CoordTransform": (SAMPLED | {"INT32"}, lambda shape, layout: 1 <= shape[-1] <= 6),
    "reductions": (INTEGERS | {"FLOAT"}, lambda shape, layout: True),
    "_ArithmeticGenericOp": (ANY_TYPE - {"FLOAT16"}, lambda shape, layout: len(shape) <= 6),
    "CropMirrorNormalize": (SAMPLED | {"INT32", "FLOAT16"}, lambda shape, layout: 3 <= len(shape) <= 5),
    "SequenceRearrange": (ANY_TYPE, lambda shape, layout: layout[:1] in ("", "F")),
    "Slice": (ANY_TYPE - {"BOOL"}, lambda shape, layout: len(shape) <= 4),
    "Transpose": (ANY_TYPE, lambda shape, layout: len(shape) <= 16),
} | dict.fromkeys(
    [
        "Reshape",
        "Squeeze",
        "ExpandDims",
        "Cat",
        "Cast",
        "PermuteBatch",
        "_TensorSubscript",
        "_SubscriptDimCheck",
    ],
    (ANY_TYPE, lambda shape, layout: True),
)

BLANK = blank_job(Size(28, 28))
TIFF = io.BytesIO()
Image.fromarray(np.ones((64, 64), np.uint16)).save(TIFF, "TIFF", compression="tiff_adobe_deflate")
VIEW_JOBS = {
    "short": BLANK,
    "float": BLANK,
    "encoded": replace(
        BLANK, depth=EncodedDepth(np.frombuffer(TIFF.getvalue(), np.uint8), BLANK.render.view)
    ),
}
ALL_COLOUR = ColourOptions(gamma=(0.5, 2), blur=0.5)


def colour(options, turns=False, pixels="float32"):
    return ColourGraph("cpu", options, turns, outputs=OutputOptions(pixels=pixels), decodes=True), BLANK


def patches(layout, **options):
    return PatchGraph("cpu", layout, decodes=True, **options), replace(
        BLANK, render=replace(BLANK.render, patches=layout)
    )


CASES = {
    "files": (ImageGraph("cpu", decodes=True), BLANK),
    "pixels": (ImageGraph("cpu", decodes=False), replace(BLANK, data=np.zeros((64, 64, 3), np.uint8))),
    **{depth: (GeometryGraph("cpu", depth=depth), job) for depth, job in VIEW_JOBS.items()},
    **{pixels: colour(None, pixels=pixels) for pixels in ("uint8", "float16", "bfloat16")},
    "all colour": colour(ALL_COLOUR, turns=True),
    "jpeg": colour(ColourOptions(jpeg=0.5, blur=0.5)),
    "pictures": patches(Patches(), outputs=OutputOptions(pixels="float16")),
    "tiles": patches(Patches(14, 1, 1, True)),
    "turned, resized twice and padded": patches(Patches(frames=1), places=True),
}


def refused_inputs(graph, inputs):
    schemas = []

    def with_every_input(source):
        outputs, seen = list(graph(source)), set()
        waiting, taken = [node.source for node in outputs], []
        while waiting:
            if id(operator := waiting.pop()) not in seen:
                seen.add(id(operator))
                waiting += [node.source for node in operator.inputs]
                for node in operator.inputs[: operator.spec.NumRegularInput()]:
                    schemas.append(operator._op.schema_name)
                    taken.append(node)
        return taken + outputs

    batches, refused = Runner(with_every_input, 1).run(inputs), []
    assert len(schemas) >= 2
    for schema, batch in zip(schemas, batches, strict=False):
        dtypes, takes_shape = TAKES["reductions" if schema.startswith("reductions") else schema]
        if batch.dtype.name not in dtypes or not takes_shape(batch.shape()[0], batch.layout()):
            refused.append((schema, batch.dtype.name))
    return refused


@pytest.mark.parametrize("name", CASES)
def test_no_operator_gets_what_its_gpu_form_refuses(name):
    graph, job = CASES[name]
    files = {"encoded": [job.data] * 2} if getattr(graph, "decodes", False) else {}
    assert refused_inputs(graph, graph.inputs([job] * 2) | files) == []


def test_an_input_that_only_the_cpu_takes_is_found():
    def graph(source):
        return [fn.reshape(fn.reshape(source("values", types.FLOAT, 1), shape=[1] * 7) ** 2, shape=[1])]

    refused = refused_inputs(graph, {"values": np.ones((2, 1), np.float32)})
    assert refused == [("_ArithmeticGenericOp", "FLOAT")]


def test_the_warm_up_decodes_the_largest_batch():
    graph = ImageGraph("cpu", decodes=True)
    inputs = graph.inputs(warm_up_jobs())
    assert len(Runner(graph, 1).run(inputs)[0]) == len(set(inputs["first_use"])) == 256


def test_an_output_is_copied_into_a_tensor_of_torchs_own():
    values = np.arange(15, dtype=np.float32).reshape(5, 3)
    (output,) = Runner(lambda source: [source("values", types.FLOAT, 1) + 1], 1).run({"values": values})
    assert copy_to_torch(output.as_tensor(), torch.device("cpu")).tolist() == (values + 1).tolist()
