"""On a machine's first run, compiles the kernels that follow decoding in a fork, beside the decoders' own."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from dali_mm.core.render import Render
from dali_mm.recipe.sections import OutputOptions
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.host.resample import is_resize_uncompiled
from dali_mm.render.jobs import blank_job, render_and_wait
from dali_mm.runtime.cores import cores_of_rank
from dali_mm.util.forks import Fork, ForkError, may_fork
from dali_mm.util.threads import Stopped, Thread, Workers


def compile_ahead(outputs: OutputOptions, render: Render) -> Thread | None:
    """Returns the thread, if any, whose fork leaves the kernels for such a Render in Numba's cache.

    Nothing waits for it. A kernel that is needed before it is there is compiled here as usual.
    """
    if not (is_resize_uncompiled() and may_fork() and cores_of_rank() > 1):
        return None
    try:
        fork = Fork(partial(_render_blank, outputs, render))
    except ForkError:
        return None

    def run() -> None:
        with suppress(ForkError, Stopped), closing(fork):
            fork.call()

    (thread := Thread(run, "compile")).start()
    return thread


def _render_blank(outputs: OutputOptions, like: Render) -> None:
    job = blank_job(like.size)
    geometry = like.geometry and job.render.geometry
    job = replace(
        job, render=replace(job.render, geometry=geometry, patches=like.patches, output=like.output)
    )
    render_and_wait(HostRenderer(outputs, 1, Workers(1, "worker"), 0), [job])
