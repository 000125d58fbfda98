"""``dali-mm doctor``"""

import tempfile
from pathlib import Path

import typer

from dali_mm.cli.common import AsJson, plain_console, print_json
from dali_mm.util.progress import progress_bar

_RECIPE = {
    "packing": {"max_tokens": 12000},
    "views": {"count": 6, "aspect": 0.75},
    "images": {"max_pixels": 200704},
}


def doctor(as_json: AsJson = False) -> None:
    """Report versions, driver and GPU, compare the renderers on demo data, and time each stage."""
    import torch

    from dali_mm.demo.dataset import write_dataset
    from dali_mm.inspection.machine import hardware, versions
    from dali_mm.inspection.trial import MOST, try_renderers
    from dali_mm.recipe.recipe import Recipe
    from dali_mm.runtime.placement import Placement

    device = Placement.resolve("cuda" if torch.cuda.is_available() else "cpu", "auto", 0, 1, 1).device
    packages, machine, console = versions(), hardware(device), plain_console()
    for name, value in () if as_json else (packages | machine).items():  # First, should the trial crash.
        console.print(f"{name.replace('_', ' '):22}{value or 'none'}")
    with tempfile.TemporaryDirectory() as folder, progress_bar() as progress:
        progress.add_task("Trying the renderers", total=None)
        write_dataset(Path(folder), 1, 6)
        kinds = {"scenes": "scenes", "conversations": "conversations.json"}
        sources = [
            {"kind": kind, "path": Path(folder, name), "mandatory": True} for kind, name in kinds.items()
        ]
        trial = try_renderers(Recipe.load(_RECIPE | {"sources": sources}), device)
    if as_json:
        found = {"differences": trial.differences, "milliseconds_per_image": trial.milliseconds}
        print_json({"versions": packages, **machine, "renderers_agree": trial.agree, **found})
    else:
        console.print(f"\nDALI's operators on {device} against the host's kernels:")
        for name, difference in trial.differences.items():
            console.print(f"  {name.replace('_', ' '):24}{difference:8.3g}  (at most {MOST[name]:g})")
        console.print("Milliseconds an image, each stage alone on one thread:")
        for stage, milliseconds in trial.milliseconds.items():
            console.print(f"  {stage:24}{milliseconds:8.2f}")
        console.print("The renderers agree." if trial.agree else "The renderers DISAGREE.", style="bold")
    raise typer.Exit(0 if trial.agree else 1)
