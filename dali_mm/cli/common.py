"""What the commands share: arguments, and ways to print."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

RecipePath = Annotated[Path, typer.Argument(help="A recipe in YAML or JSON.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, as many as there are cores.")]


def plain_console() -> Console:
    """Names and rows are data, in which brackets mean nothing, and a path must stay on one line."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """Data must not steer the terminal, nor fail to encode."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))


def print_json(report: Any) -> None:
    typer.echo(json.dumps(_finite(report), default=str))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
