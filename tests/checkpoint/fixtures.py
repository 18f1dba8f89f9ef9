import sys
from typing import NamedTuple

import pytest

import weightpress as wp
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
def talker(src, out):
    """A packed Llama with a token for each printable character and for ESC."""
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    vocabulary = {chr(32 + i): i for i in range(94)} | {"\n": 94, "\x1b": 95}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(src)
    wp.compress(src, out, "int4")
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.fixture
def keeping_packed():
    pytest.importorskip("transformers")
    wp.keep_packed()
    yield
    wp.keep_packed(False)
