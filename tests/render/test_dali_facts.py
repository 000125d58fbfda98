"""What the code relies on DALI to do, so that an upgrade which changes it is noticed."""

import io

import numpy as np
import pytest
from PIL import Image

from dali_mm.render.runner import Runner, decoded
from tests.support.files import photo


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.mark.parametrize(
    "options",
    [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "JPEG", "subsampling": 1}]
    + [{"format": name} for name in ("PNG", "PPM")],
    ids=str,
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_decoder_gives_pillows_pixels_and_ignores_exif(options, mode):
    exif = Image.Exif()
    exif[274] = 6
    data = encoded(photo((97, 61)).convert(mode), exif=exif, **options)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    (batch,) = Runner(lambda source: [decoded(source, "cpu")], 1).run({"encoded": [data]})
    assert np.array_equal(batch[0], expected)


def test_a_failed_batch_costs_only_itself_and_outputs_outlive_the_pipeline():
    runner, image = Runner(lambda source: [decoded(source, "cpu")], 1), photo((20, 10))
    held = np.asarray(runner.run({"encoded": [encoded(image, format="PNG")]})[0][0])
    for _ in range(3):
        with pytest.raises(RuntimeError):
            runner.run({"encoded": [np.zeros(100, np.uint8)]})
        (batch,) = runner.run({"encoded": [encoded(Image.new("RGB", (20, 10), "red"), format="PNG")] * 2})
        assert np.asarray(batch[1])[0, 0].tolist() == [255, 0, 0]
    runner.close()
    assert np.array_equal(held, image)
