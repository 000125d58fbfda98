"""The ``dali-mm doctor`` command, which checks the installation and the hardware."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from dali_mm.cli.common import AsJson, plain_console, print_json
from dali_mm.util.progress import progress_bar

if TYPE_CHECKING:
    from dali_mm.recipe.recipe import Recipe

_SETTINGS = {
    "tokenizer": "bytes",
    "epochs": 1,
    "packing": {"max_tokens": 12000},
    "views": {"count": 4, "aspect": 0.75},
    "images": {"max_pixels": 100352},
}


def doctor(as_json: AsJson = False) -> None:
    """Report versions, the driver and the GPU, compare the renderers on demo data, and time each stage.

    The exit status is 1 if the renderers disagree, or if there is a GPU and a library of its decoders fails.
    """
    import torch

    from dali_mm.inspection.comparison import compare_renderers
    from dali_mm.inspection.machine import decoder_libraries, hardware, versions
    from dali_mm.render.dali.trial import TOLERANCES
    from dali_mm.runtime.placement import Placement

    device = Placement.resolve("cuda" if torch.cuda.is_available() else "cpu", "auto", 0, 1, 1).device
    packages, machine, console = versions(), hardware(device), plain_console()
    libraries = decoder_libraries()
    if not as_json:  # Print these first, so that they are shown even if the comparison crashes.
        for name, value in (packages | machine | libraries).items():
            console.print(f"{name.replace('_', ' '):22}{value or 'none'}")
    with tempfile.TemporaryDirectory() as folder, progress_bar() as progress:
        progress.add_task("Comparing the renderers", total=None)
        trial = compare_renderers(_write_recipes(Path(folder)), device)
    if as_json:
        measurements = {"differences": trial.differences, "milliseconds_per_image": trial.milliseconds}
        print_json(
            {
                "versions": packages,
                **machine,
                "libraries": libraries,
                "renderers_agree": trial.agree,
                "failures": trial.failures,
                **measurements,
            }
        )
    else:
        console.print(f"\nDifferences between DALI's operators on {device} and the host's kernels:")
        for name, difference in trial.differences.items():
            console.print(f"  {name.replace('_', ' '):24}{difference:8.3g}  (at most {TOLERANCES[name]:g})")
        for name, failure in trial.failures.items():
            console.print(f"  {name}: {failure}")
        console.print("Milliseconds per image, with one thread for each stage:")
        for stage, milliseconds in trial.milliseconds.items():
            console.print(f"  {stage:24}{milliseconds:8.2f}")
        console.print("The renderers agree." if trial.agree else "The renderers DISAGREE.", style="bold")
    lacks_library = device.type == "cuda" and set(libraries.values()) != {"loads"}
    raise typer.Exit(0 if trial.agree and not lacks_library else 1)


def _write_recipes(folder: Path) -> "dict[str, Recipe]":
    """Writes data that takes each way through a loader, and returns its recipes by what they hold."""
    from PIL import ExifTags, Image

    from dali_mm.demo.dataset import write_dataset
    from dali_mm.preparation.prepare import Preparation
    from dali_mm.recipe.recipe import Recipe

    write_dataset(folder, 1, 6)
    with Image.open(next(folder.glob("scenes/*/color/0.jpg"))) as photo:
        picture, exif = photo.reduce(2), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.save(folder / "plain.jpg")
    picture.save(folder / "portrait.jpg", exif=exif, progressive=True)
    picture.save(folder / "plain.png")
    turns = [{"from": "human", "value": "What is here?"}, {"from": "gpt", "value": "A room."}]
    rows: list[dict[str, Any]] = [{"image": name} for name in ("plain.jpg", "plain.png", "portrait.jpg")]
    if find_spec("av"):
        picture.save(
            folder / "clip.gif",
            save_all=True,
            append_images=[picture.rotate(angle) for angle in (2, 4, 6)],
            duration=500,
        )
        rows.append({"video": "clip.gif"})
    (folder / "rows.json").write_text(json.dumps([row | {"conversations": turns} for row in rows]))
    sources = [{"kind": "scenes", "path": "scenes"}, {"kind": "conversations", "path": "rows.json"}]
    (file := folder / "files.json").write_text(json.dumps(_SETTINGS | {"sources": sources}))
    Preparation(folder / "shards", threads=1, depth="tiff", colour="tiff").run(file)
    return {"files": Recipe.load(file), "shards with TIFF": Recipe.load(folder / "shards")}
