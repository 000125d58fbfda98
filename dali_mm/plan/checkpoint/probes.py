"""What a state keeps of a source beside its fingerprint, to notice reordered rows and resized pictures."""

from contextlib import suppress
from typing import NamedTuple

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Source
from dali_mm.errors import Error
from dali_mm.util.seeds import digest

_ROWS = 16
_UNKNOWN = "---"


class Probe(NamedTuple):
    """Digests of one source. An empty one is unknown."""

    contents: str = ""
    sizes: str = ""
    """Three characters for the sizes of the pictures and videos of each of some rows."""

    @classmethod
    def of(cls, source: Source) -> "Probe":
        """Reads the headers of a few rows' pictures."""
        count = 0 if source.holds_scenes else min(len(source), _ROWS)
        step = 1 if source.reads_whole_blocks else len(source) / max(1, count)
        sizes = "".join(_sizes(source, int(number * step)) for number in range(count))
        return cls(
            f"{source.contents % 2**24:x}" if source.contents else "", sizes if sizes.strip("-") else ""
        )

    def has_other_contents(self, other: "Probe") -> bool:
        """Returns whether both know their contents, and those differ."""
        return bool(self.contents and other.contents) and self.contents != other.contents

    def has_other_sizes(self, other: "Probe") -> bool:
        """Returns whether the pictures of a row that both could read differ in size."""
        starts = range(0, min(len(self.sizes), len(other.sizes)), len(_UNKNOWN))
        pairs = ({one.sizes[start : start + len(_UNKNOWN)] for one in (self, other)} for start in starts)
        return any(len(pair - {_UNKNOWN}) > 1 for pair in pairs)


def _sizes(source: Source, index: int) -> str:
    with suppress(Error):
        parts = (part for turn in source.sample(source.row_at(index)).turns for part in turn.parts)
        if sizes := [tuple(part.size) for part in parts if isinstance(part, ImageRef | Clip)]:
            return f"{digest(sizes) % 4096:03x}"
    return _UNKNOWN
