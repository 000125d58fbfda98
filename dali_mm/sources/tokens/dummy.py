"""``kind: dummy``: rows of ones that cost nothing to read, for timing a model."""

import numpy as np

from dali_mm.core.sample import Sample, Source, Tokens, Turn
from dali_mm.recipe.options import Data
from dali_mm.recipe.sections import Count, Length
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.paths import Paths


class DummyOptions(SourceOptions):
    path: Data = None
    """Not used."""
    rows: Count = 10_000
    """How many there are."""
    text_length: Length = 128
    """Of each."""
    image_length: Length = 256
    """Likewise."""
    dataset_idx: int = 0
    """Passes through to the batch."""


class Dummy(Source):
    fingerprint = "dummy"

    def __init__(self, options: DummyOptions, paths: Paths) -> None:
        text, codes = np.ones(options.text_length, np.int64), np.ones(options.image_length, np.int64)
        self._turns = (Turn(None, (Tokens(text), Tokens(codes, modality=1))),)
        self._dataset, self.blocks = options.dataset_idx, [options.rows]

    def sample(self, row: int) -> Sample:
        return Sample(self._turns, fields={"idx": row, "dataset_idx": self._dataset})
