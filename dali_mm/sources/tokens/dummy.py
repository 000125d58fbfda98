"""``kind: dummy``: rows of ones that cost nothing to read, for timing a model."""

import numpy as np

from dali_mm.core.options import Data
from dali_mm.core.recipe import Count, SourceOptions
from dali_mm.core.sample import Sample, Tokens, Turn
from dali_mm.sources.paths import Paths


class DummyOptions(SourceOptions):
    path: Data = None
    rows: Count = 10_000
    text_length: Count = 128
    image_length: Count = 256
    dataset_idx: int = 0


class Dummy:
    unframed, fingerprint = None, "dummy"

    def __init__(self, options: DummyOptions, paths: Paths) -> None:
        text, codes = np.ones(options.text_length, np.int64), np.ones(options.image_length, np.int64)
        self._turns = (Turn(None, (Tokens(text), Tokens(codes, modality=1))),)
        self._dataset, self.blocks = options.dataset_idx, [options.rows]

    def __len__(self) -> int:
        return self.blocks[0]

    def sample(self, row: int) -> Sample:
        return Sample(self._turns, fields={"idx": row, "dataset_idx": self._dataset})
