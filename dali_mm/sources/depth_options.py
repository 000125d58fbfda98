"""The recipe keys that override how a source's depth is read."""

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from dali_mm.core.media import DepthCoding
from dali_mm.core.recipe import SourceOptions

_Stored = Annotated[int, Field(ge=0, le=65535)]


class DepthOptions(SourceOptions):
    depth_scale: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    depth_invalid: (
        Annotated[tuple[_Stored, ...], BeforeValidator(lambda v: (v,) if isinstance(v, int) else v)] | None
    ) = None
    depth_far: Annotated[float, Field(ge=0, le=1e30)] | None = None

    def coding(self, default: DepthCoding) -> DepthCoding:
        return replace(
            default,
            scale=self.depth_scale or default.scale,
            invalid=default.invalid if self.depth_invalid is None else self.depth_invalid,
            far=default.far if self.depth_far is None else self.depth_far or float("inf"),
        )
