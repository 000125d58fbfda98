"""A feature that needs a newer transformers says so when it is asked for."""

from importlib import metadata

import pytest
import torch
from torch.torch_version import TorchVersion

from dali_mm import Loader, RecipeError
from dali_mm.compat.trainer import TrainerMixin
from tests.support.batches import once
from tests.support.files import llava, write_rows


def pretend_installed(monkeypatch, transformers_version):
    real = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: transformers_version if name == "transformers" else real(name)
    )


@pytest.mark.parametrize(
    ("transformers_version", "torch_version", "needed"),
    [
        ("4.54.1", "2.10.0", "4.55"),
        ("4.55.0", "2.10.0", None),
        ("4.57.6", "2.5.1+cpu", "5.0"),
        ("5.0.0.dev0", "2.5.1", None),
    ],
)
def test_packed_batches_are_refused_where_samples_would_read_each_other(
    tmp_path, monkeypatch, transformers_version, torch_version, needed
):
    recipe = once("conversations", write_rows(tmp_path / "rows.json", [llava("?", "!")]))
    recipe = {"tokenizer": "bytes", "format": "transformers", "sources": recipe["sources"]}
    pretend_installed(monkeypatch, transformers_version)
    monkeypatch.setattr(torch, "__version__", TorchVersion(torch_version))
    if needed is None:
        Loader(recipe, device="cpu").close()
        return
    with pytest.raises(
        RecipeError, match=f"needs transformers {needed} or newer, but {transformers_version} is"
    ):
        Loader(recipe, device="cpu")


def test_the_mixin_names_the_version_it_needs(monkeypatch):
    pretend_installed(monkeypatch, "4.56.2")
    with pytest.raises(RecipeError, match=r"TrainerMixin needs transformers 4\.57 or newer, but 4\.56\.2 is"):
        TrainerMixin()
