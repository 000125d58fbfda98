"""The progress bar of everything that may take long."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(*, shown: bool = True) -> Progress:
    console = Console(stderr=True, quiet=not shown)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=console.is_terminal, redirect_stdout=False)
