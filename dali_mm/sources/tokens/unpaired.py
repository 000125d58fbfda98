"""``kind: unpaired``: each row joins an image of one source to an unrelated text of another."""

from dataclasses import replace
from random import Random
from typing import Literal

import numpy as np

from dali_mm.core.options import Data, PathOrUrl
from dali_mm.core.recipe import SourceOptions
from dali_mm.core.sample import Part, Sample, Source, Tokens, Turn
from dali_mm.errors import DataError
from dali_mm.sources.paths import Paths
from dali_mm.sources.tokens.rows import TokenOptions, TokenRows, open_token_rows


class UnpairedOptions(SourceOptions):
    texts: Data
    """Rows of text, to go with the images or codes at `path`."""
    media_root: PathOrUrl | None = None
    """Where the paths inside rows start. By default beside the rows, then beside the recipe."""
    pairing: Literal["random", "ordered"] = "random"
    """How a text is chosen."""


class Unpaired(Source):
    def __init__(self, options: UnpairedOptions, paths: Paths) -> None:
        own = TokenOptions(kind="tokens", path=options.path, media_root=options.media_root)
        self._images = TokenRows(own, paths)
        self._texts = TokenRows(own, paths, open_token_rows(options.texts, paths, "texts"))
        self._is_random, sizes = options.pairing == "random", (len(self._images), len(self._texts))
        self.blocks = [min(sizes) if self._is_random else max(sizes)]
        self.fingerprint = self._images.fingerprint and self._texts.fingerprint
        self.fingerprint = self.fingerprint and f"{self._images.fingerprint} {self._texts.fingerprint}"

    def sample(self, row: int) -> Sample:
        return Sample((), redraw=self._drawn) if self._is_random else self._pair(row, row)

    def _drawn(self, random: Random) -> Sample:
        return self._pair(random.randrange(len(self._images)), random.randrange(len(self._texts)))

    def _pair(self, image_row: int, text_row: int) -> Sample:
        image = self._images.sample(image_row % len(self._images))
        picture, text = (
            image.turns[0].parts[-1],
            self._texts.sample(text_row % len(self._texts)).turns[0].parts[0],
        )
        if _is_text(picture) or not _is_text(text):
            raise DataError("`path` must give an image or its codes, and `texts` a text")
        return replace(image, turns=(Turn(None, (text, picture)),))


def _is_text(part: Part) -> bool:
    return isinstance(part, str) or (isinstance(part, Tokens) and not np.all(np.equal(part.modality, 1)))
