"""``kind: unpaired``: each row joins an image of one source to an unrelated text of another."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np

from dali_mm.core.sample import Part, Sample, Source, Tokens, Turn
from dali_mm.errors import DataError
from dali_mm.recipe.options import Data, PathOrUrl
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.joined import files_of_a_folder, grouped, joined
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import names_files
from dali_mm.sources.tokens.rows import TokenOptions, TokenRows, open_token_rows


class UnpairedOptions(SourceOptions):
    texts: Data
    """Rows of text, to go with the images or codes at `path`."""
    media_root: PathOrUrl | None = None
    """Where the paths inside rows start. By default beside the rows, then beside the recipe."""
    pairing: Literal["random", "ordered"] = "random"
    """How a text is chosen."""

    in_evaluation: ClassVar = {"pairing": "ordered"}


class Unpaired(Source):
    def __init__(self, images: Source, texts: Source, is_random: bool) -> None:
        self._images, self._texts, self._is_random = images, texts, is_random
        sizes = len(images), len(texts)
        self.blocks = [min(sizes) if is_random else max(sizes)]
        self.fingerprint = ""
        if images.fingerprint and texts.fingerprint:
            self.fingerprint = f"{images.fingerprint} {texts.fingerprint}"

    @classmethod
    def open(cls, options: UnpairedOptions, paths: Paths) -> "Unpaired":
        def open_tokens(key: str, given: Any) -> Source:
            parts = [given]
            if names_files(given, paths):
                parts = grouped(paths.expanded(key, given), files_of_a_folder)
            usual = TokenOptions(kind="tokens", path=".", media_root=options.media_root)
            return joined(
                [
                    TokenRows(
                        usual.model_copy(update={"path": part}), paths, open_token_rows(part, paths, key)
                    )
                    for part in parts
                ]
            )

        images, texts = open_tokens("path", options.path), open_tokens("texts", options.texts)
        return cls(images, texts, options.pairing == "random")

    def with_parts(self, part_of: Callable[[Source], Source]) -> "Unpaired":
        """Pairs a part of the images with a part of the texts. Leaving out pairs would hold nothing out."""
        return Unpaired(part_of(self._images), part_of(self._texts), self._is_random)

    def sample(self, row: int) -> Sample:
        return Sample((), redraw=self._drawn) if self._is_random else self._pair(row, row)

    def _drawn(self, random: Random) -> Sample:
        return self._pair(random.randrange(len(self._images)), random.randrange(len(self._texts)))

    def _pair(self, image_place: int, text_place: int) -> Sample:
        image = self._images.sample(self._images.row_at(image_place % len(self._images)))
        caption = self._texts.sample(self._texts.row_at(text_place % len(self._texts)))
        picture, text = image.turns[0].parts[-1], caption.turns[0].parts[0]
        if _is_text(picture) or not _is_text(text):
            raise DataError("`path` must give an image or its codes, and `texts` a text")
        return replace(image, turns=(Turn(None, (text, picture)),))


def _is_text(part: Part) -> bool:
    return isinstance(part, str) or (isinstance(part, Tokens) and not np.all(np.equal(part.modality, 1)))
