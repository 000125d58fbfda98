"""The source ``kind: unpaired``, whose rows join an image of one dataset to an unrelated text of another."""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from dali_mm.core.sample import Part, Sample, Source, Tokens, Turn
from dali_mm.errors import DataError
from dali_mm.recipe.options import Data, Roots, as_several
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.rows.table import names_files
from dali_mm.sources.selection.joined import files_of_a_folder, grouped, joined
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.tokens.rows import TokenOptions, TokenRows, open_token_rows


class UnpairedOptions(SourceOptions):
    """The recipe keys of a source of ``kind: unpaired``."""

    texts: Data
    """The rows of text that are paired with the images or image codes at `path`."""
    media_root: Roots | None = None
    """The folder or URL that media paths in the rows are relative to, or a list of them. No path leads out
    of it. By default they are looked up beside
    the row files, and then beside the recipe."""
    ignore_keys: Annotated[tuple[str, ...], BeforeValidator(as_several)] = ()
    """The keys of the rows, on either side, that are neither read nor reported."""
    pairing: Literal["random", "ordered"] = "random"
    """With `random`, each sample is a random image and a random text, and an epoch is as long as the
    smaller dataset. With `ordered`, image n gets text n, and the smaller dataset repeats. Evaluation always
    uses `ordered`."""

    in_evaluation: ClassVar = {"pairing": "ordered"}


class Unpaired(Source):
    """A source that pairs the images of one source with the texts of another, at random or in order."""

    def __init__(self, images: Source, texts: Source, is_random: bool) -> None:
        self._images, self._texts, self._is_random = images, texts, is_random
        sizes = len(images), len(texts)
        self.blocks = [min(sizes) if is_random else max(sizes)]
        self.fingerprint = ""
        if images.fingerprint and texts.fingerprint:
            self.fingerprint = f"{images.fingerprint} {texts.fingerprint}"

    @classmethod
    def open(cls, options: UnpairedOptions, paths: Paths) -> "Unpaired":
        """Opens the images at ``path`` and the texts at ``texts`` as token sources, and pairs them."""

        def open_tokens(key: str, given: Any) -> Source:
            parts = [given]
            if names_files(given, paths):
                parts = grouped(paths.expanded(key, given), files_of_a_folder)
            defaults = TokenOptions(
                kind="tokens", path=".", media_root=options.media_root, ignore_keys=options.ignore_keys
            )
            return joined(
                [
                    TokenRows(
                        defaults.model_copy(update={"path": part}), paths, open_token_rows(part, paths, key)
                    )
                    for part in parts
                ]
            )

        images, texts = open_tokens("path", options.path), open_tokens("texts", options.texts)
        return cls(images, texts, options.pairing == "random")

    def with_parts(self, part_of: Callable[[Source], Source]) -> "Unpaired":
        """Returns a source that pairs ``part_of`` the images with ``part_of`` the texts.

        A holdout must split both sides, because leaving out only pairs would hold out no image and no text.
        """
        return Unpaired(part_of(self._images), part_of(self._texts), self._is_random)

    def sample(self, row: int) -> Sample:
        """Returns the pair with this number, or with random pairing a sample that is redrawn each epoch."""
        return Sample((), redraw=self._random_pair) if self._is_random else self._pair(row, row)

    def _random_pair(self, random: Random) -> Sample:
        return self._pair(random.randrange(len(self._images)), random.randrange(len(self._texts)))

    def _pair(self, image_index: int, text_index: int) -> Sample:
        image = self._images.sample(self._images.row_at(image_index % len(self._images)))
        caption = self._texts.sample(self._texts.row_at(text_index % len(self._texts)))
        picture, text = image.turns[0].parts[-1], caption.turns[0].parts[0]
        if _is_text(picture) or not _is_text(text):
            raise DataError(
                "each row of `path` must hold an image or image codes, and each row of `texts` a text"
            )
        return replace(image, turns=(Turn(None, (text, picture)),), notices=image.notices + caption.notices)


def _is_text(part: Part) -> bool:
    return isinstance(part, str) or (isinstance(part, Tokens) and not np.all(np.equal(part.modality, 1)))
