import sys
from typing import NamedTuple

import pytest

from tests.checkpoint.models import llama, save
from weightpress.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process. An uncaught exception fails the test."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["weightpress", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Run(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def src(tmp_path):
    return save(tmp_path / "src", *llama())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"
