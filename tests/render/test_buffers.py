"""Memory that decoders free is used again."""

import os
import subprocess
import sys

PROGRAM = """
import ctypes, resource, sys
import numpy as np
from dali_mm.render.host.buffers import keep_freed_pages

ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # Huge pages would hide most of the faults.
if sys.argv[1] == "keep":
    keep_freed_pages()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    frames = [np.ones(3 << 20, np.uint8) for _ in range(12)]
    del frames
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_the_frames_of_a_second_video_need_no_fresh_pages():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    kept, usual = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, way], env=plain)) for way in ("keep", "")
    )
    assert 10 * kept < usual
