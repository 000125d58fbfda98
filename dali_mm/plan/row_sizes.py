"""Records how long each row is once it is laid out, so that a run can be counted without reading its rows.

The sizes do not depend on the seed, the epoch or the ranks. A row whose layout does, because the format draws
something at random for it, is only marked. It is laid out again whenever it is drawn.
"""

from collections.abc import Iterable
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Sample, SampleId, Source
from dali_mm.core.step import Item, Shape
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Size
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.packing.choice import WaitingSample

SIZE = np.dtype(
    [(name, "<i4") for name in ("index", "tokens", "images", "views", "width", "height")]
    + [("pixels", "<i8"), ("encoding", "<i8")]
)
"""The sizes of one sample. A row may give several samples, or none if a rule leaves it out."""

RANDOM, DAMAGED = -1, -2
"""The values of ``tokens`` for rows that have no fixed size."""
_NO_VIEWS, _SCENE = -1, 0
"""The values of ``views`` for samples without fixed views."""
_UNTOUCHED = Random(0).getstate()[1][-1]
"""The position of a generator from which nothing has been drawn."""


class Measured(NamedTuple):
    """One row's records of type ``SIZE``, and the items that they describe."""

    records: list[tuple[int, ...]]
    items: list[Item]


def measure_row(items: ItemBuilder, name: str, source: Source, index: int, offset: int) -> Measured:
    """Lays out the source's row at ``index``. Its records get ``offset`` as their index."""
    id_, generators = SampleId(name, 0, source.row_at(index)), list[Random]()
    samples: list[WaitingSample] = []
    mark = None
    try:
        sample = source.sample(id_.row)
        if sample.redraw:
            mark = RANDOM
        else:
            samples, _ = items.build_all(sample, id_, generators=generators)
    except DataError as error:
        mark = DAMAGED if error.reason.is_damage else None
    if mark is None and any(generator.getstate()[1][-1] != _UNTOUCHED for generator in generators):
        mark = RANDOM
    records = [_record(offset, sample) for sample in samples]
    return Measured(
        [(offset, mark, 0, 0, 0, 0, 0, 0)] if mark else records, [sample.item for sample in samples]
    )


def _record(offset: int, sample: WaitingSample) -> tuple[int, ...]:
    views, size = sample.shape or (_SCENE if sample.has_views else _NO_VIEWS, (0, 0))
    return offset, sample.tokens, sample.images, views, *size, sample.pixels, sample.encoding


class RowSizes:
    """The sizes of all rows of a source, from ``blocks`` that each describe ``block_rows`` rows."""

    def __init__(self, name: str, block_rows: int, blocks: Iterable[NDArray[np.void]]) -> None:
        self._block_rows = block_rows
        offsets = np.arange(block_rows + 1)
        self._blocks = [(block, block["index"].searchsorted(offsets).astype(np.int32)) for block in blocks]
        self._item = Item(SampleId(name, 0, 0), 0, Sample(()), ())

    def samples(self, index: int, step: int) -> list[WaitingSample] | None:
        """Returns stand-ins for the row's samples, or None if the row has to be laid out."""
        number, offset = divmod(index, self._block_rows)
        block, starts = self._blocks[number]
        samples = []
        for record in range(starts.item(offset), starts.item(offset + 1)):
            _, tokens, images, views, width, height, pixels, encoding = block.item(record)
            if tokens < 0:
                return None
            shape = Shape(views, Size(width, height)) if views > 0 else None
            samples.append(
                WaitingSample(self._item, step, tokens, views != _NO_VIEWS, shape, images, pixels, encoding)
            )
        return samples
