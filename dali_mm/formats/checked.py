"""Checks what a user's format returns, so that a mistake is named where it is made."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from dali_mm.core.format import Format, LayoutContext
from dali_mm.core.pixels import Pixels
from dali_mm.core.render import Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.segments import PictureSegment, Segment, TextSegment, ViewsPlaceholder
from dali_mm.core.step import Sequences
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.sequence import length_of
from dali_mm.formats.common.views import check_view_size
from dali_mm.recipe.resolved import ResolvedRecipe


def with_checks(format_type: type[Format], name: str) -> type[Format]:
    """Returns a subclass that raises ``RecipeError`` if ``lay_out`` or ``collate`` gives a wrong result."""

    class Checked(format_type):  # type: ignore[valid-type,misc]
        def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
            super().__init__(recipe, tokenizer)
            self._patches_by_output: dict[str, Patches | None] = {}
            if "views" in self.uses:
                check_view_size(recipe, self.view_patch)

        def lay_out(self, sample: Sample, context: LayoutContext) -> Sequence[Segment]:
            result = super().lay_out(sample, context)
            if not isinstance(result, Iterable):
                raise RecipeError(
                    f"format {name!r}: lay_out must return a list of segments, not {result!r:.60}"
                )
            segments = tuple(result)
            for segment in segments:
                if mistake := _mistake(segment, self._patches_by_output):
                    raise RecipeError(f"format {name!r}: lay_out returned {mistake}")
            if segments.count(ViewsPlaceholder()) > (sample.geometry is not None):
                raise RecipeError(
                    f"format {name!r}: lay_out may return one ViewsPlaceholder, for a Scene or Views"
                )
            return segments

        def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
            segments = tuple(super().view_segments(views))
            length, promised = length_of(segments), len(views) * self.view_tokens(views[0].size)
            if length != promised:
                raise RecipeError(
                    f"format {name!r}: view_segments gave {length} tokens, and view_tokens {promised}"
                )
            return segments

        def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
            entries = super().collate(sequences, pixels, device)
            if not isinstance(entries, Mapping):
                raise RecipeError(f"format {name!r}: collate must return a dict, not {entries!r:.60}")
            return dict(entries)

    return Checked


def _mistake(segment: Any, patches_by_output: dict[str, Patches | None]) -> str | None:
    """Describes what is wrong with a segment, if anything, and records the patches of its outputs."""
    if not isinstance(segment, Segment):
        return f"{segment!r:.60}, which is not a TextSegment or a PictureSegment"
    if isinstance(segment, TextSegment | PictureSegment) and isinstance(segment.ids, str):
        return "a segment whose ids are a string; encode it with self.tokenizer.encode"
    if isinstance(segment, TextSegment) and len(segment.labels) not in (0, segment.length):
        return f"a TextSegment with {segment.length} ids and {len(segment.labels)} labels"
    renders = segment.renders
    if not (isinstance(renders, Sequence) and all(isinstance(render, Render) for render in renders)):
        return "a segment whose renders are not a tuple of results of resized()"
    for render in renders:
        if patches_by_output.setdefault(render.output, render.patches) != render.patches:
            return f"two sizes of patch for the output {render.output!r}; give each size an output of its own"
    return None
