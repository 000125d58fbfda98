"""The progress bar that all long-running work uses."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(*, shown: bool = True) -> Progress:
    """Returns a progress bar that writes to stderr. On a terminal, it disappears when the work is done."""
    console = Console(stderr=True, quiet=not shown)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=console.is_terminal, redirect_stdout=False)
