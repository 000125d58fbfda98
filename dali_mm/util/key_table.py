"""Lists the entries of a batch as an HTML table."""

from collections.abc import Mapping
from html import escape
from typing import Any


def key_table(entries: Mapping[str, Any], sample_count: int) -> str:
    """Returns a collapsed table of the keys, with the type and shape of each value."""
    table_rows = "".join(
        f"<tr><td>{escape(str(key))}</td><td>{escape(_describe(value))}</td></tr>"
        for key, value in entries.items()
    )
    heading = f"Samples: {sample_count}; keys: {len(entries)}"
    return f"<details><summary>{heading}</summary><table>{table_rows}</table></details>"


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"{value!r:.80}"
