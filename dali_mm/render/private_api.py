"""Every use of DALI's private API. ``tests/render/test_private_api.py`` fails if one of them disappears."""

import ctypes
import os
import weakref
from contextlib import nullcontext
from typing import Any

from nvidia.dali import Pipeline


class HandDrivenPipeline(Pipeline):
    """A pipeline without two checks of its own use, which hold the GIL for longer than all else in a run.

    One of them defines a class at every call, and the other searches all operators for every input.
    """

    def _check_api_type_scope(self, type: object) -> nullcontext[None]:
        return nullcontext()

    def feed(self, name: str, values: Any) -> None:
        self._feed_input(name, values)


def allow_failed_construction(pipeline: Pipeline) -> None:
    """Call it first in a subclass's constructor. DALI's destructor fails if its own was never reached."""
    pipeline._pipe = None


def release_pipelines(iterator: Any) -> None:
    """Makes a closed ``DALIGenericIterator`` let go of its pipelines, so that their memory is freed."""
    iterator._pipes = []


_kept_in_children: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def keep_alive_in_forked_children(pipeline: Pipeline) -> None:
    """A forked child crashes if it destroys a pipeline that its parent built, even when it exits."""
    _kept_in_children.add(pipeline)


def _abandon_pipelines() -> None:
    for pipeline in list(_kept_in_children):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        # DALI destroys the pipelines in this set at exit. Older versions have no such set.
        getattr(Pipeline, "_pipes", set()).discard(weakref.ref(pipeline))


os.register_at_fork(after_in_child=_abandon_pipelines)
