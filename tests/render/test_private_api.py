"""The private hooks of DALI and Numba that we rely on. A new version may drop one without any error."""

import gc
import inspect
import os
import re
import runpy
import shutil
from pathlib import Path

import numba
import numpy as np
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_mm.render.private_api import HandDrivenPipeline, release_pipelines
from dali_mm.util.compiled import kernel, kernel_part, zeros
from tests.support.files import ROOT


def echo(pipeline_type, source=None):
    pipeline = pipeline_type(1, 1, None, prefetch_queue_depth=1)
    with pipeline:
        pipeline.set_outputs(fn.external_source(source, name="input"))
    pipeline.build()
    return pipeline


def test_dali_still_calls_the_check_that_we_replace():
    calls = []

    class Spy(HandDrivenPipeline):
        def _check_api_type_scope(self, type):
            calls.append(type)
            return super()._check_api_type_scope(type)

    pipeline = echo(Spy)
    pipeline.feed("input", [np.arange(3)])
    assert np.array(pipeline.run()[0][0]).tolist() == [0, 1, 2]
    assert calls


def test_dali_keeps_its_backend_and_an_iterators_pipelines_where_we_look():
    pipeline = echo(Pipeline, lambda: [np.arange(3)])
    assert vars(pipeline)["_pipe"] is not None
    iterator = DALIGenericIterator([pipeline], ["numbers"])
    assert any(isinstance(value, list) and pipeline in value for value in vars(iterator).values())
    release_pipelines(iterator)
    assert not any(isinstance(value, list) and pipeline in value for value in vars(iterator).values())


def test_dali_has_no_other_list_of_pipelines_to_destroy_at_exit():
    destroys_at_exit = "atexit" in inspect.getsource(inspect.getmodule(Pipeline))
    assert destroys_at_exit == isinstance(getattr(Pipeline, "_pipes", None), set)


def double(number):
    return 2 * number


def test_numba_loads_and_saves_through_the_cache_that_we_give_it(monkeypatch):
    assert isinstance(numba.njit(cache=True)(double)._cache, FunctionCache)
    calls = []
    monkeypatch.setattr(FunctionCache, "load_overload", lambda *_: calls.append("load"))
    monkeypatch.setattr(FunctionCache, "save_overload", lambda *_: calls.append("save"))
    assert kernel(double)(4) == 8
    assert calls == ["load", "save"]
    assert callable(FunctionCache.flush)


def test_a_kernel_is_compiled_again_when_a_part_in_another_file_changes(tmp_path):
    whole = tmp_path / "whole.py"
    whole.write_text("def whole():\n    return part()\n")
    for number in (1, 2):
        (part := tmp_path / "part.py").write_text(f"def part():\n    return {number}\n")
        os.utime(part, (0, whole.stat().st_mtime + number))
        names = {"__name__": __name__, "part": kernel_part(runpy.run_path(str(part))["part"])}
        exec(compile(whole.read_text(), str(whole), "exec"), names)
        assert kernel(names["whole"])() == number


def test_numba_has_the_code_generators_that_the_kernels_call():
    sources = "".join(path.read_text() for path in (ROOT / "dali_mm").rglob("*.py"))
    names = set(re.findall(r"\bcgutils\.(\w+)", sources))
    assert names
    assert [name for name in names if not hasattr(cgutils, name)] == []


def test_no_other_file_reaches_for_a_private_hook():
    private = re.compile(r"\._(pipes?|feed_input|check_api_type\w*)\b|compiled\._cache|numba\.core")
    users = {path.name for path in (ROOT / "dali_mm").rglob("*.py") if private.search(path.read_text())}
    assert users == {"private_api.py", "compiled.py"}


def test_a_cached_file_of_another_signature_is_not_loaded(tmp_path):
    (tmp_path / "same.py").write_text("def same(value):\n    return value\n")
    same = runpy.run_path(str(tmp_path / "same.py"), run_name=__name__)["same"]
    first = kernel(same)
    assert (first(1), first(1.5)) == (1, 1.5)
    of_integers, of_floats = sorted(Path(first.stats.cache_path).glob("*.nbc"))
    shutil.copy(of_integers, of_floats)
    assert kernel(same)(1.5) == 1.5


def test_a_part_is_compiled_once_for_all_literals_and_the_collector_rests_meanwhile():
    part, collections = kernel_part(double), []

    @kernel
    def twice():
        return part(1) + part(2)

    gc.callbacks.append(note := lambda *_: collections.append(global_compiler_lock.is_locked()))
    try:
        assert twice() == 6
    finally:
        gc.callbacks.remove(note)
    assert (len(part.signatures), sum(collections) <= 4, gc.isenabled()) == (1, True, True)


def test_zeros_in_a_kernel_start_on_a_cache_line():
    made = numba.njit(lambda count: zeros(count, np.int16))
    for count in (0, 1, 1000):
        array = made(count)
        assert (array.tolist(), array.dtype, array.ctypes.data % 64) == ([0] * count, np.int16, 0)
        array[:] = 7
