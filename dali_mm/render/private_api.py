"""Holds every use of DALI's private API, so that there is one file to check when DALI changes."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, backend
from nvidia.dali.tensors import TensorCPU, TensorListCPU


class HandDrivenPipeline(Pipeline):
    """A pipeline that skips two of DALI's usage checks, which hold the GIL longer than the rest of a run.

    One check defines a class at every call, and the other searches all operators for every input.
    """

    def _check_api_type_scope(self, type: object) -> nullcontext[None]:
        """Skips DALI's check that its different ways of running a pipeline are not mixed."""
        return nullcontext()

    def feed(self, name: str, values: Any) -> None:
        """Feeds a batch to the external source ``name``, without searching the operators for it.

        For NumPy's arrays it makes the calls that DALI ends with, after trying every other kind of array.
        """
        if type(values) is np.ndarray:
            self._pipe.SetExternalTLInput(name, TensorListCPU(values, ""), None, False)
        elif type(values) is list and {*map(type, values)} == {np.ndarray}:
            self._pipe.SetExternalTensorInput(name, [TensorCPU(one, "") for one in values], None, False)
        else:
            self._feed_input(name, values)


def allow_failed_construction(pipeline: Pipeline) -> None:
    """Lets a pipeline be destroyed cleanly even if ``Pipeline.__init__`` was never reached.

    DALI's destructor fails in that case. Call this function first in a subclass's constructor.
    """
    pipeline._pipe = None


@contextmanager
def without_library_warnings() -> Iterator[None]:
    """Keeps a GPU pipeline's build from warning that cuFFT and NPP are missing. Our graphs use neither."""
    was_checked, backend.cuda_checked = backend.cuda_checked, True
    try:
        yield
    finally:
        backend.cuda_checked = was_checked


def release_pipelines(iterator: Any) -> None:
    """Drops a closed ``DALIGenericIterator``'s references to its pipelines, so that their memory is freed."""
    iterator._pipes = []


_kept_in_children: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def keep_alive_in_forked_children(pipeline: Pipeline) -> None:
    """Prevents forked child processes from destroying the pipeline.

    A forked child crashes if it destroys a pipeline that its parent built, even when it does so at exit.
    """
    _kept_in_children.add(pipeline)


def _abandon_pipelines() -> None:
    """Leaks the registered pipelines on purpose. It runs in a child process right after a fork."""
    for pipeline in list(_kept_in_children):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        # DALI destroys the pipelines in this set at exit. Older versions have no such set.
        getattr(Pipeline, "_pipes", set()).discard(weakref.ref(pipeline))


os.register_at_fork(after_in_child=_abandon_pipelines)
