import json
import logging
import sys

import pytest
import yaml

from dali_mm.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["dali-mm", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("dali_mm"), "handlers", [])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def init(command, tmp_path, monkeypatch):
    """Gives the exit status, the report, and the recipe as a dict."""
    monkeypatch.chdir(tmp_path)

    def init(path):
        status, out, _ = command("init", path, "--json")
        return status, json.loads(out), yaml.safe_load((tmp_path / "recipe.yaml").read_text())

    return init
