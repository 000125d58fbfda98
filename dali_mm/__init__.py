"""An exact, resumable DALI data loader for models that read language, pictures and 3D geometry together."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dali_mm.errors import DataError, Error, Reason, RecipeError, StorageError, printable

if TYPE_CHECKING:
    from dali_mm.collator import Collator
    from dali_mm.core.batch import Batch
    from dali_mm.formats.registry import register_format
    from dali_mm.inference import InferenceProcessor
    from dali_mm.loader import Loader
    from dali_mm.pipeline import build_pipeline
    from dali_mm.recipe.recipe import Recipe
    from dali_mm.sources.registered import register_source
    from dali_mm.sources.rows.options import register_transform

__all__ = [
    "Batch",
    "Collator",
    "DataError",
    "Error",
    "InferenceProcessor",
    "Loader",
    "Reason",
    "Recipe",
    "RecipeError",
    "StorageError",
    "build_pipeline",
    "register_format",
    "register_source",
    "register_transform",
]

# These names are imported at first use. Importing torch and DALI takes seconds, and `dali-mm --help` should
# not wait for that.
_MODULE_BY_NAME = {
    "Batch": "dali_mm.core.batch",
    "Collator": "dali_mm.collator",
    "InferenceProcessor": "dali_mm.inference",
    "Loader": "dali_mm.loader",
    "Recipe": "dali_mm.recipe.recipe",
    "build_pipeline": "dali_mm.pipeline",
    "register_format": "dali_mm.formats.registry",
    "register_source": "dali_mm.sources.registered",
    "register_transform": "dali_mm.sources.rows.options",
}


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("dali_mm").addFilter(_make_printable)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dali_mm' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
