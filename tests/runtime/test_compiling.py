"""On a new machine, a fork compiles the later kernels while this process compiles those of the decoders."""

import os
import subprocess
import sys

import pytest

from tests.support.files import ROOT

SCRIPT = """
import sys
from pathlib import Path
import psutil
from dali_mm import Loader, Recipe
from dali_mm.inspection.opening import opened
from dali_mm.render.host import colour, patches, points, resample
from dali_mm.runtime import compiling
from tests.support.files import write_mix

compiling.cores_of_rank = lambda: 2
recipe = write_mix(Path(sys.argv[1]))
recipe["sources"] = [source for source in recipe["sources"] if source["kind"] == sys.argv[2]]
schedule = opened(Recipe.load(recipe))
render = schedule.framer.frame(next(schedule.steps(schedule.start)), {}).renders[0]
compiling.compile_ahead(schedule.recipe.outputs, render).join()
assert compiling.compile_ahead(schedule.recipe.outputs, render) is None
assert psutil.Process().children() == []
with Loader(recipe, device="cpu") as loader:
    next(loader)
kernels = resample._resample, patches._write_patches, colour._finish, points._unproject
print(*(f"{len(one.stats.cache_hits)}/{len(one.signatures)}" for one in kernels))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loaded"), [("scenes", "1/1 0/0 1/1 1/1"), ("conversations", "1/1 1/1 0/0 0/0")]
)
def test_the_fork_leaves_just_the_kernels_that_the_first_batch_needs(tmp_path, kind, loaded):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    command = [sys.executable, "-c", SCRIPT, tmp_path, kind]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True).strip() == loaded
