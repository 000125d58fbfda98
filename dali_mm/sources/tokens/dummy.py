"""The source ``kind: dummy``, whose rows are all ones and cost nothing to read, for timing a model."""

import numpy as np

from dali_mm.core.sample import Sample, Source, Tokens, Turn
from dali_mm.recipe.options import Data
from dali_mm.recipe.sections import Count, Length
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.selection.paths import Paths


class DummyOptions(SourceOptions):
    """The recipe keys of a source of ``kind: dummy``."""

    path: Data = None
    """A dummy source reads no files, so this key is ignored."""
    rows: Count = 10_000
    """The number of rows in the source."""
    text_length: Length = 128
    """The number of text tokens in each row."""
    image_length: Length = 256
    """The number of image codes in each row."""
    dataset_idx: int = 0
    """The value that every sample of this source has in the batch's `dataset_idx`."""


class Dummy(Source):
    """A source whose samples are text tokens followed by image codes, all with the id 1."""

    fingerprint = "dummy"

    def __init__(self, options: DummyOptions, paths: Paths) -> None:
        text, codes = np.ones(options.text_length, np.int64), np.ones(options.image_length, np.int64)
        self._turns = (Turn(None, (Tokens(text), Tokens(codes, modality=1))),)
        self._dataset, self.blocks = options.dataset_idx, [options.rows]

    def sample(self, row: int) -> Sample:
        """Returns the same tokens for every row, with the row's number as ``idx``."""
        return Sample(self._turns, fields={"idx": row, "dataset_idx": self._dataset})
